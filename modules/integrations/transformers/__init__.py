"""transformers' experts modules on our step. `modules.hf` has the public names."""

"""PEFT's adapters on the experts, inside our step. `modules.lora` has the public names."""

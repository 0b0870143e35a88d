"""Number formats, one to a file: the layout, and packing and unpacking in plain PyTorch."""

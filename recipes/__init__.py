"""A small MoE language model and its trainer. The interface is the command `moe-train`."""

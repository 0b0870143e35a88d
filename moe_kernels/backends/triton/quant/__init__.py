"""Matmuls over packed weights, which are decoded inside the kernel or in bounded pieces before it."""

"""The routers' kernels."""

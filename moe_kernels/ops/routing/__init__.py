"""The routers' ops."""

"""Routers, their losses, and the load on their experts."""

"""The radix pass, and the sort and the routing plan that are built on it."""

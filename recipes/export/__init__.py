"""A run as a model that transformers loads without this package."""

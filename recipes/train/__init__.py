"""A run: its ranks, model, optimizer and steps."""

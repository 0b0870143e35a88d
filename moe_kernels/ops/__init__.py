"""The public ops around the expert step, each with its checks and its gradient."""

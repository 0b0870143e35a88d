"""Benchmarks beside whichever peers are installed. Start with `python -m benchmarks --help`."""

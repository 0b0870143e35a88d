"""What the benchmarks' command lines share."""

import math
from argparse import ArgumentParser, Namespace


def require_positive(parser: ArgumentParser, args: Namespace, *names: str) -> None:
    """Leave with the parser's error unless each named option holds only positive, finite numbers."""
    for name in names:
        given = getattr(args, name)
        if not all(0 < value < math.inf for value in (given if isinstance(given, list) else [given])):
            parser.error(f"--{name.replace('_', '-')} must be positive, got {given}")

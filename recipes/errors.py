"""The errors that `moe-train` reports in one line, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """A recipe, a data file or a run folder is not what it must be."""


class DivergedError(ArithmeticError):
    """Training reached a value that is not finite."""


@contextmanager
def explained(message: object, *kinds: type[Exception]) -> Iterator[None]:
    """Report an error of these kinds as an `InputError` that starts with `message`."""
    try:
        yield
    except kinds as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error) or repr(error)
        raise InputError(f"{message}: {' '.join(cause.split())[:600]}") from error


def nearest(word: str, valid: Iterable[str]) -> str:
    """The valid word that is most like `word`."""
    return get_close_matches(word.lower(), list(valid), n=1, cutoff=0)[0]


def nearest_divisor(number: int, wanted: int) -> int:
    """The divisor of `number` that is closest to `wanted`."""
    return min((n for n in range(1, number + 1) if number % n == 0), key=lambda n: abs(n - wanted))

"""Ctrl-C, a hang-up and schedulers' signals as a request to stop, which all ranks follow at the same step."""

import signal
import time
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager

import torch

from moe_kernels.recipes.train.ranks import Ranks

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def caught_signals() -> Iterator[dict[int, float]]:
    """Signal → when it first came. It is only noted, so that no step or save is torn.

    A later Ctrl-C does interrupt, but not an immediate one: launchers often deliver the same signal twice.
    """
    caught: dict[int, float] = {}

    def catch(number: int, _: object) -> None:
        first = caught.setdefault(number, time.monotonic())
        if number == signal.SIGINT and time.monotonic() > first + 1:
            raise KeyboardInterrupt

    with ExitStack() as handlers:
        for number in _SIGNALS:
            # The rarer signals are left alone where they are ignored, as under nohup, or handled.
            if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) == signal.SIG_DFL:
                handlers.callback(signal.signal, number, signal.signal(number, catch))
        yield caught


def signal_on_any_rank(caught: Container[int], ranks: Ranks) -> int:
    """The number of a signal that some rank has caught, or 0. Every rank calls it."""
    if ranks.group is None:  # with no wait for the device
        return next((int(number) for number in _SIGNALS if number in caught), 0)
    counts = ranks.sum(torch.tensor([int(number in caught) for number in _SIGNALS], device=ranks.device))
    found = [int(number) for number, count in zip(_SIGNALS, counts.tolist(), strict=True) if count]
    return found[0] if found else 0

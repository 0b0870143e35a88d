"""Do a call's work again without its Python, which on a short batch would set the pace."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from moe_kernels.backends.multiprocessors import usable_multiprocessors
from moe_kernels.backends.triton.launch import launches_directly
from moe_kernels.backends.triton.tape import Recorder, Tape

Work = TypeVar("Work", bound=Callable[..., Any])

_PLAIN_CALLS = 2  # before one is recorded: the first compiles, and checkpointing makes any call twice
_MOST = 1024
# A call's signature -> how often it has come, and then its tape, or None if it cannot have one.
_tapes: dict[tuple, int | Tape | None] = {}


def replay(work: Callable[..., Any], *arguments: Any) -> Any:
    """See `Backend.replay`."""
    given: list[Tensor] = []
    signature: list = [work, usable_multiprocessors(2**20), torch.backends.cuda.matmul.fp32_precision]
    for x in arguments:
        if type(x) is dict:
            signature += x
            given += x.values()
        elif isinstance(x, Tensor):
            signature.append(Tensor)
            given.append(x)
        else:
            signature.append(x)
    device = given[0].device
    signature += [(x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in given]
    key = device, *signature
    found = _tapes.get(key, 0) if launches_directly(device) else None

    if type(found) is Tape and found.fits(given):
        for x in arguments:
            if type(x) is dict:
                x.clear()
        return found.play(given)
    recorder = Recorder(given) if found == _PLAIN_CALLS else None
    given.clear()  # so that `work` can free them
    if recorder is not None:
        with recorder:
            result = work(*arguments)
        _tapes[key] = recorder.tape(result)
        return result
    if found is not None:
        if len(_tapes) >= _MOST:
            _tapes.clear()
        _tapes[key] = found + 1 if isinstance(found, int) else 0
    return work(*arguments)


def replayed(work: Work) -> Work:
    """`replay` as a decorator."""
    return cast(Work, update_wrapper(partial(replay, work), work))

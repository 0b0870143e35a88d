"""Do a call's work again without its Python, which on a short batch would set the pace."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from moe_kernels.backends.multiprocessors import spared
from moe_kernels.backends.triton.launch import launches_directly
from moe_kernels.backends.triton.tape import Recorder, Tape

Work = TypeVar("Work", bound=Callable[..., Any])

_RECORDED_CALL = 3  # the first compiles, and checkpointing makes any call twice
_MOST = 1024  # signatures


@dataclass
class _History:
    """Of the calls with one signature."""

    calls: int = 0
    tape: Tape | None = None


_histories: dict[tuple, _History] = {}


def replay(work: Callable[..., Any], *arguments: Any) -> Any:
    """See `Backend.replay`."""
    given: list[Tensor] = []
    signature: list = [work, spared(), torch.backends.cuda.matmul.fp32_precision]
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
    # A mode must see the same ops in every call.
    if torch._C._len_torch_dispatch_stack() or not launches_directly(device):
        history = _History()
    else:
        history = _history_of((device, *signature))

    if (tape := history.tape) is not None:
        if tape.fits(given):
            for x in arguments:
                if type(x) is dict:
                    x.clear()
            return tape.play(given)
        history.calls, history.tape = 0, None
    history.calls += 1
    recorder = Recorder(given) if history.calls == _RECORDED_CALL else None
    given.clear()  # so that `work` can free them
    if recorder is None:
        return work(*arguments)
    with recorder:
        result = work(*arguments)
    history.tape = recorder.tape(result)
    return result


def forget_tapes() -> None:
    """Call this when the same work would now launch other kernels."""
    _histories.clear()


def _history_of(signature: tuple) -> _History:
    if (history := _histories.get(signature)) is None:
        if len(_histories) >= _MOST:
            forget_tapes()
        history = _histories[signature] = _History()
    return history


def replayed(work: Work) -> Work:
    """`replay` as a decorator."""
    return cast(Work, update_wrapper(partial(replay, work), work))

"""The four matmuls of the `Backend` protocol on the Gluon kernel; see their portable twins for the arguments.

Each describes its operands and picks an epilogue, or raises `UnfitError`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.hopper import epilogues, producers
from moe_kernels.backends.hopper.descriptors import fits, ragged, stacked
from moe_kernels.backends.hopper.fallback import UnfitError, or_portable
from moe_kernels.backends.hopper.kernel import Form, matmul_kernel
from moe_kernels.backends.triton.launch import card, cdiv, launch
from moe_kernels.backends.triton.scheduler import Schedule

TUNE: dict = {}
_UNUSED = 0  # in place of a descriptor


class Epilogue(NamedTuple):
    """The two functions from `epilogues`, and what they work on."""

    begin: Any
    piece: Any
    descriptors: tuple  # out, act, pre
    extra: tuple


def _require(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.dtype == torch.float32:
        raise UnfitError("the hopper kernels take only bfloat16 and float16")
    if out.dtype != a.dtype or 1 in out.shape[-2:] or not (a.numel() and b.numel() and out.numel()):
        raise UnfitError  # bound by memory, where the portable kernels are as fast
    if not (fits(a) and fits(b) and fits(out)):
        raise UnfitError(
            "the hopper kernels need contiguous rows, and sizes and offsets that are multiples of 8"
        )


def _as_stored(stack: Tensor) -> tuple[Tensor, bool]:
    """`[G, R, C]` with its contiguous axis last, and whether that transposed it."""
    return (stack, False) if stack.stride(2) == 1 else (stack.mT, True)


def _launch(a: Tensor, tokens: Tensor | None, b: Any, work: tuple, epilogue: Epilogue, form: Form) -> None:
    """`work` is the number of tiles at most, and then the kernel's `tickets`, `width` and `work`."""
    if tokens is not None:
        rows, gathered = _UNUSED, (a, tokens, a.stride(0) // 8, a.shape[1] // 8)
    else:
        rows, gathered = ragged(a, 64, 128) if form.a_transposed else ragged(a, 128, 64), ()
    producer = producers.slice_k if form.a_transposed else producers.slice_m
    launch(
        matmul_kernel,
        a.device,
        min(work[0], card(a.device).processors),
        (gathered, *work[1:], epilogue.extra),
        (producer, epilogue.begin, epilogue.piece, form),
        descriptors=(rows, b, *epilogue.descriptors),
        num_warps=4,
        maxnreg=168,
    )


def _launch_slice_m(
    a: Tensor, b: Tensor, groups: Schedule, tokens: Tensor | None, epilogue: Epilogue, **form: Any
) -> None:
    count, depth, width = b.shape
    b, transposed = _as_stored(b)
    tickets = TUNE.get("m_tickets", depth > 256)  # shorter tiles cannot hide the wait for a ticket
    work = groups.most_row_tiles * cdiv(width, 256), int(tickets), width, (groups.table, count, depth)
    matrices = stacked(b, 128, 64) if transposed else stacked(b, 64, 128)
    form |= TUNE.get("form", {})
    _launch(
        a,
        tokens,
        matrices,
        work,
        epilogue,
        Form(str(a.dtype), tokens is not None, b_transposed=transposed, **form),
    )


def _bias(bias: Tensor | None) -> tuple:
    return () if bias is None else (bias.contiguous(), len(bias))


def _pre_columns(activation: Activation, act: Tensor) -> int:
    """The width of a box of pre-activations."""
    if activation.paired and act.shape[1] % 32:
        raise UnfitError("the hopper kernels need an expert width that is a multiple of 32")
    return 64 if activation.interleaved else 32


@or_portable
def slice_m(
    a: Tensor, b: Tensor, groups: Schedule, out: Tensor, tokens: Tensor | None, bias: Tensor | None
) -> None:
    _require(a, _as_stored(b)[0], out)
    descriptors = ragged(out, 64, 64), _UNUSED, _UNUSED
    _launch_slice_m(
        a, b, groups, tokens, Epilogue(epilogues.add_bias, epilogues.store_rows, descriptors, _bias(bias))
    )


@or_portable
def up(
    x: Tensor,
    weight: Tensor,
    groups: Schedule,
    activation: Activation,
    tokens: Tensor,
    bias: Tensor | None,
    pre: Tensor | None,
    act: Tensor,
) -> None:
    _require(x, _as_stored(weight)[0], act)
    columns = _pre_columns(activation, act)
    descriptors = ragged(act if pre is None else pre, 64, columns), ragged(act, 64, 32), _UNUSED
    epilogue = Epilogue(epilogues.add_bias, epilogues.up, descriptors, _bias(bias))
    form = {"block_columns": columns, "paired": activation.paired, "keep_pre": pre is not None}
    _launch_slice_m(
        x, weight, groups, tokens, epilogue, activation=activation, pieces=8 // activation.parts, **form
    )


@or_portable
def d_act(
    d_out: Tensor,
    weight: Tensor,
    groups: Schedule,
    activation: Activation,
    tokens: Tensor,
    saved: tuple[Tensor, Tensor],
    d_pre: Tensor,
    scaled_act: Tensor,
) -> Tensor:
    _require(d_out, _as_stored(weight)[0], scaled_act)
    (pre, scale), columns = saved, _pre_columns(activation, scaled_act)
    partial_sums = scale.new_empty(groups.rows, cdiv(weight.shape[2], 256), dtype=torch.float32)
    descriptors = ragged(d_pre, 64, columns), ragged(scaled_act, 64, 32), ragged(pre, 64, columns)
    epilogue = Epilogue(epilogues.begin_d_act, epilogues.d_act, descriptors, (scale, partial_sums))
    _launch_slice_m(
        d_out,
        weight,
        groups,
        tokens,
        epilogue,
        activation=activation,
        block_columns=32,
        pieces=TUNE.get("phases", 16),
    )
    return partial_sums


@or_portable
def slice_k(
    a: Tensor, b: Tensor, groups: Schedule, out: Tensor, tokens: Tensor | None, add: Tensor | None
) -> None:
    count, height, width = out.shape
    out, transposed = _as_stored(out)
    _require(a, b, out)
    extra = () if add is None else (add,)
    # Short or skipped tiles cannot hide the wait for a ticket.
    tickets = TUNE.get("k_tickets", add is None and groups.rows > 256 * count)
    tiles = count * cdiv(height, 128) * cdiv(width, 256)
    work = tiles, int(tickets), width, (groups.table, groups.bounds, count, height, *extra)
    descriptors = stacked(out, 64, 64), _UNUSED, _UNUSED
    epilogue = Epilogue(epilogues.unchanged, epilogues.store_matrix, descriptors, extra)
    form = Form(
        str(a.dtype),
        tokens is not None,
        a_transposed=True,
        out_transposed=transposed,
        **TUNE.get("kform", {}),
    )
    _launch(a, tokens, ragged(b, 64, 256), work, epilogue, form)

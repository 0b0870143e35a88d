"""The four matmuls of the `Backend` protocol on the Gluon kernel. What it cannot take, the portable ones do."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import warn_once
from moe_kernels.backends.activation import Activation
from moe_kernels.backends.hopper import epilogues, producers
from moe_kernels.backends.hopper.descriptors import fits, ragged, stacked
from moe_kernels.backends.hopper.kernel import Form, matmul_kernel
from moe_kernels.backends.triton import matmuls as portable
from moe_kernels.backends.triton.launch import card, cdiv, launch
from moe_kernels.backends.triton.scheduler import Schedule

TUNE: dict = {}


class UnfitError(Exception):
    """The kernel cannot take these operands. With no message, it would be no faster anyway."""


def _or_portable(matmul: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(matmul)
    def run(*arguments: Any) -> Any:
        try:
            return matmul(*arguments)
        except UnfitError as error:
            if error.args:
                warn_once(f"using the slower triton back end for some matmuls: {error}")
        return getattr(portable, matmul.__name__)(*arguments)

    return run


def _require(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.dtype == torch.float32:
        raise UnfitError("the hopper kernels take only bfloat16 and float16")
    if out.dtype != a.dtype or min(out.shape[-2:]) == 1 or not (a.numel() and b.numel() and out.numel()):
        raise UnfitError
    if not (fits(a) and fits(b) and fits(out)):
        raise UnfitError(
            "the hopper kernels need contiguous rows, and widths, strides and offsets that are multiples of 8"
        )


def _as_stored(stack: Tensor) -> tuple[Tensor, bool]:
    """`[G, R, C]` with its contiguous axis last, and whether that transposed it."""
    return (stack, False) if stack.stride(2) == 1 else (stack.mT, True)


def _operand(a: Tensor, tokens: Tensor | None, rows: int, columns: int) -> Any:
    return ragged(a, rows, columns) if tokens is None else (a, tokens, a.stride(0) // 8, a.shape[1] // 8)


def _launch(device: torch.device, tiles: int, arguments: tuple, constants: tuple) -> None:
    programs = min(tiles, card(device).processors)
    launch(matmul_kernel, device, programs, arguments, constants, num_warps=4, maxnreg=168)


def _launch_slice_m(
    a: Tensor,
    b: Tensor,
    groups: Schedule,
    tokens: Tensor | None,
    outputs: tuple,
    extra: tuple,
    epilogue: tuple,
    **form: Any,
) -> None:
    count, depth, width = b.shape
    b, transposed = _as_stored(b)
    operands = _operand(a, tokens, 128, 64), stacked(b, 128, 64) if transposed else stacked(b, 64, 128)
    tickets = TUNE.get("m_tickets", depth > 256)  # shorter tiles cannot hide the wait for a ticket
    work = groups.table, 2 * tickets, count, depth, width
    constants = (
        producers.slice_m,
        *epilogue,
        Form(tokens is not None, b_transposed=transposed, skip=TUNE.get("skip", False), **form),
    )
    _launch(
        a.device,
        groups.most_row_tiles * cdiv(width, 256),
        (*operands, *outputs, work, width, extra),
        constants,
    )


def _bias(bias: Tensor | None) -> tuple:
    return () if bias is None else (bias.contiguous(), len(bias))


def _pre_columns(activation: Activation, act: Tensor) -> int:
    """The width of a box of pre-activations."""
    if activation.gated and not activation.interleaved and act.shape[1] % 32:
        raise UnfitError("the hopper kernels need an expert width that is a multiple of 32")
    return 64 if activation.interleaved else 32


@_or_portable
def slice_m(
    a: Tensor, b: Tensor, groups: Schedule, out: Tensor, tokens: Tensor | None, bias: Tensor | None
) -> None:
    """See the portable twin."""
    _require(a, _as_stored(b)[0], out)
    outputs = ragged(out, 64, 64), 0, 0
    _launch_slice_m(a, b, groups, tokens, outputs, _bias(bias), (epilogues.add_bias, epilogues.store_rows))


@_or_portable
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
    """See the portable twin."""
    _require(x, _as_stored(weight)[0], act)
    columns = _pre_columns(activation, act)
    outputs = ragged(act if pre is None else pre, 64, columns), ragged(act, 64, 32), 0
    _launch_slice_m(
        *(x, weight, groups, tokens, outputs, _bias(bias), (epilogues.add_bias, epilogues.up)),
        block_columns=columns,
        paired=activation.gated and not activation.interleaved,
        activation=activation,
        keep_pre=pre is not None,
    )


@_or_portable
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
    """See the portable twin."""
    _require(d_out, _as_stored(weight)[0], scaled_act)
    (pre, scale), columns = saved, _pre_columns(activation, scaled_act)
    partial_sums = scale.new_empty(groups.rows, cdiv(weight.shape[2], 256), dtype=torch.float32)
    outputs = ragged(d_pre, 64, columns), ragged(scaled_act, 64, 32), ragged(pre, 64, columns)
    _launch_slice_m(
        *(
            d_out,
            weight,
            groups,
            tokens,
            outputs,
            (scale, partial_sums),
            (epilogues.begin_d_act, epilogues.d_act),
        ),
        block_columns=32,
        activation=activation,
    )
    return partial_sums


@_or_portable
def slice_k(
    a: Tensor, b: Tensor, groups: Schedule, out: Tensor, tokens: Tensor | None, add: Tensor | None
) -> None:
    """See the portable twin."""
    count, height, width = out.shape
    out, transposed = _as_stored(out)
    _require(a, b, out)
    extra = () if add is None else (add,)
    tickets = TUNE.get(
        "k_tickets", add is None and groups.rows > 256 * count
    )  # short or skipped tiles cannot hide the wait
    work = groups.table, 2 * tickets, groups.bounds, count, height, width, *extra
    arguments = (
        _operand(a, tokens, 64, 128),
        ragged(b, 64, 256),
        stacked(out, 64, 64),
        0,
        0,
        work,
        width,
        extra,
    )
    form = Form(tokens is not None, a_transposed=True, out_transposed=transposed)
    constants = producers.slice_k, epilogues.unchanged, epilogues.store_matrix, form
    _launch(a.device, count * cdiv(height, 128) * cdiv(width, 256), arguments, constants)

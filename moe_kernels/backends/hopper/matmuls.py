"""The four matmuls of the `Backend` protocol on the Gluon kernel, with the arguments of their portable twins.

Each describes its operands and picks an epilogue, or raises `UnfitError`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.hopper import epilogues, producers, ring
from moe_kernels.backends.hopper.descriptors import fits, ragged, stacked
from moe_kernels.backends.hopper.fallback import UnfitError, or_portable
from moe_kernels.backends.hopper.kernel import Form, matmul_kernel
from moe_kernels.backends.hopper.producers import Tickets
from moe_kernels.backends.protocol import Destination, Product
from moe_kernels.backends.triton.gemm.scheduler import most_row_tiles
from moe_kernels.backends.triton.launch import Launch, card, cdiv, launch, remembered

_ROWS, _COLUMNS, _DEPTH = ring.ROWS.value, ring.COLUMNS.value, ring.DEPTH.value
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
    if out.dtype != a.dtype or 1 in b.shape[1:] or not (a.numel() and b.numel() and out.numel()):
        raise UnfitError
    if not (fits(a) and fits(b) and fits(out)):
        raise UnfitError("the hopper kernels need contiguous rows, and sizes that are multiples of 8")


def _as_stored(stack: Tensor) -> tuple[Tensor, bool]:
    """`[G, R, C]` with its contiguous axis last, and whether that transposed it."""
    return (stack, False) if stack.stride(2) == 1 else (stack.mT, True)


def _tickets(depth: int, late: bool) -> int:
    """Short tiles cannot hide the wait for a ticket."""
    return int(Tickets.NONE if depth <= 4 * _DEPTH else Tickets.LATE if late else Tickets.EARLY)


def _launch(a: Tensor, tokens: Tensor | None, b: Any, work: tuple, epilogue: Epilogue, form: Form) -> Launch:
    """`work` is a bound on the number of tiles, and then the kernel's arguments from `table` to `third`."""
    gathered: tuple
    if tokens is not None:
        if not 0 < len(a) * a.stride(0) < 2**34:
            raise UnfitError("the hopper kernels gather only from distinct rows within 32 GiB")
        rows, gathered = _UNUSED, (a, tokens, a.stride(0) // 8, a.shape[1] // 8)
    else:
        rows, gathered = ragged(a, _DEPTH, _ROWS) if form.a_transposed else ragged(a, _ROWS, _DEPTH), ()
    producer = producers.slice_k if form.a_transposed else producers.slice_m
    return launch(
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
    a: Tensor,
    b: Tensor,
    table: Tensor,
    tokens: Tensor | None,
    epilogue: Epilogue,
    *,
    late: bool = False,
    **choices: Any,
) -> Launch:
    count, depth, width = b.shape
    b, transposed = _as_stored(b)
    tickets = _tickets(depth, late)
    work = most_row_tiles(table) * cdiv(width, _COLUMNS), table, tickets, count, width, depth
    form = Form(str(a.dtype), tokens is not None, b_transposed=transposed, **choices)
    columns = _COLUMNS // 2 if form.paired else _COLUMNS
    matrices = stacked(b, columns, _DEPTH) if transposed else stacked(b, _DEPTH, columns)
    return _launch(a, tokens, matrices, work, epilogue, form)


def _bias(bias: Tensor | None) -> tuple:
    return () if bias is None else (bias, len(bias))


def _pre_columns(activation: Activation, act: Tensor) -> int:
    """The width of a box of pre-activations."""
    if activation.paired and act.shape[1] % 32:
        raise UnfitError("the hopper kernels need an expert width that is a multiple of 32")
    return 64 if activation.interleaved else 32


def _plain(product: Product) -> tuple:
    if product.low_a is not None:
        raise UnfitError
    return product.a, product.b


@or_portable
def slice_m(product: Product, table: Tensor, out: Tensor) -> None:
    _slice_m(*_plain(product), table, product.tokens, product.bias, out)


@or_portable
def up(product: Product, table: Tensor, activation: Activation, act: Tensor, pre: Tensor | None) -> None:
    _up(*_plain(product), table, product.tokens, product.bias, activation, act, pre)


@or_portable
def slice_k(a: Tensor, b: Tensor, table: Tensor, to: Destination, tokens: Tensor | None) -> None:
    if to.factor != 1:
        raise UnfitError
    _slice_k(a, b, table, tokens, to.add, to.out)


@remembered
def _slice_m(
    a: Tensor, b: Tensor, table: Tensor, tokens: Tensor | None, bias: Tensor | None, out: Tensor
) -> Launch:
    _require(a, _as_stored(b)[0], out)
    descriptors = ragged(out, 64, 64), _UNUSED, _UNUSED
    epilogue = Epilogue(epilogues.add_bias, epilogues.store_rows, descriptors, _bias(bias))
    return _launch_slice_m(a, b, table, tokens, epilogue)


@remembered
def _up(
    x: Tensor,
    weight: Tensor,
    table: Tensor,
    tokens: Tensor,
    bias: Tensor | None,
    activation: Activation,
    act: Tensor,
    pre: Tensor | None,
) -> Launch:
    _require(x, _as_stored(weight)[0], act)
    columns = _pre_columns(activation, act)
    descriptors = ragged(act if pre is None else pre, 64, columns), ragged(act, 64, 32), _UNUSED
    epilogue = Epilogue(epilogues.add_bias, epilogues.up, descriptors, _bias(bias))
    choices: dict = {"block_columns": columns, "pieces": 8 // activation.parts, "paired": activation.paired}
    choices |= {"activation": activation, "keep_pre": pre is not None}
    return _launch_slice_m(x, weight, table, tokens, epilogue, **choices)


@or_portable
def d_act(product: Product, table: Tensor, activation: Activation, *tensors: Tensor) -> Tensor:
    partial_sums = product.a.new_empty(product.rows, cdiv(product.b.shape[2], _COLUMNS), dtype=torch.float32)
    _d_act(*_plain(product), table, product.tokens, activation, *tensors, partial_sums)
    return partial_sums


@remembered
def _d_act(
    d_out: Tensor, weight: Tensor, table: Tensor, tokens: Tensor, activation: Activation, *tensors: Tensor
) -> Launch:
    scaled_act, d_pre, pre, scale, partial_sums = tensors
    _require(d_out, _as_stored(weight)[0], scaled_act)
    columns = _pre_columns(activation, scaled_act)
    descriptors = ragged(d_pre, 64, columns), ragged(scaled_act, 64, 32), ragged(pre, 64, columns)
    epilogue = Epilogue(epilogues.begin_d_act, epilogues.d_act, descriptors, (scale, partial_sums))
    choices: dict = {"block_columns": 16, "pieces": 8, "phases": 3, "activation": activation}
    return _launch_slice_m(d_out, weight, table, tokens, epilogue, late=weight.shape[1] >= 4096, **choices)


@remembered
def _slice_k(
    a: Tensor, b: Tensor, table: Tensor, tokens: Tensor | None, add: Tensor | None, out: Tensor
) -> Launch:
    count, height, width = out.shape
    out, transposed = _as_stored(out)
    _require(a, b, out)
    extra = () if add is None else (add,)
    tiles, depth = cdiv(height, _ROWS) * cdiv(width, _COLUMNS), len(b) // count  # of an average group
    late = depth >= 1024 and tiles >= 2 * card(a.device).processors
    tickets = _tickets(depth, late) if add is None else int(Tickets.NONE)  # a skipped tile would draw none
    work = count * tiles, table, tickets, count, width, height
    descriptors = stacked(out, 64, 64), _UNUSED, _UNUSED
    epilogue = Epilogue(epilogues.unchanged, epilogues.store_matrix, descriptors, extra)
    form = Form(str(a.dtype), tokens is not None, a_transposed=True, out_transposed=transposed)
    return _launch(a, tokens, ragged(b, _DEPTH, _COLUMNS), work, epilogue, form)

"""A consumer: the main loop of one tile, with the epilogue of the tile before it worked in, piece by piece.

The finished tile waits in 64 registers a thread while the new one grows in 128, so the tensor cores
never wait for an epilogue's loads, arithmetic or stores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from moe_kernels.backends.hopper.registers import pack, product_layout
from moe_kernels.backends.hopper.ring import COLUMNS, DEPTH, STAGES, block, receive
from moe_kernels.backends.triton.columns import blocks


@gluon.jit
def _multiply(
    ring: gl.tuple, turn: gl.tensor, total: gl.tensor, HALF: gl.constexpr, FORM: gl.constexpr
) -> gl.tensor:
    """Start this turn's step, and wait for the step before it."""
    a_stages, b_stages, full, _ = ring
    stage = turn & STAGES - 1
    a = block(a_stages, 2 * stage + HALF, 64, 64)
    a = a.permute([1, 0]) if FORM.a_transposed else a
    b = b_stages.index(stage).permute([1, 0]) if FORM.b_transposed else block(b_stages, stage, DEPTH, COLUMNS)
    mbarrier.wait(full.index(stage), turn >> 2 & 1)
    if FORM.gather and FORM.fence:  # threads wrote the rows, and the tensor cores read through another proxy
        fence_async_shared()
    return warpgroup_mma_init(warpgroup_mma_wait(1, deps=[warpgroup_mma(a, b, total, is_async=True)]))


@gluon.jit
def _hold(product: gl.tensor, dtype: gl.constexpr, FORM: gl.constexpr) -> gl.tuple:
    """The product as packed blocks, in the order in which the epilogue takes them."""
    COUNT: gl.constexpr = COLUMNS // FORM.block_columns
    parts = blocks(product, COUNT)
    held = ()
    for i in gl.static_range(COUNT):
        held = held + (pack(parts[i // 2 + i % 2 * (COUNT // 2) if FORM.paired else i], dtype),)  # noqa: RUF005
    return held


@gluon.jit
def consume(
    ring: gl.tuple,
    mailbox: gl.tuple,
    buffers: gl.tuple,
    outputs: gl.tuple,
    HALF: gl.constexpr,
    BEGIN: gl.constexpr,
    PIECE: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    """Compute rows `64 * HALF` on of every tile in the mailbox; `epilogues` says what the functions do."""
    _, _, full, free = ring
    dtype: gl.constexpr = ring[0].dtype
    PIECES: gl.constexpr = FORM.pieces
    held = _hold(gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS)), dtype, FORM)
    place = (
        gl.to_tensor(0),
    ) * 4  # of the held tile: group, row, end row and column. At first it has no rows.
    state = (gl.zeros([64], gl.float32, gl.SliceLayout(1, product_layout(32))),) * 2
    number, turn, steps = 0, 0, 1
    while steps > 0:  # one round more than there are tiles, for the last epilogue
        steps, group, row, end, column = receive(mailbox, number)
        row += 64 * HALF
        first = turn
        total = warpgroup_mma_init(gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS)))
        for i in range(PIECES + 1):
            # The two consumers take their pieces at different steps, so that one of them is always multiplying.
            until = first + gl.minimum(
                (steps * (2 * i + 1 + HALF * FORM.stagger) + 2 * PIECES) // (2 * PIECES + 1), steps
            )
            if FORM.skip:
                for idle in range(turn, gl.where(row < end, turn, until)):
                    mbarrier.wait(full.index(idle & STAGES - 1), idle >> 2 & 1)
                    mbarrier.arrive(free.index((idle - 1) & STAGES - 1), pred=idle > first)
                turn = gl.where(row < end, turn, until)
            for now in range(turn, until):
                total = _multiply(ring, now, total, HALF, FORM)
                mbarrier.arrive(free.index((now - 1) & STAGES - 1), pred=now > first)
            turn = until
            if (i < PIECES) & (place[1] < place[2]):
                held, state = PIECE(held, i, place, state, buffers, outputs, FORM)
        product = warpgroup_mma_wait(0, deps=[total])
        mbarrier.arrive(free.index((turn - 1) & STAGES - 1), pred=steps > 0)
        product, state = BEGIN(product, place, (group, row, end, column), state, buffers, outputs, FORM)
        held, place = _hold(product, dtype, FORM), (group, row, end, column)
        number += 1
    tma.store_wait(0)

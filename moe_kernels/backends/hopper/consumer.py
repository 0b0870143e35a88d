"""A consumer: the main loop of one tile, with the epilogue of the tile before it worked in, piece by piece.

The finished tile waits in 64 registers a thread while the new one grows in 128, so the tensor cores go on
through an epilogue's loads, arithmetic and stores.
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

from moe_kernels.backends.hopper.registers import hold, product_layout
from moe_kernels.backends.hopper.ring import COLUMNS, DEPTH, block, receive, release, stage_of


@gluon.jit
def _multiply(
    ring: gl.tuple, turn: gl.tensor, total: gl.tensor, HALF: gl.constexpr, FORM: gl.constexpr
) -> gl.tensor:
    """Start this turn's step, and wait for the one before it."""
    a_stages, b_stages, full, _ = ring
    stage, lap = stage_of(turn)
    a = block(a_stages, 2 * stage + HALF, 64, 64)
    a = a.permute([1, 0]) if FORM.a_transposed else a
    b = b_stages.index(stage).permute([1, 0]) if FORM.b_transposed else block(b_stages, stage, DEPTH, COLUMNS)
    mbarrier.wait(full.index(stage), lap)
    if FORM.gather:  # threads wrote the rows, and the tensor cores read through another proxy
        fence_async_shared()
    return warpgroup_mma_init(warpgroup_mma_wait(1, deps=[warpgroup_mma(a, b, total, is_async=True)]))


@gluon.jit
def consume(
    ring: gl.tuple,
    mailbox: gl.tuple,
    sink: gl.tuple,
    HALF: gl.constexpr,
    BEGIN: gl.constexpr,
    PIECE: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    """Compute rows `64 * HALF` on of every tile in the mailbox; `epilogues` says what the functions do."""
    dtype: gl.constexpr = ring[0].dtype
    PIECES: gl.constexpr = FORM.pieces
    held = hold(gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS)), dtype, FORM)
    place = (gl.to_tensor(0),) * 4  # of the held tile; at first it has no rows
    state = (gl.zeros([64], gl.float32, gl.SliceLayout(1, product_layout(32))),) * 2
    number, turn, steps = 0, 0, 1
    while steps > 0:  # one round more than there are tiles, for the last epilogue
        steps, group, row, end, column = receive(mailbox, number)
        first, new_place = turn, (group, row + 64 * HALF, end, column)
        total = warpgroup_mma_init(gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS)))
        for i in range(PIECES + 1):
            # The consumers take their pieces at different steps, so that one of them is always multiplying.
            until = first + gl.minimum((steps * (2 * i + 1 + HALF) + 2 * PIECES) // (2 * PIECES + 1), steps)
            for now in range(turn, until):
                total = _multiply(ring, now, total, HALF, FORM)
                release(ring, now - 1, now > first)
            turn = until
            if (i < PIECES) & (place[1] < place[2]):
                held, state = PIECE(held, i, place, state, sink, FORM)
        product = warpgroup_mma_wait(0, deps=[total])
        release(ring, turn - 1, steps > 0)
        product, state = BEGIN(product, (place, new_place), state, sink, FORM)
        held, place = hold(product, dtype, FORM), new_place
        number += 1
    tma.store_wait(0)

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
    ring: gl.tuple, turns: gl.tuple, sums: gl.tensor, HALF: gl.constexpr, FORM: gl.constexpr
) -> gl.tensor:
    """Start some steps; the last stays in flight. `turns` are the tile's first turn, and their range."""
    a_stages, b_stages, full, _ = ring
    first, start, end = turns
    for turn in range(start, end):
        stage, lap = stage_of(turn)
        a = block(a_stages, 2 * stage + HALF, 64, 64)
        a = a.permute([1, 0]) if FORM.a_transposed else a
        b = (
            b_stages.index(stage).permute([1, 0])
            if FORM.b_transposed
            else block(b_stages, stage, DEPTH, COLUMNS)
        )
        mbarrier.wait(full.index(stage), lap)
        if FORM.gather:  # threads wrote the rows, and the tensor cores read through another proxy
            fence_async_shared()
        sums = warpgroup_mma(a, b, sums, use_acc=turn > first, is_async=True)
        sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[sums]))
        release(ring, turn - 1, turn > first)
    return sums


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
    PHASES: gl.constexpr = FORM.phases
    PAUSE: gl.constexpr = 1 if PHASES > 1 else 0  # the first of several phases starts a load
    product = gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS))
    held = hold(product, dtype, FORM)
    place = (gl.to_tensor(0),) * 4  # of the held tile; at first it has no rows
    state = (gl.zeros([64], gl.float32, gl.SliceLayout(1, product_layout(16))),) * 2
    number, turn, steps, coming = 0, 0, 1, receive(mailbox, 0)
    while steps > 0:  # one round more than there are tiles, for the last epilogue
        steps, group, row, end, column = coming
        first, new_place = turn, (group, row + 64 * HALF, end, column)
        sums = warpgroup_mma_init(product)
        # The consumers take their pieces at different steps, so that one of them is always multiplying.
        gap = 64 * steps // (2 * FORM.pieces * (PHASES + PAUSE) + 1)  # in 64ths of a step
        clock = 63 + gap * (1 + HALF)
        for i in range(gl.where(place[1] < place[2], FORM.pieces, 0)):
            for phase in gl.static_range(PHASES):
                until = first + (clock >> 6)
                sums = _multiply(ring, (first, turn, until), sums, HALF, FORM)
                held, state = PIECE(held, i, phase, place, state, sink, FORM)
                turn, clock = until, clock + 2 * gap * (1 + PAUSE if phase == 0 else 1)
        sums = _multiply(ring, (first, turn, first + steps), sums, HALF, FORM)
        turn = first + steps
        number += 1
        if steps > 0:  # while the last step runs
            coming = receive(mailbox, number)
        product = warpgroup_mma_wait(0, deps=[sums])
        release(ring, turn - 1, steps > 0)
        result, state = BEGIN(product, (place, new_place), state, sink, FORM)
        held, place = hold(result, dtype, FORM), new_place
    tma.store_wait(0)

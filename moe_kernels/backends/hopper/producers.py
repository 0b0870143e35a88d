"""The producers: they pick a program's tiles, announce them, and fill the ring.

The copy engine brings everything but gathered rows, which 128 threads copy 16 bytes at a time. A gathered
operand comes as `(pointer, tokens, row pitch / 8, width / 8)`, so that the compiler knows it to be aligned.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from moe_kernels.backends.hopper.descriptors import load_box, ragged_at
from moe_kernels.backends.hopper.dialect import copy_async
from moe_kernels.backends.hopper.ring import COLUMNS, DEPTH, ROWS, acquire, block, post
from moe_kernels.backends.triton.scheduler import slice_k_tile, slice_m_tile

_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_HALF = gl.constexpr(COLUMNS // 2)


@gluon.jit
def _next_tile(tile: gl.tensor, table: gl.tensor, total: gl.tensor, tickets: gl.tensor) -> gl.tensor:
    """The tile after this one: first come, first served if `tickets`, else by a fixed stride."""
    if tickets != 0:
        tile = gl.atomic_add(table + 1, 1, sem="relaxed")
        gl.store(table + 1, 0, tile == total - 1)  # each tile draws one ticket; the last resets the counter
    return tile + gl.num_programs(0)


@gluon.jit
def _read_tokens(a: gl.tuple, row: gl.tensor, end: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    rows = row + gl.arange(0, COUNT, gl.SliceLayout(1, _COPY))
    return gl.load(a[1] + rows, rows < end, -1)


@gluon.jit
def _gather(
    a: gl.tuple,
    tokens: gl.tensor,
    column: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    pointer, _, pitch, width = a
    lane = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, _COPY))
    # As one instruction, this stays in the loop. Hoisted, the 64-bit products would not fit the registers.
    starts = gl.inline_asm_elementwise(
        "mad.wide.s32 $0, $1, $2, $3;",
        "=l,r,r,l",
        [tokens, pitch, (column // 8).to(gl.int64)],
        gl.int64,
        True,
        1,
    )
    inside = gl.multiple_of(column, 64) + lane < 8 * width
    copy_async(
        buffer, (pointer + lane)[None, :] + 8 * starts[:, None], (tokens >= 0)[:, None] & inside[None, :]
    )
    async_copy.mbarrier_arrive(arrived, increment_count=False)


@gluon.jit
def _prefetch(a: gl.tuple, tokens: gl.tensor, step: gl.tensor, wanted: gl.tensor) -> None:
    if wanted:
        at = a[0] + 8 * (tokens.to(gl.int64) * a[2] + 8 * step)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [at], gl.int32, False, 1)


@gluon.jit
def slice_m(
    ring: gl.tuple,
    mailbox: gl.tuple,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    work: gl.tuple,
    FORM: gl.constexpr,
) -> None:
    """Rows of `a` times a matrix of the stack `b`."""
    tickets, width, table, groups, depth = work
    column_tiles = (width + COLUMNS - 1) // COLUMNS
    total, tile, number, turn = gl.load(table) * column_tiles, gl.program_id(0), 0, 0
    while tile < total:
        group, row, end, n = slice_m_tile(table, tile, column_tiles)
        left = n * (_HALF if FORM.paired else COLUMNS)
        right = left + (width // 2 if FORM.paired else _HALF)
        # The rows past the last group take one step of zeros.
        steps, loaded_end = (
            gl.where(group < groups, (depth + DEPTH - 1) // DEPTH, 1),
            gl.where(group < groups, end, row),
        )
        if FORM.gather:
            tokens = _read_tokens(a, row, loaded_end, ROWS)
            if FORM.prefetch:
                own = row + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [4], [0]))
                own = gl.load(a[1] + own, own < loaded_end, 0)
        post(mailbox, number, (steps, group, row, end, left))
        for step in range(steps):
            stage, full = acquire(ring, turn, 2 * DEPTH * (COLUMNS if FORM.gather else COLUMNS + ROWS))
            for half in gl.static_range(2):
                column = right if half else left
                at = (group, column, step * DEPTH) if FORM.b_transposed else (group, step * DEPTH, column)
                load_box(b, at, full, block(ring[1], 2 * stage + half, _HALF, DEPTH))
            if FORM.gather:
                _gather(a, tokens, step * DEPTH, full, ring[0].index(stage))
                if FORM.prefetch == 1:
                    _prefetch(a, own, step + 4, step + 4 < steps)
                if FORM.prefetch == 2:
                    if (step % 4 == 0) & (step // 4 % 2 == n % 2):
                        for j in gl.static_range(4):
                            _prefetch(a, own, step + 4 + j, step + 4 + j < steps)
            else:
                load_box(a, ragged_at(row, loaded_end, step * DEPTH), full, ring[0].index(stage))
            if step == steps // 2:  # away from the tile's start, which has waits of its own
                tile = _next_tile(tile, table, total, tickets)
            turn += 1
        number += 1
    post(mailbox, number, ())


@gluon.jit
def slice_k(
    ring: gl.tuple,
    mailbox: gl.tuple,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    work: gl.tuple,
    FORM: gl.constexpr,
) -> None:
    """A group's rows of `a`, transposed, times its rows of `b`."""
    tickets, width, table, bounds, groups, height = work[:6]
    row_tiles, column_tiles = (height + ROWS - 1) // ROWS, (width + COLUMNS - 1) // COLUMNS
    total, tile, number, turn = groups * row_tiles * column_tiles, gl.program_id(0), 0, 0
    while tile < total:
        group, m, n = slice_k_tile(tile, row_tiles, column_tiles)
        start, end = gl.load(bounds + group), gl.load(bounds + group + 1)
        steps = gl.maximum((end - start + DEPTH - 1) // DEPTH, 1)  # an empty group takes one step of zeros
        if len(work) > 6:  # ... unless it would only add them
            steps = gl.where(gl.load(work[6] + group) & (start == end), 0, steps)
        if FORM.gather:
            tokens = _read_tokens(a, start, end, DEPTH)
        if steps > 0:
            post(mailbox, number, (steps, group, m * ROWS, height, n * COLUMNS))
            number += 1
        else:
            tile = _next_tile(tile, table, total, tickets)
        for step in range(steps):
            row = start + step * DEPTH
            if FORM.gather:  # in flight while this step waits for its stage
                next_tokens = _read_tokens(a, row + DEPTH, end, DEPTH)
            stage, full = acquire(ring, turn, 2 * DEPTH * (COLUMNS if FORM.gather else COLUMNS + ROWS))
            load_box(b, ragged_at(row, end, n * COLUMNS), full, ring[1].index(stage))
            if FORM.gather:
                _gather(a, tokens, m * ROWS, full, block(ring[0], stage, DEPTH, ROWS))
                tokens = next_tokens
            else:
                load_box(a, ragged_at(row, end, m * ROWS), full, ring[0].index(stage))
            if step == steps // 2:
                tile = _next_tile(tile, table, total, tickets)
            turn += 1
    post(mailbox, number, ())

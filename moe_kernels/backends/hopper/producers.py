"""The producers: they pick a program's tiles, announce them, and fill the ring.

The copy engine brings everything but gathered rows, which 128 threads copy 16 bytes at a time. A gathered
`a` comes as `(pointer, tokens, row pitch / 8, width / 8)`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from moe_kernels.backends.hopper.descriptors import load_box, ragged_at
from moe_kernels.backends.hopper.dialect import copy_async
from moe_kernels.backends.hopper.ring import COLUMNS, DEPTH, ROWS, acquire, block, post
from moe_kernels.backends.triton.scheduler import group_rows, slice_k_tile, slice_m_tile

_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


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
    starts: gl.tensor,
    column: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Start to copy from rows that start at `16 * starts` bytes. A negative start gives zeros."""
    pointer, _, _, width = a
    columns = gl.multiple_of(column, 64) + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, _COPY))
    # One instruction an address. Left to itself the compiler takes five, and the producer then sets the pace.
    operands = [starts[:, None], (pointer + columns).to(gl.int64)[None, :]]
    sources = gl.inline_asm_elementwise("mad.wide.s32 $0, $1, 16, $2;", "=l,r,l", operands, gl.int64, True, 1)
    sources = gl.max_contiguous(gl.multiple_of(sources.to(pointer.dtype), [16, 16]), [1, 8])
    copy_async(buffer, sources, starts[:, None] > gl.where(columns < 8 * width, -1, 2**31 - 1)[None, :])
    async_copy.mbarrier_arrive(arrived, increment_count=False)


@gluon.jit
def slice_m(
    ring: gl.tuple,
    mailbox: gl.tuple,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    tickets: gl.tensor,
    width: gl.tensor,
    work: gl.tuple,
    FORM: gl.constexpr,
) -> None:
    """Rows of `a` times a matrix of the stack `b`."""
    table, groups, depth = work
    PARTS: gl.constexpr = 2 if FORM.paired else 1
    column_tiles = (width + COLUMNS - 1) // COLUMNS
    total, tile, number, turn = gl.load(table) * column_tiles, gl.program_id(0), 0, 0
    while tile < total:
        group, row, end, n = slice_m_tile(table, tile, column_tiles)
        left = n * (COLUMNS // PARTS)
        # The rows past the last group take one step of zeros.
        steps = gl.where(group < groups, (depth + DEPTH - 1) // DEPTH, 1)
        post(mailbox, number, (steps, group, row, end, left))
        end = gl.where(group < groups, end, row)
        if FORM.gather:
            starts = _read_tokens(a, row, end, ROWS) * a[2]
        for step in range(steps):
            stage, full = acquire(ring, turn, 2 * DEPTH * (COLUMNS if FORM.gather else COLUMNS + ROWS))
            for part in gl.static_range(PARTS):
                column = left + part * (width // 2)
                at = (group, column, step * DEPTH) if FORM.b_transposed else (group, step * DEPTH, column)
                load_box(b, at, full, block(ring[1], PARTS * stage + part, COLUMNS // PARTS, DEPTH))
            if FORM.gather:
                _gather(a, starts, step * DEPTH, full, ring[0].index(stage))
            else:
                load_box(a, ragged_at(row, end, step * DEPTH), full, ring[0].index(stage))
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
    tickets: gl.tensor,
    width: gl.tensor,
    work: gl.tuple,
    FORM: gl.constexpr,
) -> None:
    """A group's rows of `a`, transposed, times its rows of `b`."""
    table, groups, height = work[:3]
    row_tiles, column_tiles = (height + ROWS - 1) // ROWS, (width + COLUMNS - 1) // COLUMNS
    total, tile, number, turn = groups * row_tiles * column_tiles, gl.program_id(0), 0, 0
    while tile < total:
        group, m, n = slice_k_tile(tile, row_tiles, column_tiles)
        start, end = group_rows(table, group)
        steps = gl.maximum((end - start + DEPTH - 1) // DEPTH, 1)  # an empty group takes one step of zeros
        if len(work) > 3:  # ... unless it would only add them
            steps = gl.where(gl.load(work[3] + group) & (start == end), 0, steps)
        if FORM.gather:
            tokens = _read_tokens(a, start, end, DEPTH)
        if steps > 0:
            post(mailbox, number, (steps, group, m * ROWS, height, n * COLUMNS))
            number += 1
        else:
            tile = _next_tile(tile, table, total, tickets)
        for step in range(steps):
            row = start + step * DEPTH
            if FORM.gather:  # the next step's tokens are in flight while this one waits for its stage
                next_tokens = _read_tokens(a, row + DEPTH, end, DEPTH)
            stage, full = acquire(ring, turn, 2 * DEPTH * (COLUMNS if FORM.gather else COLUMNS + ROWS))
            load_box(b, ragged_at(row, end, n * COLUMNS), full, ring[1].index(stage))
            if FORM.gather:
                _gather(a, tokens * a[2], m * ROWS, full, block(ring[0], stage, DEPTH, ROWS))
                tokens = next_tokens
            else:
                load_box(a, ragged_at(row, end, m * ROWS), full, ring[0].index(stage))
            if step == steps // 2:
                tile = _next_tile(tile, table, total, tickets)
            turn += 1
    post(mailbox, number, ())

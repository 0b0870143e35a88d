"""The producers: they pick a program's tiles, announce them, and fill the ring.

`work` is the table, the `Tickets`, the number of groups, the result's width, the third size (slice-M's depth,
slice-K's height), and the epilogue's own arguments.

Beside busy tensor cores an instruction takes about five cycles, and a step only 1,024. So a producer does
little in a step, and finds its next tile before the current one ends.
"""

from enum import IntEnum

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from moe_kernels.backends.hopper import gathering
from moe_kernels.backends.hopper.descriptors import load_box, ragged_at
from moe_kernels.backends.hopper.gathering import LEG
from moe_kernels.backends.hopper.ring import COLUMNS, DEPTH, MESSAGE, ROWS, acquire, block, post
from moe_kernels.backends.triton.gemm.scheduler import group_rows, slice_k_tile, slice_m_tile


class Tickets(IntEnum):
    """How a program gets its next tile: by a fixed stride, or first come, first served."""

    NONE = 0
    EARLY = 1  # within the current tile, where the full ring hides the wait
    # At its end, so that tiles which share an operand start together and L2 merges their reads. That pays for
    # long tiles whose operands come from L2. Those that come from memory keep the tiles in step anyway.
    LATE = 2


_NONE, _LATE = gl.constexpr(int(Tickets.NONE)), gl.constexpr(int(Tickets.LATE))


@gluon.jit
def _next_tile(tile: gl.tensor, count: gl.tensor, work: gl.tuple) -> gl.tensor:
    """The tile after this one."""
    table, tickets = work[:2]
    if tickets != _NONE:
        tile = gl.atomic_add(table + 1, 1, sem="relaxed")
        gl.store(table + 1, 0, tile == count - 1)  # each tile draws one ticket; the last resets the counter
    return tile + gl.num_programs(0)


@gluon.jit
def _find_slice_m(tile: gl.tensor, count: gl.tensor, work: gl.tuple, FORM: gl.constexpr) -> gl.tuple:
    """Tile number -> the message for `post`."""
    table, _, groups, width, depth, _ = work
    message = (gl.to_tensor(0),) * MESSAGE
    if tile < count:
        group, row, end, n = slice_m_tile(table, tile, gl.cdiv(width, COLUMNS))
        steps = gl.where(group < groups, gl.cdiv(depth, DEPTH), 1)  # one step of zeros past the last group
        message = steps, group, row, end, n * (COLUMNS // 2 if FORM.paired else COLUMNS)
    return message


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
    table, tickets, groups, width = work[:4]
    PARTS: gl.constexpr = 2 if FORM.paired else 1
    count, tile, number, turn = gl.load(table) * gl.cdiv(width, COLUMNS), gl.program_id(0), 0, 0
    coming = _find_slice_m(tile, count, work, FORM)
    post(mailbox, number, coming)
    while coming[0] > 0:
        steps, group, row, end, left = coming
        end = gl.where(group < groups, end, row)
        if FORM.gather:
            starts = gathering.tile_starts(a, row, end)
        draw_at = gl.where(tickets == _LATE, steps - 1, steps // 2)
        number += 1
        for step in range(steps):
            stage, full = acquire(ring, turn, FORM.gather)
            for part in gl.static_range(PARTS):
                column = left + part * (width // 2)
                at = (group, column, step * DEPTH) if FORM.b_transposed else (group, step * DEPTH, column)
                load_box(b, at, full, block(ring[1], PARTS * stage + part, COLUMNS // PARTS, DEPTH))
            if FORM.gather:
                gathering.copy_rows(a, starts, step * DEPTH, full, (ring[0].index(stage),))
            else:
                load_box(a, ragged_at(row, end, step * DEPTH), full, ring[0].index(stage))
            if step == draw_at:
                tile = _next_tile(tile, count, work)
            if step == (draw_at + steps) // 2:
                coming = _find_slice_m(tile, count, work, FORM)
                post(mailbox, number, coming)
            turn += 1


@gluon.jit
def _skip_idle(tile: gl.tensor, count: gl.tensor, work: gl.tuple) -> gl.tensor:
    """Stride past the tiles that would only add zeros, 32 at a time: in a slice of the rows, most would."""
    table, _, groups, _, _, adding = work
    lane, skipped = gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 32
    while skipped == 32:
        tiles = tile + lane * gl.num_programs(0)
        group = gl.minimum(tiles // (count // groups), groups - 1)
        start, end = group_rows(table, group)
        skipped = gl.min(gl.where((tiles < count) & (start == end) & gl.load(adding[0] + group), 32, lane), 0)
        tile += skipped * gl.num_programs(0)
    return tile


@gluon.jit
def _find_slice_k(tile: gl.tensor, count: gl.tensor, work: gl.tuple) -> gl.tuple:
    """Tile number -> itself or the next that has work, the message for `post`, and the group's rows."""
    table, _, _, width, height, adding = work
    if len(adding) > 0:
        tile = _skip_idle(tile, count, work)
    steps, group, m, n, start, end = (gl.to_tensor(0),) * 6
    if tile < count:
        group, m, n = slice_k_tile(tile, gl.cdiv(height, ROWS), gl.cdiv(width, COLUMNS))
        start, end = group_rows(table, group)
        steps = gl.maximum(gl.cdiv(end - start, DEPTH), 1)  # an empty group takes one step of zeros
    return tile, (steps, group, m * ROWS, height, n * COLUMNS), (start, end)


@gluon.jit
def slice_k(
    ring: gl.tuple,
    mailbox: gl.tuple,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    work: gl.tuple,
    FORM: gl.constexpr,
) -> None:
    """A group's rows of `a`, transposed, times its rows of `b`. The steps go in legs, read one ahead."""
    _, tickets, groups, width, height, _ = work
    count, number, turn = groups * gl.cdiv(height, ROWS) * gl.cdiv(width, COLUMNS), 0, 0
    tile, coming, ahead = _find_slice_k(gl.program_id(0), count, work)
    post(mailbox, number, coming)
    tokens = gathering.leg_tokens(a, ahead[0], ahead[1]) if FORM.gather else 0
    while coming[0] > 0:
        steps, top, left, start, end = coming[0], coming[2], coming[4], ahead[0], ahead[1]
        legs = gl.cdiv(steps, LEG) + (tickets == _LATE)  # a late ticket gets a leg without steps
        draw_at = gl.where(tickets == _LATE, legs - 1, gl.maximum(legs - 2, 0))
        number += 1
        for leg in range(legs):
            first, ahead = start + leg * LEG * DEPTH, (start + (leg + 1) * LEG * DEPTH, end)
            if leg == draw_at:
                tile = _next_tile(tile, count, work)
            if leg == legs - 1:
                tile, coming, ahead = _find_slice_k(tile, count, work)
                post(mailbox, number, coming)
            if FORM.gather:
                starts = gathering.starts_of(a, tokens)
                tokens = gathering.leg_tokens(a, ahead[0], ahead[1])
            for step in range(gl.minimum(steps - leg * LEG, LEG)):
                if FORM.gather:
                    step_starts = gathering.of_step(starts, step)
                stage, full = acquire(ring, turn, FORM.gather)
                load_box(b, ragged_at(first + step * DEPTH, end, left), full, ring[1].index(stage))
                if FORM.gather:
                    halves = block(ring[0], 2 * stage, 64, 64), block(ring[0], 2 * stage + 1, 64, 64)
                    gathering.copy_rows(a, step_starts, top, full, halves)
                else:
                    load_box(a, ragged_at(first + step * DEPTH, end, top), full, ring[0].index(stage))
                turn += 1

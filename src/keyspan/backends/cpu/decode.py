"""The forward pass for a few queries. Keys lie along the lanes, and a line is one query.

The query heads of a group are folded into the lines, so that each key and value is read once for
all of them. A long cache is cut into parts, and the last thread to finish one merges them.
"""

from keyspan.backends.cpu.blocks import Block, Tile, extent, first_block, next_block, tile_of
from keyspan.backends.cpu.functions import exp
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.job import Record, per_row, rows_of
from keyspan.backends.cpu.key_dots import FEW_LINES, key_dots
from keyspan.backends.cpu.matmul import MARK, matmul
from keyspan.backends.cpu.matrix import (
    LINE,
    Matrix,
    all_finite,
    clear,
    floats,
    pack,
    padded,
    part,
    stage,
    unstage,
)
from keyspan.backends.cpu.prefetch import forget, wish
from keyspan.backends.cpu.room import Room, rows_in, take_room
from keyspan.backends.cpu.scores import (
    LOWEST,
    NEGATIVE_INFINITY,
    Area,
    adjust,
    dots,
    hide,
    hide_by_bias,
    inverse_total,
)
from keyspan.backends.cpu.simd import (
    VECTOR,
    first_lane,
    fma,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    read_float,
    read_int,
    splat,
    store,
    take_ticket,
    write_float,
    write_int,
)
from keyspan.backends.cpu.tiles import values_of
from keyspan.backends.jit import inner

# A part's state has a row for each line: its peak and its total, each in all lanes, then its sums.
_PEAK, _TOTAL, _SUMS = 0, VECTOR, 2 * VECTOR
_COUNTER = 64  # bytes before the states of a task's parts, to count those that are done


def state_row(v_dim: int) -> int:
    return _SUMS + (v_dim + LANES - 1) // LANES * VECTOR


def task_bytes(lines: int, v_dim: int, parts: int) -> int:
    return _COUNTER + parts * lines * state_row(v_dim)


_state_row = inner(state_row)


@inner
def _words_by_line(job: Record, room: Room, block: Block) -> None:
    """Put in `room.words` which keys of a block each line sees."""
    for row in range(job.q_len):
        word = (-2 << block.keys - 1) ^ -1
        if block.words:
            word = 0
            for j in range(block.keys):
                word |= (read_int(block.words + j * block.step) >> row & 1) << j
        for head in range(job.folded):
            write_int(room.words + 8 * (head * job.q_len + row), word)


@inner
def _fold_into_softmax(room: Room, area: Area, state: Matrix) -> None:
    for line in range(area.lines):
        scores, own = room.scores + line * LINE, state.at + line * state.row
        old = peak = load(own + _PEAK)
        for v in range(area.vectors):
            peak = maximum(load(scores + v * VECTOR), peak)
        peak, added = lane_maximum(peak), splat(0.0)
        for v in range(area.vectors):
            weight = exp(load(scores + v * VECTOR) - peak)
            store(scores + v * VECTOR, weight)
            added = added + weight
        rescale = exp(old - peak)
        store(own + _PEAK, peak)
        store(own + _TOTAL, fma(load(own + _TOTAL), rescale, lane_sum(added)))
        write_float(room.rescale + 4 * line, first_lane(rescale))


@inner
def _read_bias(job: Record, room: Room, tile: Tile, block: Block) -> None:
    for head in range(job.folded):
        bias = part(rows_of(job.bias, tile.batch, tile.head + head, 0), 0, block.key)
        stage(floats(room.bias + head * job.q_len * LINE, LINE), bias, job.q_len, block.keys, 1.0)


@inner
def _wish_for(job: Record, room: Room, tile: Tile, block: Block) -> None:
    forget(room.wishes)
    wish(room.wishes, rows_of(job.v, tile.batch, tile.kv_head, block.key), block.keys, job.v_dim)
    wish(room.wishes, rows_of(job.k, tile.batch, tile.kv_head, block.key), block.keys, job.dim)


@inner
def _attend_block(job: Record, room: Room, tile: Tile, block: Block, state: Matrix) -> None:
    lines, partial = job.folded * job.q_len, block.words != 0
    area, scores = Area(lines, 0, padded(block.keys) // LANES), floats(room.scores, LINE)
    _words_by_line(job, room, block)
    if job.bias.at:
        _read_bias(job, room, tile, block)
        some, every = hide_by_bias(room, area, room.words, 8)
        if not some:
            return
        partial = not every
    keys = rows_of(job.k, tile.batch, tile.kv_head, block.key)
    if lines <= FEW_LINES:
        key_dots(job, room, keys, block.keys, lines)
    else:
        pack(
            room.query_lanes,
            keys,
            block.keys,
            job.dim,
            1.0,
            rows_in(room, room.via, 0),
            room.wishes,
        )
        queries, key_lanes = rows_in(room, room.queries, 0), floats(room.query_lanes, LINE)
        dots(job, room, scores, queries, key_lanes, lines, block.keys, job.dim)
    adjust(job, room, area)
    if partial or block.keys % LANES:
        hide(room.scores, area, room.words, 8, NEGATIVE_INFINITY)
    _fold_into_softmax(room, area, state)
    values = values_of(job, room, tile, block, 0)
    marked = partial and not all_finite(values, block.keys, job.v_dim)
    if marked:
        hide(room.scores, area, room.words, 8, MARK)
    sums = floats(state.at + _SUMS, state.row)
    matmul(sums, scores, values, lines, job.v_dim, block.keys, room.rescale, marked, room.wishes)


@inner
def _attend_part(job: Record, room: Room, tile: Tile, index: int, state: Matrix) -> None:
    """The blocks that start in part `index` of the keys that the tile sees."""
    lines, queries = job.folded * job.q_len, floats(room.queries, room.row)
    clear(state, lines, state.row // 4)
    for line in range(lines):
        store(part(state, line, 0).at + _PEAK, splat(LOWEST))
    for head in range(job.folded):
        rows = rows_of(job.q, tile.batch, tile.head + head, 0)
        stage(part(queries, head * job.q_len, 0), rows, job.q_len, job.dim, job.scale)
    first, last = extent(tile)
    start = first + (last - first) * index // job.parts
    end = first + (last - first) * (index + 1) // job.parts
    block = first_block(job, tile)
    while block.keys and block.key < end:
        following = next_block(job, tile, block)
        if block.key >= start:
            _wish_for(job, room, tile, following)
            _attend_block(job, room, tile, block, state)
        block = following


@inner
def _finish(job: Record, room: Room, tile: Tile, states: Matrix) -> None:
    """Merge the parts' states into the first, in order, and write the result."""
    lines = job.folded * job.q_len
    for line in range(lines):
        own = states.at + line * states.row
        for index in range(1, job.parts):
            other = own + index * lines * states.row
            peak = maximum(load(own + _PEAK), load(other + _PEAK))
            old, new = exp(load(own + _PEAK) - peak), exp(load(other + _PEAK) - peak)
            store(own + _PEAK, peak)
            for at in range(_TOTAL, states.row, VECTOR):
                store(own + at, fma(load(own + at), old, load(other + at) * new))
        head, row = tile.head + line // job.q_len, line % job.q_len
        inverse = inverse_total(job, head, load(own + _PEAK), load(own + _TOTAL))
        store(room.inverse, inverse)
        unstage(
            rows_of(job.out, tile.batch, head, row),
            floats(own + _SUMS, 0),
            1,
            job.v_dim,
            room.inverse,
        )
        offset = per_row(job, tile.batch, head, row)
        write_float(job.peak + offset, read_float(own + _PEAK))
        write_float(job.total + offset, read_float(own + _TOTAL))


def decode_kernel(job: Record) -> None:
    room, ticket = take_room(job), take_ticket(job.counters)
    lines, folds, row = job.folded * job.q_len, job.heads // job.folded, _state_row(job.v_dim)
    while ticket < job.batch * folds * job.parts:
        task, index = divmod(ticket, job.parts)
        tile = tile_of(job, task // folds, task % folds * job.folded, 0)
        done = (
            job.partials + task * (_COUNTER + job.parts * lines * row)
            if job.parts > 1
            else room.spare
        )
        states = floats(done + _COUNTER, row)
        _attend_part(job, room, tile, index, part(states, index * lines, 0))
        if job.parts == 1 or take_ticket(done) == job.parts - 1:
            _finish(job, room, tile, states)
        ticket = take_ticket(job.counters)

"""The backward pass. It computes each block's weights again from the saved peaks and totals.

A task owns some queries' gradients and some keys' gradients, and visits each block that adds to
either. With enough heads a task is a whole head. With few, heads are cut into parts, and a block
between two parts is visited by both. Every sum keeps its order, so the bits do not depend on that.
"""

from typing import NamedTuple

from keyspan.backends.cpu.blocks import Block, Tile, extent, first_block, next_block, tile_of
from keyspan.backends.cpu.codegen import shared
from keyspan.backends.cpu.formats import FLOAT32, read_some, write_some
from keyspan.backends.cpu.forward import new_keys
from keyspan.backends.cpu.functions import exp
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.job import Record, per_row, rows_of
from keyspan.backends.cpu.matmul import (
    ADD,
    MARK,
    MARKS_IN_A,
    MARKS_IN_B,
    OVERWRITE,
    UNMARKED,
    matmul,
)
from keyspan.backends.cpu.matrix import (
    LINE,
    MATRIX,
    Matrix,
    all_finite,
    fill,
    floats,
    holds_vectors,
    pack,
    part,
    readable,
    stage,
    transpose,
    transposed,
    unpack,
    unstage,
    vectors_in,
)
from keyspan.backends.cpu.prefetch import forget, wish
from keyspan.backends.cpu.room import ROOM, Room, take_room
from keyspan.backends.cpu.scores import (
    AREA,
    ZERO,
    Area,
    area_of,
    draw_dropout,
    hide,
    lanes_of,
    multiply,
    score,
    with_bias,
)
from keyspan.backends.cpu.simd import VECTOR, fma, i64, load, read_int, splat, store, take_ticket
from keyspan.jit import inner
from keyspan.plan.layout import TILE


class Owned(NamedTuple):
    """The gradients that a task owns. The matrices are float32 sums, and start at key 0."""

    row: int
    row_end: int
    key: int
    key_end: int
    d_k: Matrix
    d_v: Matrix


@shared(ROOM, AREA)
def differentiate_softmax(room: Room, area: Area) -> None:
    """Turn scores into weights, and the gradients of the weights into those of the scores."""
    for lane in range(4 * area.lane, 4 * area.lane + area.vectors * VECTOR, VECTOR):
        peak, inverse = load(room.peak + lane), load(room.inverse + lane)
        delta, d_total = load(room.delta + lane), load(room.d_total + lane)
        scores, slopes = room.scores + lane, room.slopes + lane
        for at in range(0, area.lines * LINE, LINE):
            e = exp(load(scores + at) - peak)
            store(scores + at, e * inverse)
            store(slopes + at, e * fma(load(slopes + at) - delta, inverse, d_total))


@shared(MATRIX, MATRIX, i64, i64)
def add_rows(target: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """`target += source`. Where the target's rows are one, they are summed first."""
    together = rows if target.row == 0 else 1
    for r in range(0, rows, together):
        for c in range(0, columns, LANES):
            at, total = part(target, r, c).at, splat(0.0)
            for i in range(r, r + together):
                total = total + load(part(source, i, c).at)
            write_some(FLOAT32, at, read_some(FLOAT32, at, 4, columns - c) + total, columns - c)


@inner
def _read_tile(job: Record, room: Room, tile: Tile) -> None:
    """Bring in what a tile's blocks need of its rows."""
    batch, head, _, row, rows = tile[:5]
    queries, upstream = floats(room.queries, room.row), floats(room.upstream, room.row)
    stage(queries, rows_of(job.q, batch, head, row), rows, job.dim, job.scale)
    stage(upstream, rows_of(job.d_out, batch, head, row), rows, job.v_dim, 1.0)
    transpose(floats(room.query_lanes, LINE), queries, rows, job.dim, 1.0)
    transpose(floats(room.upstream_lanes, LINE), upstream, rows, job.v_dim, 1.0)
    result, via = floats(room.result_lanes, LINE), floats(room.via, room.row)
    pack(result, rows_of(job.out, batch, head, row), rows, job.v_dim, 1.0, via)
    for lane in range(0, 4 * rows, VECTOR):
        delta = splat(0.0)
        for at in range(lane, job.v_dim * LINE, LINE):
            delta = fma(load(room.result_lanes + at), load(room.upstream_lanes + at), delta)
        store(room.delta + lane, delta)
    fill(result, job.dim, TILE, 0.0)
    offset = per_row(job, batch, head, row)
    stage(floats(room.peak, 0), floats(job.peak + offset, 0), 1, rows, 1.0)
    stage(floats(room.inverse, 0), floats(job.inverse + offset, 0), 1, rows, 1.0)
    if job.d_total:
        stage(floats(room.d_total, 0), floats(job.d_total + offset, 0), 1, rows, 1.0)


@inner
def _weights_and_slopes(job: Record, room: Room, tile: Tile, keys: Matrix, block: Block) -> None:
    """Leave in `room.scores` the weights after dropout, and in `room.slopes` the scores' gradients."""
    area, values = area_of(block), rows_of(job.v, tile.batch, tile.kv_head, block.key)
    values = readable(values, block.keys, job.v_dim, floats(room.values, room.row))
    score(job, room, keys, block)
    slopes, upstream = lanes_of(room.slopes, block), lanes_of(room.upstream_lanes, block)
    matmul(
        slopes,
        values,
        upstream,
        block.keys,
        block.vectors,
        job.v_dim,
        OVERWRITE,
        UNMARKED,
        room.wishes,
    )
    if job.dropout_threshold >= 0:
        draw_dropout(job, room, tile, block)
        multiply(room.slopes, room.keep, area)
    differentiate_softmax(room, area)
    if job.dropout_threshold >= 0:
        multiply(room.scores, room.keep, area)


@inner
def _visit(job: Record, room: Room, tile: Tile, block: Block, owned: Owned, finite: bool) -> None:
    """Add a block to the gradients that are owned. `finite` speaks for the tile's rows."""
    area, wishes, lane = area_of(block), room.wishes, block.lane
    keys = rows_of(job.k, tile.batch, tile.kv_head, block.key)
    keys = readable(keys, block.keys, job.dim, floats(room.keys, room.row))
    _weights_and_slopes(job, room, tile, keys, block)
    key = max(block.key, owned.key)
    count, rows = (
        min(block.key + block.keys, owned.key_end) - key,
        min(block.vectors * LANES, tile.rows - lane),
    )
    weights = part(floats(room.scores, LINE), key - block.key, lane)
    slopes = part(floats(room.slopes, LINE), key - block.key, lane)
    if job.d_bias.at and count > 0:
        if block.words:
            hide(room.slopes, area, block.words, block.step, ZERO)
        via = floats(room.via, room.row)
        transpose(via, slopes, count, rows, 1.0)
        add_rows(
            part(rows_of(job.d_bias, tile.batch, tile.head, tile.row + lane), 0, key),
            via,
            rows,
            count,
        )
    if job.softcap:
        multiply(room.slopes, room.bends, area)
    careful = block.words != 0 and not (finite and all_finite(keys, block.keys, job.dim))
    if block.words:
        hide(room.scores, area, block.words, block.step, MARK if careful else ZERO)
        hide(room.slopes, area, block.words, block.step, MARK if careful else ZERO)
    if count > 0:
        marks = MARKS_IN_A if careful else UNMARKED
        upstream, queries = (
            floats(room.upstream + lane * room.row, room.row),
            floats(room.queries + lane * room.row, room.row),
        )
        matmul(
            part(owned.d_v, key, 0),
            weights,
            upstream,
            count,
            vectors_in(job.v_dim),
            rows,
            ADD,
            marks,
            wishes,
        )
        matmul(
            part(owned.d_k, key, 0),
            slopes,
            queries,
            count,
            vectors_in(job.dim),
            rows,
            ADD,
            marks,
            wishes,
        )
    if owned.row <= tile.row < owned.row_end:
        d_q, marks = lanes_of(room.result_lanes, block), MARKS_IN_B if careful else UNMARKED
        matmul(
            d_q,
            transposed(keys),
            lanes_of(room.slopes, block),
            job.dim,
            block.vectors,
            block.keys,
            ADD,
            marks,
            wishes,
        )


@inner
def _differentiate_tile(job: Record, room: Room, tile: Tile, owned: Owned) -> None:
    mine, rows = owned.row <= tile.row < owned.row_end, tile.rows
    d_q, block = rows_of(job.d_q, tile.batch, tile.head, tile.row), first_block(job, tile)
    if block.keys == 0:
        fill(d_q, rows * mine, job.dim, 0.0)
        return
    _read_tile(job, room, tile)
    finite = all_finite(floats(room.queries, room.row), rows, job.dim)
    finite &= all_finite(floats(room.upstream, room.row), rows, job.v_dim)
    while block.keys:
        following = next_block(job, tile, block)
        if mine or (block.key < owned.key_end and owned.key < block.key + block.keys):
            if job.bias.at:
                block = with_bias(job, room, tile, block)
            if block.keys:
                _visit(job, room, tile, block, owned, finite)
        block = following
    if mine:
        unpack(
            d_q,
            floats(room.result_lanes, LINE),
            rows,
            job.dim,
            job.scale,
            floats(room.via, room.row),
        )
        delta = floats(job.delta + per_row(job, tile.batch, tile.head, tile.row), 0)
        unstage(delta, floats(room.delta, 0), 1, rows)


@inner
def _wish_for(job: Record, room: Room, tile: Tile, following: Tile) -> None:
    batch, head, kv_head, row, rows = following[:5]
    key, keys = new_keys(tile, following)
    forget(room.wishes)
    wish(room.wishes, rows_of(job.d_v, batch, kv_head, key), keys, job.v_dim)
    wish(room.wishes, rows_of(job.d_k, batch, kv_head, key), keys, job.dim)
    wish(room.wishes, rows_of(job.v, batch, kv_head, key), keys, job.v_dim)
    wish(room.wishes, rows_of(job.k, batch, kv_head, key), keys, job.dim)
    if following.stretch != following.stop:
        wish(room.wishes, rows_of(job.out, batch, head, row), rows, job.v_dim)
        wish(room.wishes, rows_of(job.d_out, batch, head, row), rows, job.v_dim)
        wish(room.wishes, rows_of(job.q, batch, head, row), rows, job.dim)
    wish(room.wishes, rows_of(job.d_q, tile.batch, tile.head, tile.row), tile.rows, job.dim)


@inner
def _sums(gradient: Matrix, columns: int, spare: int, key: int) -> Matrix:
    """Where to sum a gradient: in itself if it can be, else with `key` at `spare`."""
    row = vectors_in(columns) * VECTOR
    return gradient if holds_vectors(gradient, columns) else floats(spare - key * row, row)


@inner
def _clear(job: Record, owned: Owned, key: int, end: int) -> None:
    fill(part(owned.d_k, key, 0), end - key, vectors_in(job.dim) * LANES, 0.0)
    fill(part(owned.d_v, key, 0), end - key, vectors_in(job.v_dim) * LANES, 0.0)


@inner
def _differentiate_part(
    job: Record, room: Room, batch: int, kv_head: int, index: int, after: Tile
) -> None:
    """Part `index` of the gradients of one head of keys and of its query heads."""
    tiles, group = job.tiles_per_head, job.heads // job.kv_heads
    row, row_end = tiles * index // job.parts * TILE, tiles * (index + 1) // job.parts * TILE
    key, end = job.kv_len * index // job.parts, job.kv_len * (index + 1) // job.parts
    d_k, d_v = rows_of(job.d_k, batch, kv_head, 0), rows_of(job.d_v, batch, kv_head, 0)
    k_sums = _sums(d_k, job.dim, room.spare, key)
    v_sums = _sums(
        d_v, job.v_dim, room.spare + (end - key) * k_sums.row * (k_sums.at != d_k.at), key
    )
    owned, cleared = Owned(row, row_end, key, end, k_sums, v_sums), key
    tile = tile_of(job, batch, kv_head * group, 0)
    for step in range(1, group * tiles + 1):
        following = after
        if step < group * tiles:
            following = tile_of(job, batch, kv_head * group + step // tiles, step % tiles)
        first, last = extent(tile)
        if row <= tile.row < row_end or (first < end and key < last):
            _wish_for(job, room, tile, following)
            _clear(job, owned, cleared, min(last, end))  # just in time, while they are in the cache
            cleared = max(cleared, min(last, end))
            _differentiate_tile(job, room, tile, owned)
        tile = following
    _clear(job, owned, cleared, end)
    if k_sums.at != d_k.at:
        unstage(part(d_k, key, 0), part(k_sums, key, 0), end - key, job.dim)
    if v_sums.at != d_v.at:
        unstage(part(d_v, key, 0), part(v_sums, key, 0), end - key, job.v_dim)


@inner
def _start_of(job: Record, task: int) -> tuple[int, int]:
    """A task's first sequence and first head of keys."""
    place, kv_head = divmod(task // job.parts, job.kv_heads // job.head_span)
    return (read_int(job.order + 8 * place) if job.order else place), kv_head


def backward_kernel(job: Record) -> None:
    """Take tasks until none is left. One that shares a bias's gradient spans all who share it."""
    room, task = take_room(job), take_ticket(job.counters)
    tasks = job.batch // job.batch_span * (job.kv_heads // job.head_span) * job.parts
    fill(floats(room.d_total, 0), 1, TILE, 0.0)
    while task < tasks:
        # Knowing the next task lets its memory be fetched; near the end that would unbalance.
        early = task + 4 * job.threads < tasks
        upcoming = take_ticket(job.counters) if early else task
        batch, kv_head = _start_of(job, min(upcoming, tasks - 1))
        after = tile_of(job, batch, kv_head * (job.heads // job.kv_heads), 0)
        batch, kv_head = _start_of(job, task)
        for step in range(job.batch_span * job.head_span):
            place, head = divmod(step, job.head_span)
            _differentiate_part(job, room, batch + place, kv_head + head, task % job.parts, after)
        task = upcoming if early else take_ticket(job.counters)

"""The backward pass. It computes each block's weights again from the saved peaks and totals.

A task owns some queries' gradients and some keys' gradients, and visits each block that adds to
either. With enough heads a task is a whole head. With few, heads are cut into parts, and a block
between two parts is visited by both. Every sum keeps its order, so the bits do not depend on that.
"""

from typing import NamedTuple

from keyspan.backends.cpu.blocks import Block, Tile, extent, first_block, next_block, tile_of
from keyspan.backends.cpu.codegen import shared
from keyspan.backends.cpu.delta import delta_from_keys, delta_from_output, needs_keys
from keyspan.backends.cpu.formats import FLOAT32, read_some, write_some
from keyspan.backends.cpu.functions import TOGETHER, exp_together
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.job import Record, per_row, rows_of
from keyspan.backends.cpu.matmul import (
    ADD,
    MARK,
    matmul,
)
from keyspan.backends.cpu.matrix import (
    LINE,
    MATRIX,
    Matrix,
    clear,
    floats,
    holds_vectors,
    pack,
    padded,
    part,
    stage,
    unstage,
)
from keyspan.backends.cpu.pairs import pair_lines
from keyspan.backends.cpu.prefetch import forget, wish
from keyspan.backends.cpu.room import ROOM, Room, rows_in, take_room
from keyspan.backends.cpu.scores import (
    AREA,
    ZERO,
    Area,
    area_of,
    hide,
    lanes_of,
    multiply,
    round_up,
    with_bias,
)
from keyspan.backends.cpu.simd import (
    VECTOR,
    fma,
    i64,
    load,
    read_int,
    splat,
    store,
    take_ticket,
)
from keyspan.backends.cpu.tiles import (
    accumulate,
    keys_of,
    pack_queries,
    score_and_slope,
    wish_for_keys,
    write_result,
)
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE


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
        round_up(scores, area.lines)
        for top in range(0, area.lines * LINE, TOGETHER * LINE):
            powers = exp_together(scores + top, LINE, peak)
            for line in range(TOGETHER):
                e, at = powers[line], top + line * LINE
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
def _read_tile(job: Record, room: Room, tile: Tile) -> bool:
    """Bring in what a tile's blocks need of its rows. Are the queries and the upstream finite?"""
    batch, head, _, row, rows = tile[:5]
    queries, upstream, via = (
        rows_in(room, room.queries, 0),
        rows_in(room, room.upstream, 0),
        rows_in(room, room.via, 0),
    )
    finite = stage(upstream, rows_of(job.d_out, batch, head, row), rows, job.v_dim, 1.0)
    pack(room.upstream_lanes, upstream, rows, padded(job.v_dim), 1.0, via, 0)
    if not needs_keys(job, tile):
        delta_from_output(job, room, tile)
    finite &= stage(queries, rows_of(job.q, batch, head, row), rows, job.dim, job.scale)
    if job.paired:
        pair_lines(room.upstream_lanes, rows, job.v_dim)
        pack_queries(job, room, tile)
    else:
        pack(room.query_lanes, queries, rows, padded(job.dim), 1.0, via, 0)
    offset = per_row(job, batch, head, row)
    stage(floats(room.peak, 0), floats(job.peak + offset, 0), 1, rows, 1.0)
    stage(floats(room.inverse, 0), floats(job.inverse + offset, 0), 1, rows, 1.0)
    if job.d_total:
        stage(floats(room.d_total, 0), floats(job.d_total + offset, 0), 1, rows, 1.0)
    if needs_keys(job, tile):
        delta_from_keys(job, room, tile)
    return finite


@inner
def _add_to_bias(job: Record, room: Room, tile: Tile, block: Block, key: int, keys: int) -> None:
    if block.words:
        hide(room.slopes, area_of(block), block.words, block.step, ZERO)
    slopes = part(lanes_of(room.slopes, block), key - block.key, 0)
    pack(room.bias, slopes, keys, padded(block.rows), 1.0, slopes, 0)
    d_bias = rows_of(job.d_bias, tile.batch, tile.head, tile.row + block.lane)
    add_rows(part(d_bias, 0, key), floats(room.bias, LINE), block.rows, keys)


@inner
def _add_to_keys(
    job: Record, room: Room, block: Block, owned: Owned, key: int, keys: int, marked: bool
) -> None:
    weights = part(lanes_of(room.scores, block), key - block.key, 0)
    slopes = part(lanes_of(room.slopes, block), key - block.key, 0)
    upstream, queries = (
        rows_in(room, room.upstream, block.lane),
        rows_in(room, room.queries, block.lane),
    )
    d_k, d_v = part(owned.d_k, key, 0), part(owned.d_v, key, 0)
    matmul(d_v, weights, upstream, keys, job.v_dim, block.rows, ADD, marked, room.wishes)
    matmul(d_k, slopes, queries, keys, job.dim, block.rows, ADD, marked, room.wishes)


@inner
def _visit(job: Record, room: Room, tile: Tile, block: Block, owned: Owned, careful: bool) -> None:
    """Add a block to the gradients that are owned."""
    area, marked = area_of(block), careful and block.words != 0
    keys = keys_of(job, room, tile, block, job.paired)
    score_and_slope(job, room, tile, keys, block)
    differentiate_softmax(room, area)
    if job.dropout_threshold >= 0:
        multiply(room.scores, room.keep, area)
    key = max(block.key, owned.key)
    count = min(block.key + block.keys, owned.key_end) - key
    if job.d_bias.at and count > 0:
        _add_to_bias(job, room, tile, block, key, count)
    if job.softcap:
        multiply(room.slopes, room.bends, area)
    if block.words:
        hide(room.scores, area, block.words, block.step, MARK if marked else ZERO)
        hide(room.slopes, area, block.words, block.step, MARK if marked else ZERO)
    if count > 0:
        _add_to_keys(job, room, block, owned, key, count, marked)
    if owned.row <= tile.row < owned.row_end:
        keys = keys_of(job, room, tile, block, 0) if job.paired else keys
        accumulate(room, room.slopes, keys, job.dim, block, ADD, marked)


@inner
def _differentiate_tile(job: Record, room: Room, tile: Tile, owned: Owned) -> None:
    mine, d_q = (
        owned.row <= tile.row < owned.row_end,
        rows_of(job.d_q, tile.batch, tile.head, tile.row),
    )
    careful = tile.stretch != tile.stop and not _read_tile(job, room, tile)
    while True:
        block, room.ready = first_block(job, tile), 0
        while block.keys:
            following = next_block(job, tile, block)
            if mine or (block.key < owned.key_end and owned.key < block.key + block.keys):
                if job.bias.at:
                    block = with_bias(job, room, tile, block)
                if block.keys:
                    _visit(job, room, tile, block, owned, careful)
            block = following
        if not mine or write_result(room, d_q, tile.rows, job.dim, room.rescale) or careful:
            break
        # A hidden key may have spoiled the queries' gradient, and only that.
        owned, careful = Owned(owned.row, owned.row_end, 0, 0, owned.d_k, owned.d_v), True
    if mine:
        delta = floats(job.delta + per_row(job, tile.batch, tile.head, tile.row), 0)
        unstage(delta, floats(room.delta, 0), 1, tile.rows, 0)


@inner
def _wish_for(job: Record, room: Room, tile: Tile, following: Tile) -> None:
    batch, head, _, row, rows = following[:5]
    forget(room.wishes)
    wish_for_keys(job, room, job.d_k, job.d_v, tile, following)
    wish_for_keys(job, room, job.k, job.v, tile, following)
    if following.stretch != following.stop:
        wish(room.wishes, rows_of(job.out, batch, head, row), rows, job.v_dim)
        wish(room.wishes, rows_of(job.d_out, batch, head, row), rows, job.v_dim)
        wish(room.wishes, rows_of(job.q, batch, head, row), rows, job.dim)
    wish(room.wishes, rows_of(job.d_q, tile.batch, tile.head, tile.row), tile.rows, job.dim)


@inner
def _sums(gradient: Matrix, columns: int, spare: int, key: int) -> Matrix:
    """Where to sum a gradient: in itself if it can be, else with `key` at `spare`."""
    row = 4 * padded(columns)
    return gradient if holds_vectors(gradient, columns) else floats(spare - key * row, row)


@inner
def _start_sums(job: Record, owned: Owned, key: int, end: int) -> None:
    clear(part(owned.d_k, key, 0), end - key, padded(job.dim))
    clear(part(owned.d_v, key, 0), end - key, padded(job.v_dim))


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
            _start_sums(
                job, owned, cleared, min(last, end)
            )  # just in time, while they are in the cache
            cleared = max(cleared, min(last, end))
            _differentiate_tile(job, room, tile, owned)
        tile = following
    _start_sums(job, owned, cleared, end)
    if k_sums.at != d_k.at:
        unstage(part(d_k, key, 0), part(k_sums, key, 0), end - key, job.dim, 0)
    if v_sums.at != d_v.at:
        unstage(part(d_v, key, 0), part(v_sums, key, 0), end - key, job.v_dim, 0)


@inner
def _start_of(job: Record, task: int) -> tuple[int, int]:
    """A task's first sequence and first head of keys."""
    place, kv_head = divmod(task // job.parts, job.kv_heads // job.head_span)
    return (read_int(job.order + 8 * place) if job.order else place), kv_head


def backward_kernel(job: Record) -> None:
    """Take tasks until none is left. One that shares a bias's gradient spans all who share it."""
    room, task = take_room(job), take_ticket(job.counters)
    tasks = job.batch // job.batch_span * (job.kv_heads // job.head_span) * job.parts
    for lane in range(0, LINE, VECTOR):
        store(room.d_total + lane, splat(0.0))
        store(room.rescale + lane, splat(job.scale))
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

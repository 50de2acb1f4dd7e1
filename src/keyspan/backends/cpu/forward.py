"""The forward pass. A tile's queries lie along the lanes, so its softmax reduces no vector."""

from keyspan.backends.cpu.blocks import (
    Block,
    Tile,
    extent,
    first_block,
    head_work,
    next_block,
    tile_of,
)
from keyspan.backends.cpu.codegen import shared
from keyspan.backends.cpu.functions import exp
from keyspan.backends.cpu.job import Record, per_row, rows_of
from keyspan.backends.cpu.matmul import MARK, MARKS_IN_B, UNMARKED, matmul
from keyspan.backends.cpu.matrix import (
    LINE,
    Matrix,
    all_finite,
    fill,
    floats,
    pack,
    readable,
    transposed,
    unpack,
    unstage,
)
from keyspan.backends.cpu.prefetch import forget, wish
from keyspan.backends.cpu.room import KEYS, ROOM, Room, take_room
from keyspan.backends.cpu.scores import (
    AREA,
    LOWEST,
    NEGATIVE_INFINITY,
    Area,
    area_of,
    draw_dropout,
    hide,
    inverse_total,
    lanes_of,
    multiply,
    score,
    with_bias,
)
from keyspan.backends.cpu.simd import VECTOR, fma, load, maximum, splat, store, take_ticket
from keyspan.jit import inner
from keyspan.plan.layout import TILE

_SHARES = 24  # of the work, for each thread: enough that none waits long for the last


@shared(ROOM, AREA)
def fold_into_softmax(room: Room, area: Area) -> None:
    """Turn scores into weights against each row's new peak, and note how the old sums shrink."""
    last = area.lines - 1
    for lane in range(4 * area.lane, 4 * area.lane + area.vectors * VECTOR, VECTOR):
        scores = room.scores + lane
        old = a = b = c = d = load(room.peak + lane)
        for j in range(0, area.lines, 4):
            a = maximum(load(scores + j * LINE), a)
            b = maximum(load(scores + min(j + 1, last) * LINE), b)
            c = maximum(load(scores + min(j + 2, last) * LINE), c)
            d = maximum(load(scores + min(j + 3, last) * LINE), d)
        peak, added = maximum(maximum(a, b), maximum(c, d)), splat(0.0)
        for j in range(area.lines):
            weight = exp(load(scores + j * LINE) - peak)
            store(scores + j * LINE, weight)
            added = added + weight
        rescale = exp(old - peak)
        store(room.peak + lane, peak)
        store(room.rescale + lane, rescale)
        store(room.total + lane, fma(load(room.total + lane), rescale, added))


@inner
def _accumulate(job: Record, room: Room, values: Matrix, block: Block) -> None:
    marks = UNMARKED
    if block.words and not all_finite(values, block.keys, job.v_dim):
        hide(room.scores, area_of(block), block.words, block.step, MARK)
        marks = MARKS_IN_B
    result, weights = lanes_of(room.result_lanes, block), lanes_of(room.scores, block)
    keep = room.rescale + 4 * block.lane
    matmul(
        result,
        transposed(values),
        weights,
        job.v_dim,
        block.vectors,
        block.keys,
        keep,
        marks,
        room.wishes,
    )


@inner
def _attend_block(job: Record, room: Room, tile: Tile, block: Block) -> None:
    keys, values = (
        rows_of(job.k, tile.batch, tile.kv_head, block.key),
        rows_of(job.v, tile.batch, tile.kv_head, block.key),
    )
    score(job, room, readable(keys, block.keys, job.dim, floats(room.keys, room.row)), block)
    if block.words:
        hide(room.scores, area_of(block), block.words, block.step, NEGATIVE_INFINITY)
    fold_into_softmax(room, area_of(block))
    if job.dropout_threshold >= 0:
        draw_dropout(job, room, tile, block)
        multiply(room.scores, room.keep, area_of(block))
    _accumulate(
        job, room, readable(values, block.keys, job.v_dim, floats(room.values, room.row)), block
    )


@inner
def _finish(job: Record, room: Room, tile: Tile) -> None:
    for lane in range(0, 4 * tile.rows, VECTOR):
        inverse = inverse_total(job, tile.head, load(room.peak + lane), load(room.total + lane))
        for at in range(room.result_lanes + lane, room.result_lanes + job.v_dim * LINE, LINE):
            store(at, load(at) * inverse)
    out, result = rows_of(job.out, tile.batch, tile.head, tile.row), floats(room.result_lanes, LINE)
    unpack(out, result, tile.rows, job.v_dim, 1.0, floats(room.via, room.row))


@inner
def _attend_tile(job: Record, room: Room, tile: Tile) -> None:
    peak, total = floats(room.peak, LINE), floats(room.total, LINE)
    fill(peak, 1, TILE, LOWEST)
    fill(total, 1, TILE, 0.0)
    block = first_block(job, tile)
    if block.keys == 0:
        fill(rows_of(job.out, tile.batch, tile.head, tile.row), tile.rows, job.v_dim, 0.0)
    else:
        queries, via = rows_of(job.q, tile.batch, tile.head, tile.row), floats(room.via, room.row)
        pack(floats(room.query_lanes, LINE), queries, tile.rows, job.dim, job.scale, via)
        fill(floats(room.result_lanes, LINE), job.v_dim, TILE, 0.0)
        while block.keys:
            following = next_block(job, tile, block)
            if job.bias.at:
                block = with_bias(job, room, tile, block)
            if block.keys:
                _attend_block(job, room, tile, block)
            block = following
        _finish(job, room, tile)
    rows = per_row(job, tile.batch, tile.head, tile.row)
    unstage(floats(job.peak + rows, 0), peak, 1, tile.rows)
    unstage(floats(job.total + rows, 0), total, 1, tile.rows)


@inner
def new_keys(tile: Tile, following: Tile) -> tuple[int, int]:
    """The first few keys that the following tile sees beyond this one's, and how many."""
    start, end = extent(following)
    if following.batch == tile.batch and following.kv_head == tile.kv_head:
        start = max(start, extent(tile)[1])
    return start, min(end - start, 4 * KEYS)


@inner
def _wish_for(job: Record, room: Room, tile: Tile, following: Tile) -> None:
    batch, head, kv_head, row, rows = following[:5]
    key, keys = new_keys(tile, following)
    forget(room.wishes)
    wish(room.wishes, rows_of(job.v, batch, kv_head, key), keys, job.v_dim)
    wish(room.wishes, rows_of(job.k, batch, kv_head, key), keys, job.dim)
    if following.stretch != following.stop:
        wish(room.wishes, rows_of(job.q, batch, head, row), rows, job.dim)
    wish(room.wishes, rows_of(job.out, tile.batch, tile.head, tile.row), tile.rows, job.v_dim)


def forward_kernel(job: Record) -> None:
    """Lay all tiles end to end by their work, and take equal shares of that line.

    Each tile is held back until the next is known, so that its memory can be fetched meanwhile.
    """
    room, work = take_room(job), 0
    for index in range(job.batch * job.heads):
        work += head_work(job, index // job.heads, index % job.heads)
    share, held, holding = work // (job.threads * _SHARES) + 1, tile_of(job, 0, 0, 0), False
    work = end = 0
    for index in range(job.batch * job.heads):
        batch, head = index // job.heads, index % job.heads
        if work + head_work(job, batch, head) <= end - share:
            work += head_work(job, batch, head)
            continue
        for place in range(job.tiles_per_head):
            tile = tile_of(job, batch, head, place)
            while work >= end:
                end = (take_ticket(job.counters) + 1) * share
            if work >= end - share:
                if holding:
                    _wish_for(job, room, held, tile)
                    _attend_tile(job, room, held)
                held, holding = tile, True
            work += tile.work
    if holding:
        _attend_tile(job, room, held)

"""The forward pass. A tile's queries lie along the lanes, so its softmax reduces no vector."""

from keyspan.backends.cpu.blocks import (
    Block,
    Tile,
    first_block,
    head_work,
    next_block,
    tile_of,
)
from keyspan.backends.cpu.codegen import shared
from keyspan.backends.cpu.functions import TOGETHER, exp, exp_together
from keyspan.backends.cpu.job import Record, per_row, rows_of
from keyspan.backends.cpu.matmul import MARK
from keyspan.backends.cpu.matrix import (
    LINE,
    all_finite,
    floats,
    unstage,
)
from keyspan.backends.cpu.prefetch import forget, wish
from keyspan.backends.cpu.room import ROOM, Room, take_room
from keyspan.backends.cpu.scores import (
    AREA,
    LOWEST,
    NEGATIVE_INFINITY,
    Area,
    area_of,
    draw_dropout,
    hide,
    inverse_total,
    multiply,
    round_up,
    with_bias,
)
from keyspan.backends.cpu.simd import VECTOR, fma, load, maximum, splat, store, take_ticket
from keyspan.backends.cpu.tiles import (
    accumulate,
    keys_of,
    pack_queries,
    score,
    values_of,
    wish_for_keys,
    write_result,
)
from keyspan.backends.jit import inner

_SHARES = 24  # of the work, for each thread: enough that none waits long for the last


@shared(ROOM, AREA)
def fold_into_softmax(room: Room, area: Area) -> None:
    """Turn scores into weights against each row's new peak, and note how the old sums shrink."""
    end = area.lines * LINE
    for lane in range(4 * area.lane, 4 * area.lane + area.vectors * VECTOR, VECTOR):
        scores = room.scores + lane
        round_up(scores, area.lines)
        old = a = b = c = d = load(room.peak + lane)
        for at in range(scores, scores + end, 4 * LINE):
            a, b = maximum(load(at), a), maximum(load(at + LINE), b)
            c, d = maximum(load(at + 2 * LINE), c), maximum(load(at + 3 * LINE), d)
        peak, added = maximum(maximum(a, b), maximum(c, d)), splat(0.0)
        for at in range(scores, scores + end, TOGETHER * LINE):
            weights = exp_together(at, LINE, peak)
            for line in range(TOGETHER):
                store(at + line * LINE, weights[line])
            for line in range(0, TOGETHER, 2):
                added = added + (weights[line] + weights[line + 1])
        rescale = exp(old - peak)
        store(room.peak + lane, peak)
        store(room.rescale + lane, rescale)
        store(room.total + lane, fma(load(room.total + lane), rescale, added))


@inner
def _attend_block(job: Record, room: Room, tile: Tile, block: Block, careful: bool) -> None:
    area = area_of(block)
    score(job, room, keys_of(job, room, tile, block, job.paired), block)
    if block.words:
        hide(room.scores, area, block.words, block.step, NEGATIVE_INFINITY)
    fold_into_softmax(room, area)
    if job.dropout_threshold >= 0:
        draw_dropout(job, room, tile, block)
        multiply(room.scores, room.keep, area)
    values = values_of(job, room, tile, block, 0)
    marked = careful and block.words != 0 and not all_finite(values, block.keys, job.v_dim)
    if marked:
        hide(room.scores, area, block.words, block.step, MARK)
    accumulate(room, room.scores, values, job.v_dim, block, room.rescale + 4 * block.lane, marked)


@inner
def _attend_blocks(job: Record, room: Room, tile: Tile, careful: bool) -> bool:
    """Write a tile's output, and return whether it is finite."""
    block, room.ready = first_block(job, tile), 0
    for lane in range(0, LINE, VECTOR):
        store(room.peak + lane, splat(LOWEST))
        store(room.total + lane, splat(0.0))
    while block.keys:
        following = next_block(job, tile, block)
        if job.bias.at:
            block = with_bias(job, room, tile, block)
        if block.keys:
            _attend_block(job, room, tile, block, careful)
        block = following
    for lane in range(0, 4 * room.ready, VECTOR):
        inverse = inverse_total(job, tile.head, load(room.peak + lane), load(room.total + lane))
        store(room.inverse + lane, inverse)
    return write_result(
        room, rows_of(job.out, tile.batch, tile.head, tile.row), tile.rows, job.v_dim, room.inverse
    )


@inner
def _attend_tile(job: Record, room: Room, tile: Tile) -> None:
    if tile.stretch != tile.stop:
        pack_queries(job, room, tile)
    for careful in (False, True):  # clean input pays for no care
        if _attend_blocks(job, room, tile, careful):
            break
    offset = per_row(job, tile.batch, tile.head, tile.row)
    unstage(floats(job.peak + offset, 0), floats(room.peak, 0), 1, tile.rows, 0)
    unstage(floats(job.total + offset, 0), floats(room.total, 0), 1, tile.rows, 0)


@inner
def _wish_for(job: Record, room: Room, tile: Tile, following: Tile) -> None:
    forget(room.wishes)
    wish_for_keys(job, room, job.k, job.v, tile, following)
    if following.stretch != following.stop:
        queries = rows_of(job.q, following.batch, following.head, following.row)
        wish(room.wishes, queries, following.rows, job.dim)
    wish(room.wishes, rows_of(job.out, tile.batch, tile.head, tile.row), tile.rows, job.v_dim)


@inner
def _share_start(index: int, shares: int, work: int) -> int:
    """Shares get shorter, so that the threads end together."""
    left = max(shares - index, 0) / shares
    return work - int(work * left * left)


def forward_kernel(job: Record) -> None:
    """Lay all tiles end to end by their work, and take shares of that line.

    Each tile is held back until the next is known, so that its memory can be fetched meanwhile.
    """
    room, work = take_room(job), 0
    for index in range(job.batch * job.heads):
        work += head_work(job, index // job.heads, index % job.heads)
    shares, held, holding = job.threads * _SHARES, tile_of(job, 0, 0, 0), False
    whole = work
    work = start = end = 0
    for index in range(job.batch * job.heads):
        batch, head = index // job.heads, index % job.heads
        if work + head_work(job, batch, head) <= start:
            work += head_work(job, batch, head)
            continue
        for place in range(job.tiles_per_head):
            tile = tile_of(job, batch, head, place)
            while work >= end:
                ticket = take_ticket(job.counters)
                start, end = (
                    _share_start(ticket, shares, whole),
                    _share_start(ticket + 1, shares, whole),
                )
            if work >= start:
                if holding:
                    _wish_for(job, room, held, tile)
                    _attend_tile(job, room, held)
                held, holding = tile, True
            work += tile.work
    if holding:
        _attend_tile(job, room, held)

"""Each row's `delta`, in either of the two forms that `contract` gives."""

from keyspan.backends.cpu.blocks import Block, Tile, first_block, next_block
from keyspan.backends.cpu.functions import exp
from keyspan.backends.cpu.job import GRAIN, Record, rows_of
from keyspan.backends.cpu.matrix import LINE, pack
from keyspan.backends.cpu.room import Room, rows_in
from keyspan.backends.cpu.scores import NEGATIVE_INFINITY, ZERO, area_of, hide, with_bias
from keyspan.backends.cpu.simd import VECTOR, fma, load, splat, store
from keyspan.backends.cpu.tiles import keys_of, score_and_slope
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE_WORK

_FEW_KEYS = 32  # that are computed for a row, on the mean over its tile


@inner
def needs_keys(job: Record, tile: Tile) -> bool:
    """Whether to sum over the keys, which takes two more products."""
    rows = (tile.rows + GRAIN - 1) & -GRAIN
    return job.unfused != 0 and tile.work - TILE_WORK <= _FEW_KEYS * rows


@inner
def delta_from_output(job: Record, room: Room, tile: Tile) -> None:
    """From the packed upstream. It overwrites `room.query_lanes`.

    Summed in the order of the products, it cancels exactly in a row that has one weight of 1.
    Products in pairs are one piece, and add the second term of each pair first.
    """
    out, dim = rows_of(job.out, tile.batch, tile.head, tile.row), job.v_dim + job.v_dim % 2
    pack(room.query_lanes, out, tile.rows, job.v_dim, 1.0, rows_in(room, room.via, 0), 0)
    size, swap = (dim, LINE) if job.paired else (job.piece, 0)
    for lane in range(0, 4 * tile.rows, VECTOR):
        delta = splat(0.0)
        for d in range(0, dim, size):
            piece = splat(0.0)
            for place in range(lane + d * LINE, min(d + size, dim) * LINE, LINE):
                at = place ^ swap
                piece = fma(load(room.query_lanes + at), load(room.upstream_lanes + at), piece)
            delta = delta + piece
        store(room.delta + lane, delta)


@inner
def _add_block(job: Record, room: Room, tile: Tile, block: Block) -> None:
    score_and_slope(job, room, tile, keys_of(job, room, tile, block, job.paired), block)
    if block.words:
        hide(room.scores, area_of(block), block.words, block.step, NEGATIVE_INFINITY)
        hide(room.slopes, area_of(block), block.words, block.step, ZERO)
    for lane in range(4 * block.lane, 4 * (block.lane + block.rows), VECTOR):
        peak, inverse, delta = load(room.peak + lane), load(room.inverse + lane), splat(0.0)
        for at in range(lane, block.keys * LINE, LINE):
            delta = fma(exp(load(room.scores + at) - peak), load(room.slopes + at), delta)
        store(room.delta + lane, fma(delta, inverse, load(room.delta + lane)))


@inner
def delta_from_keys(job: Record, room: Room, tile: Tile) -> None:
    """Once all else of the tile has been read."""
    for lane in range(0, LINE, VECTOR):
        store(room.delta + lane, splat(0.0))
    block = first_block(job, tile)
    while block.keys:
        following = next_block(job, tile, block)
        if job.bias.at:
            block = with_bias(job, room, tile, block)
        if block.keys:
            _add_block(job, room, tile, block)
        block = following

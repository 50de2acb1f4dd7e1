"""The steps that several passes over a tile share."""

from keyspan.backends.cpu.blocks import Block, Tile, extent
from keyspan.backends.cpu.job import Record, rows_of
from keyspan.backends.cpu.matmul import OVERWRITE, matmul
from keyspan.backends.cpu.matrix import (
    Matrix,
    clear,
    pack,
    padded,
    part,
    readable,
    transposed,
    unstage,
)
from keyspan.backends.cpu.pairs import pair_dots, pair_lines
from keyspan.backends.cpu.prefetch import wish
from keyspan.backends.cpu.room import KEYS, Room, rows_in
from keyspan.backends.cpu.scores import (
    adjust,
    area_of,
    dots,
    draw_dropout,
    lanes_of,
    multiply,
    scale,
)
from keyspan.backends.jit import inner


@inner
def keys_of(job: Record, room: Room, tile: Tile, block: Block, paired: int) -> Matrix:
    """A block's keys: as they are for products in pairs, else as float32."""
    keys = rows_of(job.k, tile.batch, tile.kv_head, block.key)
    return keys if paired else readable(keys, block.keys, job.dim, rows_in(room, room.keys, 0))


@inner
def values_of(job: Record, room: Room, tile: Tile, block: Block, paired: int) -> Matrix:
    values = rows_of(job.v, tile.batch, tile.kv_head, block.key)
    via = rows_in(room, room.values, 0)
    return values if paired else readable(values, block.keys, job.v_dim, via)


@inner
def pack_queries(job: Record, room: Room, tile: Tile) -> None:
    """Scaled, they would no longer be bfloat16s, so pairs leave that to `score`."""
    queries, via = rows_of(job.q, tile.batch, tile.head, tile.row), rows_in(room, room.via, 0)
    pack(room.query_lanes, queries, tile.rows, job.dim, 1.0 if job.paired else job.scale, via, 0)
    if job.paired:
        pair_lines(room.query_lanes, tile.rows, job.dim)


@inner
def block_dots(
    job: Record, room: Room, target: int, rows: Matrix, lanes: int, block: Block, dim: int
) -> None:
    """The dot products of `rows`, one for each key of a block, with the tile's packed `lanes`."""
    c, b = lanes_of(target, block), lanes_of(lanes, block)
    if job.paired:
        pair_dots(c, rows, b, block.keys, block.rows, dim, rows_in(room, room.via, 0), room.wishes)
    else:
        dots(job, room, c, rows, b, block.keys, block.rows, dim)


@inner
def score(job: Record, room: Room, keys: Matrix, block: Block) -> None:
    """A block's scores, hidden ones included, from the packed queries."""
    block_dots(job, room, room.scores, keys, room.query_lanes, block, job.dim)
    if job.paired:
        scale(room.scores, job.scale, area_of(block))
    adjust(job, room, area_of(block))


@inner
def score_and_slope(job: Record, room: Room, tile: Tile, keys: Matrix, block: Block) -> None:
    """A block's scores, and in `room.slopes` the gradients of its weights before dropout."""
    values = values_of(job, room, tile, block, job.paired)
    score(job, room, keys, block)
    block_dots(job, room, room.slopes, values, room.upstream_lanes, block, job.v_dim)
    if job.dropout_threshold >= 0:
        draw_dropout(job, room, tile, block)
        multiply(room.slopes, room.keep, area_of(block))


@inner
def make_ready(room: Room, rows: int, columns: int) -> None:
    """`room.ready` rows of `room.result` hold sums. Start the others up to `rows` at zero."""
    if rows > room.ready:
        clear(rows_in(room, room.result, room.ready), rows - room.ready, padded(columns))
        room.ready = rows


@inner
def accumulate(
    room: Room, weights: int, rows: Matrix, columns: int, block: Block, keep: int, marked: bool
) -> None:
    """Add a block's weighted `rows`, one for each of its keys, to `room.result`."""
    end = block.lane + block.rows
    if block.lane >= room.ready:
        make_ready(room, block.lane, columns)
        room.ready, keep = end, OVERWRITE
    make_ready(room, end, columns)
    result, factors = rows_in(room, room.result, block.lane), transposed(lanes_of(weights, block))
    matmul(result, factors, rows, block.rows, columns, block.keys, keep, marked, room.wishes)


@inner
def write_result(room: Room, target: Matrix, rows: int, columns: int, factors: int) -> bool:
    """Write `room.result`, times a factor for each row, and return whether it is finite."""
    if room.ready < rows:
        clear(part(target, room.ready, 0), rows - room.ready, columns)
    return unstage(target, rows_in(room, room.result, 0), room.ready, columns, factors)


@inner
def wish_for_keys(
    job: Record, room: Room, k: Record, v: Record, tile: Tile, following: Tile
) -> None:
    """Ask for the first few rows of `k` and `v` that the following tile needs and this does not."""
    key, end = extent(following)
    if following.batch == tile.batch and following.kv_head == tile.kv_head:
        key = max(key, extent(tile)[1])
    keys = min(end - key, 4 * KEYS)
    wish(room.wishes, rows_of(v, following.batch, following.kv_head, key), keys, job.v_dim)
    wish(room.wishes, rows_of(k, following.batch, following.kv_head, key), keys, job.dim)

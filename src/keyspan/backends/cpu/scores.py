"""Passes over a block of scores in scratch: the cap, the bias, hiding and dropout.

A pass covers `lines` lines, and in each of them `vectors` vectors from `lane` on. Each feature has
its own pass, so that a call pays only for those that it uses.
"""

import math
from typing import NamedTuple

from numba import types

from keyspan.backends import dropout
from keyspan.backends.cpu.blocks import BLOCK_TYPE, TILE_TYPE, Block, Tile
from keyspan.backends.cpu.codegen import shared
from keyspan.backends.cpu.functions import TOGETHER, exp, keep_factors, row_hashes, tanh
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.job import JOB, Record, rows_of
from keyspan.backends.cpu.matmul import ADD, OVERWRITE, matmul
from keyspan.backends.cpu.matrix import LINE, Matrix, floats, pack, part
from keyspan.backends.cpu.room import ROOM, Room, rows_in
from keyspan.backends.cpu.simd import (
    VECTOR,
    Vector,
    choose,
    differs,
    f32,
    i64,
    load,
    maximum,
    read_float,
    read_int,
    splat,
    splat_bits,
    store,
    write_int,
)
from keyspan.backends.jit import inner

LOWEST = -3.4028234663852886e38  # float32's lowest finite number
NEGATIVE_INFINITY, ZERO = 0xFF80_0000, 0  # as bits

_mix = inner(dropout.mix)
_LOW_BITS = dropout.LOW_BITS


class Area(NamedTuple):
    lines: int
    lane: int
    vectors: int


AREA = types.NamedUniTuple(i64, 3, Area)


@inner
def area_of(block: Block) -> Area:
    return Area(block.keys, block.lane, (block.rows + LANES - 1) // LANES)


@inner
def lanes_of(at: int, block: Block) -> Matrix:
    """A block's own lanes of an area of lines."""
    return floats(at + 4 * block.lane, LINE)


@shared(i64, AREA, i64, i64, i64)
def hide(scores: int, area: Area, words: int, step: int, bits: int) -> None:
    """Write the float with these `bits` where a line's word has no bit."""
    value, common = splat_bits(bits), -1
    for line in range(area.lines):
        common &= read_int(words + line * step)
    for lane in range(area.lane, area.lane + area.vectors * LANES, LANES):
        if ~common >> lane & (1 << LANES) - 1:
            for line in range(area.lines):
                at = scores + line * LINE + 4 * lane
                store(at, choose(read_int(words + line * step) >> lane, load(at), value))


@shared(i64, i64, AREA, f32)
def cap(scores: int, bends: int, area: Area, softcap: float) -> None:
    """Apply the softcap, and keep its derivative in `bends`."""
    limit, one = splat(softcap), splat(1.0)
    for line in range(area.lines):
        for v in range(area.vectors):
            at = line * LINE + 4 * area.lane + v * VECTOR
            ratio = tanh(load(scores + at) / limit)
            store(scores + at, ratio * limit)
            store(bends + at, (one - ratio) * (one + ratio))


@shared(i64, i64, AREA)
def add(target: int, terms: int, area: Area) -> None:
    for line in range(area.lines):
        for v in range(area.vectors):
            at = line * LINE + 4 * area.lane + v * VECTOR
            store(target + at, load(target + at) + load(terms + at))


@shared(i64, i64, AREA)
def multiply(target: int, factors: int, area: Area) -> None:
    for line in range(area.lines):
        for v in range(area.vectors):
            at = line * LINE + 4 * area.lane + v * VECTOR
            store(target + at, load(target + at) * load(factors + at))


@shared(i64, f32, AREA)
def scale(target: int, factor: float, area: Area) -> None:
    for lane in range(4 * area.lane, 4 * area.lane + area.vectors * VECTOR, VECTOR):
        for at in range(target + lane, target + lane + area.lines * LINE, LINE):
            store(at, load(at) * splat(factor))


@inner
def round_up(scores: int, lines: int) -> None:
    """Add hidden scores to a column of vectors, until `exp_together` can take it in whole steps."""
    for line in range(lines, (lines + TOGETHER - 1) & -TOGETHER):
        store(scores + line * LINE, splat(-math.inf))


@inner
def hide_by_bias(room: Room, area: Area, words: int, step: int) -> tuple[bool, bool]:
    """Put in `room.words` what both `words` and `room.bias` allow. Is any, and is all, visible?"""
    hidden, every = splat(-math.inf), (-2 << area.vectors * LANES - 1) ^ -1
    some, common = 0, every
    for line in range(area.lines):
        word, at = 0, room.bias + line * LINE + 4 * area.lane
        for v in range(area.vectors):
            word |= differs(load(at + v * VECTOR), hidden) << v * LANES
        if words:
            word &= read_int(words + line * step) >> area.lane
        write_int(room.words + 8 * line, word << area.lane)
        some, common = some | word, common & word
    return some != 0, common == every


@inner
def with_bias(job: Record, room: Room, tile: Tile, block: Block) -> Block:
    """Read a block's bias. The block returned hides its `-inf`, and has no keys if all is."""
    key, keys, lane, rows, words, step, stretch = block
    bias = part(rows_of(job.bias, tile.batch, tile.head, tile.row + lane), 0, key)
    pack(room.bias + 4 * lane, bias, rows, keys, 1.0, rows_in(room, room.via, 0), 0)
    some, every = hide_by_bias(room, area_of(block), words, step)
    return Block(key, keys * some, lane, rows, room.words * (not every), 8, stretch)


@inner
def adjust(job: Record, room: Room, area: Area) -> None:
    """Turn scaled dot products into scores."""
    if job.softcap:
        cap(room.scores, room.bends, area, job.softcap)
    if job.bias.at:
        add(room.scores, room.bias, area)


@inner
def dots(
    job: Record, room: Room, c: Matrix, a: Matrix, b: Matrix, rows: int, columns: int, dim: int
) -> None:
    """`c = a @ b`, summed over a head in pieces: one long sum would round more."""
    for d in range(0, dim, job.piece):
        keep, depth = ADD if d else OVERWRITE, min(job.piece, dim - d)
        matmul(c, part(a, 0, d), part(b, d, 0), rows, columns, depth, keep, False, room.wishes)


@shared(JOB, ROOM, TILE_TYPE, BLOCK_TYPE)
def draw_dropout(job: Record, room: Room, tile: Tile, block: Block) -> None:
    """Put dropout's factor for each weight of a block in `room.keep`."""
    head_hash = _mix((job.seed ^ (tile.batch * job.heads + tile.head)) & _LOW_BITS) ^ job.seed >> 32
    head_hash, kept, threshold = _mix(head_hash), splat(job.dropout_rescale), job.dropout_threshold
    key_hashes, keep = room.via, room.keep
    for j in range(block.keys):
        write_int(key_hashes + 8 * j, _mix(block.key + j + 1))
    for lane in range(block.lane, block.lane + block.rows, LANES):
        rows = row_hashes(head_hash, tile.row + lane)
        for j in range(block.keys):
            factors = keep_factors(rows, read_int(key_hashes + 8 * j), threshold, kept)
            store(keep + j * LINE + 4 * lane, factors)


@inner
def inverse_total(job: Record, head: int, peak: Vector, total: Vector) -> Vector:
    """One over the softmax's denominator, and 0 for a row that sees nothing."""
    zero, whole = splat(0.0), total
    if job.sinks:
        excess = splat(read_float(job.sinks + 4 * head)) - peak
        whole = total + exp(zero - maximum(splat(-88.0), zero - excess))
    return choose(differs(total, zero), splat(1.0) / whole, zero)

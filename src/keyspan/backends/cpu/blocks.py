"""Walking a plan: its tiles, and their stretches cut into blocks."""

from typing import NamedTuple

import numba

from keyspan.backends.cpu.codegen import record_reader
from keyspan.backends.cpu.job import Record
from keyspan.backends.cpu.room import KEYS
from keyspan.backends.cpu.simd import i64
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import FULL, STRETCH_FIELDS, TILE, TILE_FIELDS

_TILE_BYTES, _STRETCH_BYTES = TILE_FIELDS.itemsize, STRETCH_FIELDS.itemsize
_tile_at = record_reader(numba.from_dtype(TILE_FIELDS))
_stretch_at = record_reader(numba.from_dtype(STRETCH_FIELDS))


class Tile(NamedTuple):
    batch: int
    head: int
    kv_head: int
    row: int
    rows: int
    stretch: int  # the address of its first stretch
    stop: int  # and of the one after its last
    work: int


class Block(NamedTuple):
    key: int
    keys: int  # 0 after a tile's last block
    lane: int
    rows: int  # how many from `lane` on
    words: int  # their address, or 0 if all is visible
    step: int  # bytes from one key's word to the next
    stretch: int


TILE_TYPE, BLOCK_TYPE = (numba.types.NamedUniTuple(i64, len(t._fields), t) for t in (Tile, Block))


@inner
def tile_of(job: Record, batch: int, head: int, index: int) -> Tile:
    at = job.tiles + (batch * job.plan_batch + head * job.plan_head + index) * _TILE_BYTES
    this, following, row = _tile_at(at), _tile_at(at + _TILE_BYTES), index * TILE
    return Tile(
        batch,
        head,
        head * job.kv_heads // job.heads,
        row,
        min(TILE, job.q_len - row),
        job.stretches + this.stretch * _STRETCH_BYTES,
        job.stretches + following.stretch * _STRETCH_BYTES,
        following.work - this.work,
    )


@inner
def head_work(job: Record, batch: int, head: int) -> int:
    at = job.tiles + (batch * job.plan_batch + head * job.plan_head) * _TILE_BYTES
    return _tile_at(at + job.tiles_per_head * _TILE_BYTES).work - _tile_at(at).work


@inner
def extent(tile: Tile) -> tuple[int, int]:
    """The first key that a tile sees, and the one after its last."""
    if tile.stretch == tile.stop:
        return 0, 0
    last = _stretch_at(tile.stop - _STRETCH_BYTES)
    return _stretch_at(tile.stretch).key, last.key + last.keys


@inner
def _block_from(job: Record, tile: Tile, at: int, key: int) -> Block:
    if at < tile.stop and key >= _stretch_at(at).key + _stretch_at(at).keys:
        at += _STRETCH_BYTES
    if at == tile.stop:
        return Block(key, 0, 0, 0, 0, 0, at)
    stretch = _stretch_at(at)
    key = max(key, stretch.key)
    left = stretch.key + stretch.keys - key
    # A few keys left over would make a slow block, so the last two blocks share them.
    keys = left if left <= KEYS else KEYS if left >= KEYS + 16 else KEYS - 16
    words = job.words + 8 * (stretch.word + (key - stretch.key) * stretch.step)
    rows = min(stretch.rows, tile.rows - stretch.row)
    return Block(key, keys, stretch.row, rows, words * (stretch.word != FULL), 8 * stretch.step, at)


@inner
def first_block(job: Record, tile: Tile) -> Block:
    return _block_from(job, tile, tile.stretch, 0)


@inner
def next_block(job: Record, tile: Tile, block: Block) -> Block:
    return _block_from(job, tile, block.stretch, block.key + block.keys)

"""Walking a plan: finding a tile, and cutting its stretches into blocks.

Every kernel does so in this way:

    tile = tile_of(args, batch, head, index)
    block = first_block(args, tile)
    while block.keys:
        ...
        block = next_block(args, tile, block)
"""

from typing import Any, NamedTuple

import numba

from keyspan.backends.cpu.arguments import Arguments
from keyspan.backends.cpu.codegen import record_reader
from keyspan.backends.cpu.scratch import BLOCK_KEYS
from keyspan.backends.cpu.simd import INT_BYTES, int_at
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import FULL, STRETCH_FIELDS, TILE, TILE_FIELDS, stretch_index

GRAIN = 16  # a block's rows come in multiples of this, which every vector width divides
_LEAST_LAST_BLOCK = 16  # keys; fewer would make a slow block

_TILE_BYTES = TILE_FIELDS.itemsize
_STRETCH_BYTES = STRETCH_FIELDS.itemsize
_tile_at = record_reader(numba.from_dtype(TILE_FIELDS))
_stretch_at = record_reader(numba.from_dtype(STRETCH_FIELDS))


class Tile(NamedTuple):
    """Up to `TILE` consecutive queries of one head."""

    batch: int
    head: int
    kv_head: int
    query: int  # its first
    rows: int
    planned: int  # the address of its record in the plan
    plan_stretches: int  # the address of all the plan's stretches
    stretches: int  # how many it has
    work: int


class Block(NamedTuple):
    """Up to `BLOCK_KEYS` consecutive keys, and the rows of a tile that see some of them."""

    key: int  # its first
    keys: int  # 0 after a tile's last block
    lane: int  # its first row, counted within the tile
    rows: int
    bitmasks: int  # the address of the first key's row bitmask, or 0 if nothing is hidden
    bitmask_stride: int
    stretch: int  # which of the tile's stretches it is cut from


@inner
def _first_tile_of(args: Arguments, batch: int, head: int) -> int:
    """The address of a head's first tile in the plan."""
    return args.tiles + batch * args.tiles_batch_stride + head * args.tiles_head_stride


@inner
def tile_of(args: Arguments, batch: int, head: int, index: int) -> Tile:
    at = _first_tile_of(args, batch, head) + index * _TILE_BYTES
    planned = _tile_at(at)
    following = _tile_at(at + _TILE_BYTES)
    return Tile(
        batch=batch,
        head=head,
        kv_head=head * args.kv_heads // args.heads,
        query=index * TILE,
        rows=min(TILE, args.q_len - index * TILE),
        planned=at,
        plan_stretches=args.stretches,
        stretches=planned.stretches,
        work=following.work - planned.work,
    )


@inner
def head_work(args: Arguments, batch: int, head: int) -> int:
    """The work of all tiles of a head."""
    at = _first_tile_of(args, batch, head)
    return _tile_at(at + args.tiles_per_head * _TILE_BYTES).work - _tile_at(at).work


@inner
def sees_keys(tile: Tile) -> bool:
    return tile.stretches > 0


@inner
def _stretch_of(tile: Tile, number: int) -> Any:
    index = stretch_index(_tile_at(tile.planned), number)
    return _stretch_at(tile.plan_stretches + index * _STRETCH_BYTES)


@inner
def _stretch_end(tile: Tile, number: int) -> int:
    stretch = _stretch_of(tile, number)
    return stretch.key + stretch.keys


@inner
def key_range(tile: Tile) -> tuple[int, int]:
    """The first key that a tile sees, and the one after its last."""
    if not sees_keys(tile):
        return 0, 0
    return _stretch_of(tile, 0).key, _stretch_end(tile, tile.stretches - 1)


@inner
def _block_from(args: Arguments, tile: Tile, number: int, key: int) -> Block:
    """The first block from `key` on, which is in the tile's stretch `number` or in the next."""
    if number < tile.stretches and key >= _stretch_end(tile, number):
        number += 1
    if number == tile.stretches:
        return Block(key=key, keys=0, lane=0, rows=0, bitmasks=0, bitmask_stride=0, stretch=number)
    stretch = _stretch_of(tile, number)
    key = max(key, stretch.key)
    left = stretch.key + stretch.keys - key
    keys = min(left, BLOCK_KEYS)
    if 0 < left - keys < _LEAST_LAST_BLOCK:
        keys -= _LEAST_LAST_BLOCK
    bitmasks = 0
    if stretch.bitmask != FULL:
        bitmasks = int_at(args.bitmasks, stretch.bitmask + (key - stretch.key) * stretch.step)
    return Block(
        key=key,
        keys=keys,
        lane=stretch.row,
        rows=min(stretch.rows, tile.rows - stretch.row),
        bitmasks=bitmasks,
        bitmask_stride=INT_BYTES * stretch.step,
        stretch=number,
    )


@inner
def first_block(args: Arguments, tile: Tile) -> Block:
    return _block_from(args, tile, 0, 0)


@inner
def block_reaching(args: Arguments, tile: Tile, key: int) -> Block:
    """The first block that ends after `key`, found without walking through the earlier ones."""
    number = 0
    end = tile.stretches
    while number < end:
        middle = (number + end) // 2
        if _stretch_end(tile, middle) > key:
            end = middle
        else:
            number = middle + 1
    start = 0
    if number < tile.stretches:  # all but the last two blocks of a stretch are whole
        start = _stretch_of(tile, number).key
        start += max((key - start) // BLOCK_KEYS - 1, 0) * BLOCK_KEYS
    block = _block_from(args, tile, number, start)
    while block.keys and block.key + block.keys <= key:
        block = next_block(args, tile, block)
    return block


@inner
def next_block(args: Arguments, tile: Tile, block: Block) -> Block:
    return _block_from(args, tile, block.stretch, block.key + block.keys)

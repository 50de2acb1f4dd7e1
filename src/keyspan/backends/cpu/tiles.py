"""The matrix products of a tile and a block, as the forward and backward passes both need them.

Scores are computed transposed, as `K @ Qᵀ`. The keys are then read in place, only the tile's
queries are transposed, once, and a row's softmax stays within one lane.
"""

from keyspan.backends.cpu.arguments import Arguments, TensorRecord, rows_of
from keyspan.backends.cpu.blocks import Block, Tile, key_range
from keyspan.backends.cpu.matmul import ADD, OVERWRITE, bfloat16_matmul, matmul, pair_lines
from keyspan.backends.cpu.matrix import (
    Matrix,
    as_float32,
    copy_out,
    fill_with_zeros,
    submatrix,
    transpose_in,
    transposed,
)
from keyspan.backends.cpu.prefetch import push_prefetch
from keyspan.backends.cpu.scores import (
    block_lanes,
    block_region,
    modify_scores,
    narrowed,
    ranges_of,
    scale,
)
from keyspan.backends.cpu.scratch import BLOCK_KEYS, Scratch, rows_in
from keyspan.backends.cpu.sums import start_rows
from keyspan.backends.jit import inner

_PREFETCHED_KEYS = 4 * BLOCK_KEYS  # past these, the processor has noticed the stream by itself


@inner
def load_queries(args: Arguments, scratch: Scratch, tile: Tile) -> None:
    """Transpose a tile's queries into `scratch.q_lines`, times the scale.

    Scaled, they would no longer be bfloat16s, so for `bfloat16_dots` the scores are scaled instead.
    """
    queries = rows_of(args.q, tile.batch, tile.head, tile.query)
    factor = 1.0 if args.bfloat16_dots else args.scale
    staging = rows_in(scratch, scratch.staging, 0)
    transpose_in(scratch.q_lines, queries, tile.rows, args.dim, factor, staging, prefetches=0)
    if args.bfloat16_dots:
        pair_lines(scratch.q_lines, args.dim, tile.rows)


@inner
def float32_keys(args: Arguments, scratch: Scratch, tile: Tile, block: Block) -> Matrix:
    """A block's keys, in place or copied to `scratch.k_rows`."""
    keys = rows_of(args.k, tile.batch, tile.kv_head, block.key)
    return as_float32(keys, block.keys, args.dim, rows_in(scratch, scratch.k_rows, 0))


@inner
def float32_values(args: Arguments, scratch: Scratch, tile: Tile, block: Block) -> Matrix:
    """A block's values, in place or copied to `scratch.v_rows`."""
    values = rows_of(args.v, tile.batch, tile.kv_head, block.key)
    return as_float32(values, block.keys, args.v_dim, rows_in(scratch, scratch.v_rows, 0))


@inner
def keys_for_dots(args: Arguments, scratch: Scratch, tile: Tile, block: Block) -> Matrix:
    """A block's keys, in the dtype that `block_dots` takes."""
    if args.bfloat16_dots:
        return rows_of(args.k, tile.batch, tile.kv_head, block.key)
    return float32_keys(args, scratch, tile, block)


@inner
def dots(
    args: Arguments,
    scratch: Scratch,
    c: Matrix,
    a: Matrix,
    b: Matrix,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """`c = a @ b`, summed in pieces of `args.dot_depth` terms."""
    for start in range(0, depth, args.dot_depth):
        matmul(
            c,
            submatrix(a, 0, start),
            submatrix(b, start, 0),
            rows=rows,
            columns=columns,
            depth=min(args.dot_depth, depth - start),
            beta=ADD if start else OVERWRITE,
            nan_safe=False,
            prefetches=scratch.prefetches,
        )


@inner
def block_dots(
    args: Arguments,
    scratch: Scratch,
    block: Block,
    target: int,
    key_rows: Matrix,
    tile_lines: int,
    depth: int,
) -> None:
    """Write to the block `target` the dot products of a row for each key with a transposed tile."""
    c = block_lanes(target, block)
    b = block_lanes(tile_lines, block)
    if args.bfloat16_dots:
        staging = rows_in(scratch, scratch.staging, 0)
        bfloat16_matmul(c, key_rows, b, block.keys, block.rows, depth, staging, scratch.prefetches)
    else:
        dots(args, scratch, c, key_rows, b, block.keys, block.rows, depth)


@inner
def compute_scores(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, keys: Matrix
) -> Block:
    """Write a block's scores, hidden ones included, to `scratch.scores`.

    Return the block, less what the score function hides. It has no keys if that is all.
    """
    block_dots(args, scratch, block, scratch.scores, keys, scratch.q_lines, args.dim)
    if args.bfloat16_dots:
        scale(scratch.scores, args.scale, block_region(block))
    ranges = ranges_of(tile, block)
    if modify_scores(args, scratch, ranges, block.bitmasks, block.bitmask_stride):
        return narrowed(scratch, scratch.scores, block)
    return block


@inner
def accumulate(
    scratch: Scratch,
    block: Block,
    weights: int,
    key_rows: Matrix,
    columns: int,
    beta: int,
    nan_safe: bool,
) -> None:
    """`accumulator = beta * accumulator + weights @ key_rows`, in the block's rows."""
    end = block.lane + block.rows
    if block.lane >= scratch.started_rows:  # no row of the block has a sum yet
        start_rows(scratch, block.lane, columns)
        scratch.started_rows = end
        beta = OVERWRITE
    start_rows(scratch, end, columns)
    matmul(
        rows_in(scratch, scratch.accumulator, block.lane),
        transposed(block_lanes(weights, block)),
        key_rows,
        rows=block.rows,
        columns=columns,
        depth=block.keys,
        beta=beta,
        nan_safe=nan_safe,
        prefetches=scratch.prefetches,
    )


@inner
def write_accumulator(
    scratch: Scratch, target: Matrix, rows: int, columns: int, row_factors: int
) -> bool:
    """Write the accumulator, times a factor for each row. Return whether all is finite."""
    started = scratch.started_rows
    if started < rows:
        fill_with_zeros(submatrix(target, started, 0), rows - started, columns)
    return copy_out(target, rows_in(scratch, scratch.accumulator, 0), started, columns, row_factors)


@inner
def prefetch_keys(
    args: Arguments, scratch: Scratch, k: TensorRecord, v: TensorRecord, tile: Tile, upcoming: Tile
) -> None:
    """Ask for the first rows of `k` and `v` that the upcoming tile needs and this one does not."""
    key, end = key_range(upcoming)
    if upcoming.batch == tile.batch and upcoming.kv_head == tile.kv_head:
        _, read_until = key_range(tile)
        key = max(key, read_until)
    count = min(end - key, _PREFETCHED_KEYS)
    values = rows_of(v, upcoming.batch, upcoming.kv_head, key)
    keys = rows_of(k, upcoming.batch, upcoming.kv_head, key)
    push_prefetch(scratch.prefetches, values, count, args.v_dim)
    push_prefetch(scratch.prefetches, keys, count, args.dim)

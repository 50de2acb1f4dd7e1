"""The forward pass for a few queries, as in Flash-Decoding.

A few queries would leave most lanes empty, so here the keys lie along the lanes and a line is one
query. The query heads that share a head of keys are *folded* into the lines, so that each key and
value is read once for all of them. Many visible keys are cut into *splits*.

    for each sequence, set of folded heads and split:       # a task
        run the online softmax of `forward` over the split's blocks, into the split's state
        if the other splits are done:
            merge their states in order, and write the output

A *state* has a row for each line: `row_max` in all lanes of a vector, a vector whose lanes add up
to `row_sum`, and then the line's accumulator. The states of a set of heads follow a count of its
finished splits.

Scratch:

    rescale, inv_sum     a number for each line
    scores, bias         blocks, with a line for each query of each folded head
    bitmasks             for each line, a bit for each key that it sees
    q_rows               `scale * Q`, a row for each line
    q_lines              a block's keys, transposed, where there are many lines
    v_rows               a block's values, if they need converting
    extra                the state, where there is one split
"""

from numba import types
from numba.core import cgutils

from keyspan.backends.cpu.arguments import COUNTER_BYTES, Arguments, per_row, rows_of, take_task
from keyspan.backends.cpu.blocks import GRAIN, Block, Tile, first_block, next_block, tile_of
from keyspan.backends.cpu.codegen import F32, I64, Builder, Value, primitive, shared
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.matmul import SKIP, matmul
from keyspan.backends.cpu.matrix import (
    LINE_BYTES,
    MATRIX,
    Matrix,
    all_finite,
    cell,
    copy_in,
    copy_out,
    element,
    emit_columns,
    fill_with_zeros,
    float_matrix,
    holds_vectors,
    submatrix,
    transpose_in,
)
from keyspan.backends.cpu.prefetch import (
    clear_prefetches,
    prefetch_now,
    prefetch_some,
    push_prefetch,
)
from keyspan.backends.cpu.scores import (
    NEGATIVE_INFINITY,
    Region,
    ScoreRanges,
    hide,
    inverse_sum,
    load_bias,
    modify_scores,
    narrow_bitmasks,
    region_of,
)
from keyspan.backends.cpu.scratch import Scratch, rows_in, take_scratch
from keyspan.backends.cpu.simd import (
    FLOAT_BYTES,
    INT_BYTES,
    LOWEST,
    VECTOR_BYTES,
    differs,
    emit_fma,
    emit_load,
    emit_splat,
    exp,
    fetch_and_increment,
    first_lane,
    float_at,
    fma,
    i64,
    int_at,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    read_float,
    read_int,
    splat,
    store,
    vector,
    write_float,
    write_int,
)
from keyspan.backends.cpu.tiles import dots, float32_values
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE_WORK, bit_range

# The number of splits follows from a sequence's own keys, so bits do not depend on the batch.
SPLIT_KEYS = 2048
_STREAM_START_KEYS = 4

_ROW_MAX, _ROW_SUM, _ACCUMULATOR = 0, LANES, 2 * LANES  # the columns of a state

_FEW_LINES = 4
_LINE_SUMS = types.UniTuple(vector, _FEW_LINES)


def _state_row_bytes(v_dim: int) -> int:
    return FLOAT_BYTES * _ACCUMULATOR + (v_dim + LANES - 1) // LANES * VECTOR_BYTES


_compiled_state_row_bytes = inner(_state_row_bytes)


def states_bytes(lines: int, v_dim: int, splits: int) -> int:
    """The memory for a set of folded heads: the counter, and a state for each split."""
    return COUNTER_BYTES + splits * lines * _state_row_bytes(v_dim)


@primitive(_LINE_SUMS(_LINE_SUMS, MATRIX, i64, MATRIX, i64))
def _add_square(
    builder: Builder, old_sums: Value, queries: Value, lines: Value, keys: Value, count: Value
) -> Value:
    """Add `LANES` terms to the dot products of each line with `count` keys.

    The lines past `lines` repeat the last.
    """
    address, row_stride, _, _ = cgutils.unpack_tuple(builder, queries)
    rows = [address]
    for line in range(1, _FEW_LINES):
        is_real = builder.icmp_signed("<", I64(line), lines)
        rows.append(builder.add(rows[-1], builder.select(is_real, row_stride, I64(0))))
    sums = cgutils.unpack_tuple(builder, old_sums)
    for term, column in enumerate(emit_columns(builder, keys, count)):
        for line, row in enumerate(rows):
            number = emit_load(builder, builder.add(row, I64(FLOAT_BYTES * term)), F32)
            sums[line] = emit_fma(builder, emit_splat(builder, number), column, sums[line])
    return cgutils.pack_array(builder, sums)


@shared
def _dots_of_few_lines(
    args: Arguments, scratch: Scratch, keys: Matrix, count: int, lines: int
) -> None:
    """`scores = q_rows @ keysᵀ` for up to `_FEW_LINES` lines, with the bits of `tiles.dots`.

    Decoding waits for memory, and a transposed copy of the keys would crowd them out of the cache.
    So each square of keys is transposed in registers.
    """
    queries = rows_in(scratch, scratch.q_rows, 0)
    staging = rows_in(scratch, scratch.staging, 0)
    prefetches = scratch.prefetches
    dim = args.dim
    zero = splat(0.0)
    for key in range(0, count, LANES):
        band = submatrix(keys, key, 0)
        height = min(count - key, LANES)
        if not holds_vectors(keys, dim):
            copy_in(staging, band, height, dim, factor=1.0)
            band = staging
        sums = zero, zero, zero, zero
        for start in range(0, dim, args.dot_depth):
            piece = zero, zero, zero, zero
            for column in range(start, min(start + args.dot_depth, dim), LANES):
                prefetch_some(prefetches)
                terms = submatrix(queries, 0, column)
                square = submatrix(band, 0, column)
                if height == LANES:  # as a constant, it removes the checks for the last key
                    piece = _add_square(piece, terms, lines, square, LANES)
                else:
                    piece = _add_square(piece, terms, lines, square, height)
            sums = sums[0] + piece[0], sums[1] + piece[1], sums[2] + piece[2], sums[3] + piece[3]
        for line in range(_FEW_LINES):
            store(cell(scratch.scores, line, key), sums[line])


@inner
def _compute_dots(args: Arguments, scratch: Scratch, tile: Tile, block: Block, lines: int) -> None:
    """Write a block's scaled dot products to `scratch.scores`."""
    keys = rows_of(args.k, tile.batch, tile.kv_head, block.key)
    if lines <= _FEW_LINES:
        _dots_of_few_lines(args, scratch, keys, block.keys, lines)
        return
    staging = rows_in(scratch, scratch.staging, 0)
    transpose_in(scratch.q_lines, keys, block.keys, args.dim, 1.0, staging, scratch.prefetches)
    scores = float_matrix(scratch.scores, LINE_BYTES)
    queries = rows_in(scratch, scratch.q_rows, 0)
    key_lines = float_matrix(scratch.q_lines, LINE_BYTES)
    dots(args, scratch, scores, queries, key_lines, lines, block.keys, args.dim)


@inner
def _transpose_bitmasks(args: Arguments, scratch: Scratch, block: Block) -> None:
    """Write to `scratch.bitmasks` which keys of a block each line sees."""
    for query in range(args.q_len):
        visible = bit_range(0, block.keys)
        if block.bitmasks:
            visible = 0
            for key in range(block.keys):
                rows = read_int(block.bitmasks + key * block.bitmask_stride)
                visible |= (rows >> query & 1) << key
        for head in range(args.folded_heads):
            write_int(int_at(scratch.bitmasks, head * args.q_len + query), visible)


@inner
def _update_softmax(scratch: Scratch, region: Region, state: Matrix) -> None:
    """Turn a block's scores into `p`, and update `row_max`, `row_sum` and `rescale`."""
    scores = scratch.scores
    for line in range(region.lines):
        row_max = load(element(state, line, _ROW_MAX))
        new_max = row_max
        for lane in range(0, region.end_lane, LANES):
            new_max = maximum(load(cell(scores, line, lane)), new_max)
        rescale = splat(1.0)
        if differs(new_max, row_max):  # after the first few blocks, the maximum seldom rises
            new_max = lane_maximum(new_max)
            rescale = exp(row_max - new_max)
            store(element(state, line, _ROW_MAX), new_max)
        block_sum = splat(0.0)
        for lane in range(0, region.end_lane, LANES):
            p = exp(load(cell(scores, line, lane)) - new_max)
            store(cell(scores, line, lane), p)
            block_sum = block_sum + p
        row_sum = load(element(state, line, _ROW_SUM))
        store(element(state, line, _ROW_SUM), fma(row_sum, rescale, block_sum))
        write_float(float_at(scratch.rescale, line), first_lane(rescale))


@inner
def _attend_block(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, state: Matrix
) -> None:
    ranges = ScoreRanges(
        batch=tile.batch,
        head=tile.head,
        heads=args.folded_heads,
        query=0,
        queries=args.q_len,
        key=block.key,
        keys=block.keys,
        keys_in_lanes=1,
    )
    region = region_of(ranges)
    _transpose_bitmasks(args, scratch, block)
    all_visible = block.bitmasks == 0
    if args.bias.address:
        load_bias(args, scratch, ranges)
        any_visible, all_visible = narrow_bitmasks(
            scratch, scratch.bias, region, scratch.bitmasks, INT_BYTES
        )
        if not any_visible:
            return
    _compute_dots(args, scratch, tile, block, region.lines)
    if modify_scores(args, scratch, ranges, scratch.bitmasks, INT_BYTES):
        _, all_visible = narrow_bitmasks(
            scratch, scratch.scores, region, scratch.bitmasks, INT_BYTES
        )
    if not all_visible or block.keys < region.end_lane:
        hide(scratch.scores, region, scratch.bitmasks, INT_BYTES, NEGATIVE_INFINITY)
    _update_softmax(scratch, region, state)
    values = float32_values(args, scratch, tile, block)
    nan_safe = not all_visible and not all_finite(values, block.keys, args.v_dim)
    if nan_safe:
        hide(scratch.scores, region, scratch.bitmasks, INT_BYTES, SKIP)
    matmul(
        submatrix(state, 0, _ACCUMULATOR),
        float_matrix(scratch.scores, LINE_BYTES),
        values,
        rows=region.lines,
        columns=args.v_dim,
        depth=block.keys,
        beta=scratch.rescale,
        nan_safe=nan_safe,
        prefetches=scratch.prefetches,
    )


@inner
def _plan_prefetches(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, upcoming: Block
) -> None:
    """Have the upcoming block fetched while `block` is computed."""
    values = rows_of(args.v, tile.batch, tile.kv_head, upcoming.key)
    keys = rows_of(args.k, tile.batch, tile.kv_head, upcoming.key)
    clear_prefetches(scratch.prefetches)
    push_prefetch(scratch.prefetches, values, upcoming.keys, args.v_dim)
    push_prefetch(scratch.prefetches, keys, upcoming.keys, args.dim)
    # After a jump, as to another page, the processor's own prefetcher has no stream to follow.
    # A few rows of keys and of values, asked for at once, start both streams.
    jumps = upcoming.key != block.key + block.keys
    if jumps and max(keys.column_stride, values.column_stride) <= FLOAT_BYTES:
        for key in range(min(upcoming.keys, _STREAM_START_KEYS)):
            prefetch_now(element(keys, key, 0), element(keys, key, args.dim))
            prefetch_now(element(values, key, 0), element(values, key, args.v_dim))


@inner
def _planned_keys(tile: Tile) -> int:
    """How many keys lie in the tile's blocks. With so few queries, each has one grain of rows."""
    return (tile.work - TILE_WORK) // GRAIN


@inner
def _split_count(args: Arguments, tile: Tile) -> int:
    """How many of the call's splits a tile uses. One sequence may see little of a large pool."""
    wanted = (_planned_keys(tile) + SPLIT_KEYS - 1) // SPLIT_KEYS
    return min(max(wanted, 1), args.splits)


@inner
def _attend_split(args: Arguments, scratch: Scratch, tile: Tile, split: int, state: Matrix) -> None:
    """Fill `state` from the blocks that start in one split of the keys that the tile sees."""
    lines = args.folded_heads * args.q_len
    fill_with_zeros(state, lines, state.row_stride // FLOAT_BYTES)
    for line in range(lines):
        store(element(state, line, _ROW_MAX), splat(LOWEST))
    for head in range(args.folded_heads):
        queries = rows_of(args.q, tile.batch, tile.head + head, 0)
        target = rows_in(scratch, scratch.q_rows, head * args.q_len)
        copy_in(target, queries, args.q_len, args.dim, args.scale)

    # Splits count the keys of the tile's blocks, however far apart those lie.
    splits = _split_count(args, tile)
    split_start = _planned_keys(tile) * split // splits
    split_end = _planned_keys(tile) * (split + 1) // splits
    block = first_block(args, tile)
    done = 0
    while block.keys and done < split_start:
        done += block.keys
        block = next_block(args, tile, block)
    while block.keys and (done < split_end or split == splits - 1):
        upcoming = next_block(args, tile, block)
        _plan_prefetches(args, scratch, tile, block, upcoming)
        _attend_block(args, scratch, tile, block, state)
        done += block.keys
        block = upcoming


@inner
def _merge(target: Matrix, other: Matrix) -> None:
    """Add the first row of the state `other` to that of `target`."""
    target_max = load(element(target, 0, _ROW_MAX))
    other_max = load(element(other, 0, _ROW_MAX))
    new_max = maximum(target_max, other_max)
    target_rescale = exp(target_max - new_max)
    other_rescale = exp(other_max - new_max)
    store(element(target, 0, _ROW_MAX), new_max)
    for column in range(_ROW_SUM, target.row_stride // FLOAT_BYTES, LANES):
        at = element(target, 0, column)
        added = load(element(other, 0, column)) * other_rescale
        store(at, fma(load(at), target_rescale, added))


@inner
def _write_output(args: Arguments, scratch: Scratch, tile: Tile, states: Matrix) -> None:
    """Merge the splits' states into the first, in order, and write the result."""
    lines = args.folded_heads * args.q_len
    for line in range(lines):
        state = submatrix(states, line, 0)
        for split in range(1, _split_count(args, tile)):
            _merge(state, submatrix(state, split * lines, 0))
        folded_head, query = divmod(line, args.q_len)
        head = tile.head + folded_head
        row_max = element(state, 0, _ROW_MAX)
        row_sum = element(state, 0, _ROW_SUM)
        store(row_sum, lane_sum(load(row_sum)))
        store(scratch.inv_sum, inverse_sum(args, head, load(row_max), load(row_sum)))
        out = rows_of(args.out, tile.batch, head, query)
        accumulator = submatrix(state, 0, _ACCUMULATOR)
        copy_out(out, accumulator, rows=1, columns=args.v_dim, row_factors=scratch.inv_sum)
        saved_max = per_row(args, args.row_max, tile.batch, head, query)
        saved_sum = per_row(args, args.row_sum, tile.batch, head, query)
        write_float(saved_max.address, read_float(row_max))
        write_float(saved_sum.address, read_float(row_sum))


def decode_kernel(args: Arguments) -> None:
    """Take tasks until none is left."""
    scratch = take_scratch(args)
    lines = args.folded_heads * args.q_len
    row_bytes = _compiled_state_row_bytes(args.v_dim)
    sets_per_sequence = args.heads // args.folded_heads
    task = take_task(args)
    while task < args.batch * sets_per_sequence * args.splits:
        head_set, split = divmod(task, args.splits)
        batch, set_in_sequence = divmod(head_set, sets_per_sequence)
        tile = tile_of(args, batch, set_in_sequence * args.folded_heads, 0)
        counter = scratch.extra
        if args.splits > 1:
            set_bytes = COUNTER_BYTES + args.splits * lines * row_bytes
            counter = args.task_results.address + head_set * set_bytes
        states = float_matrix(counter + COUNTER_BYTES, row_bytes)
        splits = _split_count(args, tile)
        if split < splits:
            _attend_split(args, scratch, tile, split, submatrix(states, split * lines, 0))
            if splits == 1 or fetch_and_increment(counter) == splits - 1:
                _write_output(args, scratch, tile, states)
        task = take_task(args)

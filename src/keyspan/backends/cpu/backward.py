"""The backward pass. It computes each block's probabilities again from `row_max` and `inv_sum`.

    for each tile of queries, of each query head that shares a head of keys:
        delta = sum(d_out * out), or the same summed over the keys (see `contract`)
        for each block of keys that the tile sees:
            p = exp(modify_scores(scale * Q @ Kᵀ) - row_max)
            probs = p * inv_sum * keep
            d_probs = keep * (d_out @ Vᵀ)
            d_scores = backpropagate_scores(p * (inv_sum * (d_probs - delta) + d_row_sum))
            probs, d_scores = 0 where hidden
            dV[block] += probsᵀ @ d_out
            dK[block] += d_scoresᵀ @ (scale * Q)
            accumulator += d_scores @ K
        dQ[tile] = scale * accumulator

No two tasks write to one gradient, so there are no atomics. With enough heads, a task is a whole
head of keys. With few, each is cut into *parts*: a part owns a range of the queries and a range of
the keys, and a block that belongs to two parts is computed by both. Each sum has the same order
however the work is cut, so the bits do not depend on the number of threads.

A hidden NaN would reach a gradient as `0 * NaN`. A tile therefore uses NaN-safe products if its `Q`
or `d_out` is not finite, and computes its `dQ` again with them if that is not finite.

Scratch:

    row_max, inv_sum, delta, d_row_sum, scale    lines, with a lane for each query
    scores                                       a block: the scores, and then probs
    d_scores                                     a block: d_probs, and then d_scores
    bias, keep, score_derivative, score_inputs   blocks, where the call has those features
    q_rows, d_out_rows                           the tile's `scale * Q` and `d_out`
    q_lines, d_out_lines                         the same, transposed
    k_rows, v_rows                               a block's keys and values, if they need converting
    accumulator, total                           a row for each query (see `sums`)
    extra                                        the `KeySums` of dK and dV
"""

from typing import NamedTuple

from keyspan.backends.contract import FEW_KEYS
from keyspan.backends.cpu.arguments import Arguments, per_row, rows_of, take_task
from keyspan.backends.cpu.blocks import (
    GRAIN,
    Block,
    Tile,
    first_block,
    key_range,
    next_block,
    sees_keys,
    tile_of,
)
from keyspan.backends.cpu.codegen import shared
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.matmul import ADD, SKIP, matmul, pair_lines
from keyspan.backends.cpu.matrix import (
    LINE_BYTES,
    Matrix,
    cell,
    copy_in,
    copy_out,
    fill_with_zeros,
    float_matrix,
    submatrix,
    transpose_in,
)
from keyspan.backends.cpu.prefetch import clear_prefetches, push_prefetch
from keyspan.backends.cpu.scores import (
    NEGATIVE_INFINITY,
    ZERO,
    Region,
    backpropagate_scores,
    block_lanes,
    block_region,
    draw_dropout,
    hide_in_block,
    multiply,
    pad_for_exp_batch,
    with_bias,
)
from keyspan.backends.cpu.scratch import Scratch, rows_in, take_scratch
from keyspan.backends.cpu.simd import (
    EXP_BATCH,
    exp,
    exp_batch,
    float_at,
    fma,
    int_at,
    load,
    read_int,
    splat,
    store,
    whole_vectors,
)
from keyspan.backends.cpu.sums import (
    CARRY_EVERY,
    KeySums,
    carry_accumulator,
    collect_accumulator,
    count_key_terms,
    is_time_to_carry,
    place_key_sums,
    write_key_sums,
    zero_key_sums,
)
from keyspan.backends.cpu.tiles import (
    accumulate,
    block_dots,
    compute_scores,
    float32_keys,
    float32_values,
    keys_for_dots,
    load_queries,
    prefetch_keys,
    write_accumulator,
)
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE, TILE_WORK

_LAST_TASKS = 4  # for each thread. A thread takes one of these only when it is free


class Part(NamedTuple):
    """The ranges of queries and of keys whose gradients a task writes."""

    query: int
    query_end: int
    key: int
    key_end: int
    sums: KeySums


# One block


@inner
def _compute_scores_and_d_probs(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, keys: Matrix
) -> Block:
    """Write a block's scores to `scratch.scores`, and its `d_probs` to `scratch.d_scores`.

    Return the block, less what the score function hides. It has no keys if that is all.
    """
    block = compute_scores(args, scratch, tile, block, keys)
    if not block.keys:
        return block
    if args.bfloat16_dots:
        values = rows_of(args.v, tile.batch, tile.kv_head, block.key)
    else:
        values = float32_values(args, scratch, tile, block)
    block_dots(args, scratch, block, scratch.d_scores, values, scratch.d_out_lines, args.v_dim)
    if args.seed.address:
        draw_dropout(args, scratch, tile, block)
        multiply(scratch.d_scores, scratch.keep, block_region(block))
    return block


@shared
def backpropagate_softmax(scratch: Scratch, region: Region) -> None:
    """Turn a block's scores into probabilities, and its `d_probs` into `d_scores`."""
    scores = scratch.scores
    d_scores = scratch.d_scores
    for lane in range(region.lane, region.end_lane, LANES):
        row_max = load(float_at(scratch.row_max, lane))
        inv_sum = load(float_at(scratch.inv_sum, lane))
        delta = load(float_at(scratch.delta, lane))
        d_row_sum = load(float_at(scratch.d_row_sum, lane))
        pad_for_exp_batch(scores, region.lines, lane)
        for line in range(0, region.lines, EXP_BATCH):
            p = exp_batch(cell(scores, line, lane), LINE_BYTES, row_max)
            for i in range(EXP_BATCH):
                store(cell(scores, line + i, lane), p[i] * inv_sum)
                at = cell(d_scores, line + i, lane)
                d_probs = load(at)
                store(at, p[i] * fma(d_probs - delta, inv_sum, d_row_sum))


@inner
def _add_to_key_gradients(
    args: Arguments, scratch: Scratch, block: Block, part: Part, key: int, keys: int, nan_safe: bool
) -> None:
    """Add to dV and dK for `keys` keys of a block, from `key` on."""
    probs = submatrix(block_lanes(scratch.scores, block), key - block.key, 0)
    d_scores = submatrix(block_lanes(scratch.d_scores, block), key - block.key, 0)
    d_out = rows_in(scratch, scratch.d_out_rows, block.lane)
    queries = rows_in(scratch, scratch.q_rows, block.lane)
    d_v = submatrix(part.sums.v, key, 0)
    d_k = submatrix(part.sums.k, key, 0)
    count_key_terms(args, part.sums, key, key + keys)
    matmul(d_v, probs, d_out, keys, args.v_dim, block.rows, ADD, nan_safe, scratch.prefetches)
    matmul(d_k, d_scores, queries, keys, args.dim, block.rows, ADD, nan_safe, scratch.prefetches)


@inner
def _owns_queries(part: Part, tile: Tile) -> bool:
    return part.query <= tile.query < part.query_end


@inner
def _backpropagate_block(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, part: Part, nan_safe: bool
) -> None:
    """Add a block to those gradients that the part owns."""
    region = block_region(block)
    keys = keys_for_dots(args, scratch, tile, block)
    block = _compute_scores_and_d_probs(args, scratch, tile, block, keys)
    if not block.keys:
        return
    backpropagate_softmax(scratch, region)
    if args.seed.address:
        multiply(scratch.scores, scratch.keep, region)
    own_key = max(block.key, part.key)
    own_keys = min(block.key + block.keys, part.key_end) - own_key
    # A tile's second visit is by a part that owns no keys.
    owns_block = _owns_queries(part, tile) and part.key_end > 0
    backpropagate_scores(args, scratch, tile, block, own_key, own_keys, owns_block)
    nan_safe = nan_safe and block.bitmasks != 0
    hide_in_block(scratch.scores, block, SKIP if nan_safe else ZERO)
    hide_in_block(scratch.d_scores, block, SKIP if nan_safe else ZERO)
    if own_keys > 0:
        _add_to_key_gradients(args, scratch, block, part, own_key, own_keys, nan_safe)
    if _owns_queries(part, tile):
        if args.bfloat16_dots:
            keys = float32_keys(args, scratch, tile, block)
        accumulate(scratch, block, scratch.d_scores, keys, args.dim, ADD, nan_safe)


# delta


@inner
def _sums_delta_over_keys(args: Arguments, tile: Tile) -> bool:
    """The contract's rule for few keys, by the mean number that is computed for a tile's rows."""
    rows = (tile.rows + GRAIN - 1) & -GRAIN
    cells = tile.work - TILE_WORK
    return args.unfused != 0 and cells <= FEW_KEYS * rows


@inner
def _delta_from_output(args: Arguments, scratch: Scratch, tile: Tile) -> None:
    """`delta = sum(d_out * out)`. It reads `d_out_lines`, and borrows `q_lines` for `out`.

    The terms are added in the order of `block_dots`. In a row that sees one key, `delta` then has
    the bits of `d_probs`, and the row's `d_scores` is exactly 0.
    """
    out = rows_of(args.out, tile.batch, tile.head, tile.query)
    out_lines = scratch.q_lines
    staging = rows_in(scratch, scratch.staging, 0)
    transpose_in(out_lines, out, tile.rows, args.v_dim, factor=1.0, staging=staging, prefetches=0)
    depth = args.v_dim + args.v_dim % 2  # whole pairs. The lines are padded with zeros
    # `bfloat16_matmul` sums in one piece, and adds the second term of each pair before the first.
    piece_depth = depth if args.bfloat16_dots else args.dot_depth
    swap_in_pairs = 1 if args.bfloat16_dots else 0
    for lane in range(0, tile.rows, LANES):
        delta = splat(0.0)
        for start in range(0, depth, piece_depth):
            piece = splat(0.0)
            for term in range(start, min(start + piece_depth, depth)):
                line = term ^ swap_in_pairs
                d_out = load(cell(scratch.d_out_lines, line, lane))
                piece = fma(load(cell(out_lines, line, lane)), d_out, piece)
            delta = delta + piece
        store(float_at(scratch.delta, lane), delta)


@inner
def _add_block_to_delta(args: Arguments, scratch: Scratch, tile: Tile, block: Block) -> None:
    keys = keys_for_dots(args, scratch, tile, block)
    block = _compute_scores_and_d_probs(args, scratch, tile, block, keys)
    if not block.keys:
        return
    hide_in_block(scratch.scores, block, NEGATIVE_INFINITY)
    hide_in_block(scratch.d_scores, block, ZERO)
    for lane in range(block.lane, block.lane + block.rows, LANES):
        row_max = load(float_at(scratch.row_max, lane))
        block_sum = splat(0.0)
        for line in range(block.keys):
            p = exp(load(cell(scratch.scores, line, lane)) - row_max)
            block_sum = fma(p, load(cell(scratch.d_scores, line, lane)), block_sum)
        inv_sum = load(float_at(scratch.inv_sum, lane))
        delta = load(float_at(scratch.delta, lane))
        store(float_at(scratch.delta, lane), fma(block_sum, inv_sum, delta))


@inner
def _delta_from_keys(args: Arguments, scratch: Scratch, tile: Tile) -> None:
    """`delta = inv_sum * sum(p * d_probs)`, by a pass over the blocks of a tile that is loaded."""
    fill_with_zeros(float_matrix(scratch.delta, 0), rows=1, columns=TILE)
    block = first_block(args, tile)
    while block.keys:
        visible = with_bias(args, scratch, tile, block)
        if visible.keys:
            _add_block_to_delta(args, scratch, tile, visible)
        block = next_block(args, tile, block)


# One tile


@inner
def _load_line(line: int, source: Matrix, tile: Tile) -> None:
    """Copy a tile's numbers from a per-row tensor."""
    copy_in(float_matrix(line, 0), source, rows=1, columns=tile.rows, factor=1.0)


@inner
def _load_tile(args: Arguments, scratch: Scratch, tile: Tile) -> bool:
    """Bring to scratch all that a tile's blocks need. Return whether `Q` and `d_out` are finite."""
    batch, head, query, rows = tile.batch, tile.head, tile.query, tile.rows
    staging = rows_in(scratch, scratch.staging, 0)
    over_keys = _sums_delta_over_keys(args, tile)

    d_out = rows_in(scratch, scratch.d_out_rows, 0)
    finite = copy_in(d_out, rows_of(args.d_out, batch, head, query), rows, args.v_dim, factor=1.0)
    columns = whole_vectors(args.v_dim)
    transpose_in(scratch.d_out_lines, d_out, rows, columns, 1.0, staging, prefetches=0)
    if not over_keys:
        _delta_from_output(args, scratch, tile)

    queries = rows_in(scratch, scratch.q_rows, 0)
    finite &= copy_in(queries, rows_of(args.q, batch, head, query), rows, args.dim, args.scale)
    if args.bfloat16_dots:
        pair_lines(scratch.d_out_lines, args.v_dim, rows)
        load_queries(args, scratch, tile)
    else:
        columns = whole_vectors(args.dim)
        transpose_in(scratch.q_lines, queries, rows, columns, 1.0, staging, prefetches=0)

    _load_line(scratch.row_max, per_row(args, args.row_max, batch, head, query), tile)
    _load_line(scratch.inv_sum, per_row(args, args.inv_sum, batch, head, query), tile)
    if args.d_row_sum.address:
        _load_line(scratch.d_row_sum, per_row(args, args.d_row_sum, batch, head, query), tile)
    if over_keys:
        _delta_from_keys(args, scratch, tile)
    return finite


@inner
def _backpropagate_blocks(
    args: Arguments, scratch: Scratch, tile: Tile, part: Part, nan_safe: bool
) -> None:
    """Visit each block of a loaded tile that adds to a gradient that the part owns."""
    scratch.started_rows = 0
    blocks = 0
    block = first_block(args, tile)
    while block.keys:
        if _owns_queries(part, tile) and is_time_to_carry(blocks):
            carry_accumulator(scratch, tile.rows, args.dim, blocks)
        owns_keys = block.key < part.key_end and part.key < block.key + block.keys
        if owns_keys or _owns_queries(part, tile):
            visible = with_bias(args, scratch, tile, block)
            if visible.keys:
                _backpropagate_block(args, scratch, tile, visible, part, nan_safe)
        block = next_block(args, tile, block)
        blocks += 1
    if _owns_queries(part, tile) and blocks > CARRY_EVERY:
        collect_accumulator(scratch, tile.rows, args.dim)


@inner
def _backpropagate_tile(args: Arguments, scratch: Scratch, tile: Tile, part: Part) -> None:
    nan_safe = sees_keys(tile) and not _load_tile(args, scratch, tile)
    d_q = rows_of(args.d_q, tile.batch, tile.head, tile.query)
    while True:
        _backpropagate_blocks(args, scratch, tile, part, nan_safe)
        if not _owns_queries(part, tile):
            return
        finite = write_accumulator(scratch, d_q, tile.rows, args.dim, scratch.scale)
        if finite or nan_safe:
            break
        # A hidden key may have spoiled dQ. dK and dV are done, so go again as the owner of no keys.
        part = Part(part.query, part.query_end, 0, 0, part.sums)
        nan_safe = True
    delta = per_row(args, args.delta, tile.batch, tile.head, tile.query)
    copy_out(delta, float_matrix(scratch.delta, 0), rows=1, columns=tile.rows, row_factors=0)


@inner
def _plan_prefetches(args: Arguments, scratch: Scratch, tile: Tile, upcoming: Tile) -> None:
    """Ask for this tile's dQ, and for what the upcoming one touches. The last asked comes first."""
    stack = scratch.prefetches
    clear_prefetches(stack)
    prefetch_keys(args, scratch, args.d_k, args.d_v, tile, upcoming)
    prefetch_keys(args, scratch, args.k, args.v, tile, upcoming)
    if sees_keys(upcoming):
        batch, head, query, rows = upcoming.batch, upcoming.head, upcoming.query, upcoming.rows
        push_prefetch(stack, rows_of(args.out, batch, head, query), rows, args.v_dim)
        push_prefetch(stack, rows_of(args.d_out, batch, head, query), rows, args.v_dim)
        push_prefetch(stack, rows_of(args.q, batch, head, query), rows, args.dim)
    push_prefetch(stack, rows_of(args.d_q, tile.batch, tile.head, tile.query), tile.rows, args.dim)


# One task


@inner
def _tile_number(args: Arguments, batch: int, kv_head: int, number: int) -> Tile:
    """One of the tiles that use a head of keys, counted over sequences, query heads and queries."""
    group = args.heads // args.kv_heads
    head_number, index = divmod(number, args.tiles_per_head)
    sequence, head_in_group = divmod(head_number, group)
    return tile_of(args, batch + sequence, kv_head * group + head_in_group, index)


@inner
def _backpropagate_part(
    args: Arguments, scratch: Scratch, batch: int, kv_head: int, index: int, afterwards: Tile
) -> None:
    """Write part `index` of the gradients of one head of keys, and of the queries that use it.

    `afterwards` is the tile to prefetch during the last one.
    """
    d_k = rows_of(args.d_k, batch, kv_head, 0)
    d_v = rows_of(args.d_v, batch, kv_head, 0)
    key = args.kv_len * index // args.parts
    key_end = args.kv_len * (index + 1) // args.parts
    part = Part(
        query=args.tiles_per_head * index // args.parts * TILE,
        query_end=args.tiles_per_head * (index + 1) // args.parts * TILE,
        key=key,
        key_end=key_end,
        sums=place_key_sums(args, scratch, d_k, d_v, key, key_end),
    )
    tiles = args.key_sequences * (args.heads // args.kv_heads) * args.tiles_per_head
    zeroed_end = key  # sums are zeroed just before their first use, to have them in the cache
    tile = _tile_number(args, batch, kv_head, 0)
    for number in range(1, tiles + 1):
        upcoming = _tile_number(args, batch, kv_head, number) if number < tiles else afterwards
        seen_key, seen_end = key_range(tile)
        if _owns_queries(part, tile) or (seen_key < key_end and key < seen_end):
            _plan_prefetches(args, scratch, tile, upcoming)
            needed_end = max(zeroed_end, min(seen_end, key_end))
            zero_key_sums(args, part.sums, zeroed_end, needed_end)
            zeroed_end = needed_end
            _backpropagate_tile(args, scratch, tile, part)
        tile = upcoming
    zero_key_sums(args, part.sums, zeroed_end, key_end)
    write_key_sums(args, part.sums, d_k, d_v, key, key_end)


@inner
def _first_head_of(args: Arguments, task: int) -> tuple[int, int]:
    """A task's first sequence and first head of keys."""
    batch, kv_head = divmod(task // args.parts, args.kv_heads // args.task_kv_heads)
    if args.heaviest_first and args.task_sequences == 1:
        batch = read_int(int_at(args.heaviest_first, batch))
    return batch, kv_head


def backward_kernel(args: Arguments) -> None:
    """Take tasks until none is left. A task spans all heads that add to one gradient."""
    scratch = take_scratch(args)
    for lane in range(0, TILE, LANES):
        store(float_at(scratch.d_row_sum, lane), splat(0.0))
        store(float_at(scratch.scale, lane), splat(args.scale))
    tasks = args.batch // args.task_sequences * (args.kv_heads // args.task_kv_heads) * args.parts
    task = take_task(args)
    while task < tasks:
        # Taking the next task early lets its first tile be prefetched.
        takes_early = task + _LAST_TASKS * args.threads < tasks
        next_task = take_task(args) if takes_early else task
        next_batch, next_kv_head = _first_head_of(args, min(next_task, tasks - 1))
        afterwards = _tile_number(args, next_batch, next_kv_head, 0)
        first_batch, first_kv_head = _first_head_of(args, task)
        for batch in range(first_batch, first_batch + args.task_sequences, args.key_sequences):
            for kv_head in range(first_kv_head, first_kv_head + args.task_kv_heads):
                _backpropagate_part(args, scratch, batch, kv_head, task % args.parts, afterwards)
        task = next_task if takes_early else take_task(args)

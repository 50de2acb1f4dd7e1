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

This file is the body of that loop, for one tile. `backward_tasks` deals the tiles to threads.

`keep` holds dropout's factors. `d_row_sum` is 0 unless the caller uses the log-sum-exp.

Setting hidden cells to 0 is not enough to hide a NaN, since the last three products would compute
`0 * NaN`. Two of them read `Q` and `d_out`, which are checked as they are loaded: if they are not
finite, the tile uses NaN-safe products. The third reads `K`, which would cost too much to check. So
its result is checked, and a `dQ` that is not finite is computed again with NaN-safe products.

Scratch:

    row_max, inv_sum, delta, d_row_sum, scale    lines, with a lane for each query
    scores                                       a block: the scores, and then probs
    d_scores                                     a block: d_probs, and then d_scores
    bias, keep, score_derivative, score_inputs   blocks, where the call has those features
    q_rows, d_out_rows                           the tile's `scale * Q` and `d_out`
    q_lines, d_out_lines                         the same, transposed
    k_rows, v_rows                               a block's keys and values, if they need converting
    accumulator, total                           a row for each query (see `sums`)
"""

from typing import NamedTuple

from keyspan.backends.contract import FEW_KEYS
from keyspan.backends.cpu.arguments import Arguments, per_row, rows_of
from keyspan.backends.cpu.blocks import (
    GRAIN,
    Block,
    Tile,
    block_reaching,
    first_block,
    next_block,
    sees_keys,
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
from keyspan.backends.cpu.prefetch import push_prefetch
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
from keyspan.backends.cpu.scratch import Scratch, rows_in
from keyspan.backends.cpu.simd import (
    EXP_BATCH,
    exp,
    exp_batch,
    float_at,
    fma,
    load,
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
)
from keyspan.backends.cpu.tiles import (
    accumulate,
    block_dots,
    compute_scores,
    float32_keys,
    float32_values,
    keys_for_dots,
    load_queries,
    write_accumulator,
)
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE, TILE_WORK

# If a tile sees more numbers of K and V than this, they leave the cache before the next tile comes.
_CACHED_NUMBERS = 2**18


class Owned(NamedTuple):
    """What a task writes during one visit to a tile. Other tasks write the rest."""

    queries: bool  # the tile's dQ and delta
    score_tensors: bool  # the tile's terms in the gradients of a score function's tensors
    key: int  # the tile's terms in dK, dV and the bias's gradient, for the keys `key:key_end`
    key_end: int
    sums: KeySums  # where those of dK and dV are added
    deferred_keys: int  # the tile's terms in dK and dV for the keys `0:deferred_keys`
    deferred: KeySums  # where those are set aside, to be added later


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
    args: Arguments,
    scratch: Scratch,
    block: Block,
    sums: KeySums,
    key: int,
    keys: int,
    nan_safe: bool,
) -> None:
    """Add to dV and dK for `keys` keys of a block, from `key` on."""
    probs = submatrix(block_lanes(scratch.scores, block), key - block.key, 0)
    d_scores = submatrix(block_lanes(scratch.d_scores, block), key - block.key, 0)
    d_out = rows_in(scratch, scratch.d_out_rows, block.lane)
    queries = rows_in(scratch, scratch.q_rows, block.lane)
    d_v = submatrix(sums.v, key, 0)
    d_k = submatrix(sums.k, key, 0)
    count_key_terms(args, sums, key, key + keys)
    matmul(d_v, probs, d_out, keys, args.v_dim, block.rows, ADD, nan_safe, scratch.prefetches)
    matmul(d_k, d_scores, queries, keys, args.dim, block.rows, ADD, nan_safe, scratch.prefetches)


@inner
def _backpropagate_block(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, owned: Owned, nan_safe: bool
) -> None:
    """Add a block to those gradients that are owned."""
    region = block_region(block)
    keys = keys_for_dots(args, scratch, tile, block)
    block = _compute_scores_and_d_probs(args, scratch, tile, block, keys)
    if not block.keys:
        return
    backpropagate_softmax(scratch, region)
    if args.seed.address:
        multiply(scratch.scores, scratch.keep, region)
    own_key = max(block.key, owned.key)
    own_keys = min(block.key + block.keys, owned.key_end) - own_key
    backpropagate_scores(args, scratch, tile, block, own_key, own_keys, owned.score_tensors)
    nan_safe = nan_safe and block.bitmasks != 0
    hide_in_block(scratch.scores, block, SKIP if nan_safe else ZERO)
    hide_in_block(scratch.d_scores, block, SKIP if nan_safe else ZERO)
    if own_keys > 0:
        _add_to_key_gradients(args, scratch, block, owned.sums, own_key, own_keys, nan_safe)
    deferred_keys = min(block.keys, owned.deferred_keys - block.key)
    if deferred_keys > 0:
        _add_to_key_gradients(
            args, scratch, block, owned.deferred, block.key, deferred_keys, nan_safe
        )
    if owned.queries:
        if args.bfloat16_dots:  # `keys` are still bfloat16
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
def _prefetch_block(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, owned: Owned
) -> None:
    """Ask for a block's keys and values, and for the sums of their gradients if those are owned."""
    stack = scratch.prefetches
    if owned.key <= block.key < owned.key_end:
        push_prefetch(stack, submatrix(owned.sums.k, block.key, 0), block.keys, args.dim)
        push_prefetch(stack, submatrix(owned.sums.v, block.key, 0), block.keys, args.v_dim)
    values = rows_of(args.v, tile.batch, tile.kv_head, block.key)
    keys = rows_of(args.k, tile.batch, tile.kv_head, block.key)
    push_prefetch(stack, values, block.keys, args.v_dim)
    push_prefetch(stack, keys, block.keys, args.dim)


@inner
def _backpropagate_blocks(
    args: Arguments, scratch: Scratch, tile: Tile, owned: Owned, nan_safe: bool
) -> None:
    """Visit each block of a loaded tile that adds to a gradient that is owned."""
    scratch.started_rows = 0
    seen_keys = tile.work // TILE
    is_long = seen_keys * (args.dim + args.v_dim) > _CACHED_NUMBERS
    blocks = 0
    block = first_block(args, tile) if owned.queries else block_reaching(args, tile, owned.key)
    while block.keys and (owned.queries or block.key < owned.key_end):
        if owned.queries and is_time_to_carry(blocks):
            carry_accumulator(scratch, tile.rows, args.dim, blocks)
        upcoming = next_block(args, tile, block)
        if is_long:
            _prefetch_block(args, scratch, tile, upcoming, owned)
        visible = with_bias(args, scratch, tile, block)
        if visible.keys:
            _backpropagate_block(args, scratch, tile, visible, owned, nan_safe)
        block = upcoming
        blocks += 1
    if owned.queries and blocks > CARRY_EVERY:
        collect_accumulator(scratch, tile.rows, args.dim)


@inner
def backpropagate_tile(args: Arguments, scratch: Scratch, tile: Tile, owned: Owned) -> None:
    """Add a tile's terms to the gradients that are owned."""
    nan_safe = sees_keys(tile) and not _load_tile(args, scratch, tile)
    d_q = rows_of(args.d_q, tile.batch, tile.head, tile.query)
    while True:
        _backpropagate_blocks(args, scratch, tile, owned, nan_safe)
        if not owned.queries:
            return
        finite = write_accumulator(scratch, d_q, tile.rows, args.dim, scratch.scale)
        if finite or nan_safe:
            break
        # A hidden key may have spoiled dQ, and nothing else. So go again, and write only that.
        nan_safe = True
        owned = Owned(
            queries=True,
            score_tensors=False,
            key=0,
            key_end=0,
            sums=owned.sums,
            deferred_keys=0,
            deferred=owned.deferred,
        )
    delta = per_row(args, args.delta, tile.batch, tile.head, tile.query)
    copy_out(delta, float_matrix(scratch.delta, 0), rows=1, columns=tile.rows, row_factors=0)


@inner
def prepare_scratch(args: Arguments, scratch: Scratch) -> None:
    """Fill the lines that no tile changes: the scale, and `d_row_sum` if the call has none."""
    for lane in range(0, TILE, LANES):
        store(float_at(scratch.d_row_sum, lane), splat(0.0))
        store(float_at(scratch.scale, lane), splat(args.scale))

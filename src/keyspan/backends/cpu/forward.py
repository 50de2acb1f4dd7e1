"""The forward pass: FlashAttention's online softmax, over the blocks that the plan lists.

    for each tile of queries:
        row_max, row_sum, accumulator = lowest, 0, 0
        for each block of keys that the tile sees:
            scores = modify_scores(scale * Q @ Kᵀ), and -inf where hidden
            new_max = max(row_max, max(scores))
            p = exp(scores - new_max)
            rescale = exp(row_max - new_max)
            row_sum = rescale * row_sum + sum(p)
            accumulator = rescale * accumulator + (p * keep) @ V
            row_max = new_max
        out = accumulator * inv_sum

A hidden NaN in `V` would reach `out` as `0 * NaN`. So a tile whose output is not finite is computed
again with NaN-safe products, and clean input pays only for that check.

Scratch:

    row_max, row_sum, rescale, inv_sum     lines, with a lane for each query
    scores                                 a block: the scores, and then p
    bias, keep                             blocks, where the call has a bias or dropout
    q_lines                                the tile's queries, transposed
    k_rows, v_rows                         a block's keys and values, if they need converting
    accumulator                            a row for each query
    total, total_sum, total_max            what `sums` has carried, and its `row_max` at that time
"""

from keyspan.backends.cpu.arguments import Arguments, per_row, rows_of, take_task
from keyspan.backends.cpu.blocks import (
    Block,
    Tile,
    first_block,
    head_work,
    next_block,
    sees_keys,
    tile_of,
)
from keyspan.backends.cpu.codegen import shared
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.matmul import SKIP
from keyspan.backends.cpu.matrix import (
    LINE_BYTES,
    all_finite,
    cell,
    copy_out,
    fill_with_zeros,
    float_matrix,
)
from keyspan.backends.cpu.prefetch import clear_prefetches, push_prefetch
from keyspan.backends.cpu.scores import (
    NEGATIVE_INFINITY,
    Region,
    block_region,
    draw_dropout,
    hide_in_block,
    inverse_sum,
    multiply,
    pad_for_exp_batch,
    with_bias,
)
from keyspan.backends.cpu.scratch import Scratch, rows_in, take_scratch
from keyspan.backends.cpu.simd import (
    EXP_BATCH,
    LOWEST,
    exp,
    exp_batch,
    float_at,
    fma,
    load,
    maximum,
    splat,
    store,
)
from keyspan.backends.cpu.sums import (
    CARRY_EVERY,
    carry,
    carry_accumulator,
    collect,
    collect_accumulator,
    is_time_to_carry,
)
from keyspan.backends.cpu.tiles import (
    accumulate,
    compute_scores,
    float32_values,
    keys_for_dots,
    load_queries,
    prefetch_keys,
    write_accumulator,
)
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE

_TASKS_PER_THREAD = 24  # enough that no thread waits long for the last one


@shared
def update_softmax(scratch: Scratch, region: Region) -> None:
    """Turn a block's scores into `p`, and update `row_max`, `row_sum` and `rescale`."""
    scores = scratch.scores
    for lane in range(region.lane, region.end_lane, LANES):
        pad_for_exp_batch(scores, region.lines, lane)
        row_max = load(float_at(scratch.row_max, lane))
        max0 = max1 = max2 = max3 = row_max  # four running maxima do not wait for each other
        for line in range(0, region.lines, 4):
            max0 = maximum(load(cell(scores, line, lane)), max0)
            max1 = maximum(load(cell(scores, line + 1, lane)), max1)
            max2 = maximum(load(cell(scores, line + 2, lane)), max2)
            max3 = maximum(load(cell(scores, line + 3, lane)), max3)
        new_max = maximum(maximum(max0, max1), maximum(max2, max3))
        block_sum = splat(0.0)
        for line in range(0, region.lines, EXP_BATCH):
            p = exp_batch(cell(scores, line, lane), LINE_BYTES, new_max)
            for i in range(EXP_BATCH):
                store(cell(scores, line + i, lane), p[i])
            for i in range(0, EXP_BATCH, 2):
                block_sum = block_sum + (p[i] + p[i + 1])
        rescale = exp(row_max - new_max)
        row_sum = load(float_at(scratch.row_sum, lane))
        store(float_at(scratch.row_sum, lane), fma(row_sum, rescale, block_sum))
        store(float_at(scratch.row_max, lane), new_max)
        store(float_at(scratch.rescale, lane), rescale)


@inner
def _attend_block(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, nan_safe: bool
) -> None:
    region = block_region(block)
    block = compute_scores(args, scratch, tile, block, keys_for_dots(args, scratch, tile, block))
    if not block.keys:
        return
    hide_in_block(scratch.scores, block, NEGATIVE_INFINITY)
    update_softmax(scratch, region)
    if args.seed.address:
        draw_dropout(args, scratch, tile, block)
        multiply(scratch.scores, scratch.keep, region)
    values = float32_values(args, scratch, tile, block)
    nan_safe = nan_safe and block.bitmasks != 0 and not all_finite(values, block.keys, args.v_dim)
    if nan_safe:
        hide_in_block(scratch.scores, block, SKIP)
    rescale = float_at(scratch.rescale, block.lane)
    accumulate(scratch, block, scratch.scores, values, args.v_dim, rescale, nan_safe)


@inner
def _rescale_totals(args: Arguments, scratch: Scratch, tile: Tile) -> None:
    """Bring what has been carried to the present `row_max`."""
    for lane in range(0, TILE, LANES):
        total_max = load(float_at(scratch.total_max, lane))
        rescale = exp(total_max - load(float_at(scratch.row_max, lane)))
        total_sum = float_at(scratch.total_sum, lane)
        store(total_sum, load(total_sum) * rescale)
        store(float_at(scratch.rescale, lane), rescale)
    total = rows_in(scratch, scratch.total, 0)
    copy_out(total, total, tile.rows, args.v_dim, row_factors=scratch.rescale)


@inner
def _carry(args: Arguments, scratch: Scratch, tile: Tile, blocks: int) -> None:
    """Carry `row_sum` and the accumulator, which have summed `blocks` blocks."""
    total_sum = float_matrix(scratch.total_sum, 0)
    if blocks == CARRY_EVERY:
        fill_with_zeros(total_sum, rows=1, columns=TILE)
    else:
        _rescale_totals(args, scratch, tile)
    carry(total_sum, float_matrix(scratch.row_sum, 0), rows=1, columns=TILE)
    carry_accumulator(scratch, tile.rows, args.v_dim, blocks)
    for lane in range(0, TILE, LANES):
        store(float_at(scratch.total_max, lane), load(float_at(scratch.row_max, lane)))


@inner
def _attend_blocks(args: Arguments, scratch: Scratch, tile: Tile, nan_safe: bool) -> bool:
    """Write a tile's output, and return whether it is finite."""
    scratch.started_rows = 0
    for lane in range(0, TILE, LANES):
        store(float_at(scratch.row_max, lane), splat(LOWEST))
        store(float_at(scratch.row_sum, lane), splat(0.0))
    blocks = 0
    block = first_block(args, tile)
    while block.keys:
        if is_time_to_carry(blocks):
            _carry(args, scratch, tile, blocks)
        visible = with_bias(args, scratch, tile, block)
        if visible.keys:
            _attend_block(args, scratch, tile, visible, nan_safe)
        block = next_block(args, tile, block)
        blocks += 1
    if blocks > CARRY_EVERY:
        _rescale_totals(args, scratch, tile)
        collect(float_matrix(scratch.total_sum, 0), float_matrix(scratch.row_sum, 0), 1, TILE)
        collect_accumulator(scratch, tile.rows, args.v_dim)
    for lane in range(0, scratch.started_rows, LANES):
        row_max = load(float_at(scratch.row_max, lane))
        row_sum = load(float_at(scratch.row_sum, lane))
        store(float_at(scratch.inv_sum, lane), inverse_sum(args, tile.head, row_max, row_sum))
    out = rows_of(args.out, tile.batch, tile.head, tile.query)
    return write_accumulator(scratch, out, tile.rows, args.v_dim, scratch.inv_sum)


@inner
def _attend_tile(args: Arguments, scratch: Scratch, tile: Tile) -> None:
    if sees_keys(tile):
        load_queries(args, scratch, tile)
    for nan_safe in (False, True):
        if _attend_blocks(args, scratch, tile, nan_safe):
            break
    row_max = per_row(args, args.row_max, tile.batch, tile.head, tile.query)
    row_sum = per_row(args, args.row_sum, tile.batch, tile.head, tile.query)
    copy_out(row_max, float_matrix(scratch.row_max, 0), rows=1, columns=tile.rows, row_factors=0)
    copy_out(row_sum, float_matrix(scratch.row_sum, 0), rows=1, columns=tile.rows, row_factors=0)


@inner
def _plan_prefetches(args: Arguments, scratch: Scratch, tile: Tile, upcoming: Tile) -> None:
    """Ask for this tile's output and the upcoming tile's inputs. The last asked comes first."""
    clear_prefetches(scratch.prefetches)
    prefetch_keys(args, scratch, args.k, args.v, tile, upcoming)
    if sees_keys(upcoming):
        queries = rows_of(args.q, upcoming.batch, upcoming.head, upcoming.query)
        push_prefetch(scratch.prefetches, queries, upcoming.rows, args.dim)
    out = rows_of(args.out, tile.batch, tile.head, tile.query)
    push_prefetch(scratch.prefetches, out, tile.rows, args.v_dim)


@inner
def _task_start(task: int, tasks: int, total_work: int) -> int:
    """The work that comes before a task. Tasks get shorter, so that the threads end together."""
    share_left = max(tasks - task, 0) / tasks
    return total_work - int(total_work * share_left * share_left)


def forward_kernel(args: Arguments) -> None:
    """Lay all tiles end to end by their work. A task is the tiles that start in a range of that.

    Each thread walks along all tiles, and computes those of the tasks that it takes. It holds a
    tile back until it knows its next one, whose memory it can then prefetch.
    """
    scratch = take_scratch(args)
    tasks = args.threads * _TASKS_PER_THREAD
    total_work = 0
    for batch in range(args.batch):
        for head in range(args.heads):
            total_work += head_work(args, batch, head)
    work = 0  # of the tiles walked past
    task_start = task_end = 0
    held = tile_of(args, 0, 0, 0)
    is_holding = False
    for batch in range(args.batch):
        for head in range(args.heads):
            if work + head_work(args, batch, head) <= task_start:
                work += head_work(args, batch, head)
                continue
            for index in range(args.tiles_per_head):
                tile = tile_of(args, batch, head, index)
                while work >= task_end:
                    task = take_task(args)
                    task_start = _task_start(task, tasks, total_work)
                    task_end = _task_start(task + 1, tasks, total_work)
                if work >= task_start:
                    if is_holding:
                        _plan_prefetches(args, scratch, held, tile)
                        _attend_tile(args, scratch, held)
                    held = tile
                    is_holding = True
                work += tile.work
    if is_holding:
        _attend_tile(args, scratch, held)

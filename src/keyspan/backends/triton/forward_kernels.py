"""The forward pass: FlashAttention-2's online softmax, over the runs of the plan.

One program takes a block of rows, and keeps their `OnlineSoftmax` in registers:

    for each run of the rows' tile, for each block of the run's keys:
        scores = block_scores(q @ kᵀ)
        new_max = max(row_max, max(scores))
        p = exp(scores - new_max)
        rescale = exp(row_max - new_max)
        row_sum = row_sum * rescale + sum(p)
        acc = acc * rescale + (p * keep) @ v
        row_max = new_max
    out = acc / (row_sum + exp(sink - row_max))

That loop is compiled twice: `MASKED`, and plain for the runs in which nothing is hidden. Neither
takes care of a hidden NaN. `nan_safe` says how a second launch does.

Decoding has too few rows to fill a GPU, so it follows Flash-Decoding. The query heads of a group
are *folded* into one block of rows, so that their keys are read once. The keys are *split* among
programs, and `join_kernel` merges the splits' softmaxes. These wait in a float32 scratch:

    (splits, blocks of rows, [row_max: rows | row_sum: rows | acc: rows × padded v_dim])
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from keyspan.backends.triton.blocks import (
    PositionRange,
    Strided,
    ceil_div,
    consecutive,
    load_vectors,
    padded,
    rows_by_keys,
    store_vectors,
)
from keyspan.backends.triton.elementwise import exp
from keyspan.backends.triton.nan_safe import add_weighted, all_finite, flag_pointer
from keyspan.backends.triton.scores import (
    Operands,
    block_scores,
    dot,
    dropout_factors,
)
from keyspan.backends.triton.tables import (
    PlanTable,
    Run,
    is_full,
    read_plan,
    read_run,
    runs_of_row,
    visible_cells,
)

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


class OnlineSoftmax(NamedTuple):
    """What a block of rows has gathered from the keys so far."""

    acc: tl.tensor
    row_max: tl.tensor
    row_sum: tl.tensor


class ForwardOutputs(NamedTuple):
    """A `Result` as the kernels take it."""

    out: Strided
    row_max: tl.tensor
    row_sum: tl.tensor


@triton.constexpr_function
def split_scratch_size(rows: int, v_dim: int) -> int:
    """Return how many floats one split of one block of rows takes in the scratch."""
    return rows * (2 + padded(v_dim))


@triton.jit
def rows_of_program(operands: Operands, plan: PlanTable, CONFIG: tl.constexpr) -> PositionRange:
    """Return this program's rows. A head's last rows often see the most, so they start first."""
    blocks_per_head = ceil_div(plan.q_len, CONFIG.rows)
    batch_head = tl.program_id(0) // blocks_per_head
    batch = batch_head // operands.heads
    head = batch_head % operands.heads
    first_row = (blocks_per_head - 1 - tl.program_id(0) % blocks_per_head) * CONFIG.rows
    return consecutive(batch, head, first_row, plan.q_len, CONFIG.rows)


@triton.jit
def row_offsets(operands: Operands, plan: PlanTable, rows: PositionRange) -> tl.tensor:
    """Return where `rows` are in a contiguous `(batch, heads, q_len)` tensor."""
    batch_head = rows.batch.to(tl.int64) * operands.heads + rows.head
    return batch_head * plan.q_len + rows.first + rows.offsets


@triton.jit
def _empty_softmax(CONFIG: tl.constexpr) -> OnlineSoftmax:
    return OnlineSoftmax(
        acc=tl.full((CONFIG.rows, padded(CONFIG.v_dim)), 0, tl.float32),
        row_max=tl.full((CONFIG.rows,), _LOWEST, tl.float32),  # -inf would make `rescale` NaN
        row_sum=tl.full((CONFIG.rows,), 0, tl.float32),
    )


@triton.jit
def _attend_to_run(
    operands: Operands,
    plan: PlanTable,
    run: Run,
    rows: PositionRange,
    kv_head: tl.tensor,
    q: tl.tensor,
    softmax: OnlineSoftmax,
    CONFIG: tl.constexpr,
    MASKED: tl.constexpr,
) -> OnlineSoftmax:
    """Add the keys of one run to the softmax of `rows`."""
    acc, row_max, row_sum = softmax
    for step in range(ceil_div(run.end - run.start, CONFIG.keys)):
        first_key = run.start + step * CONFIG.keys
        keys = consecutive(
            rows.batch, kv_head, first_key, plan.kv_len if MASKED else None, CONFIG.keys
        )
        block = rows_by_keys(rows, keys)
        visible = visible_cells(plan, run, block, MASKED)
        k = load_vectors(operands.k, keys, CONFIG.dim)
        scored = block_scores(operands, block, dot(q, tl.trans(k)), visible, CONFIG, MASKED)

        new_max = tl.maximum(row_max, tl.max(scored.scores, 1))
        p = exp(scored.scores - new_max[:, None])
        rescale = exp(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        row_max = new_max

        v = load_vectors(operands.v, keys, CONFIG.v_dim)
        p *= dropout_factors(operands, block)
        acc = add_weighted(acc * rescale[:, None], p, v, scored.visible, CONFIG.nan_safe)
    return OnlineSoftmax(acc=acc, row_max=row_max, row_sum=row_sum)


@triton.jit
def _split_of_run(run: Run, split: tl.tensor, splits: tl.tensor, CONFIG: tl.constexpr) -> Run:
    """Return one of `splits` even parts of a run. It may be empty."""
    steps = ceil_div(run.end - run.start, CONFIG.keys).to(tl.int64)
    start = run.start + steps * split // splits * CONFIG.keys
    end = tl.minimum(run.start + steps * (split + 1) // splits * CONFIG.keys, run.end)
    return Run(start=start.to(tl.int32), end=end.to(tl.int32), bitmask=run.bitmask, step=run.step)


@triton.jit
def _attend(
    operands: Operands,
    plan: PlanTable,
    rows: PositionRange,
    first_head: tl.tensor,
    CONFIG: tl.constexpr,
    split: tl.tensor = None,
    splits: tl.tensor = None,
) -> OnlineSoftmax:
    """Compute the softmax of `rows` over all their keys, or over one split of them.

    All the rows share the runs and the head of keys of the first one.
    """
    q = load_vectors(operands.q, rows, CONFIG.dim)
    kv_head = first_head // operands.group
    softmax = _empty_softmax(CONFIG)
    first_run, end_run = runs_of_row(plan, rows.batch, first_head, rows.first)
    for number in range(first_run, end_run):
        run = read_run(plan, number)
        if splits is not None:
            # Adding `number` deals the short runs out among the splits in turn.
            run = _split_of_run(run, (split + number) % splits, splits, CONFIG)
        if run.start < run.end:
            if not CONFIG.nan_safe and is_full(run):
                softmax = _attend_to_run(
                    operands, plan, run, rows, kv_head, q, softmax, CONFIG, MASKED=False
                )
            else:
                softmax = _attend_to_run(
                    operands, plan, run, rows, kv_head, q, softmax, CONFIG, MASKED=True
                )
    return softmax


@triton.jit
def _write_outputs(
    operands: Operands,
    plan: PlanTable,
    rows: PositionRange,
    softmax: OnlineSoftmax,
    outputs: ForwardOutputs,
    CONFIG: tl.constexpr,
) -> None:
    """Normalise a finished softmax and store it. A row that saw nothing gets zeros."""
    denominator = softmax.row_sum
    if operands.sinks is not None:
        heads = tl.broadcast_to(rows.head, (CONFIG.rows,))
        sink = tl.load(operands.sinks + heads, mask=rows.in_bounds, other=0.0)
        denominator += exp(sink - softmax.row_max)
    inv_sum = tl.where(softmax.row_sum == 0, 0.0, 1 / denominator)
    store_vectors(outputs.out, rows, softmax.acc * inv_sum[:, None], CONFIG.v_dim)
    offsets = row_offsets(operands, plan, rows)
    tl.store(outputs.row_max + offsets, softmax.row_max, mask=rows.in_bounds)
    tl.store(outputs.row_sum + offsets, softmax.row_sum, mask=rows.in_bounds)


@triton.jit
def forward_kernel(
    operands: Operands,
    plan_table: tl.tensor,
    outputs: ForwardOutputs,
    finite_flags: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute the outputs of one block of one head's rows."""
    operands, outputs = operands, outputs  # see Strided
    if CONFIG.nan_safe and tl.load(flag_pointer(finite_flags)):
        return
    plan = read_plan(plan_table)
    rows = rows_of_program(operands, plan, CONFIG)
    softmax = _attend(operands, plan, rows, rows.head, CONFIG)
    _write_outputs(operands, plan, rows, softmax, outputs, CONFIG)
    if not CONFIG.nan_safe:
        tl.store(flag_pointer(finite_flags), all_finite(softmax.acc))


@triton.jit
def _folded_rows(
    operands: Operands, plan: PlanTable, folded_heads: tl.tensor, CONFIG: tl.constexpr
) -> tuple[PositionRange, tl.tensor]:
    """Return all the rows of this program's `folded_heads` heads, and the first of those heads."""
    batch_head = tl.program_id(0).to(tl.int64) * folded_heads
    first_head = batch_head % operands.heads
    slots = tl.arange(0, CONFIG.rows)
    member = slots // plan.q_len
    rows = PositionRange(
        batch=batch_head // operands.heads,
        head=first_head + member,
        first=0,
        offsets=slots % plan.q_len,
        in_bounds=member < folded_heads,
    )
    return rows, first_head


@triton.jit
def _split_pointers(scratch: tl.tensor, split: tl.tensor, CONFIG: tl.constexpr) -> OnlineSoftmax:
    """Point at where one split of this program's rows is kept in the scratch."""
    number = tl.cast(split, tl.int64) * tl.num_programs(0) + tl.program_id(0)
    start = scratch + number * split_scratch_size(CONFIG.rows, CONFIG.v_dim)
    slots = tl.arange(0, CONFIG.rows)
    acc_offsets = (
        slots[:, None] * padded(CONFIG.v_dim) + tl.arange(0, padded(CONFIG.v_dim))[None, :]
    )
    return OnlineSoftmax(
        row_max=start + slots,
        row_sum=start + CONFIG.rows + slots,
        acc=start + 2 * CONFIG.rows + acc_offsets,
    )


@triton.jit(do_not_specialize=["folded_heads", "splits"])
def decode_kernel(
    operands: Operands,
    plan_table: tl.tensor,
    outputs: ForwardOutputs,
    scratch: tl.tensor,
    folded_heads: tl.tensor,
    splits: tl.tensor,
    finite_flags: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute the softmax of some folded heads over one split of their keys."""
    operands, outputs = operands, outputs  # see Strided
    if CONFIG.nan_safe and tl.load(flag_pointer(finite_flags)):
        return
    plan = read_plan(plan_table)
    split = tl.program_id(1)
    rows, first_head = _folded_rows(operands, plan, folded_heads, CONFIG)
    softmax = _attend(operands, plan, rows, first_head, CONFIG, split, splits)
    if splits == 1:
        _write_outputs(operands, plan, rows, softmax, outputs, CONFIG)
    else:
        pointers = _split_pointers(scratch, split, CONFIG)
        tl.store(pointers.acc, softmax.acc, mask=rows.in_bounds[:, None])
        tl.store(pointers.row_max, softmax.row_max, mask=rows.in_bounds)
        tl.store(pointers.row_sum, softmax.row_sum, mask=rows.in_bounds)
    if not CONFIG.nan_safe:
        tl.store(flag_pointer(finite_flags), all_finite(softmax.acc))


@triton.jit(do_not_specialize=["folded_heads", "splits"])
def join_kernel(
    operands: Operands,
    plan_table: tl.tensor,
    outputs: ForwardOutputs,
    scratch: tl.tensor,
    folded_heads: tl.tensor,
    splits: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Merge the splits that `decode_kernel` left in the scratch, and write the outputs."""
    operands, outputs = operands, outputs  # see Strided
    plan = read_plan(plan_table)
    rows, _first_head = _folded_rows(operands, plan, folded_heads, CONFIG)
    acc, row_max, row_sum = _empty_softmax(CONFIG)
    for split in range(splits):
        pointers = _split_pointers(scratch, split, CONFIG)
        split_acc = tl.load(pointers.acc, mask=rows.in_bounds[:, None], other=0.0)
        split_max = tl.load(pointers.row_max, mask=rows.in_bounds, other=0.0)
        split_sum = tl.load(pointers.row_sum, mask=rows.in_bounds, other=0.0)

        new_max = tl.maximum(row_max, split_max)
        rescale = exp(row_max - new_max)
        split_rescale = exp(split_max - new_max)
        acc = acc * rescale[:, None] + split_acc * split_rescale[:, None]
        row_sum = row_sum * rescale + split_sum * split_rescale
        row_max = new_max
    softmax = OnlineSoftmax(acc=acc, row_max=row_max, row_sum=row_sum)
    _write_outputs(operands, plan, rows, softmax, outputs, CONFIG)

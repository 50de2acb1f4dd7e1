"""The forward pass: an online softmax over the runs of a tile.

In decoding, the query heads of a group are *folded* into one set of rows, so that their keys are
read once, and the keys are *split* among programs, whose softmaxes `join_kernel` merges.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from keyspan.backends.triton.scores import LOWEST, Call, allowed, by_rows, dot, keep, mix, score
from keyspan.backends.triton.tables import ALL, Plan, Run, parts, read_plan, read_run, runs_of
from keyspan.backends.triton.views import Lines, View, load, store


class Softmax(NamedTuple):
    """The values of some rows, weighted relative to `peak` and summed."""

    sums: tl.tensor
    peak: tl.tensor
    total: tl.tensor


class Results(NamedTuple):
    out: View
    peak: tl.tensor
    total: tl.tensor


@triton.jit
def _empty(C: tl.constexpr) -> Softmax:
    sums = tl.full((C.rows, C.v_width), 0, tl.float32)
    return Softmax(sums, tl.full((C.rows,), LOWEST, tl.float32), tl.full((C.rows,), 0, tl.float32))


@triton.jit
def _attend(
    call: Call, plan: Plan, run: Run, rows: Lines, q: tl.tensor, kv_head: tl.tensor,
    state: Softmax, C: tl.constexpr, PARTIAL: tl.constexpr,
) -> Softmax:  # fmt: skip
    sums, peak, total = state
    for step in range(parts(run.end - run.start, C.keys)):
        key = run.start + step * C.keys + tl.arange(0, C.keys)
        keys = Lines(rows.batch, kv_head, key, (key < plan.kv_len) | (not PARTIAL))
        block = by_rows(rows, keys)
        visible = allowed(call, plan, run, block, PARTIAL)
        if call.cells is None or tl.max(visible.to(tl.int32)) > 0:
            dots = dot(q, tl.trans(load(call.k, keys, C.dim, C.width)))
            s, visible, _bend = score(call, block, dots, visible, PARTIAL)
            higher = tl.maximum(peak, tl.max(s, 1))
            e, shrink = tl.exp(s - higher[:, None]), tl.exp(peak - higher)
            peak, total = higher, total * shrink + tl.sum(e, 1)
            v = load(call.v, keys, C.v_dim, C.v_width)
            sums = mix(sums * shrink[:, None], e * keep(call, block), v, visible, PARTIAL)
    return Softmax(sums, peak, total)


@triton.jit
def _share(run: Run, split: tl.tensor, splits: tl.tensor, C: tl.constexpr) -> Run:
    """One of `splits` even parts of a run, which may be empty."""
    steps = parts(run.end - run.start, C.keys).to(tl.int64)
    start = run.start + steps * split // splits * C.keys
    end = tl.minimum(run.start + steps * (split + 1) // splits * C.keys, run.end)
    return Run(start.to(tl.int32), end.to(tl.int32), run.word, run.step)


@triton.jit
def _sweep(
    call: Call, plan: Plan, rows: Lines, head: tl.tensor, row: tl.tensor,
    split: tl.tensor, splits: tl.tensor, C: tl.constexpr,
) -> Softmax:  # fmt: skip
    """The softmax of rows that have the runs of `head` and `row`."""
    q, state = load(call.q, rows, C.dim, C.width), _empty(C)
    first, last = runs_of(plan, rows.batch, head, row)
    for number in range(first, last):
        run = read_run(plan, number)
        whole = (run.word == ALL) & (run.step == 0)
        if splits is not None:
            run = _share(run, (split + number) % splits, splits, C)  # short runs go round
        if run.start < run.end:
            if call.bias is None and call.cells is None and whole:
                state = _attend(call, plan, run, rows, q, head // call.group, state, C, False)
            else:
                state = _attend(call, plan, run, rows, q, head // call.group, state, C, True)
    return state


@triton.jit
def row_numbers(call: Call, plan: Plan, rows: Lines) -> tl.tensor:
    """Where rows are in a contiguous `(batch, heads, q_len)` tensor."""
    return (rows.batch * call.heads + rows.head) * plan.q_len + rows.position


@triton.jit
def _finish(
    call: Call, plan: Plan, rows: Lines, state: Softmax, results: Results, C: tl.constexpr
) -> None:
    whole = state.total
    if call.sinks is not None:
        heads = tl.broadcast_to(rows.head, (C.rows,))
        whole += tl.exp(tl.load(call.sinks + heads, rows.live, 0.0) - state.peak)
    inverse = tl.where(state.total == 0, 0.0, 1 / whole)
    store(results.out, rows, state.sums * inverse[:, None], C.v_dim)
    numbers = row_numbers(call, plan, rows)
    tl.store(results.peak + numbers, state.peak, rows.live)
    tl.store(results.total + numbers, state.total, rows.live)


@triton.jit
def own_rows(call: Call, plan: Plan, C: tl.constexpr) -> tuple[Lines, tl.tensor]:
    """A program's rows, and the first of them. Late ones, which often see most, start first."""
    count = parts(plan.q_len, C.rows)
    head, first = (
        (tl.program_id(0) // count).to(tl.int64),
        (count - 1 - tl.program_id(0) % count) * C.rows,
    )
    row = first + tl.arange(0, C.rows)
    return Lines(head // call.heads, head % call.heads, row, row < plan.q_len), first


@triton.jit
def forward_kernel(call: Call, table: tl.tensor, results: Results, C: tl.constexpr) -> None:
    call, results = call, results  # see View
    plan = read_plan(table)
    rows, first = own_rows(call, plan, C)
    _finish(call, plan, rows, _sweep(call, plan, rows, rows.head, first, None, None, C), results, C)


@triton.jit
def _folded_rows(
    call: Call, plan: Plan, folded: tl.tensor, C: tl.constexpr
) -> tuple[Lines, tl.tensor]:
    """All the queries of a program's `folded` heads, and the first of these heads."""
    first, line = tl.program_id(0).to(tl.int64) * folded, tl.arange(0, C.rows)
    head, member = first % call.heads, line // plan.q_len
    return Lines(first // call.heads, head + member, line % plan.q_len, member < folded), head


@triton.jit
def _slots(spare: tl.tensor, split: tl.tensor, C: tl.constexpr) -> Softmax:
    """The addresses of a split's softmax."""
    task = split.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    start, line = spare + task * C.rows * (C.v_width + 2), tl.arange(0, C.rows)
    sums = start + (2 * C.rows + line[:, None] * C.v_width + tl.arange(0, C.v_width)[None, :])
    return Softmax(sums, start + line, start + C.rows + line)


@triton.jit(do_not_specialize=["folded", "splits"])
def decode_kernel(
    call: Call, table: tl.tensor, results: Results, spare: tl.tensor,
    folded: tl.tensor, splits: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    call, results = call, results  # see View
    plan, split = read_plan(table), tl.program_id(1)
    rows, head = _folded_rows(call, plan, folded, C)
    state = _sweep(call, plan, rows, head, 0, split, splits, C)
    if splits == 1:
        _finish(call, plan, rows, state, results, C)
    else:
        slots = _slots(spare, split, C)
        tl.store(slots.sums, state.sums, rows.live[:, None])
        tl.store(slots.peak, state.peak, rows.live)
        tl.store(slots.total, state.total, rows.live)


@triton.jit(do_not_specialize=["folded", "splits"])
def join_kernel(
    call: Call, table: tl.tensor, results: Results, spare: tl.tensor,
    folded: tl.tensor, splits: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    call, results = call, results  # see View
    plan = read_plan(table)
    rows, _head = _folded_rows(call, plan, folded, C)
    sums, peak, total = _empty(C)
    for split in range(splits):
        slots = _slots(spare, tl.cast(split, tl.int32), C)
        other = tl.load(slots.peak, rows.live, 0.0)
        higher = tl.maximum(peak, other)
        shrink, share = tl.exp(peak - higher), tl.exp(other - higher)
        sums = (
            sums * shrink[:, None] + tl.load(slots.sums, rows.live[:, None], 0.0) * share[:, None]
        )
        peak, total = higher, total * shrink + tl.load(slots.total, rows.live, 0.0) * share
    _finish(call, plan, rows, Softmax(sums, peak, total), results, C)

"""The backward pass: a kernel each for the queries, the keys and values, and the bias.

Each recomputes the weights, so that every number has one writer and no sum needs atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from keyspan.backends.triton.forward import own_rows, row_numbers
from keyspan.backends.triton.scores import (
    Block,
    Call,
    allowed,
    by_keys,
    by_rows,
    cell_addresses,
    dot,
    keep,
    mix,
    score,
)
from keyspan.backends.triton.tables import (
    ALL,
    FANOUT,
    TILE,
    Plan,
    Run,
    Tree,
    parts,
    read_plan,
    read_run,
    read_tree,
    runs_of,
)
from keyspan.backends.triton.views import Lines, View, load, store


class Saved(NamedTuple):
    """The `Result` and `Upstream` of a call. `queries_kernel` writes `delta` for the others."""

    out: View
    d_out: View
    peak: tl.tensor
    inverse: tl.tensor
    d_total: tl.tensor
    delta: tl.tensor


class Queries(NamedTuple):
    """All that the gradients need of some rows."""

    q: tl.tensor
    d_out: tl.tensor
    peak: tl.tensor
    inverse: tl.tensor
    shift: tl.tensor  # what a row takes from each of its slopes, over `e`


class Keys(NamedTuple):
    lines: Lines
    k: tl.tensor
    v: tl.tensor


class KeySums(NamedTuple):
    d_k: tl.tensor
    d_v: tl.tensor
    d_bias: tl.tensor


@triton.jit
def _queries(
    call: Call, plan: Plan, saved: Saved, rows: Lines, C: tl.constexpr, delta: tl.tensor = None
) -> Queries:
    d_out, numbers = load(saved.d_out, rows, C.v_dim, C.v_width), row_numbers(call, plan, rows)
    if delta is None:
        delta = tl.load(saved.delta + numbers, rows.live, 0.0)
    inverse = tl.load(saved.inverse + numbers, rows.live, 0.0)
    shift = inverse * delta
    if saved.d_total is not None:
        shift -= tl.load(saved.d_total + numbers, rows.live, 0.0)
    peak = tl.load(saved.peak + numbers, rows.live, 0.0)
    return Queries(load(call.q, rows, C.dim, C.width), d_out, peak, inverse, shift)


@triton.jit
def _keys(call: Call, lines: Lines, C: tl.constexpr) -> Keys:
    return Keys(lines, load(call.k, lines, C.dim, C.width), load(call.v, lines, C.v_dim, C.v_width))


@triton.jit
def _slopes(
    call: Call, block: Block, visible: tl.tensor, queries: Queries, keys: Keys,
    PARTIAL: tl.constexpr, KEY_AXIS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The weights after dropout, the slopes of the scores and of `q·k`, and what is visible."""
    if KEY_AXIS == 0:
        dots, pulls = dot(keys.k, tl.trans(queries.q)), dot(keys.v, tl.trans(queries.d_out))
    else:
        dots, pulls = dot(queries.q, tl.trans(keys.k)), dot(queries.d_out, tl.trans(keys.v))
    s, visible, bend = score(call, block, dots, visible, PARTIAL)
    e = tl.exp(s - tl.expand_dims(queries.peak, KEY_AXIS))
    weights = e * tl.expand_dims(queries.inverse, KEY_AXIS) * keep(call, block)
    slopes = weights * pulls - e * tl.expand_dims(queries.shift, KEY_AXIS)
    inner = slopes * bend
    if PARTIAL:
        weights, slopes = tl.where(visible, weights, 0.0), tl.where(visible, slopes, 0.0)
        inner = tl.where(visible, inner, 0.0)
    return weights, slopes, inner, visible


@triton.jit
def _along_run(
    call: Call, plan: Plan, run: Run, rows: Lines, queries: Queries, sums: tl.tensor,
    C: tl.constexpr, PARTIAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add to the queries' gradient or, where `sums` is one number a row, add up the slopes."""
    for step in range(parts(run.end - run.start, C.keys)):
        key = run.start + step * C.keys + tl.arange(0, C.keys)
        lines = Lines(rows.batch, rows.head // call.group, key, (key < plan.kv_len) | (not PARTIAL))
        block = by_rows(rows, lines)
        visible = allowed(call, plan, run, block, PARTIAL)
        if call.cells is None or tl.max(visible.to(tl.int32)) > 0:
            keys = _keys(call, lines, C)
            _weights, outer, slopes, visible = _slopes(
                call, block, visible, queries, keys, PARTIAL, 1
            )
            if len(sums.shape) == 1:
                sums += tl.sum(outer, 1)
            else:
                sums = mix(sums, slopes, keys.k, visible, PARTIAL)
    return sums


@triton.jit
def _delta(
    call: Call, plan: Plan, saved: Saved, rows: Lines, first: tl.tensor, last: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In either of the forms that `contract` gives. Few keys are those of two blocks."""
    out = load(saved.out, rows, C.v_dim, C.v_width).to(tl.float32)
    delta = tl.sum(out * load(saved.d_out, rows, C.v_dim, C.v_width).to(tl.float32), 1)
    if call.bias is not None or call.seed is not None or C.dim != C.v_dim:
        keys = 0
        for number in range(first, tl.minimum(last, first + 3)):
            run = read_run(plan, number)
            keys += run.end - run.start
        if keys <= 2 * TILE:
            delta = tl.full((C.rows,), 0, tl.float32)
            read = _queries(call, plan, saved, rows, C, delta)
            unshifted = Queries(read.q, read.d_out, read.peak, read.inverse, delta)
            for number in range(first, last):
                run = read_run(plan, number)
                delta = _along_run(call, plan, run, rows, unshifted, delta, C, True)
    return delta


@triton.jit
def queries_kernel(call: Call, table: tl.tensor, saved: Saved, d_q: View, C: tl.constexpr) -> None:
    call, saved = call, saved  # see View
    plan = read_plan(table)
    rows, row = own_rows(call, plan, C)
    first, last = runs_of(plan, rows.batch, rows.head, row)
    delta = _delta(call, plan, saved, rows, first, last, C)
    tl.store(saved.delta + row_numbers(call, plan, rows), delta, rows.live)
    queries = _queries(call, plan, saved, rows, C, delta)
    sums = tl.full((C.rows, C.width), 0, tl.float32)
    for number in range(first, last):
        run = read_run(plan, number)
        if call.bias is None and call.cells is None and (run.word == ALL) & (run.step == 0):
            sums = _along_run(call, plan, run, rows, queries, sums, C, False)
        else:
            sums = _along_run(call, plan, run, rows, queries, sums, C, True)
    store(d_q, rows, sums * call.scale, C.dim)


@triton.jit
def _along_list(
    call: Call, plan: Plan, saved: Saved, entries: tl.tensor, count: tl.tensor, head: tl.tensor,
    keys: Keys, sums: KeySums, C: tl.constexpr, PARTIAL: tl.constexpr,
) -> KeySums:  # fmt: skip
    d_k, d_v, d_bias = sums
    per_tile = TILE // C.rows
    for step in range(count.to(tl.int32) * per_tile):
        entry = entries + step // per_tile * 3
        row = tl.load(entry).to(tl.int32) + step % per_tile * C.rows + tl.arange(0, C.rows)
        rows = Lines(keys.lines.batch, head, row, (row < plan.q_len) | (not PARTIAL))
        block, run = by_keys(rows, keys.lines), Run(0, 0, tl.load(entry + 1), tl.load(entry + 2))
        visible = allowed(call, plan, run, block, PARTIAL)
        if call.cells is None or tl.max(visible.to(tl.int32)) > 0:
            queries = _queries(call, plan, saved, rows, C)
            weights, outer, slopes, visible = _slopes(
                call, block, visible, queries, keys, PARTIAL, 0
            )
            d_v = mix(d_v, weights, queries.d_out, visible, PARTIAL)
            d_k = mix(d_k, slopes, queries.q, visible, PARTIAL)
            if call.bias is not None:
                d_bias += tl.sum(outer, 1)
    return KeySums(d_k, d_v, d_bias)


@triton.jit
def _up_the_tree(
    call: Call, plan: Plan, tree: Tree, saved: Saved, head: tl.tensor, node: tl.tensor,
    keys: Keys, sums: KeySums, C: tl.constexpr,
) -> KeySums:  # fmt: skip
    """Add what one query head gives the keys of the column `node`."""
    mask_head = keys.lines.batch * plan.batch_step + head * plan.head_step
    level, width = tree.first + 2 * mask_head * tree.nodes, parts(plan.kv_len, TILE)
    for _level in range(tree.levels):
        first, last = tl.load(level + 2 * node), tl.load(level + 2 * node + 2)
        if call.bias is None and call.cells is None:
            middle, entries = tl.load(level + 2 * node + 1), tree.entries + 3 * first
            sums = _along_list(
                call, plan, saved, entries, middle - first, head, keys, sums, C, False
            )
            first = middle
        entries = tree.entries + 3 * first
        sums = _along_list(call, plan, saved, entries, last - first, head, keys, sums, C, True)
        level, width, node = level + 2 * width, parts(width, FANOUT), node // FANOUT
    return sums


@triton.jit
def keys_kernel(
    call: Call, table: tl.tensor, tree_table: tl.tensor, saved: Saved,
    d_k: View, d_v: View, d_bias: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """`d_bias`, for a bias that all rows share, is `(batch, heads, kv_len)`."""
    call, saved = call, saved  # see View
    plan, tree = read_plan(table), read_tree(tree_table)
    count, kv_heads = parts(plan.kv_len, C.keys), call.heads // call.group
    task, first = (tl.program_id(0) // count).to(tl.int64), tl.program_id(0) % count * C.keys
    key = first + tl.arange(0, C.keys)
    lines = Lines(task // kv_heads, task % kv_heads, key, key < plan.kv_len)
    keys, zeros = _keys(call, lines, C), tl.full((C.keys,), 0, tl.float32)
    k_sums = tl.full((C.keys, C.width), 0, tl.float32)
    v_sums = tl.full((C.keys, C.v_width), 0, tl.float32)
    for member in range(call.group):
        head, sums = lines.head * call.group + member, KeySums(k_sums, v_sums, zeros)
        k_sums, v_sums, slopes = _up_the_tree(
            call, plan, tree, saved, head, first // TILE, keys, sums, C
        )
        if d_bias is not None:
            tl.store(d_bias + (task * call.group + member) * plan.kv_len + key, slopes, lines.live)
    store(d_k, lines, k_sums * call.scale, C.dim)
    store(d_v, lines, v_sums, C.v_dim)


@triton.jit
def _run_at(
    plan: Plan, batch: tl.tensor, head: tl.tensor, row: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """The number of the run that holds a cell, or -1."""
    low, high = runs_of(plan, batch, head, row)
    found = tl.full((), -1, tl.int64)
    while low < high:
        middle = (low + high) // 2
        run = read_run(plan, middle)
        found = tl.where((run.start <= key) & (key < run.end), middle, found)
        low, high = (
            tl.where(run.start <= key, middle + 1, low),
            tl.where(key < run.end, middle, high),
        )
    return found


@triton.jit(do_not_specialize=["batches", "heads"])
def bias_kernel(
    call: Call, table: tl.tensor, saved: Saved, d_bias: View,
    batches: tl.tensor, heads: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """One block of the gradient of a bias that `batches` sequences and `heads` heads share."""
    call, saved = call, saved  # see View
    plan = read_plan(table)
    across, down, owners = (
        parts(plan.kv_len, C.keys),
        parts(plan.q_len, C.rows),
        call.heads // heads,
    )
    first_key, first_row = (
        tl.program_id(0) % across * C.keys,
        tl.program_id(0) // across % down * C.rows,
    )
    owner = (tl.program_id(0) // across // down).to(tl.int64)
    row, key = first_row + tl.arange(0, C.rows), first_key + tl.arange(0, C.keys)
    sums = tl.full((C.rows, C.keys), 0, tl.float32)
    for sharer in range(batches * heads):
        batch, head = owner // owners + sharer // heads, owner % owners + sharer % heads
        number = _run_at(plan, batch, head, first_row, first_key)
        if number >= 0:
            run, rows = read_run(plan, number), Lines(batch, head, row, row < plan.q_len)
            keys = _keys(call, Lines(batch, head // call.group, key, key < plan.kv_len), C)
            block, queries = by_rows(rows, keys.lines), _queries(call, plan, saved, rows, C)
            sums += _slopes(
                call, block, allowed(call, plan, run, block, True), queries, keys, True, 1
            )[1]
    live = (row < plan.q_len)[:, None] & (key < plan.kv_len)[None, :]
    own = Block(owner // owners, owner % owners, row[:, None], key[None, :], live)
    tl.store(cell_addresses(d_bias, own), sums, live)

"""The backward pass: FlashAttention-2's, with one kernel for each gradient and no atomics.

Each kernel computes the weights of its blocks again, from the saved `row_max` and `inv_sum`:

    p = exp(block_scores(q @ kᵀ) - row_max)
    probs = p * inv_sum * keep
    d_probs = d_out @ vᵀ
    d_scores = probs * d_probs - p * (inv_sum * delta - d_row_sum)
    d_qk = d_scores * (the derivative of block_scores)

    kernel      a program owns      and sums                    over
    queries     a block of rows     d_q += d_qk @ k             the runs of its tile
    keys        a block of keys     d_k += d_qkᵀ @ q            the tiles of its column, in each
                                    d_v += probsᵀ @ d_out       query head of its group
    bias        a block of cells    d_bias += d_scores          the heads that share the block

`queries_kernel` runs first, since it also writes `delta` for the others. There is no scratch: each
sum stays in registers until it is complete.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from keyspan.backends import contract
from keyspan.backends.triton.blocks import (
    BlockPositions,
    Positions,
    Strided,
    ceil_div,
    cell_pointers,
    keys_by_rows,
    load_vectors,
    padded,
    rows_by_keys,
    store_vectors,
)
from keyspan.backends.triton.forward_kernels import row_offsets, rows_of_program
from keyspan.backends.triton.scores import (
    Operands,
    add_weighted,
    block_scores,
    dot,
    dropout_factors,
    visible_cells,
)
from keyspan.backends.triton.tables import (
    TILE,
    TREE_FANOUT,
    PlanTable,
    Run,
    TreeTable,
    is_full,
    mask_head_of,
    read_entry,
    read_plan,
    read_run,
    read_tree,
    runs_of_row,
)

_FEW_KEYS = tl.constexpr(contract.few_keys(TILE.value))


class BackwardInputs(NamedTuple):
    """A `Result`, its `ResultGradient` and `delta`, as the kernels take them."""

    out: Strided
    d_out: Strided
    row_max: tl.tensor
    inv_sum: tl.tensor
    d_row_sum: tl.tensor | None
    delta: tl.tensor


class LoadedRows(NamedTuple):
    """All that the gradients need of a block of rows."""

    q: tl.tensor
    d_out: tl.tensor
    row_max: tl.tensor
    inv_sum: tl.tensor
    baseline: tl.tensor  # inv_sum * delta - d_row_sum


class LoadedKeys(NamedTuple):
    """All that the gradients need of a block of keys."""

    k: tl.tensor
    v: tl.tensor


class BlockGradients(NamedTuple):
    """The matrices of one block, which are all 0 where it is hidden."""

    probs: tl.tensor
    d_scores: tl.tensor
    d_qk: tl.tensor  # without the factor `scale`, which is applied once to each finished sum
    visible: tl.tensor


class KeyGradients(NamedTuple):
    """The running sums of a block of keys."""

    d_k: tl.tensor
    d_v: tl.tensor
    d_bias: tl.tensor


@triton.jit
def _load_rows(
    operands: Operands,
    plan: PlanTable,
    inputs: BackwardInputs,
    rows: Positions,
    CONFIG: tl.constexpr,
    delta: tl.tensor = None,
) -> LoadedRows:
    """Load a block of rows. `delta` is loaded too, unless it is given."""
    offsets = row_offsets(operands, plan, rows)
    if delta is None:
        delta = tl.load(inputs.delta + offsets, mask=rows.in_bounds, other=0.0)
    inv_sum = tl.load(inputs.inv_sum + offsets, mask=rows.in_bounds, other=0.0)
    baseline = inv_sum * delta
    if inputs.d_row_sum is not None:
        baseline -= tl.load(inputs.d_row_sum + offsets, mask=rows.in_bounds, other=0.0)
    return LoadedRows(
        q=load_vectors(operands.q, rows, CONFIG.dim),
        d_out=load_vectors(inputs.d_out, rows, CONFIG.v_dim),
        row_max=tl.load(inputs.row_max + offsets, mask=rows.in_bounds, other=0.0),
        inv_sum=inv_sum,
        baseline=baseline,
    )


@triton.jit
def _load_keys(operands: Operands, keys: Positions, CONFIG: tl.constexpr) -> LoadedKeys:
    return LoadedKeys(
        k=load_vectors(operands.k, keys, CONFIG.dim),
        v=load_vectors(operands.v, keys, CONFIG.v_dim),
    )


@triton.jit
def _block_gradients(
    operands: Operands,
    block: BlockPositions,
    visible: tl.tensor,
    rows: LoadedRows,
    keys: LoadedKeys,
    MASKED: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> BlockGradients:
    """Compute one block's weights and the gradients of its scores, with keys along `KEY_AXIS`."""
    if KEY_AXIS == 0:
        qk = dot(keys.k, tl.trans(rows.q))
        d_probs = dot(keys.v, tl.trans(rows.d_out))
    else:
        qk = dot(rows.q, tl.trans(keys.k))
        d_probs = dot(rows.d_out, tl.trans(keys.v))
    scored = block_scores(operands, block, qk, visible, MASKED)
    p = tl.exp(scored.scores - tl.expand_dims(rows.row_max, KEY_AXIS))
    probs = p * tl.expand_dims(rows.inv_sum, KEY_AXIS) * dropout_factors(operands, block)
    d_scores = probs * d_probs - p * tl.expand_dims(rows.baseline, KEY_AXIS)
    d_qk = d_scores * scored.derivative
    if MASKED:
        # `p` is 0 in a hidden cell, but what it was multiplied by may be NaN.
        probs = tl.where(scored.visible, probs, 0.0)
        d_scores = tl.where(scored.visible, d_scores, 0.0)
        d_qk = tl.where(scored.visible, d_qk, 0.0)
    return BlockGradients(probs=probs, d_scores=d_scores, d_qk=d_qk, visible=scored.visible)


@triton.jit
def _sum_over_run(
    operands: Operands,
    plan: PlanTable,
    run: Run,
    rows: Positions,
    loaded_rows: LoadedRows,
    acc: tl.tensor,
    CONFIG: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Add a run's `d_qk @ k` to `acc`. If `acc` has one number a row, add its `d_scores`."""
    kv_head = rows.head // operands.group
    for step in range(ceil_div(run.end - run.start, CONFIG.keys)):
        index = run.start + step * CONFIG.keys + tl.arange(0, CONFIG.keys)
        in_bounds = (index < plan.kv_len) | (not MASKED)
        keys = Positions(batch=rows.batch, head=kv_head, index=index, in_bounds=in_bounds)
        block = rows_by_keys(rows, keys)
        visible = visible_cells(operands, plan, run, block, MASKED)
        if operands.bool_mask is None or tl.max(visible.to(tl.int32)) > 0:
            loaded_keys = _load_keys(operands, keys, CONFIG)
            gradients = _block_gradients(
                operands, block, visible, loaded_rows, loaded_keys, MASKED, KEY_AXIS=1
            )
            if len(acc.shape) == 1:
                acc += tl.sum(gradients.d_scores, 1)
            else:
                acc = add_weighted(acc, gradients.d_qk, loaded_keys.k, gradients.visible, MASKED)
    return acc


@triton.jit
def _has_few_keys(plan: PlanTable, first_run: tl.tensor, end_run: tl.tensor) -> tl.tensor:
    """Return whether a tile's runs hold so few keys that the contract's rule for those applies."""
    enough_runs = _FEW_KEYS // TILE + 1  # so many runs always hold more
    keys = 0
    for number in range(first_run, tl.minimum(end_run, first_run + enough_runs)):
        run = read_run(plan, number)
        keys += run.end - run.start
    return keys <= _FEW_KEYS


@triton.jit
def _compute_delta(
    operands: Operands,
    plan: PlanTable,
    inputs: BackwardInputs,
    rows: Positions,
    first_run: tl.tensor,
    end_run: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Compute `delta` as `d_out · out`, or for rows with few keys as a sum over those keys."""
    if CONFIG.unfused and _has_few_keys(plan, first_run, end_run):
        # With a baseline of 0, `d_scores` is `probs * d_probs`, whose sum is `delta`.
        delta = tl.full((CONFIG.rows,), 0, tl.float32)
        loaded = _load_rows(operands, plan, inputs, rows, CONFIG, delta)
        loaded = LoadedRows(
            q=loaded.q,
            d_out=loaded.d_out,
            row_max=loaded.row_max,
            inv_sum=loaded.inv_sum,
            baseline=delta,
        )
        for number in range(first_run, end_run):
            run = read_run(plan, number)
            delta = _sum_over_run(operands, plan, run, rows, loaded, delta, CONFIG, MASKED=True)
    else:
        out = load_vectors(inputs.out, rows, CONFIG.v_dim).to(tl.float32)
        d_out = load_vectors(inputs.d_out, rows, CONFIG.v_dim).to(tl.float32)
        delta = tl.sum(out * d_out, 1)
    return delta


@triton.jit
def queries_kernel(
    operands: Operands,
    plan_table: tl.tensor,
    inputs: BackwardInputs,
    d_q: Strided,
    CONFIG: tl.constexpr,
) -> None:
    """Compute `delta` and `d_q` for one block of one head's rows."""
    operands, inputs = operands, inputs  # see Strided
    plan = read_plan(plan_table)
    rows, first_row = rows_of_program(operands, plan, CONFIG)
    first_run, end_run = runs_of_row(plan, rows.batch, rows.head, first_row)
    delta = _compute_delta(operands, plan, inputs, rows, first_run, end_run, CONFIG)
    tl.store(inputs.delta + row_offsets(operands, plan, rows), delta, mask=rows.in_bounds)

    loaded = _load_rows(operands, plan, inputs, rows, CONFIG, delta)
    acc = tl.full((CONFIG.rows, padded(CONFIG.dim)), 0, tl.float32)
    for number in range(first_run, end_run):
        run = read_run(plan, number)
        if operands.bias is None and operands.bool_mask is None and is_full(run):
            acc = _sum_over_run(operands, plan, run, rows, loaded, acc, CONFIG, MASKED=False)
        else:
            acc = _sum_over_run(operands, plan, run, rows, loaded, acc, CONFIG, MASKED=True)
    store_vectors(d_q, rows, acc * operands.scale, CONFIG.dim)


class KeysTask(NamedTuple):
    """A program's keys, and the query head whose rows it is summing over."""

    keys: Positions
    loaded: LoadedKeys
    head: tl.tensor


@triton.jit
def _sum_over_tiles(
    operands: Operands,
    plan: PlanTable,
    tree: TreeTable,
    inputs: BackwardInputs,
    task: KeysTask,
    first_entry: tl.tensor,
    end_entry: tl.tensor,
    sums: KeyGradients,
    CONFIG: tl.constexpr,
    MASKED: tl.constexpr,
) -> KeyGradients:
    """Add to `sums` what the tiles in one of the tree's lists give the task's keys."""
    d_k, d_v, d_bias = sums
    steps_per_tile = TILE // CONFIG.rows
    for step in range((end_entry - first_entry).to(tl.int32) * steps_per_tile):
        first_row, run = read_entry(tree, first_entry + step // steps_per_tile)
        index = first_row + step % steps_per_tile * CONFIG.rows + tl.arange(0, CONFIG.rows)
        in_bounds = (index < plan.q_len) | (not MASKED)
        rows = Positions(batch=task.keys.batch, head=task.head, index=index, in_bounds=in_bounds)
        block = keys_by_rows(rows, task.keys)
        visible = visible_cells(operands, plan, run, block, MASKED)
        if operands.bool_mask is None or tl.max(visible.to(tl.int32)) > 0:
            loaded_rows = _load_rows(operands, plan, inputs, rows, CONFIG)
            gradients = _block_gradients(
                operands, block, visible, loaded_rows, task.loaded, MASKED, KEY_AXIS=0
            )
            d_v = add_weighted(d_v, gradients.probs, loaded_rows.d_out, gradients.visible, MASKED)
            d_k = add_weighted(d_k, gradients.d_qk, loaded_rows.q, gradients.visible, MASKED)
            if operands.bias is not None:
                d_bias += tl.sum(gradients.d_scores, 1)
    return KeyGradients(d_k=d_k, d_v=d_v, d_bias=d_bias)


@triton.jit
def _sum_over_column(
    operands: Operands,
    plan: PlanTable,
    tree: TreeTable,
    inputs: BackwardInputs,
    task: KeysTask,
    column: tl.tensor,
    sums: KeyGradients,
    CONFIG: tl.constexpr,
) -> KeyGradients:
    """Add to `sums` what the tiles on the path from `column` to the root give the task's keys."""
    level_start = mask_head_of(plan, task.keys.batch, task.head) * tree.nodes_per_head
    level_width = ceil_div(plan.kv_len, TILE)
    node = column
    for _level in range(tree.levels):
        starts = tree.starts + 2 * (level_start + node)
        start = tl.load(starts)
        end = tl.load(starts + 2)
        if operands.bias is None and operands.bool_mask is None:
            full_end = tl.load(starts + 1)
            sums = _sum_over_tiles(
                operands, plan, tree, inputs, task, start, full_end, sums, CONFIG, MASKED=False
            )
            start = full_end
        sums = _sum_over_tiles(
            operands, plan, tree, inputs, task, start, end, sums, CONFIG, MASKED=True
        )
        level_start += level_width
        level_width = ceil_div(level_width, TREE_FANOUT)
        node //= TREE_FANOUT
    return sums


@triton.jit
def keys_kernel(
    operands: Operands,
    plan_table: tl.tensor,
    tree_table: tl.tensor,
    inputs: BackwardInputs,
    d_k: Strided,
    d_v: Strided,
    d_key_bias: tl.tensor | None,
    CONFIG: tl.constexpr,
) -> None:
    """Compute `d_k` and `d_v` for one block of one head's keys.

    `d_key_bias` is for a bias that all rows share: a contiguous `(batch, heads, 1, kv_len)`.
    """
    operands, inputs = operands, inputs  # see Strided
    plan = read_plan(plan_table)
    tree = read_tree(tree_table)
    blocks_per_head = ceil_div(plan.kv_len, CONFIG.keys)
    kv_heads = operands.heads // operands.group
    batch_head = (tl.program_id(0) // blocks_per_head).to(tl.int64)
    first_key = tl.program_id(0) % blocks_per_head * CONFIG.keys
    index = first_key + tl.arange(0, CONFIG.keys)
    keys = Positions(
        batch=batch_head // kv_heads,
        head=batch_head % kv_heads,
        index=index,
        in_bounds=index < plan.kv_len,
    )
    loaded = _load_keys(operands, keys, CONFIG)

    k_acc = tl.full((CONFIG.keys, padded(CONFIG.dim)), 0, tl.float32)
    v_acc = tl.full((CONFIG.keys, padded(CONFIG.v_dim)), 0, tl.float32)
    for member in range(operands.group):
        task = KeysTask(keys=keys, loaded=loaded, head=keys.head * operands.group + member)
        sums = KeyGradients(d_k=k_acc, d_v=v_acc, d_bias=tl.full((CONFIG.keys,), 0, tl.float32))
        sums = _sum_over_column(operands, plan, tree, inputs, task, first_key // TILE, sums, CONFIG)
        k_acc = sums.d_k
        v_acc = sums.d_v
        if d_key_bias is not None:
            offsets = (keys.batch * operands.heads + task.head) * plan.kv_len + index
            tl.store(d_key_bias + offsets, sums.d_bias, mask=keys.in_bounds)
    store_vectors(d_k, keys, k_acc * operands.scale, CONFIG.dim)
    store_vectors(d_v, keys, v_acc, CONFIG.v_dim)


@triton.jit
def _find_run(
    plan: PlanTable, batch: tl.tensor, head: tl.tensor, row: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Search for the run that holds a cell. Return its number, or -1 if there is none."""
    low, high = runs_of_row(plan, batch, head, row)
    found = tl.full((), -1, tl.int64)
    while low < high:
        middle = (low + high) // 2
        run = read_run(plan, middle)
        found = tl.where((run.start <= key) & (key < run.end), middle, found)
        low = tl.where(run.start <= key, middle + 1, low)
        high = tl.where(key < run.end, middle, high)
    return found


@triton.jit(do_not_specialize=["sharing_sequences", "sharing_heads"])
def bias_kernel(
    operands: Operands,
    plan_table: tl.tensor,
    inputs: BackwardInputs,
    d_bias: Strided,
    sharing_sequences: tl.tensor,
    sharing_heads: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute one block of `d_bias`, summed over the sequences and heads that share it."""
    operands, inputs = operands, inputs  # see Strided
    plan = read_plan(plan_table)
    key_blocks = ceil_div(plan.kv_len, CONFIG.keys)
    row_blocks = ceil_div(plan.q_len, CONFIG.rows)
    first_key = tl.program_id(0) % key_blocks * CONFIG.keys
    first_row = tl.program_id(0) // key_blocks % row_blocks * CONFIG.rows
    bias_batch_head = (tl.program_id(0) // key_blocks // row_blocks).to(tl.int64)
    bias_heads = operands.heads // sharing_heads
    bias_batch = bias_batch_head // bias_heads
    bias_head = bias_batch_head % bias_heads
    row = first_row + tl.arange(0, CONFIG.rows)
    key = first_key + tl.arange(0, CONFIG.keys)
    row_in_bounds = row < plan.q_len
    key_in_bounds = key < plan.kv_len

    acc = tl.full((CONFIG.rows, CONFIG.keys), 0, tl.float32)
    for sharer in range(sharing_sequences * sharing_heads):
        batch = bias_batch + sharer // sharing_heads
        head = bias_head + sharer % sharing_heads
        number = _find_run(plan, batch, head, first_row, first_key)
        if number >= 0:
            kv_head = head // operands.group
            rows = Positions(batch=batch, head=head, index=row, in_bounds=row_in_bounds)
            keys = Positions(batch=batch, head=kv_head, index=key, in_bounds=key_in_bounds)
            block = rows_by_keys(rows, keys)
            visible = visible_cells(operands, plan, read_run(plan, number), block, MASKED=True)
            loaded_rows = _load_rows(operands, plan, inputs, rows, CONFIG)
            loaded_keys = _load_keys(operands, keys, CONFIG)
            gradients = _block_gradients(
                operands, block, visible, loaded_rows, loaded_keys, MASKED=True, KEY_AXIS=1
            )
            acc += gradients.d_scores

    bias_block = BlockPositions(
        batch=bias_batch,
        head=bias_head,
        row=row[:, None],
        key=key[None, :],
        in_bounds=row_in_bounds[:, None] & key_in_bounds[None, :],
    )
    tl.store(cell_pointers(d_bias, bias_block), acc, mask=bias_block.in_bounds)

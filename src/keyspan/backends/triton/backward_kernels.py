"""The backward pass: FlashAttention-2's, with one kernel for each gradient and no atomics.

Each kernel computes the weights of its blocks again, from the saved `row_max` and `inv_sum`:

    p = exp(block_scores(q @ kᵀ) - row_max)
    probs = p * inv_sum * keep
    d_probs = d_out @ vᵀ
    d_scores = probs * d_probs - p * (inv_sum * delta - d_row_sum)
    d_bias, d_qk = scores_backward(d_scores)

    kernel      a program owns      and sums                    over
    queries     a block of rows     d_q += d_qk @ k             the runs of its tile
    keys        a block of keys     d_k += d_qkᵀ @ q            the tiles of its column, in each
                                    d_v += probsᵀ @ d_out       query head that reads them
    bias        a block of cells    d_bias                      the heads that share the block

`queries_kernel` runs first, since it also writes `delta` for the others. There is no scratch: each
sum stays in registers until it is complete. The first two kernels are each followed by the second
launch that `nan_safe` describes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from keyspan.backends import contract
from keyspan.backends.triton.blocks import (
    BlockPositions,
    PositionRange,
    Strided,
    ceil_div,
    cell_pointers,
    consecutive,
    keys_by_rows,
    load_vectors,
    padded,
    rows_by_keys,
    store_vectors,
)
from keyspan.backends.triton.elementwise import exp
from keyspan.backends.triton.forward_kernels import row_offsets, rows_of_program
from keyspan.backends.triton.nan_safe import add_weighted, all_finite, flag_pointer
from keyspan.backends.triton.scores import (
    Operands,
    block_scores,
    dot,
    dropout_factors,
    scores_backward,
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
    visible_cells,
)

_FEW_KEYS_IN_COLUMNS = tl.constexpr(contract.few_keys(TILE.value))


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
    """The matrices of one block.

    A hidden cell of `probs` or `d_qk` holds 0, or NaN if an input was not finite. In the other two
    it is always 0, since no second launch corrects their sums.
    """

    probs: tl.tensor
    d_scores: tl.tensor
    d_bias: tl.tensor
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
    rows: PositionRange,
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
def _load_keys(operands: Operands, keys: PositionRange, CONFIG: tl.constexpr) -> LoadedKeys:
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
    CONFIG: tl.constexpr,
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
    scored = block_scores(operands, block, qk, visible, CONFIG, MASKED)
    p = exp(scored.scores - tl.expand_dims(rows.row_max, KEY_AXIS))
    probs = p * tl.expand_dims(rows.inv_sum, KEY_AXIS) * dropout_factors(operands, block)
    d_scores = probs * d_probs - p * tl.expand_dims(rows.baseline, KEY_AXIS)
    d_bias, d_qk = scores_backward(operands, scored, d_scores)
    return BlockGradients(
        probs=probs,
        d_scores=tl.where(scored.visible, d_scores, 0.0),
        d_bias=tl.where(scored.visible, d_bias, 0.0),
        d_qk=d_qk,
        visible=scored.visible,
    )


@triton.jit
def _sum_over_run(
    operands: Operands,
    plan: PlanTable,
    run: Run,
    rows: PositionRange,
    loaded_rows: LoadedRows,
    acc: tl.tensor,
    CONFIG: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Add a run's `d_qk @ k` to `acc`. If `acc` has one number a row, add its `d_scores`."""
    kv_head = rows.head // operands.group
    for step in range(ceil_div(run.end - run.start, CONFIG.keys)):
        first_key = run.start + step * CONFIG.keys
        keys = consecutive(
            rows.batch, kv_head, first_key, plan.kv_len if MASKED else None, CONFIG.keys
        )
        block = rows_by_keys(rows, keys)
        visible = visible_cells(plan, run, block, MASKED)
        loaded_keys = _load_keys(operands, keys, CONFIG)
        gradients = _block_gradients(
            operands, block, visible, loaded_rows, loaded_keys, CONFIG, MASKED, KEY_AXIS=1
        )
        if len(acc.shape) == 1:
            acc += tl.sum(gradients.d_scores, 1)
        else:
            acc = add_weighted(
                acc, gradients.d_qk, loaded_keys.k, gradients.visible, CONFIG.nan_safe
            )
    return acc


@triton.jit
def _has_few_keys(plan: PlanTable, first_run: tl.tensor, end_run: tl.tensor) -> tl.tensor:
    """Return whether a tile's runs hold so few keys that the contract's rule for those applies."""
    enough_runs = _FEW_KEYS_IN_COLUMNS // TILE + 1  # so many runs always hold more
    keys = 0
    for number in range(first_run, tl.minimum(end_run, first_run + enough_runs)):
        run = read_run(plan, number)
        keys += run.end - run.start
    return keys <= _FEW_KEYS_IN_COLUMNS


@triton.jit
def _compute_delta(
    operands: Operands,
    plan: PlanTable,
    inputs: BackwardInputs,
    rows: PositionRange,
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
    finite_flags: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute `delta` and `d_q` for one block of one head's rows."""
    operands, inputs = operands, inputs  # see Strided
    if CONFIG.nan_safe and tl.load(flag_pointer(finite_flags)):
        return
    plan = read_plan(plan_table)
    rows = rows_of_program(operands, plan, CONFIG)
    first_run, end_run = runs_of_row(plan, rows.batch, rows.head, rows.first)
    if CONFIG.nan_safe:
        loaded = _load_rows(operands, plan, inputs, rows, CONFIG)
    else:
        delta = _compute_delta(operands, plan, inputs, rows, first_run, end_run, CONFIG)
        tl.store(inputs.delta + row_offsets(operands, plan, rows), delta, mask=rows.in_bounds)
        loaded = _load_rows(operands, plan, inputs, rows, CONFIG, delta)

    acc = tl.full((CONFIG.rows, padded(CONFIG.dim)), 0, tl.float32)
    for number in range(first_run, end_run):
        run = read_run(plan, number)
        if not CONFIG.nan_safe and is_full(run):
            acc = _sum_over_run(operands, plan, run, rows, loaded, acc, CONFIG, MASKED=False)
        else:
            acc = _sum_over_run(operands, plan, run, rows, loaded, acc, CONFIG, MASKED=True)
    store_vectors(d_q, rows, acc * operands.scale, CONFIG.dim)
    if not CONFIG.nan_safe:
        tl.store(flag_pointer(finite_flags), all_finite(acc))


class KeysTask(NamedTuple):
    """A program's keys, and the sequence and query head whose rows it is summing over."""

    keys: PositionRange
    loaded: LoadedKeys
    batch: tl.tensor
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
        entry = read_entry(tree, first_entry + step // steps_per_tile)
        first_row = entry.first_row + step % steps_per_tile * CONFIG.rows
        rows = consecutive(
            task.batch, task.head, first_row, plan.q_len if MASKED else None, CONFIG.rows
        )
        block = keys_by_rows(rows, task.keys)
        visible = visible_cells(plan, entry, block, MASKED)
        loaded = _load_rows(operands, plan, inputs, rows, CONFIG)
        gradients = _block_gradients(
            operands, block, visible, loaded, task.loaded, CONFIG, MASKED, KEY_AXIS=0
        )
        d_v = add_weighted(d_v, gradients.probs, loaded.d_out, gradients.visible, CONFIG.nan_safe)
        d_k = add_weighted(d_k, gradients.d_qk, loaded.q, gradients.visible, CONFIG.nan_safe)
        if operands.has_bias is not None:
            d_bias += tl.sum(gradients.d_bias, 1)
    return KeyGradients(d_k=d_k, d_v=d_v, d_bias=d_bias)


@triton.jit
def _sum_over_column(
    operands: Operands,
    plan: PlanTable,
    tree: TreeTable,
    inputs: BackwardInputs,
    task: KeysTask,
    sums: KeyGradients,
    CONFIG: tl.constexpr,
) -> KeyGradients:
    """Add to `sums` what the tiles on the path from the keys' column to the root give them."""
    level_start = mask_head_of(plan, task.batch, task.head) * tree.nodes_per_head
    level_width = ceil_div(plan.kv_len, TILE)
    node = task.keys.first // TILE
    for _level in range(tree.levels):
        entry_range = tree.entry_ranges + 3 * (level_start + node)
        start = tl.load(entry_range)
        end = tl.load(entry_range + 2)
        if not CONFIG.nan_safe:
            full_end = tl.load(entry_range + 1)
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


@triton.jit(do_not_specialize=["sharing_sequences"])
def keys_kernel(
    operands: Operands,
    plan_table: tl.tensor,
    tree_table: tl.tensor,
    inputs: BackwardInputs,
    d_k: Strided,
    d_v: Strided,
    d_key_bias: tl.tensor | None,
    sharing_sequences: tl.tensor,
    finite_flags: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute `d_k` and `d_v` for one block of keys, summed over the heads that share them.

    `d_key_bias` is for a bias that all rows share: a contiguous `(batch, heads, 1, kv_len)`.
    """
    operands, inputs = operands, inputs  # see Strided
    if CONFIG.nan_safe and tl.load(flag_pointer(finite_flags)):
        return
    plan = read_plan(plan_table)
    tree = read_tree(tree_table)
    blocks_per_head = ceil_div(plan.kv_len, CONFIG.keys)
    kv_heads = operands.heads // operands.group
    batch_head = tl.program_id(0) // blocks_per_head
    batch = batch_head // kv_heads
    kv_head = batch_head % kv_heads
    first_key = tl.program_id(0) % blocks_per_head * CONFIG.keys
    keys = consecutive(batch, kv_head, first_key, plan.kv_len, CONFIG.keys)
    loaded = _load_keys(operands, keys, CONFIG)

    k_acc = tl.full((CONFIG.keys, padded(CONFIG.dim)), 0, tl.float32)
    v_acc = tl.full((CONFIG.keys, padded(CONFIG.v_dim)), 0, tl.float32)
    for sharer in range(sharing_sequences * operands.group):
        task = KeysTask(
            keys=keys,
            loaded=loaded,
            batch=batch + sharer // operands.group,
            head=kv_head * operands.group + sharer % operands.group,
        )
        sums = KeyGradients(d_k=k_acc, d_v=v_acc, d_bias=tl.full((CONFIG.keys,), 0, tl.float32))
        sums = _sum_over_column(operands, plan, tree, inputs, task, sums, CONFIG)
        k_acc = sums.d_k
        v_acc = sums.d_v
        if d_key_bias is not None and not CONFIG.nan_safe:
            task_batch_head = task.batch.to(tl.int64) * operands.heads + task.head
            head_start = d_key_bias + task_batch_head * plan.kv_len
            tl.store(head_start + first_key + keys.offsets, sums.d_bias, mask=keys.in_bounds)
    store_vectors(d_k, keys, k_acc * operands.scale, CONFIG.dim)
    store_vectors(d_v, keys, v_acc, CONFIG.v_dim)
    if not CONFIG.nan_safe:
        tl.store(flag_pointer(finite_flags), all_finite(k_acc) & all_finite(v_acc))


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
    bias_batch_head = tl.program_id(0) // key_blocks // row_blocks
    bias_heads = operands.heads // sharing_heads
    bias_batch = bias_batch_head // bias_heads
    bias_head = bias_batch_head % bias_heads

    acc = tl.full((CONFIG.rows, CONFIG.keys), 0, tl.float32)
    for sharer in range(sharing_sequences * sharing_heads):
        batch = bias_batch + sharer // sharing_heads
        head = bias_head + sharer % sharing_heads
        number = _find_run(plan, batch, head, first_row, first_key)
        if number >= 0:
            rows = consecutive(batch, head, first_row, plan.q_len, CONFIG.rows)
            keys = consecutive(batch, head // operands.group, first_key, plan.kv_len, CONFIG.keys)
            block = rows_by_keys(rows, keys)
            visible = visible_cells(plan, read_run(plan, number), block, MASKED=True)
            loaded_rows = _load_rows(operands, plan, inputs, rows, CONFIG)
            loaded_keys = _load_keys(operands, keys, CONFIG)
            gradients = _block_gradients(
                operands, block, visible, loaded_rows, loaded_keys, CONFIG, MASKED=True, KEY_AXIS=1
            )
            acc += gradients.d_bias

    bias_block = rows_by_keys(
        consecutive(bias_batch, bias_head, first_row, plan.q_len, CONFIG.rows),
        consecutive(bias_batch, bias_head, first_key, plan.kv_len, CONFIG.keys),
    )
    tl.store(cell_pointers(d_bias, bias_block), acc, mask=bias_block.in_bounds)

"""The back end's `forward` and `backward`, which turn a call into launches of the kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from keyspan.backends import dropout, portable
from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient, score_mod_of
from keyspan.backends.triton.backward_kernels import (
    BackwardInputs,
    bias_kernel,
    keys_kernel,
    queries_kernel,
)
from keyspan.backends.triton.blocks import strided
from keyspan.backends.triton.bool_masks import plan_on_device
from keyspan.backends.triton.configs import KernelConfig, config_for, is_decoding, nan_safe_config
from keyspan.backends.triton.forward_kernels import (
    ForwardOutputs,
    decode_kernel,
    forward_kernel,
    join_kernel,
    split_scratch_size,
)
from keyspan.backends.triton.score_mods import arguments_of, raise_if_faulty
from keyspan.backends.triton.scores import Operands
from keyspan.backends.triton.tables import plan_table_of, tree_table_of
from keyspan.mask import spans

# Decoding splits the keys until there are enough programs to fill a large GPU, within two bounds.
_ENOUGH_PROGRAMS = 512
_LEAST_KEYS_IN_SPLIT = 512
_MOST_SPLITS = 64
_MOST_PROGRAMS = 2**31 - 1  # along the first axis of a launch


def forward(problem: Problem, result: Result) -> None:
    """Fill in `result`, as `contract` describes."""
    with torch.cuda.device_of(problem.q):
        _forward(problem, result)


def backward(
    problem: Problem, result: Result, d_result: ResultGradient, gradients: Gradients
) -> None:
    """Fill in `gradients`, as `contract` describes."""
    if d_result.trained:  # summing into a score function's tensors would take atomics
        portable.backward(problem, result, d_result, gradients)
        return
    with torch.cuda.device_of(problem.q):
        _backward(problem, result, d_result, gradients)


def _forward(problem: Problem, result: Result) -> None:
    q = problem.q
    plan_table, _ = _tables(problem, with_tree=False)
    operands = _operands(problem)
    arguments = {
        "operands": operands,
        "plan_table": plan_table,
        "outputs": ForwardOutputs(
            out=strided(result.out), row_max=result.row_max, row_sum=result.row_sum
        ),
    }
    if is_decoding(problem):
        _decode(problem, **arguments)
    else:
        config = config_for("forward", problem)
        _launch_twice(forward_kernel, (_count_blocks(q, config.rows),), config, **arguments)
    score_mod = score_mod_of(problem)
    if score_mod and operands.score_mod:
        raise_if_faulty(score_mod, operands.score_mod, (*q.shape[:3], problem.k.shape[2]))


def _decode(problem: Problem, **arguments: Any) -> None:
    """Run the forward pass of a few queries, with heads folded and keys split."""
    config = config_for("decode", problem)
    batch, heads, q_len, _ = problem.q.shape
    _, kv_heads, kv_len, _ = problem.k.shape
    # Heads can be folded if they share their keys and their mask, and if their rows fit a block.
    alike = heads // kv_heads if problem.mask.shape[1] == 1 else 1
    folded_heads = max(n for n in range(1, config.rows // q_len + 1) if alike % n == 0)
    row_blocks = batch * heads // folded_heads
    splits = min(
        math.ceil(_ENOUGH_PROGRAMS / row_blocks),
        math.ceil(kv_len / _LEAST_KEYS_IN_SPLIT),
        _MOST_SPLITS,
    )
    scratch_size = splits * row_blocks * split_scratch_size(config.rows, config.v_dim)
    scratch = problem.q.new_empty(scratch_size if splits > 1 else 1, dtype=torch.float32)
    arguments |= {"scratch": scratch, "folded_heads": folded_heads, "splits": splits}
    _launch_twice(decode_kernel, (row_blocks, splits), config, **arguments)
    if splits > 1:
        _launch(join_kernel, (row_blocks,), config, **arguments)


def _backward(
    problem: Problem, result: Result, d_result: ResultGradient, gradients: Gradients
) -> None:
    q, k, d_bias = problem.q, problem.k, gradients.bias
    batch, heads, _, _ = q.shape
    kv_len = k.shape[2]
    plan_table, tree_table = _tables(problem, with_tree=True)
    arguments = {
        "operands": _operands(problem),
        "plan_table": plan_table,
        "inputs": BackwardInputs(
            out=strided(result.out),
            d_out=strided(d_result.out),
            row_max=result.row_max,
            inv_sum=d_result.inv_sum,
            d_row_sum=d_result.row_sum,
            delta=gradients.delta,
        ),
    }
    queries_config = config_for("queries", problem)
    grid = (_count_blocks(q, queries_config.rows),)
    _launch_twice(queries_kernel, grid, queries_config, d_q=strided(gradients.q), **arguments)

    # The gradient of a bias that all rows share is a sum over rows, as those of the keys are.
    d_key_bias = None
    if d_bias is not None and d_bias.shape[2] == 1:
        d_key_bias = d_bias.new_empty(batch, heads, 1, kv_len)
    keys_config = config_for("keys", problem)
    _launch_twice(
        keys_kernel,
        (_count_blocks(k, keys_config.keys),),
        keys_config,
        tree_table=tree_table,
        d_k=strided(gradients.k),
        d_v=strided(gradients.v),
        d_key_bias=d_key_bias,
        sharing_sequences=batch // k.shape[0],
        **arguments,
    )

    if d_bias is not None and d_key_bias is not None:
        d_bias += d_key_bias.sum_to_size(d_bias.shape)
    elif d_bias is not None:
        _launch(
            bias_kernel,
            (_count_blocks(d_bias, queries_config.rows) * math.ceil(kv_len / queries_config.keys),),
            queries_config,
            d_bias=strided(d_bias),
            sharing_sequences=batch // d_bias.shape[0],
            sharing_heads=heads // d_bias.shape[1],
            **arguments,
        )


def _tables(problem: Problem, with_tree: bool) -> tuple[Tensor, Tensor | None]:
    """Return the table of the mask's plan and, if asked, that of its column tree."""
    mask, device = problem.mask, problem.q.device
    if isinstance(mask, Tensor):
        if mask.device == device:
            return plan_on_device(mask, with_tree)
        mask = spans.from_dense(mask.cpu().numpy())
    return plan_table_of(mask, device), tree_table_of(mask, device) if with_tree else None


def _operands(problem: Problem) -> Operands:
    heads = problem.q.shape[1]
    score_mod = score_mod_of(problem)
    return Operands(
        q=strided(problem.q),
        k=strided(problem.k),
        v=strided(problem.v),
        bias=None if problem.bias is None else strided(problem.bias),
        has_bias=None if problem.bias is None else 1,
        sinks=problem.sinks,
        seed=problem.seed,
        heads=heads,
        group=heads // problem.k.shape[1],
        scale=problem.scale,
        softcap=problem.softcap or None,
        score_mod=arguments_of(score_mod, problem.q.device) if score_mod else None,
        dropout_threshold=dropout.threshold(problem.dropout),
        dropout_rescale=dropout.rescale(problem.dropout),
    )


def _count_blocks(x: Tensor, size: int) -> int:
    """Count the blocks of `size` positions in all the heads of `x`."""
    batch, heads, length, _ = x.shape
    return batch * heads * math.ceil(length / size)


def _launch_twice(
    kernel: Any, grid: tuple[int, ...], config: KernelConfig, **arguments: Any
) -> None:
    """Launch a kernel, and then its NaN-safe form."""
    finite_flags = arguments["plan_table"].new_empty(grid, dtype=torch.bool)
    _launch(kernel, grid, config, finite_flags=finite_flags, **arguments)
    _launch(kernel, grid, nan_safe_config(config), finite_flags=finite_flags, **arguments)


def _launch(kernel: Any, grid: tuple[int, ...], config: KernelConfig, **arguments: Any) -> None:
    if grid[0] > _MOST_PROGRAMS:
        raise ValueError(
            f"The call needs {grid[0]:,} programs, and a launch takes at most {_MOST_PROGRAMS:,}. "
            "Pass fewer sequences at a time."
        )
    kernel[grid](
        **arguments,
        CONFIG=config,
        num_warps=config.warps,
        num_stages=config.stages,
        # Fused, `qk * scale - row_max` would not be 0 at the maximum, and could overflow.
        enable_fp_fusion=False,
    )

"""Attention in plain PyTorch, for any device, dtype and feature.

    for block in blocks:                  # some rows, with all the keys that they see
        scores = modify(scale * q @ kᵀ)   # -inf where hidden
        out = softmax(scores) @ v

The backward pass computes each block's scores again, and then follows the formulas in `contract`.

A hidden key has the weight 0, but 0 times NaN is NaN. So if the result of a pass is not finite,
the pass runs again with NaN-safe products, which change no bit of what was right.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyspan.backends import dropout
from keyspan.backends.contract import (
    Gradients,
    Problem,
    Result,
    ResultGradient,
    score_mod_of,
    sum_dtype,
    unfused,
)
from keyspan.backends.partition import BlockCosts, MaskBlock, blocks_of
from keyspan.backends.products import matmul, nan_safe_matmul
from keyspan.backends.upload import dense
from keyspan.mask import spans
from keyspan.score import evaluation
from keyspan.score.evaluation import Positions

# In scores of all heads. A CPU wants a block's scores in its cache; other devices want few calls.
CPU_COSTS = BlockCosts(call=2**16, key=16, most=2**21, by_sequence=True)
DEVICE_COSTS = BlockCosts(call=2**22, key=16, most=2**25, by_sequence=True)


class _Scores(NamedTuple):
    """A block's `(sequences, heads, rows, keys)` scores, as the softmax takes them."""

    values: Tensor  # -inf where hidden
    visible: Tensor | None  # broadcasts to `values`; None if nothing can be hidden
    derivative: Callable[..., Tensor]  # from their gradient to that of q·k


def _modify_scores(
    problem: Problem, block: MaskBlock, scores: Tensor, visible: Tensor | None
) -> _Scores:
    """Apply every feature that changes a block's scaled `q @ kᵀ`, and then the mask.

    A feature that depends on where a score lies gets that from `_positions`.
    """
    tanh = None
    if problem.softcap:
        tanh = torch.tanh(scores / problem.softcap)
        scores = tanh * problem.softcap
    if problem.bias is not None:
        bias = block.of_cells(problem.bias)
        scores += bias
        allowed = bias != -math.inf
        visible = allowed if visible is None else visible & allowed
    score_mod, given = score_mod_of(problem), scores
    if score_mod is not None:
        scores = evaluation.modify(score_mod, given, _positions(problem, block), visible)
        visible = scores != -math.inf

    def derivative(d_scores: Tensor, gradients: Gradients, d_tensors: dict[int, Tensor]) -> Tensor:
        """Undo the steps above in reverse order, and add to the gradients of what they read."""
        if score_mod is not None:
            positions, d_result = _positions(problem, block), _hide(d_scores, visible, 0)
            d_scores = evaluation.differentiate(score_mod, given, positions, d_result, d_tensors)
        if gradients.bias is not None:
            block.add_to_cells(gradients.bias, d_scores)
        if tanh is not None:
            d_scores = _hide(d_scores * (1 - tanh * tanh), visible, 0)
        return d_scores

    return _Scores(_hide(scores, visible, -math.inf), visible, derivative)


def _positions(problem: Problem, block: MaskBlock) -> Positions:
    """The sequence, head, row and key of a block's scores, as int64 tensors that broadcast."""
    device = problem.q.device
    sequence = torch.arange(block.sequences.start, block.sequences.stop, device=device)
    head = torch.arange(problem.q.shape[1], device=device)
    row = torch.arange(block.rows.start, block.rows.stop, device=device)
    key = block.key_index(device)
    if isinstance(key, slice):
        key = torch.arange(key.start, key.stop, device=device)
    return Positions(
        sequence.view(-1, 1, 1, 1),
        head.view(1, -1, 1, 1),
        row.view(1, 1, -1, 1),
        key.view(1, 1, 1, -1),
    )


def forward(problem: Problem, result: Result) -> None:
    """Fill in `result`."""
    with torch.autocast(problem.q.device.type, enabled=False):
        blocks = _blocks(problem)
        _forward(problem, blocks, result, nan_safe=False)
        if not _all_finite(result.out):
            _forward(problem, blocks, result, nan_safe=True)


def _forward(problem: Problem, blocks: list[MaskBlock], result: Result, nan_safe: bool) -> None:
    lowest = torch.finfo(result.row_max.dtype).min
    result.out.zero_()
    result.row_max.fill_(lowest)
    result.row_sum.zero_()
    for block, q, k, v, visible in _operands(problem, blocks):
        scores = _modify_scores(problem, block, _dots(q, k), visible)
        row_max = scores.values.amax(-1, keepdim=True).clamp_(min=lowest)
        p = _exp_(scores.values.sub_(row_max))
        row_sum = p.sum(-1, keepdim=True)

        denominator = row_sum
        if problem.sinks is not None:
            denominator = row_sum + torch.exp(problem.sinks[:, None, None] - row_max)
        inv_sum = dropout.rescale(problem.dropout) / denominator
        inv_sum.masked_fill_(row_sum == 0, 0)
        if problem.seed is not None:
            p *= _kept(problem, block, problem.seed)
        out = _sum_over_keys(p, v, scores.visible if nan_safe else None)

        block.of_rows(result.out).copy_(out.mul_(inv_sum))
        block.of_rows(result.row_max).copy_(row_max[..., 0])
        block.of_rows(result.row_sum).copy_(row_sum[..., 0])


def backward(
    problem: Problem, result: Result, d_result: ResultGradient, gradients: Gradients
) -> None:
    """Fill in `gradients`."""
    # Several blocks add to one key, so 16-bit gradients are rounded only at the end.
    dtype = sum_dtype(problem.q.dtype)
    sums = gradients._replace(k=gradients.k.to(dtype), v=gradients.v.to(dtype))
    with torch.autocast(problem.q.device.type, enabled=False):
        blocks = _blocks(problem)
        _backward(problem, blocks, result, d_result, sums, nan_safe=False)
        if not _all_finite(sums.q, sums.k, sums.v):
            _backward(problem, blocks, result, d_result, sums, nan_safe=True)
    gradients.k.copy_(sums.k)
    gradients.v.copy_(sums.v)


def _backward(
    problem: Problem,
    blocks: list[MaskBlock],
    result: Result,
    d_result: ResultGradient,
    gradients: Gradients,
    nan_safe: bool,
) -> None:
    for gradient in gradients:
        if isinstance(gradient, Tensor):
            gradient.zero_()
    d_tensors = evaluation.zero_gradients(problem.score_tensors, d_result.trained)
    kv_heads = problem.k.shape[1]
    # Every block is held to the rule for rows with few keys, which costs no product here.
    delta_from_keys = unfused(problem)
    for block, q, k, v, visible in _operands(problem, blocks):
        scores = _modify_scores(problem, block, _dots(q, k), visible)
        only_where = scores.visible if nan_safe else None
        row_max = block.of_rows(result.row_max)[..., None]
        p = _hide(_exp_(scores.values.sub_(row_max)), only_where, 0)

        # `p` is not normalised. `inv_sum` goes on `d_out` instead, which is smaller.
        inv_sum = block.of_rows(d_result.inv_sum)[..., None]
        d_out = block.of_rows(d_result.out).to(q.dtype)
        scaled_d_out = d_out * (inv_sum * dropout.rescale(problem.dropout))
        d_probs = _hide(_dots(scaled_d_out, v), only_where, 0)
        kept_p = p
        if problem.seed is not None:
            kept = _kept(problem, block, problem.seed)
            kept_p = p * kept
            d_probs *= kept
        block.add_to_keys(gradients.v, _sum_over_rows(kept_p, scaled_d_out, kv_heads, only_where))

        if delta_from_keys:
            delta = (p * d_probs).sum(-1, keepdim=True)
        else:
            delta = (d_out * block.of_rows(result.out)).sum(-1, keepdim=True)
        block.of_rows(gradients.delta).copy_(delta[..., 0])
        shift = delta * inv_sum
        if d_result.row_sum is not None:
            shift -= block.of_rows(d_result.row_sum)[..., None]
        d_scores = _hide(d_probs.sub_(shift).mul_(p), only_where, 0)

        d_scores = scores.derivative(d_scores, gradients, d_tensors)
        d_q = _sum_over_keys(d_scores, k, only_where)
        block.of_rows(gradients.q).copy_(d_q.mul_(problem.scale))
        block.add_to_keys(gradients.k, _sum_over_rows(d_scores, q, kv_heads, only_where))
    for gradient, total in zip(gradients.score_tensors, d_tensors.values(), strict=True):
        gradient.copy_(total)


def _blocks(problem: Problem) -> list[MaskBlock]:
    """Cut the problem into blocks. A bool mask on a GPU stays there, so it saves no work."""
    batch, heads, q_len, _ = problem.q.shape
    kv_len, mask = problem.k.shape[2], problem.mask
    if isinstance(mask, Tensor) and mask.is_cpu:
        mask = spans.from_dense(mask.numpy())
    elif isinstance(mask, Tensor):
        mask = spans.one_a_row((1, 1, q_len, kv_len), None, np.array(kv_len))
    costs = CPU_COSTS if problem.q.is_cpu else DEVICE_COSTS
    per_head = costs._replace(call=costs.call // heads, most=costs.most // heads)
    return blocks_of(mask, batch, per_head)


def _operands(
    problem: Problem, blocks: list[MaskBlock]
) -> Iterator[tuple[MaskBlock, Tensor, Tensor, Tensor, Tensor | None]]:
    """Yield each block with its scaled queries, its keys and values, and what its mask shows."""
    dtype, device = sum_dtype(problem.q.dtype), problem.q.device
    visible: Tensor | None
    for block in blocks:
        if isinstance(problem.mask, Tensor):
            visible = block.of_cells(problem.mask).to(device)
        else:
            visible = None if block.full else dense(block.mask, device)
        # A NaN-safe product multiplies by a copy, and a product's last bits can depend on where
        # its factors lie in memory. So the plain product gets a copy too.
        copy = visible is not None or problem.bias is not None or bool(problem.score_record)
        q = block.of_rows(problem.q).to(dtype) * problem.scale
        k = block.of_keys(problem.k).to(dtype, copy=copy)
        v = block.of_keys(problem.v).to(dtype, copy=copy)
        yield block, q, k, v, visible


def _kept(problem: Problem, block: MaskBlock, seed: Tensor) -> Tensor:
    """Which of a block's weights dropout keeps."""
    sequence, head, row, key = _positions(problem, block)
    return dropout.kept(seed, sequence * problem.q.shape[1] + head, row, key, problem.dropout)


def _by_key_head(x: Tensor, kv_heads: int) -> Tensor:
    """Join the rows of the query heads that share a key head, so that no key is repeated."""
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[3])


def _dots(rows: Tensor, keys: Tensor) -> Tensor:
    """`rows @ keysᵀ` for each query head."""
    dots = matmul(_by_key_head(rows, keys.shape[1]), keys.mT)
    return dots.reshape(*rows.shape[:3], -1)


def _sum_over_keys(cells: Tensor, keys: Tensor, visible: Tensor | None) -> Tensor:
    """`cells @ keys` for each query head. It is NaN-safe if `visible` is given."""
    kv_heads = keys.shape[1]
    weights = _by_key_head(cells, kv_heads)
    if visible is None:
        sums = matmul(weights, keys)
    else:
        sums = nan_safe_matmul(weights, keys, _by_key_head(visible.expand_as(cells), kv_heads))
    return sums.reshape(*cells.shape[:3], -1)


def _sum_over_rows(cells: Tensor, rows: Tensor, kv_heads: int, visible: Tensor | None) -> Tensor:
    """`cellsᵀ @ rows` for each key head. It is NaN-safe if `visible` is given."""
    weights = _by_key_head(cells, kv_heads).mT
    rows = _by_key_head(rows, kv_heads)
    if visible is None:
        return matmul(weights, rows)
    return nan_safe_matmul(weights, rows, _by_key_head(visible.expand_as(cells), kv_heads).mT)


def _hide(cells: Tensor, visible: Tensor | None, value: float) -> Tensor:
    """Write `value` into the cells that are not visible."""
    return cells if visible is None else cells.masked_fill_(~visible, value)


def _exp_(x: Tensor) -> Tensor:
    """`x.exp_()`, which on a CPU takes three times as long as this, and more on -inf."""
    return x.mul_(math.log2(math.e)).exp2_()


def _all_finite(*tensors: Tensor) -> bool:
    """Whether the tensors hold no NaN or Inf. This is the one wait for the device in a pass."""
    return math.isfinite(sum(x.sum(dtype=sum_dtype(x.dtype)) for x in tensors))

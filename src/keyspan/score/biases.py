"""Score functions for the usual biases by position.

Query `i` sits at position `i + offset`, as in the mask builders.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from keyspan.mask.arguments import Ints, as_tensor, integers, sequences, sizes
from keyspan.score.tracing import ScoreFunction


def _weights(name: str, values: Any, ndim: int, shape: str) -> Tensor:
    # Through NumPy, Python's floats keep all their digits.
    weights = as_tensor(name, values)
    if weights.dtype == torch.bool or weights.is_complex():
        raise TypeError(f"{name} is {weights.dtype}. Pass real numbers.")
    if weights.ndim != ndim:
        raise ValueError(f"{name} has shape {tuple(weights.shape)}. Pass it as {shape}.")
    return weights


def _distance(q_len: int, kv_len: int | None, offset: Ints | None) -> Callable[..., Tensor]:
    """The function of `(batch, q_idx, kv_idx)` that says how far a key is after its query."""
    q_len, kv_len = sizes(q_len, kv_len)
    if offset is None:
        return lambda batch, q_idx, kv_idx: kv_idx - (q_idx + (kv_len - q_len))
    offsets = integers("offset", offset, -(2**60), 2**60)
    if sequences("offset", offsets) == 1:
        return lambda batch, q_idx, kv_idx: kv_idx - (q_idx + offsets.reshape(()))
    return lambda batch, q_idx, kv_idx: kv_idx - (q_idx + offsets.to(batch.device)[batch])


def alibi(
    slopes: Tensor | Sequence[float],
    q_len: int,
    kv_len: int | None = None,
    *,
    offset: Ints | None = None,
) -> ScoreFunction:
    """The score function that subtracts `slopes[head]` for each step from a query to a key.

    `slopes` is `(heads,)`. `offset` is a number or one per sequence, by default `kv_len - q_len`.

    >>> index = torch.arange(3)
    >>> alibi([0.5], 3)(torch.zeros(3, 3), index[0], index[0], index[:, None], index)
    tensor([[ 0.0000, -0.5000, -1.0000],
            [-0.5000,  0.0000, -0.5000],
            [-1.0000, -0.5000,  0.0000]])
    """
    weights = _weights("slopes", slopes, 1, "(heads,)")
    distance = _distance(q_len, kv_len, offset)

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
        slope = weights.to(score.device, score.dtype)[head]
        return score - slope * distance(batch, q_idx, kv_idx).abs()

    return score_mod


def relative_bias(
    table: Tensor | Sequence[Sequence[float]],
    q_len: int,
    kv_len: int | None = None,
    *,
    offset: Ints | None = None,
) -> ScoreFunction:
    """The score function that adds `table[head, r + d]` for a key `d` steps after its query.

    `table` is `(heads, 2r + 1)`, and distances past `r` take its ends. `offset` is as in `alibi`.

    >>> index = torch.arange(3)
    >>> relative_bias([[1, 2, 3]], 3)(torch.zeros(3, 3), index[0], index[0], index[:, None], index)
    tensor([[2., 3., 3.],
            [1., 2., 3.],
            [1., 1., 2.]])
    """
    weights = _weights("table", table, 2, "(heads, 2r + 1)")
    if weights.shape[1] % 2 == 0:
        raise ValueError(
            f"table has shape {tuple(weights.shape)}, so no entry is the middle one. "
            "Pass (heads, 2r + 1), for the distances from -r to r."
        )
    reach = weights.shape[1] // 2
    distance = _distance(q_len, kv_len, offset)

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
        place = distance(batch, q_idx, kv_idx).clamp(-reach, reach) + reach
        return score + weights.to(score.device, score.dtype)[head, place]

    return score_mod

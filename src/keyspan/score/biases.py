"""Score functions for the usual biases by position.

Query `i` sits at position `i + offset`, as in the mask builders.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keyspan.mask.arguments import MAX_OFFSET, Ints, as_tensor, integers, sequences, sizes
from keyspan.score.tracing import ScoreFunction


class PositionBias:
    """A score function that has weights for each head, and knows where the queries sit."""

    def __init__(
        self, name: str, weights: Tensor, q_len: int, kv_len: int | None, offset: Ints | None
    ) -> None:
        self.name, self.weights = name, weights
        self.q_len, self.kv_len = sizes(q_len, kv_len)
        self.offsets = (
            None if offset is None else integers("offset", offset, -MAX_OFFSET, MAX_OFFSET)
        )
        self.sequences = 1 if self.offsets is None else sequences("offset", self.offsets)

    def distance(self, batch: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        """Return how far a key is after its query."""
        if self.offsets is None:
            return kv_idx - (q_idx + (self.kv_len - self.q_len))
        if self.sequences == 1:
            return kv_idx - (q_idx + self.offsets.reshape(()))
        return kv_idx - (q_idx + self.offsets.to(batch.device)[batch])

    def check_fits(self, shape: Sequence[int]) -> None:
        """Refuse scores of a `shape` that this was not built for."""
        batch, heads, q_len, kv_len = shape
        if self.weights.shape[0] != heads:
            raise ValueError(
                f"{self.name} has shape {tuple(self.weights.shape)}, but q has {heads} heads. "
                "Give its first axis one entry for each query head."
            )
        if self.sequences != 1 and self.sequences != batch:
            raise ValueError(
                f"score_mod has {self.sequences} offsets, but q has {batch} sequences. "
                "Pass one offset, or one per sequence."
            )
        if self.offsets is None and self.kv_len - self.q_len != kv_len - q_len:
            raise ValueError(
                f"score_mod was built for {self.q_len} queries and {self.kv_len} keys, but the "
                f"call has {q_len} and {kv_len}, counting cached tokens. Build it with those, or "
                "say with offset= where the queries sit."
            )


class _Alibi(PositionBias):
    def __call__(
        self, score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor
    ) -> Tensor:
        slope = self.weights.to(score.device, score.dtype)[head]
        return score - slope * self.distance(batch, q_idx, kv_idx).abs()


class _RelativeBias(PositionBias):
    def __call__(
        self, score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor
    ) -> Tensor:
        reach = self.weights.shape[1] // 2
        place = self.distance(batch, q_idx, kv_idx).clamp(-reach, reach) + reach
        return score + self.weights.to(score.device, score.dtype)[head, place]


def _weights(name: str, values: Any, ndim: int, shape: str) -> Tensor:
    if isinstance(values, torch.nn.Module):
        raise TypeError(f"{name} is a {type(values).__name__}. Pass its weights, as {shape}.")
    # Through NumPy, Python's floats keep all their digits.
    weights = as_tensor(name, values)
    if weights.dtype == torch.bool or weights.is_complex():
        raise TypeError(f"{name} is {weights.dtype}. Pass real numbers.")
    if weights.ndim != ndim:
        raise ValueError(f"{name} has shape {tuple(weights.shape)}. Pass it as {shape}.")
    return weights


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
    return _Alibi("slopes", _weights("slopes", slopes, 1, "(heads,)"), q_len, kv_len, offset)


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
    return _RelativeBias("table", weights, q_len, kv_len, offset)

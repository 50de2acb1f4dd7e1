"""Rotary positions."""

import math

import torch
from torch import Tensor, nn

from keyspan.mask.arguments import integer


class Rotary(nn.Module):
    """Rotates pairs of features in `q` and `k` by an angle that grows with the position.

    Args:
        base: Pair `i` rotates by `base ** (-2 * i / dim)` radians a position.
        dim: How many of a head's first features rotate; by default all.
        interleaved: Pair features `2i` and `2i + 1`, in place of `i` and `i + dim / 2`.

    >>> q = torch.tensor([1.0, 0.0]).view(1, 1, 1, 2)
    >>> Rotary()(q, q, torch.tensor([[1]]))[0].flatten()  # cos 1 and sin 1
    tensor([0.5403, 0.8415])
    """

    def __init__(
        self, base: float = 10000.0, *, dim: int | None = None, interleaved: bool = False
    ) -> None:
        super().__init__()
        if not 0 < base < math.inf:
            raise ValueError(f"base is {base}. Pass a positive number, such as 10000.")
        self.base, self.interleaved = float(base), interleaved
        self.dim = None if dim is None else integer("dim", dim, 2)

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`q` and `k` are `(batch, heads, length, dim)`, and `positions` `(batch, length)`."""
        dim = self.dim or q.shape[3]
        if dim % 2 or dim > q.shape[3]:
            raise ValueError(
                f"Rotary would rotate {dim} of a head's {q.shape[3]} features. "
                "Pass it an even dim that is no larger than a head."
            )
        # In float32 an angle is off by 0.004 at position 100,000. MPS has nothing finer.
        finest = torch.float32 if q.is_mps else torch.float64
        exponents = torch.arange(0, dim, 2, dtype=finest, device=q.device) / -dim
        frequencies = self.base**exponents
        angles = positions[..., None, None] * frequencies
        dtype = torch.promote_types(q.dtype, torch.float32)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return self._rotate(q, cos, sin), self._rotate(k, cos, sin)

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # Heads stay inside positions, so that attention's output needs no copy.
        x, dim = x.transpose(1, 2), 2 * cos.shape[3]
        axis, shape = (-1, (-1, 2)) if self.interleaved else (-2, (2, -1))
        a, b = x[..., :dim].unflatten(3, shape).unbind(axis)
        pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], axis)
        rotated = pairs.flatten(3).to(x.dtype)
        if dim < x.shape[3]:
            rotated = torch.cat([rotated, x[..., dim:]], 3)
        return rotated.transpose(1, 2)

    def extra_repr(self) -> str:
        return f"base={self.base}, dim={self.dim}, interleaved={self.interleaved}"

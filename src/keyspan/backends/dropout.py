"""Which weights dropout keeps: a hash of (seed, batch, head, row, key) that every back end shares.

The backward pass therefore stores no mask. All arithmetic is on unsigned 32-bit numbers:

    head_hash = scramble(scramble(low(seed) ^ (batch * heads + head)) ^ high(seed))
    row_hash = scramble(head_hash ^ row)
    draw = scramble(row_hash ^ scramble(key + 1)) >> 1
    kept = draw >= threshold(rate)
"""

from typing import Any

from torch import Tensor

# Each round is `x = (x ^ x >> shift) * multiplier`. The multipliers are odd and below 2**31, so
# that a product fits in an int64. They are those of Chris Wellons's hash-prospector.
ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
LAST_SHIFT = 15
LOW_BITS = 0xFFFFFFFF
_DRAWS = 2**31


def scramble(x: Any) -> Any:
    """Hash numbers below 2**32, held in 64-bit integers."""
    for shift, multiplier in ROUNDS:
        x = x ^ (x >> shift)
        x = (x * multiplier) & LOW_BITS
    return x ^ (x >> LAST_SHIFT)


def threshold(rate: float) -> int:
    """The least draw that keeps its weight."""
    return min(round(rate * _DRAWS), _DRAWS - 1)


def rescale(rate: float) -> float:
    """The factor on the weights that are kept."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def kept(seed: Tensor, heads: Tensor, rows: Tensor, keys: Tensor, rate: float) -> Tensor:
    """Whether each weight is kept, for int64 indices that broadcast. `heads` spans the batch."""
    head_hash = scramble(scramble((seed ^ heads) & LOW_BITS) ^ (seed >> 32))
    row_hash = scramble(head_hash ^ rows)
    draw = scramble(row_hash ^ scramble(keys + 1)) >> 1
    return draw >= threshold(rate)

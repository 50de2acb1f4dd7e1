"""Which weights dropout keeps: a hash of (seed, batch, head, row, key) that every back end shares.

All arithmetic is on unsigned 32-bit numbers:

    row_hash = mix(mix(mix(low(seed) ^ (batch * heads + head)) ^ high(seed)) ^ row)
    kept = mix(row_hash ^ mix(key + 1)) >> 1 >= threshold(rate)
"""

from typing import Any

from torch import Tensor

# Each round is `x = (x ^ x >> shift) * multiplier`. The multipliers are odd and below 2**31, so
# that a product fits in an int64. They are those of Chris Wellons's hash-prospector.
ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
LAST_SHIFT = 15
LOW_BITS = 0xFFFFFFFF


def mix(x: Any) -> Any:
    """Scramble numbers below 2**32, held in 64-bit integers."""
    for shift, multiplier in ROUNDS:
        x = (x ^ x >> shift) * multiplier & LOW_BITS
    return x ^ x >> LAST_SHIFT


def threshold(rate: float) -> int:
    return min(round(rate * 2**31), 2**31 - 1)


def rescale(rate: float) -> float:
    """The factor on the weights that are kept."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def kept(seed: Tensor, heads: Tensor, rows: Tensor, keys: Tensor, rate: float) -> Tensor:
    """Whether each weight is kept, for int64 indices that broadcast. `heads` spans the batch."""
    row_hash = mix(mix(mix((seed ^ heads) & LOW_BITS) ^ seed >> 32) ^ rows)
    return mix(row_hash ^ mix(keys + 1)) >> 1 >= threshold(rate)

"""Keeping a hidden NaN or Inf out of the results, at no cost to the loops of clean input.

A hidden cell has the weight 0, but 0 times NaN is NaN. So each kernel that multiplies weights by
vectors is launched twice, and the host never waits to learn whether that was needed:

    first launch       plain products. Each program stores a flag: whether its sums are finite
    NaN-safe launch    a program whose flag is set returns at once. Any other does its work again,
                       with products that take nothing from a hidden cell

The second launch adds the same numbers in the same order, so it changes no bit that was right.
"""

import triton
import triton.language as tl

from keyspan.backends.triton.elementwise import INF
from keyspan.backends.triton.scores import dot

_CODE_OF_MINUS_INF = tl.constexpr(128)  # a power of two, and more than the vectors of a block


@triton.jit
def flag_pointer(finite_flags: tl.tensor) -> tl.tensor:
    """Point at this program's flag."""
    return finite_flags + tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def all_finite(x: tl.tensor) -> tl.tensor:
    """Return whether `x` holds no NaN and no Inf."""
    return tl.min((tl.abs(x) < INF).to(tl.int32)) == 1


@triton.jit
def add_weighted(
    acc: tl.tensor,
    weights: tl.tensor,
    vectors: tl.tensor,
    visible: tl.tensor,
    NAN_SAFE: tl.constexpr,
) -> tl.tensor:
    """Return `acc + weights @ vectors`. If it is `NAN_SAFE`, the sum is over `visible` cells."""
    if NAN_SAFE:
        finite_vectors = tl.where(tl.abs(vectors) < INF, vectors, 0.0)
        acc = dot(tl.where(visible, weights, 0.0), finite_vectors, acc)
        if not all_finite(vectors):
            # One exact product counts what each row sees of +inf and of -inf. NaN counts as both.
            codes = tl.where(vectors < INF, 0, 1) + tl.where(vectors > -INF, 0, _CODE_OF_MINUS_INF)
            counts = dot(visible, codes.to(tl.float16)).to(tl.int32)
            acc = tl.where(counts & (_CODE_OF_MINUS_INF - 1) > 0, acc + INF, acc)
            acc = tl.where(counts >= _CODE_OF_MINUS_INF, acc - INF, acc)
    else:
        acc = dot(weights, vectors, acc)
    return acc

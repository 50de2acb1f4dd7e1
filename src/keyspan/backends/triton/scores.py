"""The arithmetic that every kernel does on one block of scores.

`block_scores` is the one place where scores are changed, and it returns the change's derivative.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from keyspan.backends import dropout
from keyspan.backends.triton.blocks import BlockPositions, Strided, cell_pointers

INF = tl.constexpr(math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))
(_SHIFT_1, _MULTIPLIER_1), (_SHIFT_2, _MULTIPLIER_2) = (
    map(tl.constexpr, shift_and_multiplier) for shift_and_multiplier in dropout.ROUNDS
)
_LAST_SHIFT = tl.constexpr(dropout.LAST_SHIFT)


class Operands(NamedTuple):
    """A `Problem` as the kernels take it. A feature that is `None` is compiled out."""

    q: Strided
    k: Strided
    v: Strided
    bias: Strided | None
    sinks: tl.tensor | None
    seed: tl.tensor | None
    heads: tl.tensor
    group: tl.tensor  # the query heads that share one head of keys
    scale: tl.tensor
    softcap: tl.tensor | None
    dropout_threshold: tl.tensor
    dropout_rescale: tl.tensor


class BlockScores(NamedTuple):
    """A block's scores, ready for the softmax."""

    scores: tl.tensor  # -inf where hidden
    visible: tl.tensor  # False also where the bias is -inf
    derivative: tl.tensor  # of the scores with respect to `scale * q·k`


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """Return `acc + a @ b`, multiplied in the type of `b` and summed in float32."""
    return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Return e**x by the GPU's base-2 instruction, which flushes subnormal results to 0.

    The softmax subtracts its maximum before this changes the base. The difference is then exactly
    0 at the maximum, however large the scores are.
    """
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) to float32's precision, which the GPU's own instruction does not reach."""
    decay = exp(-2 * tl.abs(x))
    quotient = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
    # Near 0, where a cap leaves most scores, the quotient cancels. There Taylor's series is exact.
    square = x * x
    series = 2 / 15 + square * (-17 / 315 + square * (62 / 2835 + square * (-1382 / 155925)))
    series = x + x * square * (-1 / 3 + square * series)
    return tl.where(square < 0.1, series, quotient)


@triton.jit
def block_scores(
    operands: Operands,
    block: BlockPositions,
    qk: tl.tensor,
    visible: tl.tensor,
    MASKED: tl.constexpr,
) -> BlockScores:
    """Scale the products `qk`, cap them, add the bias, and hide what is not visible."""
    scores = qk * operands.scale
    derivative = 1.0
    if operands.softcap is not None:
        tanh = _tanh(scores * (1 / operands.softcap))
        scores = tanh * operands.softcap
        derivative = 1 - tanh * tanh
    if operands.bias is not None:
        bias = tl.load(cell_pointers(operands.bias, block), mask=block.in_bounds, other=0.0)
        bias = bias.to(tl.float32)
        scores += bias
        visible &= bias != -INF
    if MASKED or operands.bias is not None:
        scores = tl.where(visible, scores, -INF)
    return BlockScores(scores=scores, visible=visible, derivative=derivative)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    """Compute the hash of `dropout`, on uint32."""
    x = (x ^ x >> _SHIFT_1) * _MULTIPLIER_1
    x = (x ^ x >> _SHIFT_2) * _MULTIPLIER_2
    return x ^ x >> _LAST_SHIFT


@triton.jit
def dropout_factors(operands: Operands, block: BlockPositions) -> tl.tensor:
    """Return the factor on each weight: 0 where `dropout.kept` drops it, and else the rescaling."""
    keep = 1.0
    if operands.seed is not None:
        seed = tl.load(operands.seed)
        head = block.batch * operands.heads + block.head
        head_hash = _hash((seed ^ head).to(tl.uint32))
        head_hash = _hash(head_hash ^ (seed >> 32).to(tl.uint32))
        row_hash = _hash(head_hash ^ block.row.to(tl.uint32))
        key_hash = _hash(block.key.to(tl.uint32) + 1)
        draw = (_hash(row_hash ^ key_hash) >> 1).to(tl.int32)
        keep = tl.where(draw >= operands.dropout_threshold, operands.dropout_rescale, 0.0)
    return keep

"""The arithmetic that every kernel does on one block of scores.

`block_scores` is the one place where scores are changed, and `scores_backward` is its derivative.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from keyspan.backends import dropout
from keyspan.backends.triton.blocks import BlockPositions, Strided, cell_pointers
from keyspan.backends.triton.elementwise import INF, tanh

(_SHIFT_1, _MULTIPLIER_1), (_SHIFT_2, _MULTIPLIER_2) = (
    map(tl.constexpr, shift_and_multiplier) for shift_and_multiplier in dropout.ROUNDS
)
_LAST_SHIFT = tl.constexpr(dropout.LAST_SHIFT)


class ScoreModArguments(NamedTuple):
    """What a generated score function reads in one call. `score_mods` has the layout."""

    numbers: tl.tensor
    storages: tuple[tl.tensor, ...] | None


class Operands(NamedTuple):
    """A `Problem` as the kernels take it. A feature that is `None` is compiled out."""

    q: Strided
    k: Strided
    v: Strided
    bias: Strided | None
    has_bias: tl.tensor | None  # Triton 3.6 cannot compare a `Strided` with `None`
    sinks: tl.tensor | None
    seed: tl.tensor | None
    heads: tl.tensor
    group: tl.tensor  # the query heads that share one head of keys
    scale: tl.tensor
    softcap: tl.tensor | None
    score_mod: ScoreModArguments | None  # the function itself is in the `KernelConfig`
    dropout_threshold: tl.tensor
    dropout_rescale: tl.tensor


class BlockScores(NamedTuple):
    """A block's scores, ready for the softmax."""

    scores: tl.tensor  # -inf where hidden
    visible: tl.tensor  # False also where the bias or the score function gives -inf
    cap_derivative: tl.tensor
    score_mod_derivative: tl.tensor


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """Return `acc + a @ b`, multiplied in the type of `b` and summed in float32."""
    return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")


@triton.jit
def block_scores(
    operands: Operands,
    block: BlockPositions,
    qk: tl.tensor,
    visible: tl.tensor,
    CONFIG: tl.constexpr,
    MASKED: tl.constexpr,
) -> BlockScores:
    """Scale the products `qk`, apply the cap, the bias and the score function, and then hide."""
    scores = qk * operands.scale
    cap_derivative = 1.0
    if operands.softcap is not None:
        squashed = tanh(scores * (1 / operands.softcap))
        scores = squashed * operands.softcap
        cap_derivative = 1 - squashed * squashed

    if operands.has_bias is not None:
        bias = tl.load(cell_pointers(operands.bias, block), mask=block.in_bounds, other=0.0)
        bias = bias.to(tl.float32)
        scores += bias
        visible &= bias != -INF

    score_mod_derivative = 1.0
    if operands.score_mod is not None:
        numbers, storages = operands.score_mod.numbers, operands.score_mod.storages
        scores, score_mod_derivative, faulty = CONFIG.score_mod(scores, block, numbers, storages)
        scores = tl.broadcast_to(scores, qk.shape)
        # The NaN brings a program with a fault to its second launch, which reports it.
        scores = tl.where(faulty, float("nan"), scores)
        if CONFIG.nan_safe:
            tl.store(numbers, 1, mask=tl.max((faulty & visible).to(tl.int32)) == 1)
        visible &= scores != -INF

    if MASKED or operands.has_bias is not None or operands.score_mod is not None:
        scores = tl.where(visible, scores, -INF)
    return BlockScores(
        scores=scores,
        visible=visible,
        cap_derivative=cap_derivative,
        score_mod_derivative=score_mod_derivative,
    )


@triton.jit
def scores_backward(
    operands: Operands, scored: BlockScores, d_scores: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Turn the gradient of a block's scores into those of its bias and of `scale * qk`."""
    d_bias = d_scores
    if operands.score_mod is not None:
        # A gradient of 0 stays 0, as in every hidden cell, whatever the function's derivative is.
        d_bias = tl.where(d_scores == 0, 0.0, d_scores * scored.score_mod_derivative)
    return d_bias, d_bias * scored.cap_derivative


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    """Compute `dropout.scramble`, on uint32."""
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
        head_hash = _scramble((seed ^ head).to(tl.uint32))
        head_hash = _scramble(head_hash ^ (seed >> 32).to(tl.uint32))
        row_hash = _scramble(head_hash ^ block.row.to(tl.uint32))
        key_hash = _scramble(block.key.to(tl.uint32) + 1)
        draw = (_scramble(row_hash ^ key_hash) >> 1).to(tl.int32)
        keep = tl.where(draw >= operands.dropout_threshold, operands.dropout_rescale, 0.0)
    return keep

"""What every kernel does with one block: see what is visible, score it, drop some, and mix."""

from typing import NamedTuple

import triton
import triton.language as tl

from keyspan.backends import dropout
from keyspan.backends.triton.tables import TILE, Plan, Run
from keyspan.backends.triton.views import Lines, View

INF, LOWEST = tl.constexpr(float("inf")), tl.constexpr(-3.4028234663852886e38)
(_SHIFT_1, _TIMES_1), (_SHIFT_2, _TIMES_2) = (map(tl.constexpr, pair) for pair in dropout.ROUNDS)
_SHIFT_3 = tl.constexpr(dropout.LAST_SHIFT)


class Call(NamedTuple):
    """A `Problem` as kernels take it. A feature that is `None` is compiled out."""

    q: View
    k: View
    v: View
    cells: View  # a bool mask on the device, which hides what the plan does not
    bias: View
    sinks: tl.tensor
    seed: tl.tensor
    heads: tl.tensor
    group: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor
    threshold: tl.tensor  # dropout's, as `rescale` is
    rescale: tl.tensor


class Block(NamedTuple):
    """The places of a matrix of scores. The fields broadcast to it, whichever way round it is."""

    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    key: tl.tensor
    live: tl.tensor


@triton.jit
def by_rows(rows: Lines, keys: Lines) -> Block:
    head = rows.head[:, None] if len(rows.head.shape) == 1 else rows.head
    live = rows.live[:, None] & keys.live[None, :]
    return Block(rows.batch, head, rows.position[:, None], keys.position[None, :], live)


@triton.jit
def by_keys(rows: Lines, keys: Lines) -> Block:
    live = rows.live[None, :] & keys.live[:, None]
    return Block(rows.batch, rows.head, rows.position[None, :], keys.position[:, None], live)


@triton.jit
def cell_addresses(view: View, block: Block) -> tl.tensor:
    starts = view.base + block.batch * view.batch + block.head * view.head
    return starts + block.row.to(tl.int64) * view.position + block.key.to(tl.int64) * view.last


@triton.jit
def allowed(call: Call, plan: Plan, run: Run, block: Block, PARTIAL: tl.constexpr) -> tl.tensor:
    """Which cells the mask leaves visible."""
    visible = block.live
    if PARTIAL:
        words = tl.load(plan.words + run.word + block.key * run.step)
        visible &= (words >> (block.row % TILE)) & 1 != 0
        if call.cells is not None:
            visible &= tl.load(cell_addresses(call.cells, block), block.live, 0) != 0
    return visible


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, addend, input_precision="ieee")


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near 0, where a cap leaves most scores, the quotient would cancel. There the series is exact.
    square, t = x * x, tl.exp(-2 * tl.abs(x))
    series = 2 / 15 + square * (-17 / 315 + square * (62 / 2835 + square * (-1382 / 155925)))
    series = x + x * square * (-1 / 3 + square * series)
    return tl.where(square < 0.1, series, tl.where(x < 0, t - 1, 1 - t) / (1 + t))


@triton.jit
def score(
    call: Call, block: Block, dots: tl.tensor, visible: tl.tensor, PARTIAL: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The scores, -inf where hidden; what is visible after the bias; and the cap's derivative."""
    s, bend = dots * call.scale, 1.0
    if call.softcap is not None:
        capped = _tanh(s * (1 / call.softcap))
        s, bend = capped * call.softcap, 1 - capped * capped
    if call.bias is not None:
        bias = tl.load(cell_addresses(call.bias, block), block.live, 0.0).to(tl.float32)
        s, visible = s + bias, visible & (bias != -INF)
    if PARTIAL:
        s = tl.where(visible, s, -INF)
    return s, visible, bend


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    """`dropout.mix`, on uint32."""
    x = (x ^ x >> _SHIFT_1) * _TIMES_1
    x = (x ^ x >> _SHIFT_2) * _TIMES_2
    return x ^ x >> _SHIFT_3


@triton.jit
def keep(call: Call, block: Block) -> tl.tensor:
    """Dropout's factor on each weight."""
    factor = 1.0
    if call.seed is not None:
        seed = tl.load(call.seed)
        code = _scramble((seed ^ (block.batch * call.heads + block.head)).to(tl.uint32))
        code = _scramble(_scramble(code ^ (seed >> 32).to(tl.uint32)) ^ block.row.to(tl.uint32))
        code = _scramble(code ^ _scramble(block.key.to(tl.uint32) + 1))
        factor = tl.where((code >> 1).to(tl.int32) >= call.threshold, call.rescale, 0.0)
    return factor


@triton.jit
def mix(
    sums: tl.tensor,
    weights: tl.tensor,
    vectors: tl.tensor,
    visible: tl.tensor,
    PARTIAL: tl.constexpr,
) -> tl.tensor:
    """`sums + weights @ vectors`, for weights that are 0 where hidden, and past any hidden NaN."""
    if PARTIAL:
        finite = tl.abs(vectors) < INF
        sums = dot(weights, tl.where(finite, vectors, 0.0), sums)
        if tl.min(finite.to(tl.int32)) == 0:
            # One exact product counts what each row sees of +inf, of -inf (as 128) and NaN (both).
            codes = tl.where(vectors < INF, 0, 1) + tl.where(vectors > -INF, 0, 128)
            seen = dot(visible, codes.to(tl.float16)).to(tl.int32)
            sums = tl.where(seen % 128 > 0, sums + INF, sums)
            sums = tl.where(seen >= 128, sums - INF, sums)
    else:
        sums = dot(weights, vectors, sums)
    return sums

"""The softmax of adjacent float32 numbers that are all visible, and its gradient."""

import math

from keyspan.backends.cpu.formats import FLOAT32, read_some, write_some
from keyspan.backends.cpu.functions import TOGETHER, exp, exp_together
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.scores import LOWEST
from keyspan.backends.cpu.simd import (
    VECTOR,
    choose,
    fma,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from keyspan.backends.jit import inlined


@inlined
def softmax_row(target: int, scores: int, count: int, own: int) -> None:
    """`own` is aligned scratch: reading back what was stored across cache lines is slow."""
    whole, rest = 4 * (count & -LANES), count & (LANES - 1)
    last = choose((1 << rest) - 1, read_some(FLOAT32, scores + whole, 4, rest), splat(-math.inf))
    peak = maximum(last, splat(LOWEST))
    for at in range(0, whole, VECTOR):
        peak = maximum(load(scores + at), peak)
    peak = lane_maximum(peak)
    total = last = exp(last - peak) if rest else splat(0.0)
    together = whole & -(TOGETHER * VECTOR)
    for at in range(0, together, TOGETHER * VECTOR):
        weights = exp_together(scores + at, VECTOR, peak)
        for i in range(TOGETHER):
            store(own + at + i * VECTOR, weights[i])
        for i in range(0, TOGETHER, 2):
            total = total + (weights[i] + weights[i + 1])
    for at in range(together, whole, VECTOR):
        weight = exp(load(scores + at) - peak)
        store(own + at, weight)
        total = total + weight
    inverse = splat(1.0) / maximum(splat(1.0), lane_sum(total))  # the peak alone gives 1
    for at in range(0, whole, VECTOR):
        store(target + at, load(own + at) * inverse)
    write_some(FLOAT32, target + whole, last * inverse, rest)


@inlined
def slopes_row(target: int, weights: int, upstream: int, count: int) -> None:
    whole, rest = 4 * (count & -LANES), count & (LANES - 1)
    last, last_upstream = (
        read_some(FLOAT32, weights + whole, 4, rest),
        read_some(FLOAT32, upstream + whole, 4, rest),
    )
    delta = last * last_upstream
    for at in range(0, whole, VECTOR):
        delta = fma(load(weights + at), load(upstream + at), delta)
    delta = lane_sum(delta)
    for at in range(0, whole, VECTOR):
        store(target + at, load(weights + at) * (load(upstream + at) - delta))
    write_some(FLOAT32, target + whole, last * (last_upstream - delta), rest)

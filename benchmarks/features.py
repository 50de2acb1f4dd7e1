"""The grid with dropout 0.1 or a trained bias, forward and backward, beside SDPA."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks
from benchmarks.cases import draw, grid
from benchmarks.race import race_functions, report, summarise


def dropout(shape, case):
    contenders = {"keyspan": case.keyspan(dropout=0.1), "sdpa": case.sdpa(dropout_p=0.1)}
    # They drop different weights, so their results cannot be compared.
    return race_functions(contenders, draw(shape), backward=True, check=False, rounds=2)


def bias(shape, case):
    """A bias for each head that the batch shares, as in T5."""
    mask, allowed = case.mask(), case.dense()
    hidden = torch.zeros(allowed.shape).masked_fill(~allowed, -math.inf)
    contenders = {
        "keyspan": lambda q, k, v, bias: ks.attention(q, k, v, mask, bias=bias),
        "sdpa": lambda q, k, v, bias: sdpa(q, k, v, bias + hidden),
    }
    inputs = [*draw(shape), torch.randn(1, shape[1], case.n, case.n)]
    return race_functions(contenders, inputs, backward=True, rounds=2)


def main():
    for feature in (dropout, bias):
        ratios = [report(f"{shape} {case.kind}", feature(shape, case)) for shape, case in grid()]
        summarise(feature.__name__, ratios)

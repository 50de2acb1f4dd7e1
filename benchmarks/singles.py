"""Cases off the grid: no mask, other lengths, head dims, types, layouts and random masks."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks
from benchmarks.cases import Case, draw
from benchmarks.race import race_functions, report, summarise

CASES = [
    ((8, 12, 512, 64), "none"),
    ((64, 4, 33, 32), "none"),
    ((1, 12, 16, 64), "causal"),
    ((16, 12, 77, 64), "causal"),
    ((8, 6, 197, 64), "none"),
    ((1, 1, 3001, 64), "causal"),
    ((1, 3, 1500, 64), "documents"),
    ((5, 7, 333, 40), "pad+causal"),
    ((4, 8, 700, 16), "causal"),
    ((4, 8, 700, 32), "none"),
    ((4, 8, 700, 80), "pad"),
    ((2, 8, 1100, 128), "causal"),
    ((2, 4, 1100, 256), "none"),
    ((2, 4, 1100, 256), "window"),
]
HALF_CASES = [
    ((32, 8, 128, 64), "none"),
    ((8, 12, 512, 64), "pad"),
    ((2, 8, 2048, 64), "causal"),
    ((2, 8, 1024, 128), "none"),
]


def heads_inside(x):
    """The layout that a projection leaves."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def random_mask(shape, density):
    allowed = (torch.rand(shape) < density) | torch.eye(shape[-1], dtype=torch.bool)
    return {
        "keyspan": lambda q, k, v: ks.attention(q, k, v, allowed),
        "sdpa": lambda q, k, v: sdpa(q, k, v, allowed),
    }


def entries():
    for shape, kind in CASES:
        yield f"{shape} {kind}", Case(kind, shape[0], shape[2]).contenders(), draw(shape)
    for dtype in (torch.bfloat16, torch.float16):
        for shape, kind in HALF_CASES:
            contenders = Case(kind, shape[0], shape[2]).contenders()
            yield f"{shape} {kind}, {str(dtype)[6:]}", contenders, draw(shape, dtype=dtype)
    shape = (4, 16, 600, 64)
    causal, (q, k, v) = Case("causal", 4, 600).contenders(), draw(shape)
    yield f"{shape} causal, heads inside", causal, list(map(heads_inside, (q, k, v)))
    yield f"{shape} causal, keys transposed", causal, [q, k.mT.contiguous().mT, v]
    for heads, density in ((1, 0.5), (16, 0.5), (16, 0.02)):
        label = f"{shape} random {density:.0%}, {heads} per sequence"
        yield label, random_mask((4, heads, 600, 600), density), [q, k, v]


def main():
    for backward in (False, True):
        ratios = [
            report(label, race_functions(contenders, inputs, backward, rounds=3))
            for label, contenders, inputs in entries()
        ]
        summarise("forward + backward" if backward else "forward", ratios)

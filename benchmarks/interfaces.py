"""The SDPA drop-in, and calls under `torch.compile`, beside SDPA called the same way."""

import functools
import math

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks
from benchmarks.cases import Case, draw
from benchmarks.race import race_functions, report, summarise


def entries(shape):
    case = Case("pad+causal", shape[0], shape[2])
    allowed, zeros = case.dense(), torch.zeros(case.dense().shape)
    forms = {
        "no mask": {},
        "is_causal": {"is_causal": True},
        "bool mask": {"attn_mask": allowed},
        "-inf mask": {"attn_mask": zeros.masked_fill(~allowed, -math.inf)},
        "finfo.min mask": {"attn_mask": zeros.masked_fill(~allowed, torch.finfo().min)},
    }
    functions = {"keyspan": ks.scaled_dot_product_attention, "sdpa": sdpa}
    for name, options in forms.items():
        yield (
            f"drop-in, {name}",
            {who: functools.partial(f, **options) for who, f in functions.items()},
        )
    torch.compiler.reset()
    eager = {"keyspan": case.keyspan(), "sdpa": case.sdpa()}
    yield "compiled", {who: torch.compile(f, fullgraph=True) for who, f in eager.items()}


def main():
    for backward in (False, True):
        ratios = [
            report(f"{shape} {label}", race_functions(contenders, draw(shape), backward))
            for shape in ((2, 4, 50, 32), (6, 10, 450, 64))
            for label, contenders in entries(shape)
        ]
        summarise("forward + backward" if backward else "forward", ratios)

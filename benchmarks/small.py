"""Small masked calls, and the building of their masks, whose time is mostly spent in Python."""

import functools

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks
from benchmarks.race import race, race_functions, report, summarise

SHAPES = [(3, 1, 5, 8), (4, 2, 10, 16), (1, 12, 16, 64), (8, 4, 24, 16), (2, 4, 50, 32)]


def spans(lengths, n):
    return ks.causal(n) & ks.valid_lengths(lengths, n)


def cells(lengths, n):
    keys = torch.arange(n)
    return (keys <= keys[:, None]) & (keys < lengths[:, None, None, None])


def call(shape, backward, function=ks.attention, build=spans):
    batch, _, n, _ = shape
    # With one key, the gradient of `q` is zero, and only rounding would be compared.
    lengths = torch.randint(2, n + 1, (batch,), generator=torch.Generator().manual_seed(0))
    mask, dense = build(lengths, n), cells(lengths, n)
    contenders = {"keyspan": lambda *x: function(*x, mask), "sdpa": lambda *x: sdpa(*x, dense)}
    inputs = [torch.randn(shape) for _ in range(3)]
    return report(str(shape), race_functions(contenders, inputs, backward, rounds=12, repeats=40))


def building(batch, n):
    """A plan is made by a mask's first call, so that call is timed, less one with a kept mask."""
    lengths, x = torch.randint(1, n + 1, (batch,)), torch.randn(batch, 1, n, 8)
    attend = functools.partial(ks.attention, x, x, x)
    runners = {
        "built": lambda: spans(lengths, n),
        "new": lambda: attend(spans(lengths, n)),
        "kept": functools.partial(attend, spans(lengths, n)),
        "dense": lambda: cells(lengths, n),
    }
    us = {name: seconds * 1e6 for name, seconds in race(runners, 12, 100).items()}
    print(
        f"causal & valid_lengths, {batch} × {n}: built in {us['built']:.0f} µs, built and planned "
        f"in {us['new'] - us['kept']:.0f} µs; PyTorch's dense mask takes {us['dense']:.0f} µs"
    )


def main():
    for backward in (False, True):
        passes = "with backward" if backward else "forward"
        summarise(f"a Mask, {passes}", [call(shape, backward) for shape in SHAPES])
        ratios = [call(shape, backward, ks.scaled_dot_product_attention, cells) for shape in SHAPES]
        summarise(f"the drop-in with a bool tensor, {passes}", ratios)
    building(3, 5)
    building(2, 50)

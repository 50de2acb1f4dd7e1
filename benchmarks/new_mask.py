"""A new mask each step: building it, planning it and one forward call, over the call alone."""

from statistics import geometric_mean

import torch

import keyspan as ks
from benchmarks.cases import draw, grid
from benchmarks.race import race

TARGET = 1.15


def overhead(label, build, inputs, rounds):
    """Each build follows a call, so it finds the caches as cold as it would in a model."""
    kept = build()
    times = race(
        {
            "kept": lambda: ks.attention(*inputs, kept),
            "new": lambda: ks.attention(*inputs, build()),
        },
        rounds,
    )
    ratio, extra = times["new"] / times["kept"], times["new"] - times["kept"]
    print(
        f"{label:52}{times['kept'] * 1e3:8.2f} ms {extra * 1e6:+7.0f} µs  {ratio:5.2f}×", flush=True
    )
    return ratio


def decoding_step(label, keep):
    batch, n = keep.shape
    inputs = [*draw((batch, 12, 1, 64), 1), *draw((batch, 12, n, 64), 2)]
    overhead(label, lambda: ks.causal(1, n) & ks.padding(keep, 1), inputs, 200)


def main():
    ratios = [
        overhead(f"{shape} {case.kind}", case.mask, draw(shape), 2**22 // shape[2] ** 2 + 10)
        for shape, case in grid()
    ]
    print(
        f"geometric mean {geometric_mean(ratios):.2f}×, most {max(ratios):.2f}× "
        f"(target: at most {TARGET}×)\n"
    )
    keys = torch.arange(512)
    decoding_step("one token, 8 × 512 keys, left padding", (keys >= 20 * keys[:8, None]).long())
    decoding_step("one token, 8 × 512 keys, holes", ((keys + keys[:8, None]) % 50 > 0).long())

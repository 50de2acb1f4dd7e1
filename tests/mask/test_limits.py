"""Under caps on memory and time: what is too large is refused at once, and the rest is small."""

import pytest

from tests.support import run_python

PRELUDE = """
import tracemalloc
import numpy as np, pytest, torch
import keyspan as ks
from keyspan import Mask, convert
from keyspan.mask.builders import *

def vast(value, *shape):
    return torch.tensor(value).expand(shape)

def peak_megabytes(build):
    tracemalloc.start()
    result = build()
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return result, peak
"""

TOO_LARGE = {
    "2**31 - 1": [
        "causal(1, 2**31)",
        "full(10**30)",
        "padding(vast(1, 1, 2**31), 1)",
        "padding(np.broadcast_to(1, (1, 2**40)), 1)",
        "documents(vast(0, 1, 2**31), 1)",
        "neighborhood(2**16, 2**16, size=3)",
        "block_diffusion(4, 2**30)",
        "tree([-1], 2**31)",
        "Mask.from_spans([[[[0]]]], [[[[1]]]], 2**31)",
        "Mask.from_dense(vast(True, 1, 2**31))",
        "Mask.from_mask_mod(lambda b, h, i, j: j <= i, 1, 1, 1, 2**31)",
        "convert.ids_from_lengths([2**30, 2**30])",
    ],
    "2**28": [
        "causal(2**28 + 1)",
        "causal(2**20, offset=vast(0, 2**9))",
        "chunked(4, 2**20, offset=vast(0, 2**9))",
        "valid_lengths(vast(1, 2**40), 1)",
        "prefix_lm(vast(1, 2**10), 2**19)",
        "padding(vast(1, 2**15, 2**15))",
        "padding(torch.arange(2**16) % 2).to_spans()",
        "(padding(torch.arange(2**16) % 2) & causal(2**16)).to_spans()",
        "~(documents(torch.arange(2**16) % 2) & causal(2**16))",
        "documents(vast(0, 2**15, 2**15))",
        "shared_prefix(vast(0, 2**15, 2**15))",
        "global_tokens(torch.arange(2**16) % 2)",
        "dilated(2, 2**28, left=None, right=None)",
        "neighborhood(2**14, 2**14, size=3)",
        "block_diffusion(4, 2**27)",
        "tree((torch.arange(2**16) - 2).clamp(min=-1))",
        "Mask.from_spans(vast(0, 1, 1, 2**15, 2**15), vast(1, 1, 1, 2**15, 2**15), 4)",
        "Mask.from_dense(vast(True, 2**10, 2**10, 2**10, 4))",
        "Mask.from_mask_mod(lambda b, h, i, j: j <= i, 2**10, 2**10, 2**10)",
        "valid_lengths([1] * 2**10, 2**10) & Mask.from_dense(vast(True, 1, 2**9, 2**10, 2**10))",
        "valid_lengths([2**9] * 2**12, 2**9) & dilated(2, 2**9, left=None, right=None)",
        "valid_lengths([0] * 2**12, 2**9) | dilated(2, 2**9, left=None, right=None)",
        "valid_lengths([1, 2], 2**15)[vast(0, 2**14)]",
        "valid_lengths([1, 2], 4)[vast(0, 2**40)]",
        "convert.ids_from_lengths([2**30])",
        "convert.ids_from_positions(vast(0, 2**20, 2**20))",
        "convert.to_cu_seqlens(vast(0, 2**20, 2**20))",
    ],
    "2**33": [
        "causal(2**17).to_dense()",
        "causal(2**17).to_additive(torch.float16)",
        "valid_lengths([1] * 8, 1, 2**31 - 1).key_counts()",
        "causal(2**17).to_block_mask(block_size=1)",
    ],
}


@pytest.mark.parametrize("limit", TOO_LARGE)
def test_refused_before_allocating(limit):
    script = f"""
import keyspan.mask.flex
for call in {TOO_LARGE[limit]}:
    print(call, flush=True)
    refusal, peak = peak_megabytes(lambda: pytest.raises(ValueError, eval, call, globals()))
    assert "the limit is {limit}" in str(refusal.value), refusal.value
    assert peak < 200, peak
"""
    assert len(run_python(PRELUDE + script, 2, 40).splitlines()) == len(TOO_LARGE[limit])


# Each build, with the most megabytes that its mask may hold and that building it may take.
BUILDS = [
    ("causal(n)", 13, 50),
    ("window(n, left=255, right=0) & padding(keys >= 9) & valid_lengths([n - 9], n)", 13, 60),
    ("documents(keys // 1000, pad=5) & causal(n)", 13, 50),
    ("documents((keys // 1000 * 7919) % 10007)", 13, 50),
    ("(valid_lengths(4, n) | window(n, left=255, right=0)) & causal(n)", 21, 180),
    ("~window(n, left=5, right=5)", 21, 80),
    ("causal(n)[:, :, ::2, 5::3]", 7, 50),
    ("prefix_lm(99, n) & chunked(8192, n)", 13, 60),
    ("shared_prefix(keys // 1000)", 21, 180),
    ("tree(keys - 1)", 13, 100),
    ("tree(torch.where(keys % 1000 == 0, 0, keys - 1) - (keys == 0).long())", 21, 128),
    ("block_diffusion(16, n // 2)", 17, 100),
    ("neighborhood(1024, 1024, size=3)", 29, 80),
    ("dilated(4, n, left=3, right=0)", 37, 100),
    ("Mask.from_dense(vast(True, n, n))", 13, 50),
    ("Mask.from_dense((keys < 9).expand(n, n))", 13, 50),
    # Listed row by row, each of these paddings would take more than a gigabyte.
    ("padding(holes)", 1, 2),
    ("padding(keys % 5 != 0)", 7, 60),
    ("padding(keys % 5 != 0) & causal(n) & valid_lengths([n - 9], n)", 19, 130),
    ("padding(holes) & window(2**15, left=15, right=0)", 2, 10),
    (
        "window(2**15, left=15, right=0) & padding(holes, rows=True) & ~padding(holes.flip(0))",
        2,
        10,
    ),
    ("padding(holes) & padding(holes.roll(1)) & window(2**15, left=15, right=0)", 2, 10),
    ("(~padding(holes))[:, :, -9:]", 1, 2),
    ("documents(holes.long()) & chunked(16, 2**15)", 2, 10),
]


def test_a_million_tokens_take_megabytes():
    script = f"""
n, keys, holes = 2**20, torch.arange(2**20), torch.arange(2**15) % 5 != 0
for build, size, most in {BUILDS}:
    mask, peak = peak_megabytes(lambda: eval(build))
    print(build, mask.nbytes / 2**20, peak, repr(mask), flush=True)
    assert mask.nbytes / 2**20 <= size and peak <= most
"""
    assert len(run_python(PRELUDE + script, 1.5, 60).splitlines()) == len(BUILDS)

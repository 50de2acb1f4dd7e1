"""Score functions on (2, 8, 2048, 64) causal, beside compiled FlexAttention and no function."""

import time

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import keyspan as ks
from benchmarks.cases import draw
from benchmarks.race import race, race_functions, report

SHAPE = BATCH, HEADS, LENGTH, DIM = 2, 8, 2048, 64
GRID = 32  # columns of an image whose patches are the tokens


def functions(trained):
    """Each function, and the tensors that it trains."""
    slopes = 2.0 ** -torch.arange(1, HEADS + 1)
    table = torch.randn(HEADS, 257, requires_grad=trained)
    plane = torch.randn(HEADS, 2 * LENGTH // GRID, 2 * GRID, requires_grad=trained)

    def image(score, batch, head, i, j):
        return score + plane[head, i // GRID - j // GRID, i % GRID - j % GRID]

    return {
        "ALiBi": (ks.alibi(slopes, LENGTH), []),
        "relative table": (ks.relative_bias(table, LENGTH), [table]),
        "tanh cap": (lambda score, *_: 30 * torch.tanh(score / 30), []),
        "2-D table": (image, [plane]),
    }


def beside_flex(name, score_mod):
    mask = ks.causal(LENGTH)
    torch.compiler.reset()
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, LENGTH, LENGTH, "cpu")
    compiled = torch.compile(flex_attention, dynamic=False)
    contenders = {
        "keyspan": lambda *qkv: ks.attention(*qkv, mask, score_mod=score_mod),
        "flex": lambda *qkv: compiled(*qkv, score_mod, blocks),
    }
    report(f"{name}, forward", race_functions(contenders, draw(SHAPE)))


def over_no_function(name, score_mod, trained):
    mask, d_out = ks.causal(LENGTH), torch.randn(SHAPE)
    qkv = [x.requires_grad_() for x in draw(SHAPE)]

    def step(score_mod, leaves):
        torch.autograd.grad(ks.attention(*qkv, mask, score_mod=score_mod), leaves, d_out)

    times = race({"with": lambda: step(score_mod, qkv + trained), "none": lambda: step(None, qkv)})
    cost = times["with"] / times["none"]
    print(f"{name + ', with backward':52}{times['with'] * 1e3:8.2f} ms  {cost:.2f}× no function")


def fixed_costs():
    """Run this before any other function is compiled."""
    qkv, table = draw((1, HEADS, 32, DIM)), torch.randn(HEADS, 9)
    score_mod = ks.relative_bias(table, 32)
    ks.attention(*qkv)
    start = time.perf_counter()
    ks.attention(*qkv, score_mod=score_mod)
    print(f"a function's first call: {time.perf_counter() - start:.2f} s")
    runners = {
        "with": lambda: ks.attention(*qkv, score_mod=score_mod),
        "none": lambda: ks.attention(*qkv),
    }
    times = race(runners, repeats=200)
    print(f"each later call: {(times['with'] - times['none']) * 1e3:.3f} ms more")


def main():
    fixed_costs()
    for name, (score_mod, _) in functions(trained=False).items():
        beside_flex(name, score_mod)
    for name, (score_mod, trained) in functions(trained=True).items():
        over_no_function(name, score_mod, trained)

"""The Triton kernels in bfloat16, beside FlexAttention, SDPA's flash and cuDNN, and varlen_attn.

PYTHONPATH=src python -m benchmarks.gpu [--lengths 2048 8192] [--dims 64] [--kinds causal]
"""

import argparse
import copy
import itertools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks
from benchmarks.cases import KINDS, Case
from benchmarks.race import race, race_functions, report, summarise

DEVICE, DTYPE = "cuda", torch.bfloat16
TOKENS, WIDTH = 32768, 2048  # batch × length, with a batch of 2 at least, and heads × dim
STEPS = 10  # queued between two waits, as a training loop would


def draw(batch, heads, length, dim):
    """Heads inside positions, as a projection leaves them and as varlen_attn needs them."""
    return torch.randn(batch, length, heads, dim, dtype=DTYPE, device=DEVICE).transpose(1, 2)


def on_device(case):
    moved = copy.copy(case)
    moved.lengths, moved.ids = case.lengths.to(DEVICE), case.ids.to(DEVICE)
    return moved


def flex(case):
    """FlexAttention on a mask that is built already, and on one that it builds in each step."""
    torch.compiler.reset()
    attend, create = (torch.compile(f, dynamic=False) for f in (flex_attention, create_block_mask))
    batch = 1 if case.kind in ("none", "causal", "window") else len(case.lengths)
    arguments = on_device(case).predicate(), batch, None, case.n, case.n, DEVICE
    built = create(*arguments)
    return (
        lambda *qkv: attend(*qkv, block_mask=built),
        lambda *qkv: attend(*qkv, block_mask=create(*arguments)),
    )


def one_sdpa_kernel(case, kernel):
    """Flash takes no mask. cuDNN takes a dense one, but promises nothing for an empty row."""
    if case.kind in ("none", "causal"):
        options = {"is_causal": case.kind == "causal"}
    elif kernel == SDPBackend.CUDNN_ATTENTION and case.kind != "pad rows+causal":
        options = {"attn_mask": case.mask().to(DEVICE).to_additive(DTYPE)}
    else:
        return None

    def attend(q, k, v):
        with sdpa_kernel(kernel):
            return sdpa(q, k, v, **options)

    return attend


def varlen(case):
    """Padding is taken out and put back. Padded keys under all rows' causal masks are beyond it."""
    if case.kind == "pad+causal":
        return None
    whole, real = [case.n] * len(case.lengths), case.lengths.tolist()
    pieces = list(itertools.chain(*case.pieces))
    layouts = {"documents": (pieces, pieces), "pad": (whole, real), "pad rows+causal": (real, real)}
    rows, keys = layouts.get(case.kind, (whole, whole))
    totals = [torch.tensor([0, *x], device=DEVICE).cumsum(0).int() for x in (rows, keys)]
    left = case.width - 1 if case.kind == "window" else -1
    window = left, -1 if case.kind in ("none", "pad") else 0
    places = (torch.arange(case.n) < case.lengths[:, None]).flatten().nonzero()[:, 0].to(DEVICE)

    def attend(*qkv):
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
        k, v = (x.index_select(0, places) if keys is real else x for x in (k, v))
        taken = q.index_select(0, places) if rows is real else q
        out = varlen_attn(taken, k, v, *totals, max(rows), max(keys), window_size=window)
        out = torch.zeros_like(q).index_copy_(0, places, out) if rows is real else out
        return out.unflatten(0, (-1, case.n)).transpose(1, 2)

    return attend


def race_on_gpu(contenders, inputs, backward):
    race_functions(contenders, inputs, backward, rounds=0)  # only to see that they agree
    inputs = [x.detach().requires_grad_(backward) for x in inputs]
    d_out = torch.randn_like(inputs[0])

    def steps(attend):
        for _ in range(STEPS):
            out = attend(*inputs)
            if backward:
                torch.autograd.grad(out, inputs, d_out)
        torch.cuda.synchronize()

    runners = {name: lambda f=f: steps(f) for name, f in contenders.items() if f is not None}
    return {name: seconds / STEPS for name, seconds in race(runners, rounds=3).items()}


def training(shape, kind):
    """The times of one case, by what is timed."""
    case, inputs = Case(kind, shape[0], shape[2]), [draw(*shape) for _ in range(3)]
    built, building = flex(case)
    contenders = {
        "keyspan": case.keyspan(backend="triton"),
        "flex": built,
        "flash": one_sdpa_kernel(case, SDPBackend.FLASH_ATTENTION),
        "cudnn": one_sdpa_kernel(case, SDPBackend.CUDNN_ATTENTION),
        "varlen": varlen(case),
    }
    new = {"keyspan": lambda *qkv: case.keyspan(backend="triton")(*qkv), "flex": building}
    yield "forward", race_on_gpu(contenders, inputs, False)
    yield "forward + backward", race_on_gpu(contenders, inputs, True)
    yield "a new mask each step", race_on_gpu(new, inputs, True)


def decoding(length, dim):
    """One token each for 8 sequences, from a ragged cache with four query heads to a key head."""
    mask = ks.valid_lengths(Case("pad", 8, length).lengths, 1, length)
    allowed, heads = mask.to(DEVICE).to_dense(), WIDTH // dim
    contenders = {
        "keyspan": lambda *qkv: ks.attention(*qkv, mask, backend="triton"),
        "sdpa": lambda *qkv: sdpa(*qkv, allowed, enable_gqa=True),
        "sdpa folded": lambda q, k, v: sdpa(q.view(8, -1, 4, dim), k, v, allowed).reshape(q.shape),
    }
    inputs = draw(8, heads, 1, dim), *(draw(8, heads // 4, length, dim) for _ in range(2))
    return race_on_gpu(contenders, inputs, False)


def main(lengths=(2048, 8192, 32768), dims=(64, 128), kinds=("none", *KINDS)):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    against_flex = {}
    for length, dim in itertools.product(lengths, dims):
        shape = max(TOKENS // length, 2), WIDTH // dim, length, dim  # the first is never padded
        for kind in kinds:
            for what, times in training(shape, kind):
                report(f"{shape} {kind}, {what}", times)
                against_flex.setdefault(what, []).append(times["flex"] / times["keyspan"])
        report(f"decoding from {length} keys, dim {dim}", decoding(length, dim))
    for what, ratios in against_flex.items():
        summarise(f"{what}, against FlexAttention", ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--lengths", nargs="+", type=int)
    parser.add_argument("--dims", nargs="+", type=int)
    parser.add_argument("--kinds", nargs="+", choices=["none", *KINDS])
    choices = vars(parser.parse_args())
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device.")
    main(**choices)

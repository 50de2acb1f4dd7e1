"""Compile the Triton kernels with no GPU, and print what each one takes.

    python -m tools.triton_figures            # sm_90, bfloat16, head dims 64 and 128, and targets
    python -m tools.triton_figures --arch 80 --dtypes float32 --dims 256 --features all

The yardstick is a plain FlashAttention-2 forward loop, with no mask and contiguous inputs. A loop's
figure is the machine instructions of one turn, which handles the block of scores that is shown.
"""

import argparse
import itertools
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import keyspan as ks
from keyspan.backends import triton as backend
from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient, unfused
from keyspan.mask.core import spans_of
from keyspan.score.tracing import trace

# sm_80's code also runs on sm_86 and sm_89, which have 99 KiB where it has 163.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
FEATURES = ("none", "bool_mask", "alibi", "relative_bias", "key_bias", "all")

# The targets, for sm_90, 16 bits, head dims 64 and 128, and no feature but the mask. They
# apply to first launches: a NaN-safe launch enters its loops only where a result was not finite.
MOST_SPILLED_BYTES = 96
MOST_PLAIN_LOOP_OVER_YARDSTICK = 1.3
LONGEST_LOOP = 1000


class Figures(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    loops: list[int]  # the instructions in each innermost loop that uses tensor cores, rising
    async_copies: bool  # whether each of those loops prefetches


def figures_of(binary):
    """Read the figures of a compiled kernel off its machine code."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*([0-9a-f]{4,6})\*/\s+(.*?);", listing)
    code = {int(address, 16): instruction for address, instruction in lines}

    bodies = {}
    for end, instruction in code.items():
        if (jump := re.search(r"BRA .*(0x[0-9a-f]+)", instruction)) and int(jump[1], 16) < end:
            start = int(jump[1], 16)
            body = [text for address, text in code.items() if start <= address <= end]
            if any("MMA" in text for text in body):
                bodies[start, end] = body
    innermost = [
        body
        for (start, end), body in bodies.items()
        if sum(start <= other[0] and other[1] <= end for other in bodies) == 1
    ]
    registers, spilled_bytes = re.search(r"REG:(\d+) STACK:(\d+)", listing).groups()
    return Figures(
        registers=int(registers),
        spilled_bytes=int(spilled_bytes),
        shared_bytes=binary.metadata.shared,
        loops=sorted(map(len, innermost)),
        async_copies=all(any("LDGSTS" in text for text in body) for body in innermost),
    )


def compile_instead_of_launching(arch):
    """Show Triton a GPU that is not there, for the rest of this process.

    Return a dict in which each launch puts its compiled kernel and its keyword arguments.
    """
    compiled = {}

    def launcher(kernel, grid):
        def compile_only(*arguments, **keywords):
            binary = kernel.warmup(*arguments, grid=grid, **keywords)
            compiled[binary.hash] = binary, keywords

        return compile_only

    gpu = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(gpu)
    triton.JITFunction.__getitem__ = launcher
    return compiled


def run_passes(q, k, mask, features="none", score_mod=None):
    """Launch the forward pass and, for more than one query, the backward pass."""
    bias = sinks = seed = None
    featured = features in ("key_bias", "all")
    if featured:
        bias = torch.zeros(1, q.shape[1], 1 if features == "key_bias" else q.shape[2], k.shape[2])
        sinks, seed = torch.zeros(q.shape[1]), torch.tensor(0)
    problem = Problem(
        q=q,
        k=k,
        v=k,
        mask=mask.to_dense() if features == "bool_mask" else spans_of(mask),
        bias=bias,
        sinks=sinks,
        seed=seed,
        scale=0.1,
        softcap=5.0 if featured else 0.0,
        dropout=0.1 if featured else 0.0,
    )
    if features in ("alibi", "relative_bias"):
        weights = torch.zeros(q.shape[1]) if features == "alibi" else torch.zeros(q.shape[1], 9)
        score_mod = getattr(ks, features)(weights, q.shape[2], k.shape[2])
    if score_mod is not None:
        traced = trace(score_mod, torch.float32, q.device)
        problem = problem._replace(**{f"score_{name}": x for name, x in traced._asdict().items()})
    per_row = torch.zeros(q.shape[:3])
    out = q.float() if unfused(problem) else q
    result = Result(out=out, row_max=per_row, row_sum=per_row)
    backend.forward(problem, result)
    if q.shape[2] > 1:
        d_result = ResultGradient(out=q, row_sum=per_row if featured else None, inv_sum=per_row)
        backend.backward(problem, result, d_result, Gradients(q, k, k, bias=bias, delta=per_row))


def compile_kernels(arch, dtype, dim, features):
    """Compile every kernel that training and decoding launch. Return each with its config."""
    compiled = compile_instead_of_launching(arch)
    k = torch.zeros(2, 2, 1024, dim, dtype=dtype)
    for q_len in (128, 1):
        run_passes(k.new_zeros(2, 4, q_len, dim), k, ks.causal(q_len, 1024), features)
    named = {}
    for binary, keywords in compiled.values():
        name, config = binary.name.removesuffix("_kernel"), keywords.get("CONFIG")
        named[f"{name}, NaN-safe" if config and config.nan_safe else name] = binary, config
    return named


@triton.jit
def yardstick(q_start, k_start, v_start, out_start, lse_start, length, scale, DIM: tl.constexpr):
    SIZE: tl.constexpr = 64
    head = tl.program_id(1).to(tl.int64) * length * DIM
    rows = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    dims = tl.arange(0, DIM)[None, :]
    q = tl.load(q_start + head + rows[:, None] * DIM + dims)
    k_pointers = k_start + head + tl.arange(0, SIZE)[:, None] * DIM + dims
    v_pointers = v_start + head + tl.arange(0, SIZE)[:, None] * DIM + dims
    acc = tl.zeros((SIZE, DIM), tl.float32)
    row_max = tl.full((SIZE,), -1e30, tl.float32)
    row_sum = tl.zeros((SIZE,), tl.float32)
    for _ in range(0, length, SIZE):
        qk = tl.dot(q, tl.trans(tl.load(k_pointers)))
        new_max = tl.maximum(row_max, tl.max(qk, 1) * scale)
        p = tl.exp2(qk * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        acc = tl.dot(p.to(q.dtype), tl.load(v_pointers), acc * rescale[:, None])
        row_max = new_max
        k_pointers += SIZE * DIM
        v_pointers += SIZE * DIM
    tl.store(out_start + head + rows[:, None] * DIM + dims, acc / row_sum[:, None])
    tl.store(lse_start + rows, row_max + tl.log2(row_sum))


def yardstick_figures(dtype, dim):
    x = torch.zeros(8, dtype=dtype)
    arguments = x, x, x, x, x.float(), 1024, 0.1, dim
    return figures_of(yardstick.warmup(*arguments, grid=(1, 1), num_warps=4, num_stages=3))


def print_row(name, block, figures):
    loops = ", ".join(map(str, figures.loops))
    print(f"| {name} | {block} | {' | '.join(map(str, figures[:3]))} | {loops} |", flush=True)


def report(arch, dtype, dim, features):
    """Print the table of one configuration, and return the targets that it misses."""
    title = f"sm_{arch}, {dtype}, head dim {dim}, features: {features}"
    print(f"\n{title}\n\n| kernel | block | registers | spilled bytes | shared bytes | loops |")
    print("| --- " * 6 + "|")
    kernels = compile_kernels(arch, dtype, dim, features)
    has_targets = (
        arch == 90 and dtype.itemsize == 2 and dim in (64, 128) and features in FEATURES[:2]
    )
    if has_targets:
        plain = yardstick_figures(dtype, dim)
        print_row("the yardstick", "64 × 64", plain)
    missed = []
    for name, (binary, config) in kernels.items():
        figures = figures_of(binary)
        print_row(name, f"{config.rows} × {config.keys}" if config else "", figures)
        misses = {"does not fit in shared memory": figures.shared_bytes > SHARED_BYTES[arch]}
        if has_targets and "NaN-safe" not in name:
            misses["spills too much"] = figures.spilled_bytes > MOST_SPILLED_BYTES
            misses["has a long loop"] = max(figures.loops, default=0) > LONGEST_LOOP
        if has_targets and name == "forward":
            ratio = figures.loops[0] / plain.loops[0]
            misses["is too far from the yardstick"] = ratio > MOST_PLAIN_LOOP_OVER_YARDSTICK
            misses["has a loop that does not prefetch"] = not figures.async_copies
        missed += [f"{title}: {name} {miss}" for miss, happens in misses.items() if happens]
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", nargs="+", type=int, default=[90], choices=SHARED_BYTES)
    dtypes = "bfloat16", "float16", "float32"
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"], choices=dtypes)
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--features", nargs="+", default=["none"], choices=FEATURES)
    chosen = parser.parse_args()
    missed = []
    for arch, dtype, dim, features in itertools.product(
        chosen.arch, chosen.dtypes, chosen.dims, chosen.features
    ):
        missed += report(arch, getattr(torch, dtype), dim, features)
    raise SystemExit("\n".join(missed) or None)


if __name__ == "__main__":
    main()

"""The Triton kernels compile for sm_80 and sm_90 and fit their shared memory, with no GPU.

The tests compile a few configurations. This compiles them all, and prints what each one takes:

    python -m tests.backends.triton.test_compile
"""

import itertools
from types import SimpleNamespace

import pytest
import torch

import keyspan as ks
from tests.support import qkv, run_python

triton = pytest.importorskip("triton")

# sm_80's code also runs on sm_86 and sm_89, which have 99 KiB where it has 163.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
KERNELS = {"forward", "decode", "join", "queries", "keys", "bias"}


def compile_instead_of_launching(arch):
    """Show Triton a GPU that is not there. Return the dict that the compiled kernels will be in."""
    from triton.backends.compiler import GPUTarget

    from keyspan.functional import choice

    compiled = {}

    def launcher(kernel, grid):
        def warm_up(*arguments, **options):
            binary = kernel.warmup(*arguments, grid=grid, **options)
            compiled[binary.hash] = binary

        return warm_up

    gpu = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(gpu)
    triton.JITFunction.__getitem__ = launcher
    choice._obstacle_here = lambda device, dtype: None
    return compiled


def step(tensors, mask, **options):
    leaves = {name: x.requires_grad_() for name, x in tensors.items()}
    outputs = ks.attention(**leaves, mask=mask, backend="triton", **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if tensors["q"].shape[2] > 1:
        torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])


def call_every_kernel(dtype, dim, features):
    """`features` is "none" or "all"; or all with a bool tensor ("cells") or a bias by "keys"."""
    for q_len in (128, 1):
        tensors, mask, options = qkv(2, 4, q_len, 1024, dim, dtype, 2), ks.causal(q_len, 1024), {}
        if features != "none":
            bias = torch.zeros(1, 4, 1 if features == "keys" else q_len, 1024)
            tensors |= {"bias": bias, "sinks": torch.zeros(4)}
            options = {"softcap": 5.0, "dropout": 0.1, "return_lse": True}
        step(tensors, mask.to_dense() if features == "cells" else mask, **options)


def check(arch, dtype, dim, features):
    compiled = compile_instead_of_launching(arch)
    call_every_kernel(dtype, dim, features)
    shared = {x.name.removesuffix("_kernel"): x.metadata.shared for x in compiled.values()}
    print(f"sm_{arch} {dtype} {dim} {features}: shared bytes {shared}", flush=True)
    assert shared.keys() == KERNELS - ({"bias"} if features in ("none", "keys") else set())
    assert max(shared.values()) <= SHARED_MEMORY[arch]
    for binary in compiled.values():
        assert ".tf32" not in binary.asm["ptx"]
        assert "tt.atomic" not in binary.asm["ttir"]


def count_compilations():
    """For masks and lengths of many kinds: each kernel once."""
    compiled = compile_instead_of_launching(90)
    for batch, q_len, kv_len in [(2, 64, 64), (1, 17, 1), (3, 75, 2049), (2, 1, 16), (1, 1, 9000)]:
        scattered = ks.Mask.from_dense(torch.rand(batch, 2, q_len, kv_len) < 0.5)
        for mask in (None, ks.causal(q_len, kv_len), scattered):
            step(qkv(batch, 2, q_len, kv_len, 64, torch.bfloat16), mask)
    assert len(compiled) == len(KERNELS - {"bias"}), [x.name for x in compiled.values()]


def run_compiled(code):
    """In a process of its own, since this one may have Triton's interpreter on."""
    run_python(f"from {__name__} import *\n{code}", cpu_seconds=300, env={"TRITON_INTERPRET": "0"})


@pytest.mark.parametrize(
    "case", [(80, torch.float16, 128, "all"), (90, torch.float32, 256, "cells")], ids=str
)
def test_kernels_compile_and_fit(case):
    run_compiled(f"check(*{case})")


def test_new_masks_and_lengths_compile_nothing():
    run_compiled("count_compilations()")


if __name__ == "__main__":
    # The widest dim of each configuration takes the most memory. 5 is padded and not aligned.
    DTYPES = torch.bfloat16, torch.float16, torch.float32
    SIZES = [*itertools.product((256, 128, 64), ("all", "none", "cells")), (5, "keys")]
    for arch, dtype, size in itertools.product(SHARED_MEMORY, DTYPES, SIZES):
        check(arch, dtype, *size)

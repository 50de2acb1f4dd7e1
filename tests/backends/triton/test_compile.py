"""The kernels compile for sm_80 and sm_90, with no GPU. `tools.triton_figures` compiles more."""

import pytest
import torch

import keyspan as ks
from tests.support import run_python

pytest.importorskip("triton")

from keyspan.backends.triton import launch
from tools.triton_figures import (
    SHARED_BYTES,
    compile_instead_of_launching,
    compile_kernels,
    run_passes,
)

LAUNCHED_TWICE = {"forward", "decode", "queries", "keys"}
KERNELS = {"join", *LAUNCHED_TWICE, *(f"{name}, NaN-safe" for name in LAUNCHED_TWICE)}


def check(arch, dtype, dim, features):
    kernels = compile_kernels(arch, dtype, dim, features)
    more = {"all": {"bias"}, "bool_mask": {"bitmasks", "runs", "entries"}}
    assert kernels.keys() == KERNELS | more[features]
    for binary, _ in kernels.values():
        assert binary.metadata.shared <= SHARED_BYTES[arch]
        assert ".tf32" not in binary.asm["ptx"]
        assert "tt.atomic" not in binary.asm["ttir"]


def count_compilations():
    """For masks and lengths of many kinds, each kernel is compiled once."""
    compiled = compile_instead_of_launching(90)
    for batch, q_len, kv_len in [(2, 64, 64), (1, 17, 1), (3, 75, 2049), (2, 1, 16), (1, 1, 9000)]:
        q, k = (torch.zeros(batch, 2, n, 16, dtype=torch.bfloat16) for n in (q_len, kv_len))
        scattered = ks.Mask.from_dense(torch.rand(batch, 2, q_len, kv_len) < 0.5)
        for mask in (ks.full(q_len, kv_len), ks.causal(q_len, kv_len), scattered):
            run_passes(q, k, mask)
    assert len(compiled) == len(KERNELS), [binary.name for binary, _ in compiled.values()]


def count_score_mod_compilations():
    """A function with every operation compiles, and its new tensors and numbers compile nothing."""
    compiled = compile_instead_of_launching(90)
    # The second launch has all of the first one's code for scores, and only one loop to compile.
    real_launch = launch._launch
    launch._launch = lambda *given, **named: given[2].nan_safe and real_launch(*given, **named)
    q = torch.zeros(1, 2, 1, 16, dtype=torch.float16)
    for n, gain in [(1, 1.0), (16, 0.0), (2**40, -2.5)]:
        table = torch.randn(3, 4 + n % 7, dtype=torch.bfloat16)[1:, :: 1 + n % 3]
        flags = torch.ones(n % 5 + 1, dtype=torch.bool)

        def score_mod(s, b, h, i, j, n=n, gain=gain, table=table, flags=flags):
            whole = ((j - i) // n % 3).int() ** 2 & ~(-j).abs() ^ b | h.maximum(j)
            x = (s.sin() + s.cos() * gain - table[h, whole]).minimum(s.tanh() / s.exp().sqrt())
            x = x.exp2().log().sigmoid() ** gain + (s // gain).half() + (s.double() % n).sqrt()
            return torch.where(~flags[j] | (x <= s) & x.bool(), -x, -torch.inf)

        run_passes(q, q, ks.full(1, 1), score_mod=score_mod)
    assert len(compiled) == 1, [binary.name for binary, _ in compiled.values()]


def run_compiled(code):
    """In a process of its own, since this one may have Triton's interpreter on.

    The assembler's optimiser takes most of the time, and changes nothing that these tests check.
    """
    settings = {"TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1"}
    run_python(f"from {__name__} import *\n{code}", cpu_seconds=300, env=settings)


@pytest.mark.parametrize(
    "case", [(80, torch.float16, 16, "all"), (90, torch.float32, 16, "bool_mask")], ids=str
)
def test_kernels_compile_and_fit(case):
    run_compiled(f"check(*{case})")


def test_new_masks_and_lengths_compile_nothing():
    run_compiled("count_compilations()")


def test_new_values_of_a_score_function_compile_nothing():
    run_compiled("count_score_mod_compilations()")

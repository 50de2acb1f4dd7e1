import warnings

import torch

import keyspan as ks
from keyspan.distributed import Layout, attention
from tests.support import results, run_python


def compiled_steps():
    def step(x, mask):
        layout = Layout(mask)
        x = layout.shard(x).sin()
        return layout.gather(attention(x, x, x, layout).cos())

    compiled = torch.compile(step, backend="aot_eager")
    for stance in ["default"] + ["fail_on_recompile"] * 4:
        mask = ks.documents((torch.rand(120) < 0.05).cumsum(0)) & ks.causal(120)
        tensors = {"x": torch.randn(1, 2, 120, 16)}
        with torch.compiler.set_stance(stance), warnings.catch_warnings():
            warnings.filterwarnings("error", "Dynamo")
            got = results(compiled, tensors, mask=mask)
        torch.testing.assert_close(got, results(step, tensors, mask=mask))


def test_a_new_layout_each_step_causes_no_recompile(on_ranks):
    on_ranks(compiled_steps)


def test_the_import_loads_no_compiler():
    code = "import sys, keyspan.distributed; print({'triton', 'numba'} & set(sys.modules))"
    assert run_python(code).strip() == "set()"

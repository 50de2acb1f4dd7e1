"""Which back end a call gets, by default and under `ks.backend`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import keyspan as ks
from keyspan.backends import reference
from keyspan.functional import choice
from tests import gpus
from tests.support import qkv


@pytest.mark.parametrize(
    ("platform", "dtype", "beyond_sdpa", "dim", "expected"),
    [
        ("cpu", torch.float32, None, 64, "cpu"),
        ("cpu", torch.float64, None, 64, "portable"),
        ("cuda", torch.float32, None, 64, "sdpa"),
        ("cuda", torch.bfloat16, None, 512, "sdpa"),
        ("cuda", torch.float16, "softcap", 64, "triton.checked"),
        ("cuda", torch.float16, "sinks", 512, "portable"),
        ("cuda", torch.float64, None, 64, "portable"),
        ("rocm", torch.bfloat16, None, 64, "sdpa"),
        ("rocm", torch.float16, "return_lse", 64, "portable"),
        ("mps", torch.float16, None, 64, "sdpa"),
        ("mps", torch.float16, "softcap", 64, "portable"),
        ("xpu", torch.bfloat16, None, 64, "sdpa"),
    ],
)
def test_the_default(platform, dtype, beyond_sdpa, dim, expected):
    if "triton" in expected:
        pytest.importorskip("triton")
    q = torch.empty(1, 1, 1, dim, dtype=dtype)
    with gpus.pretend(platform):
        assert choice.choose_backend(None, q, q, beyond_sdpa) == expected


@pytest.mark.parametrize("feature", [{"softcap": 2.0}, {"sinks": [0.0]}, {"return_lse": True}])
def test_sdpa_refuses_by_name_what_pytorch_lacks(feature):
    with ks.backend("sdpa"), pytest.raises(ValueError, match=next(iter(feature))):
        ks.attention(**qkv(1, 1, 2, 2, 4), **feature)


def test_an_unknown_name_is_refused_before_the_block():
    with pytest.raises(ValueError, match="backend is 'flash'"):
        ks.backend("flash")


@pytest.fixture
def references(monkeypatch):
    """The calls that the reference back end has run."""
    calls, run = [], reference.attention
    monkeypatch.setattr(reference, "attention", lambda *x, **y: calls.append(1) or run(*x, **y))
    return calls


def attend(x):
    return ks.attention(x, x, x, ks.causal(x.shape[2])).sin()


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_the_setting_nests_and_is_undone_and_yields_to_an_argument(references):
    x = torch.randn(1, 1, 3, 4)
    with ks.backend("reference"):
        with ks.backend(None):
            attend(x)
        ks.attention(x, x, x, backend="portable")
        in_another_thread(lambda: attend(x))
        assert not references
        attend(x)
    with pytest.raises(KeyError), ks.backend("reference"):
        raise KeyError
    attend(x)
    assert len(references) == 1


def test_it_reaches_the_drop_in_and_the_layers(references):
    x = torch.randn(1, 2, 3, 4)
    with ks.backend("reference"):
        ks.scaled_dot_product_attention(x, x, x, is_causal=True)
        ks.nn.EncoderLayer(4, 2, 8)(x[0])
    assert len(references) == 2


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("run", [lambda f: f(), in_another_thread], ids=["here", "elsewhere"])
def test_a_checkpoint_recomputes_on_the_back_end_of_its_forward_pass(references, reentrant, run):
    x = torch.randn(1, 1, 3, 4, requires_grad=True)
    plain = checkpoint(attend, x, use_reentrant=reentrant).sum()
    with ks.backend("reference"):
        chosen = checkpoint(attend, x, use_reentrant=reentrant).sum()
        run(plain.backward)
    assert len(references) == 1
    run(chosen.backward)
    assert len(references) == 2


def test_a_compiled_function_follows_the_setting():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    x, mask = torch.randn(1, 1, 3, 4), ks.causal(3)
    compiled = torch.compile(lambda x: ks.attention(x, x, x, mask), backend=record, fullgraph=True)
    compiled(x)
    with ks.backend("portable"):
        compiled(x)
    assert ["'portable'" in code for code in graphs] == [False, True]


def test_the_block_may_stand_inside_a_compiled_function():
    def function(x):
        with ks.backend("sdpa"):
            return ks.attention(x, x, x, ks.causal(3))

    x = torch.randn(1, 1, 3, 4)
    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))
    assert choice.current_backend() is None

"""Masks as arguments, intermediates and results of compiled functions."""

import sys
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import keyspan as ks
from keyspan import Mask
from keyspan.mask import builders
from keyspan.mask.core import spans_of
from keyspan.mask.encoding import decode


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, **{"fullgraph": True} | options), counter


def with_gradient(function, x, *rest):
    out = function(x := x.detach().requires_grad_(), *rest)
    return out, torch.autograd.grad(out.square().sum(), x)


def attend(x, mask):
    return ks.attention(x, x, x, mask)


def narrowed(x, mask):
    return attend(x, (mask | ks.causal(x.shape[2], offset=-9)).complement())


@pytest.mark.parametrize("function", [attend, narrowed])
def test_new_contents_cause_no_recompile(function):
    fast, counter = compiled(function)
    x, holes = torch.randn(2, 2, 40, 8), torch.rand(2, 40) < 0.6
    masks = [ks.valid_lengths([3, 40], 40), ks.valid_lengths([0, 7], 40) & ks.causal(40)]
    masks += [ks.padding(holes), Mask.from_dense(torch.rand(2, 1, 40, 40) < 0.5)]
    masks += [torch.utils._pytree.tree_map(torch.clone, ks.padding(holes, rows=True))]
    for mask in masks:
        torch.testing.assert_close(with_gradient(fast, x, mask), with_gradient(function, x, mask))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_shapes_stop_recompiling(dynamic):
    fast, counter = compiled(narrowed, dynamic=dynamic)
    for batch, n in [(7, 20), (3, 31), (4, 17), (5, 70), (6, 12)]:
        x, mask = torch.randn(batch, 2, n, 8), ks.padding(torch.rand(batch, n) < 0.5)
        torch.testing.assert_close(fast(x, mask), narrowed(x, mask))
    assert counter.frame_count <= 2


# Each takes `(batch, n)` ids in 0..2.
BUILT_INSIDE = {
    "padding": lambda ids, n: ks.padding(ids > 0, rows=True) & ks.causal(n) | ks.padding(ids % 2),
    "lengths": lambda ids, n: (
        ks.valid_lengths(ids[:, 0] + 3, n, rows=True) | ks.full(n).complement()
    ),
    "window": lambda ids, n: ks.window(3, n, left=2, right=None, offset=ids[:, 0]),
    "lists": lambda ids, n: ks.prefix_lm([3], n) & ks.causal(n, offset=1),
    "documents": lambda ids, n: ks.documents(ids, pad=0) | ks.documents(ids, query_ids=ids + 1),
    "slices": lambda ids, n: ks.documents(ids)[1:, :, -3:, : n - 1 : 2],
    "indices": lambda ids, n: ks.documents(ids)[ids[0, :4] % 2][0, :, 2],
    "dense": lambda ids, n: Mask.from_blocked(ids[:, None, :, None] < ids[:, None, None]),
    "spans": lambda ids, n: Mask.from_spans(ids[:, None, None], ids[:, None, None] * 2, n),
    "strides": lambda ids, n: builders.chunked(4, n) | builders.dilated(3, n, left=2, right=0),
    "globals": lambda ids, n: builders.global_tokens(ids == 0) & builders.shared_prefix(ids, pad=2),
    "tree": lambda ids, n: builders.tree((torch.arange(n) - 1 - ids).clamp(min=-1), n + 2),
    "image": lambda ids, n: builders.neighborhood(n, 4, size=3),
    "diffusion": lambda ids, n: builders.block_diffusion(3, n),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("build", BUILT_INSIDE.values(), ids=BUILT_INSIDE)
def test_built_inside_and_returned(build, dynamic):
    def function(ids):
        mask = build(ids, ids.shape[1])
        return mask, mask.to_additive(), mask.row_counts(), mask.key_counts()

    fast, counter = compiled(function, dynamic=dynamic)
    for shape in [(3, 11), (4, 16), (5, 13)] if dynamic else [(3, 11)] * 2:
        ids = torch.randint(3, shape)
        (mask, *got), (same, *want) = fast(ids), function(ids)
        assert mask.equal(same)
        assert mask.shape == same.shape
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert counter.frame_count == 1


def test_no_graph_break_without_fullgraph():
    def function(x, keep):
        return attend(x, ks.padding(keep) & ks.causal(x.shape[2])).relu()

    fast, counter = compiled(function, fullgraph=False)
    for _ in range(3):
        x, keep = torch.randn(2, 2, 20, 8), torch.rand(2, 20) < 0.5
        torch.testing.assert_close(with_gradient(fast, x, keep), with_gradient(function, x, keep))
    assert counter.frame_count == 1


def test_the_operator_for_complement_runs_without_fullgraph():
    fast, _ = compiled(lambda x, mask: attend(x, ~mask), fullgraph=False)
    x, mask = torch.randn(1, 2, 20, 8), ks.causal(20)
    torch.testing.assert_close(fast(x, mask), attend(x, ~mask))


def test_a_decoding_loop_slices_one_mask():
    fast, counter = compiled(lambda mask, t: mask[:, :, t : t + 1, : t + 1].to_dense())
    mask = ks.window(12, left=3, right=0)
    for t in range(2, 10):
        assert torch.equal(fast(mask, t), mask.to_dense()[:, :, t : t + 1, : t + 1])
    assert counter.frame_count <= 2


def test_values_are_still_checked():
    fast, _ = compiled(lambda lengths: ks.valid_lengths(lengths, 4).to_dense())
    with pytest.raises(ValueError, match="lengths holds 5"):
        fast(torch.tensor([5]))


def built_from(x, ids):
    n = x.shape[2]
    return attend(x, (ks.documents(ids) | builders.chunked(4, n)) & ks.valid_lengths([7], n))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_built_under_torch_func():
    x, ids = torch.randn(3, 1, 2, 9, 8), torch.arange(9) // torch.tensor([[2], [3], [5]])
    gradient = torch.func.grad(lambda x, ids: built_from(x, ids).square().sum())
    want = torch.stack(
        [with_gradient(built_from, *pair)[1][0] for pair in zip(x, ids, strict=True)]
    )
    torch.testing.assert_close(gradient(x[0], ids[0]), want[0])
    torch.testing.assert_close(torch.vmap(gradient, (0, None))(x, ids[1])[1], want[1])
    torch.testing.assert_close(torch.vmap(gradient)(x, ids), want)


class BuiltFrom(torch.nn.Module):
    forward = staticmethod(built_from)


TRACERS = {
    "make_fx": lambda *inputs: make_fx(built_from)(*inputs),
    "export": lambda *inputs: torch.export.export(BuiltFrom(), inputs).module(),
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_a_trace_holds_no_values(trace):
    x, ids = torch.randn(2, 2, 9, 8), torch.randint(3, (2, 9))
    torch.testing.assert_close(trace(x, torch.zeros_like(ids))(x, ids), built_from(x, ids))


def test_built_from_fake_tensors():
    with FakeTensorMode():
        out = built_from(torch.randn(2, 2, 9, 8), torch.randint(3, (2, 9)))
    assert out.shape == (2, 2, 9, 8)


def test_inductor():
    def step(x, lengths, mask):
        n = x.shape[2]
        local = builders.chunked(8, n) | ks.window(n + 1, left=3, right=0)[:, :, 1:, 1:]
        return attend(x, mask & ks.valid_lengths(lengths, n) & ks.causal(n) | local.complement())

    fast, counter = compiled(step, "inductor")
    for _ in range(2):
        rest = torch.randint(31, (2,)), ks.padding(torch.rand(2, 30) < 0.6)
        x = torch.randn(2, 2, 30, 8)
        torch.testing.assert_close(with_gradient(fast, x, *rest), with_gradient(step, x, *rest))
    assert counter.frame_count == 1


def test_a_dropped_mask_frees_its_spans_and_runs_no_python_that_could_swallow_ctrl_c():
    mask, events = ks.causal(9), []
    spans = weakref.ref(decode(mask._encoded.detach()))
    assert spans() is spans_of(mask)
    sys.setprofile(lambda frame, event, _: events.append(event))
    del mask
    sys.setprofile(None)
    assert "call" not in events
    assert spans() is None

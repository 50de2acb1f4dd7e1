"""What the contract suite's small inputs do not show of the portable back end."""

import functools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keyspan as ks
from keyspan.backends import portable
from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient
from keyspan.backends.partition import BlockCosts
from keyspan.backends.portable import backward, forward
from keyspan.mask import spans
from keyspan.mask.core import spans_of
from tests.support import assert_matches_reference, qkv, random_call, results, same_bits

attend = functools.partial(ks.attention, backend="portable")

COSTS = {
    "one block": BlockCosts(call=2**30, key=0, most=2**40, by_sequence=True),
    "the least work": BlockCosts(call=0, key=0, most=2**40, by_sequence=True),
    "the smallest blocks": BlockCosts(call=0, key=0, most=0, by_sequence=True),
    "the whole batch": BlockCosts(call=0, key=0, most=0, by_sequence=False),
}


@pytest.fixture(params=COSTS)
def _any_costs(request, monkeypatch):
    monkeypatch.setattr(portable, "CPU_COSTS", COSTS[request.param])


@pytest.mark.usefixtures("_any_costs")
@pytest.mark.parametrize("seed", range(15))
def test_every_kind_of_block_is_right(seed):
    tensors, options = random_call(seed, torch.float64, (1, 40, 64, 130, 200, 330), (1, 8))
    assert_matches_reference(attend, tensors, **options)


@pytest.mark.usefixtures("_any_costs")
@pytest.mark.parametrize("form", [lambda mask: mask, ks.Mask.to_dense], ids=["spans", "bool"])
def test_no_kind_of_block_lets_a_nan_change_a_bit(form):
    mask = ks.window(300, left=90, right=0) & ks.valid_lengths([300, 170, 0], 300)
    tensors, allowed = qkv(3, 4, 300, 300, 8, kv_heads=2), mask.to_dense()[:, 0]
    clean = results(attend, tensors, mask=form(mask))
    for spoiled, place in [("kv", 0), ("kv", 180), ("v", 299), ("q", 140)]:
        changed = {x: tensors[x].index_fill(2, torch.tensor(place), math.nan) for x in spoiled}
        got = results(attend, tensors | changed, mask=form(mask))
        touched = allowed[:, place] if spoiled == "q" else allowed[:, :, place]
        for name in ("k", "v") if spoiled == "q" else ("out", "q"):
            ours, theirs = got[name].transpose(1, 2), clean[name].transpose(1, 2)
            assert same_bits(ours[~touched], theirs[~touched]), (spoiled, name)
            assert ours[touched].isnan().all()


def test_gradcheck():
    tensors = [*qkv(2, 2, 4, 5, 3, kv_heads=1).values(), torch.randn(1, 2, 4, 5), torch.randn(2)]
    mask = ks.causal(4, 5) & ks.valid_lengths([3, 0], 4, 5)

    def function(q, k, v, bias, sinks):
        torch.manual_seed(0)
        options = {"softcap": 2.0, "dropout": 0.3, "return_lse": True}
        return attend(q, k, v, mask, bias=bias, sinks=sinks, **options)

    assert torch.autograd.gradcheck(function, [x.double().requires_grad_() for x in tensors])


def test_autocast_does_not_reach_its_products():
    tensors = qkv(1, 2, 70, 70, 16, torch.bfloat16)
    plain = results(attend, tensors, mask=ks.causal(70))
    with torch.autocast("cpu", torch.bfloat16):
        cast = results(attend, tensors, mask=ks.causal(70))
    assert all(same_bits(plain[name], cast[name]) for name in plain)


class Watch(TorchDispatchMode):
    """Sums up the operators of a forward and a backward pass."""

    def __init__(self, mask, tensors):
        super().__init__()
        self.calls, self.largest, self.products = [], 0, 0
        q, k, v = (tensors[name] for name in "qkv")
        bias, rows = tensors.get("bias"), q[..., 0].contiguous()
        problem = Problem(q, k, v, mask, bias, None, None, 1.0, 0.0, 0.0)
        result = Result(*map(torch.empty_like, (q, rows, rows)))
        d_bias = None if bias is None else torch.zeros_like(bias)
        gradients = Gradients(*map(torch.empty_like, (q, k, v)), d_bias, torch.empty_like(rows))
        with self:
            forward(problem, result)
            backward(problem, result, ResultGradient(q, None, torch.ones_like(rows)), gradients)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {}))
        self.calls.append(name := operator.overloadpacket.__name__)
        if isinstance(out, torch.Tensor):
            self.largest = max(self.largest, out.untyped_storage().nbytes())
        if name == "bmm":
            self.products += out.numel() * args[0].shape[2]
        if name == "index_add_":
            self.calls += ["collision"] * (len(args[2].unique()) != len(args[2]))
        return out


def test_no_sum_depends_on_the_order_of_atomic_adds(monkeypatch):
    monkeypatch.setattr(portable, "CPU_COSTS", COSTS["the least work"])
    tensors = qkv(2, 2, 300, 300, 4, kv_heads=1) | {"bias": torch.randn(1, 1, 1, 300)}
    mask = ks.window(300, left=70, right=0) | ks.valid_lengths([3], 300)
    calls = set(Watch(spans_of(mask), tensors).calls)
    assert "index_add_" in calls
    assert not {name for name in calls if name.startswith(("scatter", "index_put", "collision"))}


@pytest.mark.parametrize(
    ("batch", "build"),
    [
        (1, lambda: ks.window(2**13, left=255, right=0)),
        (1, lambda: ks.causal(2048)),
        (256, lambda: ks.valid_lengths(torch.randint(64, 128, (256,)), 128)),
    ],
    ids=["window", "causal", "short sequences"],
)
def test_blocks_are_few_and_bounded_and_follow_the_visible_cells(batch, build):
    mask = build()
    watch = Watch(spans_of(mask), qkv(batch, 8, *mask.shape[2:], 2))
    visible = 8 * mask.row_counts().sum().item()
    assert visible <= watch.products / (7 * 2) <= 1.5 * visible  # 7 products, of dim 2
    assert watch.calls.count("bmm") / 7 <= visible / portable.CPU_COSTS.call
    assert watch.largest <= 4 * portable.CPU_COSTS.most


@pytest.mark.parametrize("backend", ["portable", "sdpa"])
def test_holes_under_a_window_are_cut_into_blocks_without_listing_their_spans(backend):
    mask = ks.padding(torch.rand(2, 200) < 0.6) & ks.window(200, left=90, right=0)
    assert isinstance(spans_of(mask), spans.Clipped)
    assert_matches_reference(
        functools.partial(ks.attention, backend=backend), qkv(2, 2, 200, 200, 8), mask=mask
    )
    assert spans.listed not in spans_of(mask)._derived

"""The operators as PyTorch's tools see them."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import keyspan as ks
from tests.support import qkv, results, same_bits


def featured(dtype=torch.float32):
    extras = {"bias": torch.randn(1, 2, 20, 20), "sinks": torch.randn(2)}
    return qkv(2, 2, 20, 20, 16, dtype, kv_heads=1) | extras


def assert_same_bits(got, want):
    assert all(same_bits(got[name], want[name]) for name in want)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("plain", [True, False])
def test_opcheck(backend, plain):
    q, k, v, bias, sinks = (x.requires_grad_() for x in featured().values())
    rest = (
        (None, None, None, None, 0.5, 0.0, 0.0)
        if plain
        else (ks.causal(20)._packed, bias, sinks, torch.tensor(7), 0.5, 3.0, 0.1)
    )
    report = torch.library.opcheck(torch.ops.keyspan.attention, (q, k, v, *rest, backend))
    assert set(report.values()) == {"SUCCESS"}


def test_opcheck_softmax():
    arguments = torch.randn(2, 1, 5, 5, requires_grad=True), ks.causal(5)._packed
    assert set(torch.library.opcheck(torch.ops.keyspan.masked_softmax, arguments).values()) == {
        "SUCCESS"
    }


def test_inductor_compiles_once_for_all_masks():
    def step(q, k, v, mask, **rest):
        q = (2 * q).transpose(1, 2).contiguous().transpose(1, 2)
        return ks.attention(q, k, v, mask, softcap=5.0, return_lse=True, **rest)

    torch.compiler.reset()
    counter, tensors = CompileCounterWithBackend("inductor"), featured()
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for mask in (
        ks.causal(20),
        ks.window(20, left=3, right=1),
        ks.Mask.from_dense(torch.rand(20, 20) < 0.3),
    ):
        torch.testing.assert_close(
            results(compiled, tensors, mask=mask), results(step, tensors, mask=mask)
        )
    assert counter.frame_count == 1


def test_compiled_dropout_draws_anew_and_replays():
    compiled = torch.compile(
        lambda q, v: ks.attention(q, q, v, dropout=0.5), fullgraph=True, backend="aot_eager"
    )
    q, v = torch.zeros(1, 1, 20, 4), torch.eye(20).view(1, 1, 20, 20).requires_grad_()
    first, second = compiled(q, v), compiled(q, v)
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first, v, v.detach())[0], first.mT)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    def step(q, k, v):
        return ks.attention(q, k, v, ks.causal(20), dropout=0.3)

    def gradients(function):
        torch.manual_seed(0)
        inputs = [x.requires_grad_() for x in qkv(1, 2, 20, 20, 16).values()]
        function(*inputs).square().sum().backward()
        return torch.cat([x.grad for x in inputs])

    assert same_bits(
        gradients(lambda *x: checkpoint(step, *x, use_reentrant=reentrant)), gradients(step)
    )


def test_a_mask_first_used_under_inference_mode_trains():
    tensors = qkv(1, 2, 23, 23, 16)
    with torch.inference_mode():
        mask = ks.valid_lengths([9], 23)
        out = ks.attention(**tensors, mask=mask)
    got = results(ks.attention, tensors, mask=mask)
    assert same_bits(got["out"], out)
    assert_same_bits(got, results(ks.attention, tensors, mask=ks.valid_lengths([9], 23)))


def test_tracers_see_the_operator():
    def step(q, k, v):
        return ks.attention(q, k, v, mask)

    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return ks.attention(q, k, v, ks.causal(20))

    mask, example, other = ks.causal(20), *(tuple(qkv(1, 2, 20, 20, 8).values()) for _ in range(2))
    for traced in (make_fx(step)(*example), torch.export.export(Model(), example).module()):
        assert same_bits(traced(*other), step(*other))
    with torch.profiler.profile() as profile:
        step(*other)
    assert "keyspan::attention" in {event.name for event in profile.events()}


def test_meta_tensors():
    q = torch.empty(2, 4, 9, 8, device="meta")
    assert ks.attention(q, q, q[..., :3], ks.causal(9)).shape == (2, 4, 9, 3)


def test_gradients_per_sample():
    q, k, v = torch.randn(3, 4, 1, 2, 12, 8)

    def per_sample(attend):
        return torch.vmap(torch.func.grad(lambda *x: attend(*x, is_causal=True).square().sum()))(
            q, k, v
        )

    torch.testing.assert_close(per_sample(ks.scaled_dot_product_attention), per_sample(sdpa))


def test_forward_mode_raises():
    q = torch.randn(1, 1, 4, 4)
    with forward_ad.dual_level(), pytest.raises((NotImplementedError, RuntimeError), match="jvp"):
        ks.attention(forward_ad.make_dual(q, q), q, q)


def test_a_lazily_negated_view_is_read_right():
    q = torch.randn(1, 1, 12, 4, dtype=torch.complex64).conj().imag
    assert same_bits(ks.attention(q, q, q), ks.attention(*[q.resolve_neg()] * 3))


def test_a_bool_mask_changed_before_backward_raises():
    q, allowed = (
        torch.randn(1, 1, 4, 4, requires_grad=True),
        torch.ones(1, 1, 4, 4, dtype=torch.bool),
    )
    out = ks.attention(q, q, q, allowed)
    allowed[..., 0] = False
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_global_defaults_do_not_matter():
    tensors = featured()
    want = results(ks.attention, tensors, mask=ks.causal(20))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            out = ks.attention(**tensors, mask=ks.causal(20))
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_bits(out, want["out"])


FUSED = [
    lambda x: ks.attention(x, x, x, ks.causal(4)),
    lambda x: ks.attention(x, x, x, ks.causal(4), backend="portable"),
    lambda x: ks.masked_softmax(x, ks.causal(4)),
]


@pytest.mark.parametrize("call", FUSED)
def test_an_upstream_gradient_of_zeros_without_memory(call):
    x = torch.randn(1, 2, 4, 4, requires_grad=True)
    call(x).sgn().sum().backward()  # autograd does not allocate the gradient of `sgn`
    assert torch.equal(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize("call", FUSED)
def test_a_batch_of_upstream_gradients(call):
    x, jacobian = torch.randn(1, 2, 4, 4), torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(call, x, vectorize=True), jacobian(call, x))


def test_compiled_decoding_does_not_compile_again_for_each_offset():
    def step(q, cache, offset):
        return ks.attention(q, cache, cache, ks.causal(1, 20, offset=offset))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    q, cache = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 20, 8)
    for offset in range(2, 8):
        assert torch.equal(compiled(q, cache, offset), step(q, cache, offset))
    assert counter.frame_count <= 2  # the compiler takes the first int for a constant


def test_a_list_of_lengths_compiles_with_dynamic_shapes():
    compiled = torch.compile(ks.masked_softmax, backend="aot_eager", fullgraph=True, dynamic=True)
    assert compiled(torch.zeros(2, 1, 4), lengths=[2, 4])[:, 0, 0].tolist() == [0.5, 0.25]


def test_compiled_builders_do_not_round_whole_floats():
    def cells():
        return ks.documents([2.0**24, 2.0**24 + 1]).to_dense()

    compiled = torch.compile(cells, backend="aot_eager", fullgraph=True)
    assert compiled()[0, 0].tolist() == [[True, False], [False, True]]


def test_a_bias_over_no_keys_has_a_gradient():
    q, k = torch.ones(1, 2, 3, 4), torch.ones(1, 2, 0, 4)
    bias = torch.zeros(1, 2, 3, 0, requires_grad=True)
    ks.attention(q, k, k, bias=bias).sum().backward()
    assert bias.grad.shape == (1, 2, 3, 0)

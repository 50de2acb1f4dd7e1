"""The operators as PyTorch's tools see them."""

from typing import NamedTuple

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import keyspan as ks
from keyspan.functional.operator import Operator
from keyspan.score.tracing import trace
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
        else (ks.causal(20)._encoded, bias, sinks, torch.tensor(7), 0.5, 3.0, 0.1)
    )
    relative = ks.relative_bias(torch.randn(2, 5, requires_grad=True), 20)
    score_mod = trace(lambda score, *cell: relative(score / 2.0, *cell), q.dtype, q.device)
    rest += ("", [], [], []) if plain else score_mod
    report = torch.library.opcheck(torch.ops.keyspan.attention, (q, k, v, *rest, backend))
    assert set(report.values()) == {"SUCCESS"}


def test_opcheck_softmax():
    arguments = torch.randn(2, 1, 5, 5, requires_grad=True), ks.causal(5)._encoded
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
def test_a_d_out_of_zeros_without_memory(call):
    x = torch.randn(1, 2, 4, 4, requires_grad=True)
    call(x).sgn().sum().backward()  # autograd does not allocate the gradient of `sgn`
    assert torch.equal(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize("call", FUSED)
def test_a_batch_of_output_gradients(call):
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


def shrink(x, size):
    x.untyped_storage().resize_(size)


@pytest.mark.parametrize("backend", ["cpu", "portable", "reference"])
@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "bias", "sinks"])
@pytest.mark.parametrize("size", [0, 4])
def test_a_freed_or_shrunk_input_is_refused(backend, name, size):
    tensors = featured() | {"mask": torch.rand(2, 1, 20, 20) < 0.5}
    shrink(tensors[name], size)
    with pytest.raises(ValueError, match=f"{name} needs .* freed or shrunk"):
        ks.attention(**tensors, backend=backend)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks", "out", "d_out"])
def test_a_tensor_freed_before_the_backward_pass_is_refused(name):
    tensors = {name: x.requires_grad_() for name, x in featured().items()}
    out = ks.attention(**tensors)
    d_out = torch.ones_like(out)
    shrink((tensors | {"out": out, "d_out": d_out})[name], 0)
    with pytest.raises(ValueError, match="freed or shrunk"):
        out.backward(d_out)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ks.masked_softmax(x),
        lambda x: ks.masked_fill(x, value=0, lengths=[2]),
        lambda x: ks.attention_weights(x, x),
        lambda x: ks.scaled_dot_product_attention(x[0], x, x),
        lambda x: ks.padding(x[0, 0]),
        lambda x: torch.ops.keyspan.masked_softmax(x, None),
    ],
)
def test_every_function_refuses_a_shrunk_tensor(call):
    x = torch.ones(1, 1, 4, 4)
    view = x[0, 0]  # PyTorch itself refuses to take views of a shrunk storage
    shrink(view, 60)
    with pytest.raises((ValueError, RuntimeError), match=r"freed or shrunk|out of bounds"):
        call(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, mask: ks.attention(x, x, x, mask),
        lambda x, mask: ks.attention(x, x, x, mask, backend="reference"),
        lambda x, mask: ks.scaled_dot_product_attention(x, x, x, mask[0, 0]),
        lambda x, mask: ks.attention_weights(x, x, mask),
        lambda x, mask: ks.masked_softmax(x, mask),
        lambda x, mask: ks.masked_softmax(x.double(), mask),
        lambda x, mask: ks.masked_fill(x, mask, value=0),
    ],
)
def test_a_bool_mask_made_under_inference_mode_trains(call):
    cells, tensors = torch.rand(1, 1, 1, 4) < 0.7, {"x": torch.randn(2, 1, 4, 4)}
    with torch.inference_mode():
        mask = cells.clone().expand(2, 1, 4, 4)
    assert_same_bits(results(call, tensors, mask=mask), results(call, tensors, mask=cells))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda keep: ks.padding(keep, 4),
        lambda keep: ks.documents(keep),
        lambda keep: ks.valid_lengths(keep.sum(1), 4),
        lambda keep: ks.prefix_lm(keep.sum(1), 4),
        lambda keep: ks.causal(4, offset=keep.sum(1) - 4),
        lambda keep: ks.window(4, left=keep.sum(), right=0),
        lambda keep: ks.global_tokens(keep),
        lambda keep: ks.documents(ks.convert.ids_from_eos(keep, 0)),
        lambda keep: ks.Mask.from_dense(keep.bool().expand(4, 4)),
        lambda keep: ks.Mask.from_mask_mod(lambda b, h, i, j: keep[0][j] > 0, 1, 1, 4),
    ],
)
def test_jit_trace_refuses_a_mask_that_reads_values(build):
    x, keep = torch.randn(1, 1, 4, 4), torch.tensor([[1, 1, 1, 0]])
    with pytest.raises(ValueError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x, keep: ks.attention(x, x, x, build(keep)), (x, keep))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_obeys_a_new_bool_mask_beside_a_constant_one():
    def step(x, cells):
        x = ks.attention(x, x, x, ks.causal(4) & ks.window(4, left=1, right=1))
        return ks.attention(x, x, x, cells)

    first, second = ((torch.randn(1, 1, 4, 4), torch.rand(1, 1, 4, 4) < 0.5) for _ in range(2))
    assert same_bits(torch.jit.trace(step, first)(*second), step(*second))


class Terms(NamedTuple):
    x: torch.Tensor
    factor: float
    addends: list[torch.Tensor]
    unused: list[float]


def _product(terms: Terms) -> torch.Tensor:
    return terms.factor * terms.x * sum(terms.addends, torch.ones(()))


def _product_gradient(terms, result, d_result, wanted):
    d_sum = d_result * terms.factor * terms.x
    return {"x": _product(terms._replace(x=d_result)), "addends": [d_sum for _ in terms.addends]}


product = Operator(
    "test_product", _product, lambda t: torch.empty_like(t.x), gradient=_product_gradient
)


@pytest.mark.parametrize("count", [0, 2])
def test_a_list_of_tensors_gets_its_gradients(count):
    def step(run, x, *addends):
        return run(Terms(x, 3.0, list(addends), [0.5] * len(addends))).square().sum()

    inputs = [torch.randn(5, requires_grad=True) for _ in range(1 + count)]
    want = torch.autograd.grad(step(_product, *inputs), inputs)
    for run in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(torch.autograd.grad(run(product, *inputs), inputs), want)
    each = torch.func.grad(lambda *x: step(product, *x), tuple(range(1 + count)))
    torch.testing.assert_close(torch.vmap(each)(*inputs), want)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize(
    ("mask", "cells"), [(None, 400), (ks.causal(20), 210), (ks.causal(20).to_dense(), 210)]
)
def test_the_flop_counter_counts_the_visible_cells(backend, mask, cells):
    tensors = {name: x.requires_grad_() for name, x in qkv(2, 4, 20, 20, 16, v_dim=8).items()}
    with FlopCounterMode(display=False) as forward:
        out = ks.attention(**tensors, mask=mask, backend=backend)
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    assert forward.get_total_flops() == 2 * 4 * cells * 2 * (16 + 8)
    assert backward.get_total_flops() == 2 * 4 * cells * 2 * (3 * 16 + 2 * 8)

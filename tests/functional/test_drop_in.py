import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks
from tests.support import TOLERANCE, results

ours = ks.scaled_dot_product_attention


def assert_same(tensors, **options):
    got, want = (results(f, tensors, **options) for f in (ours, sdpa))
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)


def draw(query, key=None, value=None, q_len=11, kv_len=13):
    key = query if key is None else key
    value = key if value is None else value
    shapes = {"query": (*query, q_len, 8), "key": (*key, kv_len, 8), "value": (*value, kv_len, 5)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    "leading",
    [
        [()],
        [(3,)],
        [(2, 3)],
        [(2, 2, 3)],
        [(2, 1, 2, 3)],
        [(2, 3), (1, 3)],
        [(2, 3), (2, 1)],
        [(3,), (2, 3)],
        [(2, 1), (3,), ()],
        [(0, 3)],
    ],
    ids=str,
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_leading_axes(leading, is_causal):
    assert_same(draw(*leading), is_causal=is_causal, scale=0.7)


@pytest.mark.parametrize("leading", [(2, 3), (2, 4, 3)], ids=str)
@pytest.mark.parametrize(
    "shape", [(11, 13), (1, 13), (11, 1), (3, 11, 13), (2, 1, 1, 13), (1, 3, 11, 13)], ids=str
)
def test_masks_broadcast_from_the_last_axis(leading, shape):
    shape = (shape[0], 1, *shape[1:]) if len(shape) == 4 < len(leading) + 2 else shape
    allowed = torch.rand(shape) < 0.6
    assert_same(draw(leading), attn_mask=allowed)
    assert_same(draw(leading) | {"attn_mask": torch.randn(shape).masked_fill(~allowed, -math.inf)})


def test_is_causal_starts_top_left_and_joins_a_mask():
    tensors, allowed = draw((2, 3), q_len=20), torch.rand(20, 13) < 0.8
    assert_same(tensors, is_causal=True)
    torch.testing.assert_close(
        ours(**tensors, attn_mask=allowed, is_causal=True),
        sdpa(**tensors, attn_mask=allowed.tril()),
    )


@pytest.mark.parametrize("build", [causal_lower_right, causal_upper_left])
def test_torchs_causal_objects(build):
    assert_same(draw((2, 3)), attn_mask=build(11, 13))


@pytest.mark.parametrize(
    "leading", [[(2, 6), (2, 2)], [(6,), (3,)], [(2, 6), (1, 2), (2, 3)]], ids=str
)
def test_grouped_heads_are_asked_for(leading):
    assert_same(draw(*leading), enable_gqa=True)
    with pytest.raises(ValueError, match="enable_gqa"):
        ours(**draw(*leading))


def test_a_float_mask_of_ones_and_zeros_is_added():
    assert_same(draw((2, 3)), attn_mask=torch.ones(11, 13).tril())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors(layout):
    rows = [torch.randn(n, 2, 8) for n in (3, 20)]
    x = torch.nested.nested_tensor(rows, layout=layout).transpose(1, 2)
    got = (ours(x, x, x, is_causal=True) + x).unbind()
    for part, row in zip(got, (row.transpose(0, 1) for row in rows), strict=True):
        torch.testing.assert_close(part, sdpa(row, row, row, is_causal=True) + row)


def narrowed(padded, starts, lengths):
    bounds = torch.tensor(starts), torch.tensor(lengths)
    return torch.nested.narrow(padded, 1, *bounds, layout=torch.jagged).transpose(1, 2)


def test_nested_views_of_a_padded_buffer():
    padded = torch.randn(3, 9, 2, 8, requires_grad=True)
    starts, lengths = [2, 0, 5], [3, 9, 1]
    x = narrowed(padded, starts, lengths)
    got = (ours(x, x, x, is_causal=True) + x).unbind()
    rows = [padded[b, starts[b] :][: lengths[b]].transpose(0, 1) for b in range(3)]
    want = [sdpa(row, row, row, is_causal=True) + row for row in rows]
    torch.testing.assert_close(got, want)
    losses = (sum(part.square().sum() for part in parts) for parts in (got, want))
    torch.testing.assert_close(*(torch.autograd.grad(loss, padded) for loss in losses))


def test_nested_inputs_that_could_be_misread_are_refused():
    x = narrowed(torch.randn(2, 4, 2, 8), [0, 0], [3, 3])
    with pytest.raises(ValueError, match="transpose"):
        ours(*[x.transpose(1, 2)] * 3)
    with pytest.raises(ValueError, match="all nested"):
        ours(torch.randn(2, 2, 3, 8), x, x)
    bounds = torch.tensor([0, 1, 6]), torch.tensor([3, 3])
    overlapping = torch.nested.nested_tensor_from_jagged(torch.randn(6, 2, 8), *bounds)
    with pytest.raises(ValueError, match="overlap"):
        ours(overlapping.transpose(1, 2), x, x)


def test_compiles_whole_for_any_length():
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for q_len in (9, 30):
        tensors = draw((2, 4), (2, 2), q_len=q_len)
        got, want = (results(f, tensors, is_causal=True, enable_gqa=True) for f in (compiled, sdpa))
        torch.testing.assert_close(got, want)


def test_refusals():
    with pytest.raises(TypeError, match=r"attn_mask is torch\.int64"):
        ours(**draw((2,)), attn_mask=torch.ones(11, 13).long())
    with pytest.raises(ValueError, match=r"attn_mask is \(3, 13\)"):
        ours(**draw((2,)), attn_mask=torch.ones(3, 13))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_pytorchs_own_samples(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    (operator,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(operator.sample_inputs("cpu", dtype))
    assert len(samples) > 10
    for sample in samples:
        tensors = dict(zip(("query", "key", "value"), (sample.input, *sample.args), strict=True))
        # Each library drops other weights, so the numbers are compared without dropout.
        assert ours(**tensors, **sample.kwargs).isfinite().all()
        options = sample.kwargs | {"dropout_p": 0.0}
        got = results(ours, tensors, **options)
        if options.get("attn_mask") is not None and options["attn_mask"].is_floating_point():
            options["attn_mask"] = options["attn_mask"].double()
        want = results(sdpa, {name: x.double() for name, x in tensors.items()}, **options)
        for name, value in want.items():
            # Their softmaxes are saturated, so some gradients vanish: the inputs set the scale.
            assert (got[name] - value).norm() <= TOLERANCE[dtype] * sample.input.norm(), name


def _under_fake_tensors(x):
    with FakeTensorMode() as mode:
        ours(*[mode.from_tensor(x)] * 3, is_causal=True)


def _under_func_grad(x):
    torch.func.grad(lambda x: ours(x, x, x, is_causal=True).sum())(x)


@pytest.mark.parametrize(("trace", "length"), [(_under_fake_tensors, 37), (_under_func_grad, 41)])
def test_a_traced_causal_call_leaves_nothing_for_later_ones(trace, length):
    x = torch.randn(1, 1, length, 8)
    trace(x)
    torch.testing.assert_close(ours(x, x, x, is_causal=True), sdpa(x, x, x, is_causal=True))


def test_float64_inputs_take_a_float32_mask():
    q, k, v = torch.randn(3, 2, 2, 5, 8, dtype=torch.float64)
    mask = torch.randn(5, 5)
    want = sdpa(q, k, v, mask.double())
    torch.testing.assert_close(ours(q, k, v, mask.expand(2, 2, 5, 5)), want)
    mask.requires_grad_()
    got, want = ours(q, k, v, mask), sdpa(q, k, v, mask.double())
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), mask) for out in (got, want)))


def test_a_mask_of_another_float_type_is_refused_by_its_name():
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(TypeError, match=r"attn_mask is torch\.float16"):
        ours(x, x, x, torch.zeros(2, 2, dtype=torch.float16))

"""Outputs and gradients against float64."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks
from tests.support import assert_matches_reference, qkv, random_call, results, same_bits


@pytest.mark.parametrize("seed", range(24))
def test_random_calls(attend, dtype, seed):
    tensors, options = random_call(seed + 100 * dtype.itemsize, dtype)
    if attend.is_sdpa:  # its dropout is PyTorch's, which the oracle cannot draw
        del options["dropout"]
    assert_matches_reference(attend, attend.supported(tensors), **attend.supported(options))


@pytest.mark.parametrize("dim", [32, 96, 128, 200, 256])
def test_head_dims(attend, dim):
    assert_matches_reference(attend, qkv(1, 2, 70, 90, dim, kv_heads=1), mask=ks.causal(70, 90))


@pytest.mark.parametrize("q_len", [1, 4])
def test_decoding_from_a_long_ragged_cache(attend, dtype, q_len):
    tensors = qkv(2, 4, q_len, 2500, 32, dtype, kv_heads=1) | {"sinks": torch.randn(4).to(dtype)}
    mask = ks.causal(q_len, 2500, offset=[2400, 30])
    options = attend.supported({"mask": mask, "return_lse": True})
    assert_matches_reference(attend, attend.supported(tensors), **options)


@pytest.mark.parametrize(
    "shape",
    [(2, 2, 70, 70), (1, 2, 70, 70), (1, 1, 70, 70), (2, 1, 1, 70), (1, 2, 70, 1), (1, 1, 1, 1)],
    ids=str,
)
def test_a_broadcast_bias_gets_its_gradient(attend, shape):
    tensors = qkv(2, 2, 70, 70, 16) | {"bias": torch.randn(shape), "sinks": torch.randn(2)}
    options = attend.supported({"mask": ks.causal(70), "return_lse": True, "softcap": 3.0})
    assert_matches_reference(attend, attend.supported(tensors), **options)


def test_a_float32_bias_may_join_16_bit_inputs(attend):
    tensors = qkv(1, 2, 20, 20, 16, torch.float16) | {"bias": torch.randn(1, 2, 20, 20)}
    assert_matches_reference(attend, tensors)


def test_expanded_inputs_and_d_out(attend):
    tensors = {
        name: x[:1, :, :, :1].expand(2, 2, 20, 16) for name, x in qkv(2, 2, 20, 20, 16).items()
    }
    d_out = torch.ones(()).expand(2, 2, 20, 16)
    assert_matches_reference(attend, tensors, d_out=d_out, mask=ks.causal(20))


@pytest.mark.parametrize("sizes", [(0, 2, 3, 3), (1, 0, 3, 3), (1, 2, 0, 3), (1, 2, 3, 0)], ids=str)
def test_empty_axes(attend, sizes):
    options = attend.supported({"mask": ks.causal(*sizes[2:]), "return_lse": True})
    got = results(attend, qkv(*sizes, 4), **options)
    assert got["out"].shape == (*sizes[:3], 4)
    assert attend.is_sdpa or (got.pop("lse") == -math.inf).all()
    assert not any(x.any() for x in got.values())


def test_it_is_pytorchs_attention(attend):
    tensors, allowed = qkv(2, 4, 30, 40, 16, kv_heads=2), ks.causal(30, 40).to_dense()
    bias = torch.randn(1, 4, 30, 40)

    def torchs(q, k, v, bias):
        return sdpa(q, k, v, bias.masked_fill(~allowed, -math.inf), enable_gqa=True)

    tensors["bias"] = bias
    torch.testing.assert_close(results(attend, tensors, mask=allowed), results(torchs, tensors))


@pytest.mark.parametrize("q_len", [2, 20])
def test_an_infinite_sink_takes_all_of_the_weight_or_none(attend, q_len):
    tensors, mask = qkv(1, 2, q_len, 9, 16), ks.causal(q_len, 9)
    sinks = torch.tensor([math.inf, -math.inf])
    got = results(attend, tensors | {"sinks": sinks}, mask=mask, return_lse=True)
    plain = results(attend, tensors, mask=mask, return_lse=True)
    assert (got["lse"][0, 0] == math.inf).all()
    assert got["sinks"].isfinite().all()
    for name in "out", "q", "k", "v":
        assert not got[name][0, 0].any(), name
        torch.testing.assert_close(got[name][0, 1], plain[name][0, 1])


def test_cap_then_bias_then_sink(attend):
    q, k, v = (torch.tensor(x).view(1, 1, -1, 1) for x in ([2.0], [1.0, -3.0], [10.0, 20.0]))
    bias, sinks = torch.tensor([0.5, 1.0]).view(1, 1, 1, 2), torch.tensor([0.25])
    out, lse = attend(q, k, v, scale=0.5, softcap=2.0, bias=bias, sinks=sinks, return_lse=True)
    a, b = math.exp(2 * math.tanh(0.5) + 0.5), math.exp(2 * math.tanh(-1.5) + 1)
    assert out.item() == pytest.approx((10 * a + 20 * b) / (a + b + math.exp(0.25)))
    assert lse.item() == pytest.approx(math.log(a + b + math.exp(0.25)))


def test_a_huge_finite_bias_hides_nothing(attend):
    """Its row is an average, as in PyTorch, and the gradients are those of that average."""
    tensors, bias = qkv(1, 1, 12, 4, 8), torch.full((1, 1, 1, 4), torch.finfo().min)
    got = results(attend, tensors, d_out=torch.ones(1, 1, 12, 8), bias=bias)
    torch.testing.assert_close(got["out"], tensors["v"].mean(2, keepdim=True).expand(1, 1, 12, 8))
    torch.testing.assert_close(got["v"], torch.full((1, 1, 4, 8), 3.0))


def assert_error_is_at_most_twice_pytorchs(attend, device, tensors, mask=None):
    if tensors["q"].dtype == torch.float64:
        pytest.skip("float64 is the measure")

    def torchs(device=device, **named):
        return sdpa(*(x.to(device) for x in named.values()), is_causal=mask is not None).cpu()

    exact = results(torchs, {name: x.double() for name, x in tensors.items()}, device="cpu")
    ours, theirs = results(attend, tensors, mask=mask), results(torchs, tensors)
    for name, value in exact.items():
        assert (ours[name] - value).norm() <= 2 * (theirs[name] - value).norm(), name


@pytest.mark.parametrize(("length", "dim", "spread"), [(200, 64, 1), (130, 32, 3), (70, 128, 0.2)])
def test_error_of_causal_attention(attend, device, dtype, length, dim, spread):
    tensors = qkv(1, 2, length, length, dim, dtype)
    tensors["q"] *= spread
    assert_error_is_at_most_twice_pytorchs(attend, device, tensors, ks.causal(length))


@pytest.mark.parametrize(
    ("sizes", "biased"),
    [((1, 2, 70, 70, 32), True), ((2, 8, 3, 3, 256), False), ((1, 2, 70, 2, 64), True)],
    ids=["trained bias", "short and wide", "trained bias on two keys"],
)
def test_error_where_pytorch_is_at_its_most_exact(attend, device, dtype, sizes, biased):
    tensors = qkv(*sizes, dtype)
    if biased:
        tensors |= {"v": tensors["v"] + 3, "bias": torch.randn(sizes[:4]).to(dtype)}
    assert_error_is_at_most_twice_pytorchs(attend, device, tensors)


def test_a_single_key_gives_its_queries_no_gradient_under_dropout(attend):
    assert not results(attend, qkv(1, 2, 70, 1, 128), dropout=0.3)["q"].any()


def test_the_same_seed_gives_the_same_bits(attend, dtype):
    tensors = qkv(2, 2, 70, 70, 16, dtype) | {"bias": torch.randn(1, 1, 70, 70).to(dtype)}
    first, second = (results(attend, tensors, mask=ks.causal(70), dropout=0.2) for _ in range(2))
    assert all(same_bits(first[name], second[name]) for name in first)


def test_dropout_drops_its_share_independently_and_rescales(attend):
    zeros, identity = torch.zeros(2, 2, 64, 16), torch.eye(64).expand(2, 2, 64, 64)
    weights, again = (attend(zeros, zeros, identity, dropout=0.25) for _ in range(2))
    kept = weights != 0
    torch.testing.assert_close(weights, kept / 64 / 0.75)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.015)
    for other in (again != 0, *(kept.roll(1, axis) for axis in range(4)), kept.mT):
        assert (kept & other).float().mean().item() == pytest.approx(0.75**2, abs=0.02)
    assert not attend(zeros, zeros, identity, dropout=1.0).any()


def test_nothing_is_changed(attend):
    tensors = qkv(1, 2, 20, 20, 16) | {"bias": torch.randn(1, 1, 20, 20), "sinks": torch.randn(2)}
    copies = {name: x.clone() for name, x in tensors.items()}
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    attend(**{name: x.requires_grad_() for name, x in tensors.items()}).sum().backward()
    assert all(same_bits(x.detach(), copies[name]) for name, x in tensors.items())
    assert torch.equal(state, torch.get_rng_state())
    assert threads == torch.get_num_threads()

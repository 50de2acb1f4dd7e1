"""Second derivatives and forward mode, against the oracle's."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import keyspan as ks
from tests import oracle
from tests.support import qkv, same_bits

MASK = ks.causal(5, 6) & ks.valid_lengths([4, 0], 5, 6)


def penalty_gradients(function, tensors):
    """The gradients of a gradient penalty."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    first = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)


def tangent_of_duals(function, tensors):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.cos()) for x in tensors]
        return forward_ad.unpack_dual(function(*duals)).tangent


def tangent(function, tensors):
    return torch.func.jvp(function, tuple(tensors), tuple(x.cos() for x in tensors))[1]


def tangent_of_tangent(function, tensors):
    return tangent(lambda *x: tangent(function, x), tensors)


def gradients(function, tensors):
    places = tuple(range(len(tensors)))
    return torch.func.grad(lambda *x: function(*x).sin().sum(), places)(*tensors)


def gradient_of_gradient(function, tensors):
    return gradients(lambda *x: gradients(function, x)[0], tensors)


def tangent_of_gradient(function, tensors):
    return tangent(lambda *x: gradients(function, x), tensors)


def gradient_of_tangent(function, tensors):
    return gradients(lambda *x: tangent(function, x), tensors)


WAYS = [penalty_gradients, tangent_of_duals, tangent, tangent_of_tangent]
WAYS += [gradient_of_gradient, tangent_of_gradient, gradient_of_tangent]


def assert_as_the_oracle(way, attend, tensors, **options):
    def bound(function, mask):
        def call(*values):
            torch.manual_seed(1)
            found = function(**dict(zip(tensors, values, strict=True)), mask=mask, **options)
            if not options.get("return_lse"):
                return found
            return found[0] + found[1].masked_fill(found[1] == -math.inf, 0)[..., None]

        return call

    def exact(**named):
        return oracle.attention(**named, seed_device=attend.device)

    got = way(bound(attend, MASK), list(tensors.values()))
    want = way(bound(exact, MASK.to_dense()), [x.double() for x in tensors.values()])
    torch.testing.assert_close(got, want, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_with_a_bias(attend, way):
    tensors = qkv(2, 2, 5, 6, 4, kv_heads=1) | {"bias": torch.randn(1, 2, 5, 6)}
    assert_as_the_oracle(way, attend, tensors)


@pytest.mark.parametrize("way", [penalty_gradients, tangent])
@pytest.mark.parametrize("sinks", [False, True])
def test_with_every_feature(attend, way, sinks):
    if attend.is_sdpa:
        pytest.skip("PyTorch's kernels lack these features")
    tensors = qkv(2, 2, 5, 6, 4, v_dim=3) | {"bias": torch.randn(2, 1, 5, 1)}
    tensors |= {"sinks": torch.randn(2)} if sinks else {}
    assert_as_the_oracle(way, attend, tensors, softcap=2.0, dropout=0.3, return_lse=True)


@pytest.mark.parametrize("way", [penalty_gradients, tangent, tangent_of_gradient])
def test_padding_that_is_nan_reaches_no_derivative(attend, way):
    clean = list(qkv(2, 2, 5, 6, 4).values())
    q, k, v = (x.clone() for x in clean)
    q[1] = k[1] = v[1] = k[0, :, 4:] = v[0, :, 4:] = math.nan
    got, want = (way(lambda *x: attend(*x, MASK), tensors) for tensors in ([q, k, v], clean))
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def test_a_later_tangent_that_is_nan_reaches_no_earlier_row(attend):
    tensors = tuple(qkv(1, 1, 4, 4, 4).values())
    tangents = tuple(x.index_fill(2, torch.tensor(3), math.nan) for x in tensors)
    _, found = torch.func.jvp(lambda *x: attend(*x, ks.causal(4)), tensors, tangents)
    assert found.isnan().all(3).flatten().tolist() == [False, False, False, True]
    assert found[:, :, :3].isfinite().all()


def test_allowing_for_a_second_derivative_keeps_the_first_one(attend):
    leaves = [x.requires_grad_() for x in qkv(2, 2, 5, 6, 4).values()]
    plain, kept = (
        torch.autograd.grad(attend(*leaves, MASK).square().sum(), leaves, create_graph=keep)
        for keep in (False, True)
    )
    assert all(same_bits(a + 0, b.detach() + 0) for a, b in zip(plain, kept, strict=True))


@pytest.mark.parametrize("kv_batch", [1, 2])
def test_vectorized_jacobians_and_hessians(attend, kv_batch):
    q, k, v = qkv(2, 2, 3, 3, 4).values()
    mask = ks.causal(3) & ks.valid_lengths([2, 0], 3)

    def derivatives(attention, mask, vectorize):
        def loss(x):
            out = attention(q * x[0], k[:kv_batch] * x[1], v[:kv_batch] * x[0], mask)
            return out.float().sin().sum()

        ways = torch.autograd.functional.jacobian, torch.autograd.functional.hessian
        return [way(loss, torch.ones(2), vectorize=vectorize) for way in ways]

    expected = derivatives(ks.attention, mask.to_dense(), vectorize=False)
    torch.testing.assert_close(derivatives(attend, mask, True), expected, atol=1e-4, rtol=1e-4)

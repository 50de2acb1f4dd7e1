"""Generated score functions. The contract suite has the promises under them."""

import functools
import math
from unittest import mock

import pytest
import torch

import keyspan as ks
from tests.score.expressions import random_expression, score_function
from tests.support import assert_matches_reference, results

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

attend = functools.partial(ks.attention, backend="triton")

FLOATS = [-math.inf, -3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 7.5, math.inf, math.nan]
INTEGERS = [-7, -2, -1, 0, 1, 2, 3, 5, 13]


@pytest.mark.parametrize("seed", range(16))
def test_random_expressions(draw, device, seed):
    shape = 1, 2, (3, 20)[seed % 2], 30
    score_mod = score_function(*random_expression(seed, shape))
    tensors = draw(*shape, 16, dtype=torch.float32, kv_heads=1)
    tensors["bias"] = torch.randn(1, 1, (shape[2], 1)[seed % 3 == 0], 30, device=device)
    mask = ks.causal(*shape[2:])
    assert_matches_reference(attend, tensors, mask=mask, score_mod=score_mod, softcap=4.0)


@pytest.mark.parametrize(
    ("numbers", "dtype", "function"),
    [
        *[(FLOATS, torch.float32, f) for f in (torch.pow, torch.div, torch.remainder)],
        *[(FLOATS, torch.float64, f) for f in (torch.pow, torch.minimum, torch.maximum)],
        (FLOATS, torch.float32, lambda x, y: 1 / -x + y.sqrt().sigmoid()),
        (FLOATS, torch.float16, lambda x, y: (x.bool() & ~(y < 1)) + y.half()),
        (INTEGERS, torch.int64, torch.pow),
        (INTEGERS, torch.int8, lambda x, y: (x * y * y) // (y | 1) + ~x % 3),
        ([0, 1, 3, 200], torch.uint8, lambda x, y: -x + y.abs()),
    ],
)
def test_operations_on_special_numbers_are_pytorchs(device, numbers, dtype, function):
    """Each row has one key, whose score is 1 just where the function gives PyTorch's result."""
    x, y = torch.cartesian_prod(*[torch.tensor(numbers, dtype=dtype)] * 2).T
    right = function(x, y).double()
    x, y, right = (values.to(device) for values in (x, y, right))

    def score_mod(score, batch, head, row, key):
        got, wanted = function(x[row], y[row]).double(), right[row]
        close = (got - wanted).abs() < 1e-6 * wanted.abs()
        return (close | (got == wanted) | ((got != got) & (wanted != wanted))).float()

    q = torch.zeros(1, 1, len(x), 16, dtype=torch.float16, device=device)
    lse = attend(q, q[:, :, :1], q[:, :, :1], score_mod=score_mod, return_lse=True)[1]
    wrong = lse.flatten() != 1
    assert not wrong.any(), (x[wrong], y[wrong])


@pytest.mark.parametrize("q_len", [3, 20])
def test_a_derivative_that_is_nan_in_hidden_cells_reaches_no_gradient(draw, device, q_len):
    def score_mod(score, batch, head, row, key):
        return score / (row + 1 - key).sqrt()

    def tame(score, batch, head, row, key):
        return score_mod(score, batch, head, row, key.minimum(row))

    tensors = draw(1, 1, q_len, 20, 16) | {"bias": torch.randn(1, 1, q_len, 20, device=device)}
    mask = ks.causal(q_len, 20, offset=0)
    got, right = (results(attend, tensors, mask=mask, score_mod=f) for f in (score_mod, tame))
    assert all(torch.equal(got[name], right[name]) for name in right)


def test_a_trained_tensor_gets_its_gradient_from_the_portable_pass(draw, device):
    tensors, found = draw(1, 2, 20, 20, 16, dtype=torch.float32), []
    for backend in ("triton", "reference"):
        table = torch.linspace(-1, 1, 14, device=device).view(2, 7).requires_grad_()
        out = ks.attention(**tensors, score_mod=ks.relative_bias(table, 20), backend=backend)
        found += torch.autograd.grad(out.square().sum(), table)
    torch.testing.assert_close(*found)


def test_the_host_waits_only_for_faults_that_it_cannot_rule_out(draw, device, monkeypatch):
    tensors, slopes = draw(1, 2, 2, 20, 16), torch.rand(2, device=device)
    ids = torch.zeros(20, dtype=torch.int64, device=device)
    waits = mock.Mock(return_value=False)
    monkeypatch.setattr(torch.Tensor, "__bool__", waits)
    attend(**tensors, score_mod=lambda s, b, h, i, j: s + slopes[h] * (j // 4) + ids[j])
    assert not waits.called
    attend(**tensors, score_mod=lambda s, b, h, i, j: s + slopes[ids[j]])
    assert waits.call_count == 1


def test_a_division_by_zero_raises(draw):
    with pytest.raises(ValueError, match="divides an integer by zero"):
        attend(**draw(1, 1, 2, 20, 16), score_mod=lambda s, b, h, i, j: s + j // 0)

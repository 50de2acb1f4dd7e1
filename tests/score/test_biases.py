"""`ks.alibi` and `ks.relative_bias`, against their rules as dense biases."""

import numpy as np
import pytest
import torch

import keyspan as ks
from tests.support import qkv


@pytest.mark.parametrize(
    ("offset", "first"), [(None, [4, 4]), (0, [0, 0]), ([-3], [-3, -3]), (np.array([1, 9]), [1, 9])]
)
@pytest.mark.parametrize("form", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.clone])
def test_queries_sit_where_the_builders_put_them(offset, first, form):
    tensors, slopes, table = qkv(2, 3, 5, 9, 8), torch.rand(3), torch.randn(3, 7)
    here = torch.tensor(first).view(2, 1, 1, 1) + torch.arange(5)[:, None]
    distance = torch.arange(9) - here
    for build, weights, bias in [
        (ks.alibi, slopes, -slopes[:, None, None] * distance.abs()),
        (ks.relative_bias, table, table[torch.arange(3)[:, None, None], distance.clamp(-3, 3) + 3]),
    ]:
        out = ks.attention(**tensors, score_mod=build(form(weights), 5, 9, offset=offset))
        torch.testing.assert_close(out, ks.attention(**tensors, bias=bias))


def test_16_bit_slopes_do_not_round_the_distance():
    slopes, far = torch.tensor([2.0**-8]).bfloat16(), torch.tensor(1001)
    score = ks.alibi(slopes, 2000)(torch.zeros(()), *torch.zeros(3, dtype=torch.int64), far)
    assert score.item() == -1001 / 256


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ks.alibi(torch.ones(2, 4), 5), r"slopes has shape \(2, 4\)"),
        (lambda: ks.alibi([True], 5), "slopes is torch.bool"),
        (lambda: ks.alibi([1.0], 5, offset=0.5), "offset holds 0.5"),
        (lambda: ks.alibi([1.0], -1), "q_len is -1"),
        (lambda: ks.relative_bias(torch.ones(5), 5), r"table has shape \(5,\)"),
        (lambda: ks.relative_bias(torch.ones(2, 4), 5), "no entry is the middle one"),
    ],
)
def test_what_could_be_misread_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (ks.alibi([1, 2, 3, 4], 1, 9), r"slopes has shape \(4,\), but q has 3 heads"),
        (ks.relative_bias(torch.ones(5, 3), 1, 9), r"table has shape \(5, 3\), but q has 3 heads"),
        (ks.alibi([1, 2, 3], 1, 9, offset=[1, 2, 3]), "3 offsets, but q has 2 sequences"),
        (ks.alibi([1, 2, 3], 9), "built for 9 queries and 9 keys, but the call has 1 and 9"),
    ],
)
def test_a_function_for_another_call_is_refused(score_mod, message):
    with pytest.raises(ValueError, match=message):
        ks.attention(**qkv(2, 3, 1, 9, 8), score_mod=score_mod)


def test_a_function_serves_every_length_at_which_the_queries_sit_alike():
    tensors = qkv(2, 3, 5, 5, 8)
    outs = [ks.attention(**tensors, score_mod=ks.alibi([1, 2, 3], n)) for n in (5, 100)]
    assert torch.equal(*outs)

"""Small plain calls take a short way, which must give the operator's bits."""

import pytest
import torch

import keyspan as ks
from keyspan.functional import repeats
from tests.support import qkv, random_call, results, same_bits


def assert_as_the_operator(tensors, d_out=None, **options):
    got = results(ks.attention, tensors, d_out, **options)
    want = results(ks.attention, tensors, d_out, dropout=0, **options)  # not a float: the operator
    for name, x in want.items():
        assert same_bits(got[name], x), name
        assert got[name].stride() == x.stride(), name


@pytest.mark.parametrize("seed", range(40))
def test_random_calls_twice(seed):
    dtype = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
    tensors, options = random_call(seed, dtype)
    tensors = {name: tensors[name] for name in "qkv"}
    for mask in options["mask"], None, options["mask"]:
        assert_as_the_operator(tensors, mask=mask, scale=options["scale"])
        tensors = {name: x.clone().normal_() for name, x in tensors.items()}


def test_it_is_taken_and_checks_each_mask():
    tensors = qkv(2, 2, 5, 5, 8)
    repeat = repeats.find(*tensors.values(), None, None)
    assert repeat is not None
    assert repeats.find(*qkv(2, 2, 5, 5, 8).values(), None, None) is repeat
    assert repeats.find(*tensors.values(), None, "portable") is None
    with pytest.raises(ValueError, match="mask is"):
        ks.attention(**tensors, mask=ks.causal(6))


def test_the_gradient_of_the_output_may_change_its_layout():
    tensors = qkv(2, 2, 20, 20, 8)
    for d_out in torch.randn(2, 2, 20, 8), torch.randn(2, 2, 8, 20).mT, torch.ones(()):
        assert_as_the_operator(tensors, d_out.expand(2, 2, 20, 8), mask=ks.causal(20))


def test_saved_tensors_may_come_back_in_another_layout():
    def scrambled(x):
        return x.mT.contiguous().mT if x.ndim > 1 else x

    tensors = qkv(2, 2, 20, 20, 8)
    want = results(ks.attention, tensors, mask=ks.causal(20))
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, scrambled):
        torch.testing.assert_close(results(ks.attention, tensors, mask=ks.causal(20)), want)


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_storage_that_is_freed_after_a_call_is_refused(when):
    q, k, v = (x.requires_grad_() for x in qkv(1, 2, 5, 5, 8).values())
    ks.attention(q, k, v).sum().backward()
    loss = ks.attention(q, k, v).sum()
    k.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="k needs"):
        ks.attention(q, k, v) if when == "forward" else loss.backward()

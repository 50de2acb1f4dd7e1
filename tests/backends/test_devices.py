"""No CUDA graph keeps a mask, and MPS meets no float64."""

from unittest import mock

import pytest
import torch

import keyspan as ks
from keyspan.backends.contract import Problem
from keyspan.functional import attention_op
from keyspan.torch_internals import TorchDispatchMode, tree_leaves
from tests import gpus

CALLS = {
    "sdpa": lambda x: ks.attention(x, x, x, ks.causal(8)),
    "reference": lambda x: ks.attention(x, x, x, ks.causal(8), backend="reference"),
    "drop-in": lambda x: ks.scaled_dot_product_attention(x, x, x, is_causal=True),
    "masked_softmax": lambda x: ks.masked_softmax(x, lengths=[3]),
    "masked_fill": lambda x: ks.masked_fill(x, ks.causal(8), value=-1.0),
    "attention_weights": lambda x: ks.attention_weights(x, x, ks.causal(8), sinks=[0.5]),
}


def off_the_cpu():
    return torch.zeros(1, 1, 8, 8, device="meta")


@pytest.mark.parametrize("name", CALLS)
def test_a_capture_by_hand_is_refused(name):
    capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True)
    with gpus.pretend("cuda"), capturing, pytest.raises(ValueError, match="CUDA graph"):
        CALLS[name](off_the_cpu())


@pytest.mark.parametrize("backend", ["sdpa", "portable", "triton"])
def test_the_operator_refuses_a_capture_too(backend):
    """A compiled function reaches it. Meta tensors only get to it past the dispatcher."""
    x = off_the_cpu()
    problem = Problem(x, x, x, None, None, None, None, scale=1.0, softcap=0.0, dropout=0.0)
    capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True)
    with gpus.pretend("cuda"), capturing, pytest.raises(ValueError, match="CUDA graph"):
        attention_op._forward(problem, backend)


def test_a_call_that_plans_nothing_on_the_host_may_be_captured():
    x = off_the_cpu()
    capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True)
    with gpus.pretend("cuda"), capturing:
        assert ks.attention(x, x, x).shape == ks.attention(x, x, x, x > 0).shape == x.shape


@pytest.mark.parametrize("name", ["attention", "attention_backward", "dense_on_device"])
def test_the_compiler_keeps_operators_that_read_spans_out_of_cuda_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.keyspan, name).default.tags


@pytest.mark.parametrize("name", CALLS)
def test_mps_meets_no_float64(name):
    x, dtypes = off_the_cpu().requires_grad_(), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            out = operator(*args, **(kwargs or {}))
            tensors = [y for y in tree_leaves(out) if isinstance(y, torch.Tensor)]
            dtypes.update(y.dtype for y in tensors if y.device == x.device)
            return out

    with gpus.pretend("mps"), Watch():
        CALLS[name](x).sum().backward()
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes

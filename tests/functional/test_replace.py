import contextlib
import copy
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as bound_early
from torch.utils import checkpoint as checkpoints
from torch.utils.checkpoint import checkpoint

import keyspan as ks
from keyspan.functional import drop_in

F = nn.functional


@pytest.fixture
def calls():
    """Counts the calls that reach keyspan."""
    with mock.patch.object(drop_in, "attention", wraps=drop_in.attention) as spy:
        yield spy


def draw():
    return torch.randn(2, 2, 9, 8, generator=torch.Generator().manual_seed(0))


def test_every_way_to_call_the_function_is_replaced_until_the_block_ends(calls):
    x = draw()
    before = vars(checkpoints.CheckpointFunction)["forward"], checkpoints._CheckpointFrame.__init__
    expected = bound_early(x, x, x, is_causal=True, scale=0.3)
    with contextlib.suppress(KeyError), ks.replace_sdpa(), ks.replace_sdpa():
        outs = [
            bound_early(x, x, x, None, 0.0, True, scale=0.3),
            F.scaled_dot_product_attention(query=x, key=x, value=x, is_causal=True, scale=0.3),
        ]
        raise KeyError
    torch.testing.assert_close(outs, [expected] * 2)
    bound_early(x, x, x)
    assert calls.call_count == 2
    after = vars(checkpoints.CheckpointFunction)["forward"], checkpoints._CheckpointFrame.__init__
    assert after == before


def test_another_thread_keeps_pytorchs_function(calls):
    def train():
        x = draw().requires_grad_()
        checkpoint(bound_early, x, x, x, use_reentrant=False).sum().backward()
        gradients.append(x.grad)

    gradients = []
    with ks.replace_sdpa():
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    assert (len(gradients), calls.call_count) == (1, 0)


@pytest.mark.parametrize("backend", ["sdpa", "portable"])
def test_a_back_end_that_calls_pytorch_does_not_recurse(calls, backend):
    x = draw().requires_grad_()
    with ks.backend(backend), ks.replace_sdpa(), ks.replace_sdpa():
        out = bound_early(x, x, x, is_causal=True)
        torch.autograd.backward(out.sum() + ks.attention(x, x, x).sum())
    assert calls.call_count == 1
    torch.testing.assert_close(out, bound_early(x, x, x, is_causal=True))


@pytest.mark.parametrize("other_mode", [contextlib.nullcontext(), torch.device("cpu")])
@pytest.mark.parametrize("training", [True, False])
def test_the_layers_of_torch_nn_are_replaced(calls, training, other_mode):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).train(training)
    x, padding = draw()[0], torch.arange(9) >= torch.tensor([[9], [4]])
    with torch.set_grad_enabled(training):  # without gradients, PyTorch has a fused fast path
        expected = layer(x, src_key_padding_mask=padding)
        with other_mode, ks.replace_sdpa():
            out = layer(x, src_key_padding_mask=padding)
    assert calls.call_count == 1
    torch.testing.assert_close(out, expected)


def block(x):
    return bound_early(x.sin(), x, x, dropout_p=0.5, is_causal=True).square()


def gradient(forward, *, forward_in, backward_in):
    torch.manual_seed(0)
    x = draw().requires_grad_()
    with ks.replace_sdpa() if forward_in else contextlib.nullcontext():
        loss = forward(x).sum()
    with ks.replace_sdpa() if backward_in else contextlib.nullcontext():
        torch.autograd.backward(loss)
    return x.grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("forward_in", "backward_in"), [(True, False), (True, True), (False, True)]
)
def test_a_checkpoint_recomputes_as_its_forward_pass_ran(reentrant, forward_in, backward_in):
    def nested(x):
        return block(checkpoint(block, x, use_reentrant=not reentrant))

    where = {"forward_in": forward_in, "backward_in": backward_in}
    got = gradient(lambda x: checkpoint(nested, x, use_reentrant=reentrant), **where)
    torch.testing.assert_close(got, gradient(lambda x: block(block(x)), **where))


class OtherCheckpoint(torch.autograd.Function):
    """A checkpoint as DeepSpeed and Megatron write one."""

    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.random_state = x.detach(), torch.get_rng_state()
        ctx.out = block(x)
        return ctx.out.clone()

    @staticmethod
    def backward(ctx, d_out):
        torch.set_rng_state(ctx.random_state)
        with torch.enable_grad():
            again = block(ctx.x.requires_grad_())
        assert torch.equal(again, ctx.out)
        return torch.autograd.grad(again, ctx.x, d_out)


@pytest.mark.parametrize("backward_in", [False, True])
def test_another_librarys_checkpoint_drops_the_same_weights_twice(backward_in):
    got = gradient(OtherCheckpoint.apply, forward_in=True, backward_in=backward_in)
    torch.testing.assert_close(got, gradient(block, forward_in=False, backward_in=False))


def test_a_compiled_model_is_replaced_inside_the_block_only():
    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    layer = nn.MultiheadAttention(8, 2)

    def model(x):
        return bound_early(x, x, x) + layer(x, x, x, need_weights=False)[0]

    graphs, x = [], draw()[0]
    compiled = torch.compile(model, backend=record, fullgraph=True)
    with ks.replace_sdpa():
        out = compiled(x)
    torch.testing.assert_close(out, compiled(x))
    assert ["scaled_dot_product_attention" in code for code in graphs] == [False, True]
    with_block = torch.compile(ks.replace_sdpa()(model), backend="eager")
    torch.testing.assert_close(with_block(x), out)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_diffusers_model_gives_the_same_outputs_and_gradients(calls, checkpointing):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    stock = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    replaced = copy.deepcopy(stock)
    if checkpointing:
        replaced.enable_gradient_checkpointing()
    image, text = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 8)
    keep = torch.arange(5) < torch.tensor([[5], [2]])

    expected = stock(image, 10, text, encoder_attention_mask=keep).sample
    with ks.replace_sdpa():
        out = replaced(image, 10, text, encoder_attention_mask=keep).sample
    assert calls.call_count == 8  # self- and cross-attention in each of four blocks
    (expected.square().mean() + out.square().mean()).backward()
    assert calls.call_count == 8 * (1 + checkpointing)
    torch.testing.assert_close(out, expected)
    for ours, theirs in zip(replaced.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)

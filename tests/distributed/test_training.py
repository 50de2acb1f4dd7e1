"""Models under PyTorch's wrappers learn what one process learns from all the ranks' data."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import keyspan as ks
import keyspan.nn
from keyspan.distributed import Layout, attention

LENGTH, VOCABULARY, DIM = 12, 20, 16


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.predict = nn.Embedding(VOCABULARY, DIM), nn.Linear(DIM, VOCABULARY)
        self.pool = keyspan.nn.MultiheadAttention(DIM, 2)
        self.encoder = keyspan.nn.Encoder([keyspan.nn.EncoderLayer(DIM, 2, 32)], nn.LayerNorm(DIM))
        self.decoder = keyspan.nn.Decoder(
            [keyspan.nn.DecoderLayer(DIM, 4, 32, kv_heads=2, norm_first=True) for _ in range(2)]
        )

    def forward(self, tokens, keep):
        x, mask = self.embed(tokens), ks.padding(keep, rows=True)
        memory = self.encoder(self.pool(x, mask=mask), mask=mask)
        return self.predict(self.decoder(x, memory, mask=mask, memory_mask=mask))

    def blocks(self):
        return [self.pool, *self.encoder.layers, *self.decoder.layers, self.decoder]


class Llama(nn.Module):
    def __init__(self):
        import transformers

        import keyspan.hf

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=DIM,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            use_cache=False,
        )
        self.inner = keyspan.hf.enable(transformers.LlamaForCausalLM(config))

    def forward(self, tokens, keep):
        return self.inner(tokens, attention_mask=keep).logits

    def blocks(self):
        return list(self.inner.model.layers)


def fully_sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks(), model):
        fully_shard(module, mesh=mesh)
    return model


def loss_of(model, tokens, keep):
    losses = cross_entropy(model(tokens, keep).mT, tokens.roll(-1, 1), reduction="none")
    return losses.where(keep, 0).sum() / keep.numel()


def descend(model, loss):
    """Take one step down `loss`, and list the gradients."""
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    gradients = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in gradients]


def data_parallel(build, wrap):
    rank, ranks, alone = dist.get_rank(), dist.get_world_size(), build()
    model = wrap(copy.deepcopy(alone))
    for idle in (ranks - 1, None, 0):
        tokens = torch.randint(VOCABULARY, (ranks, 2, LENGTH))
        keep = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (ranks, 2, 1))
        keep[1] = True  # a rank with no padding takes another path through a layer
        if idle is not None:
            keep[idle] = False
        want = descend(alone, loss_of(alone, tokens.flatten(0, 1), keep.flatten(0, 1)))
        got = descend(model, loss_of(model, tokens[rank], keep[rank]))
        assert all(gradient.any() for gradient in want)
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_sharded])
@pytest.mark.parametrize("build", [Translator, Llama])
def test_data_parallel_with_a_rank_that_is_all_padding(on_ranks, build, wrap):
    on_ranks(data_parallel, build, wrap)


class Sinking(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.sinks = nn.Linear(DIM, 3 * DIM), nn.Parameter(torch.randn(2))

    def forward(self, x, mask, layout=None):
        qkv = self.project(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if layout is None:
            return ks.attention(*qkv, mask, sinks=self.sinks)
        return layout.gather(attention(*qkv, layout, sinks=self.sinks))


def sequence_parallel():
    ranks, alone = dist.get_world_size(), Sinking()
    model = DistributedDataParallel(copy.deepcopy(alone))
    model.module.sinks.register_hook(lambda gradient: gradient / ranks)
    for length in (50, 1, 7):
        x, mask = torch.randn(2, length, DIM), ks.causal(length)
        layout = Layout(mask)
        want = descend(alone, alone(x, mask).square().mean())
        got = descend(model, ranks * model(layout.shard(x, 1), mask, layout).square().mean())
        torch.testing.assert_close(got, want)


def test_the_documented_recipe_for_weights_and_sinks(on_ranks):
    on_ranks(sequence_parallel)

"""The layers under PyTorch's compiler, autocast, checkpointing, adapters and quantisation."""

import copy
import math
import threading

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint

import keyspan as ks
from keyspan.nn import Encoder, EncoderLayer, MultiheadAttention, Rotary
from tests.nn.models import (
    DIM,
    HEADS,
    HIDDEN,
    KEEP,
    MEMORY_KEEP,
    close,
    decoder,
    gradients,
    in_steps,
    masks,
    tokens,
)

PATTERNS = [KEEP, ~KEEP, KEEP | True, KEEP & False, KEEP.cumsum(1).cumsum(0) == 1]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("fullgraph", [True, False])
def test_one_graph_serves_any_padding(fullgraph):
    model, counter = decoder(kv_heads=2, rotary=Rotary()), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=fullgraph, backend=counter)
    for keep in PATTERNS:
        x, memory = tokens(keep, math.nan), tokens(MEMORY_KEEP, math.nan)
        out, expected = compiled(x, memory, **masks(keep)), model(x, memory, **masks(keep))
        close(out, expected)
        close(gradients(out, model, x, memory), gradients(expected, model, x, memory))
    assert counter.frame_count == 1


def test_inductor_with_masks_built_inside():
    encoder = Encoder([EncoderLayer(DIM, HEADS, HIDDEN)])
    cross = MultiheadAttention(DIM, HEADS)

    def model(x, keep):
        memory = encoder(x, mask=ks.padding(keep, rows=True))
        return cross(x, memory, mask=ks.padding(keep, rows=True))

    compiled = torch.compile(model, fullgraph=True)
    for keep in PATTERNS:
        x = tokens(keep, math.nan)
        out, expected = compiled(x, keep), model(x, keep)
        close(out, expected)
        close(gradients(out, encoder, cross, x), gradients(expected, encoder, cross, x))


@pytest.mark.parametrize("part", ["stack", "layers"])
def test_a_compiled_model_decodes_without_compiling_at_each_step(part):
    model, counter = decoder(), CompileCounterWithBackend("aot_eager")
    x, memory = tokens(KEEP, math.nan), tokens(MEMORY_KEEP)
    expected = model(x, memory, **masks())
    for module in [model] if part == "stack" else model.layers:
        module.compile(backend=counter)
    with torch.no_grad():
        close(in_steps(model, x, [3, 1, 1, 1, 1], memory, **masks()), expected)
        assert counter.frame_count == 0
        close(model(x, memory, **masks()), expected)
    assert counter.frame_count > 0


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, norm_first):
    model = decoder(rotary=Rotary(), norm_first=norm_first, activation="gelu")
    x, memory = tokens(KEEP, math.nan), tokens(MEMORY_KEEP, math.nan)
    expected = model(x, memory, **masks())
    with torch.autocast("cpu", dtype):
        outs = model(x, memory, **masks()), in_steps(model, x, [4, 1, 2], memory, **masks())
    wanted = torch.cat([y.flatten() for y in (expected, *gradients(expected, model))])
    for out in outs:
        got = torch.cat([y.flatten() for y in (out, *gradients(out, model))])
        assert (got - wanted).norm() < 4 * torch.finfo(dtype).eps * wanted.norm()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["stack", "layers", "linear"])
def test_checkpointing_replays_dropout(part, reentrant):
    model, x, memory = decoder(dropout=0.2), tokens(KEEP, math.nan), tokens(MEMORY_KEEP)

    def step(run):
        torch.manual_seed(2)
        run(x, memory).square().sum().backward()
        found = [p.grad for p in (x, memory, *model.parameters())]
        model.zero_grad()
        x.grad = memory.grad = None
        return found

    def run(x, memory):
        return model(x, memory, **masks())

    expected = step(run)
    how = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    for depth, layer in enumerate(model.layers):
        if part == "layers":
            model.layers[depth] = checkpoint_wrapper(layer, how)
        elif part == "linear":
            layer.linear1 = checkpoint_wrapper(layer.linear1, how)
    whole = part == "stack"
    close(
        step(lambda *a: checkpoint(run, *a, use_reentrant=reentrant) if whole else run(*a)),
        expected,
    )


def test_a_compilation_in_another_thread_changes_no_gradient():
    model, x, started, finish = (
        decoder(dropout=0.3),
        tokens(KEEP),
        threading.Event(),
        threading.Event(),
    )

    def slow_backend(graph, _):
        started.set()
        finish.wait(60)
        return graph

    def forward():
        torch.manual_seed(2)
        return checkpoint(model, x, mask=ks.padding(KEEP, rows=True), use_reentrant=False)

    expected, out = gradients(forward(), x), forward()
    thread = threading.Thread(target=torch.compile(lambda y: y + 1, backend=slow_backend), args=[x])
    thread.start()
    try:
        assert started.wait(60)
        got = gradients(out, x)
    finally:
        finish.set()
        thread.join()
    assert torch.equal(got[0], expected[0])


def test_checkpointed_layers_with_a_cache():
    model, x, memory = decoder(), tokens(KEEP), tokens(MEMORY_KEEP)
    expected = gradients(model(x, memory, **masks()), x, memory)
    model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
    close(gradients(in_steps(model, x, [3, 1, 3], memory, **masks()), x, memory), expected)


def test_reentrant_checkpoints_cannot_lose_the_gradient_of_cached_tokens():
    model, x, memory = decoder(), tokens(KEEP), tokens(MEMORY_KEEP)
    for depth, layer in enumerate(model.layers):
        model.layers[depth] = checkpoint_wrapper(layer, CheckpointImpl.REENTRANT)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        in_steps(model, x, [4, 3], memory, **masks()).sum().backward()


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(base.in_features, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.extra(x)


def test_adapters_around_linear_modules_take_effect():
    model, x = decoder(cross_attention=False), tokens(KEEP)
    merged = copy.deepcopy(model)
    for name, linear in merged.named_modules():
        if isinstance(linear, nn.Linear):
            adapter = Adapter(model.get_submodule(name))
            model.set_submodule(name, adapter)
            linear.weight.data += adapter.extra.weight.data
    mask = ks.padding(KEEP, rows=True)
    close(model(x, mask=mask), merged(x, mask=mask))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_dynamic_quantisation_reaches_every_linear_module():
    model, x, memory = decoder().eval(), tokens(KEEP, math.nan), tokens(MEMORY_KEEP)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert not any(isinstance(module, nn.Linear) for module in quantised.modules())
    out, expected = quantised(x, memory, **masks()), model(x, memory, **masks())
    assert 0 < (out - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_cannot_add_tokens_to_a_cache_twice(reentrant):
    model, cache, x = decoder(), ks.nn.KVCache(), torch.randn(2, 3, DIM, requires_grad=True)
    out = checkpoint(lambda y: model(y, cache=cache), x, use_reentrant=reentrant)
    with pytest.raises(ValueError, match="cache is passed during a backward pass"):
        out.sum().backward()
    assert cache.length == 3


def test_torch_func_differentiates_a_padded_batch():
    model, x, mask = decoder(), tokens(KEEP), ks.padding(KEEP, rows=True)

    def loss(y):
        return model(y, mask=mask).pow(3).sum()

    close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])

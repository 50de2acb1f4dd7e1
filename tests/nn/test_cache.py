import copy
import io
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import keyspan as ks
from keyspan.nn import Decoder, KVCache, MultiheadAttention, Rotary
from tests.nn.models import (
    DIM,
    HEADS,
    KEEP,
    MEMORY_KEEP,
    close,
    decoder,
    gradients,
    in_steps,
    masks,
    random_mask,
    stirred,
    tokens,
)

CHUNKS = [[1] * 7, [7], [4, 1, 0, 2], [2, 5]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("sizes", CHUNKS)
@pytest.mark.parametrize("padded", [False, True])
def test_cached_decoding_equals_the_full_pass(padded, sizes, mode):
    model, fill = decoder(kv_heads=2, rotary=Rotary()), math.nan if padded else None
    x, memory, options = tokens(KEEP, fill), tokens(MEMORY_KEEP, fill), masks() if padded else {}
    expected = model(x, memory, **options)
    with mode():
        out = in_steps(model, x, sizes, memory, **options)
    close(out, expected)
    if mode is torch.enable_grad:
        close(gradients(out, model, x, memory), gradients(expected, model, x, memory))


class Decoding:
    """A cache, beside all that a full pass over the same tokens takes."""

    LENGTH = 40

    def __init__(self, rng):
        self.rng, self.cache = rng, KVCache()
        self.model = decoder(kv_heads=rng.choice([2, 4]), rotary=Rotary())
        self.by_hand = rng.random() < 0.3
        self.x, self.memory = torch.randn(4, self.LENGTH, DIM), torch.randn(4, 5, DIM)
        self.positions = torch.randint(50, (4, self.LENGTH))
        self.memory_mask = random_mask(4, self.LENGTH, 5)
        keep = torch.rand(4, self.LENGTH) < 0.7
        self.mask = ks.causal(self.LENGTH) & rng.choice(
            [
                ks.full(self.LENGTH),
                ks.padding(keep),
                ks.padding(keep, rows=True) & ks.window(self.LENGTH, left=3, right=0),
                random_mask(4, self.LENGTH, self.LENGTH),
            ]
        )
        self.skipped = torch.zeros(4, self.LENGTH, dtype=torch.bool)

    def call(self, size, model=None, memory=None):
        memory = self.memory if memory is None else memory
        options = self.mask, self.memory_mask, self.cache, self.positions
        return in_steps(self.runner(model or self.model), self.x, [size], memory, *options)

    def runner(self, model):
        def layer_by_layer(x, memory, **options):
            for layer in model.layers:
                x = layer(x, memory, **options)
            return x

        return layer_by_layer if self.by_hand else model

    def step(self):
        start, size = self.cache.length, self.rng.choice([0, 1, 1, 2, 3])
        rows = slice(start, start + size)
        self.x = torch.cat([self.x[:, :start], torch.randn_like(self.x[:, start:])], 1)
        cells = self.mask.to_dense().any(1).expand(len(self.x), -1, -1)[:, rows]
        if (cells.any(1) & self.skipped)[:, :start].any():
            with pytest.raises(ValueError, match="rows=False"):
                self.call(size)
            return
        out = self.call(size, memory=self.rng.choice([self.memory, self.memory.clone()]))
        real = cells.any(2) | cells.any(1)[:, rows]
        self.skipped[:, rows] = ~real
        masks = {"mask": self.mask, "memory_mask": self.memory_mask}
        expected = self.runner(self.model)(self.x, self.memory, positions=self.positions, **masks)
        close(out, expected[:, rows] * real[..., None])

    def reorder(self):
        order = torch.randint(len(self.x), (self.rng.randint(1, 5),))
        self.cache.reorder(order)
        for name in ("x", "memory", "positions", "mask", "memory_mask", "skipped"):
            setattr(self, name, getattr(self, name)[order])

    def crop(self):
        self.cache.crop(max(0, self.cache.length - self.rng.randrange(3)))

    def fork(self):
        self.cache = self.rng.choice([copy.copy, copy.deepcopy])(self.cache)

    def copy_with_the_model(self):
        if self.rng.random() < 0.5:
            self.model, self.cache = copy.deepcopy((self.model, self.cache))
        else:
            self.cache, self.model = copy.deepcopy((self.cache, self.model))

    def misuse(self):
        if not self.cache.length:
            return
        wrong = [{"model": copy.deepcopy(self.model)}, {"memory": self.memory + 1}]
        with pytest.raises(ValueError, match=r"KVCache|rows=False"):
            self.call(self.cache.length + 1, **self.rng.choice(wrong))


@pytest.mark.parametrize("seed", range(40))
def test_any_sequence_of_calls_equals_the_full_pass_or_is_refused(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    run = Decoding(rng)
    others = [run.reorder, run.crop, run.fork, run.copy_with_the_model, run.misuse]
    for _ in range(10):
        with rng.choice([torch.no_grad, torch.no_grad, torch.enable_grad])():
            run.step()
            rng.choice(others)()


@pytest.mark.parametrize("seed", range(8))
def test_gradients_are_right_where_only_a_later_call_sees_some_memory(seed):
    torch.manual_seed(seed)
    model, x, memory = decoder(), tokens(KEEP), tokens(MEMORY_KEEP)
    options = {"mask": ks.padding(KEEP, rows=True), "memory_mask": random_mask(5, 7, 5)}
    out, expected = (
        in_steps(model, x, CHUNKS[seed % 4], memory, **options),
        model(x, memory, **options),
    )
    close(gradients(out, model, x, memory), gradients(expected, model, x, memory))


@pytest.mark.parametrize("arrangement", ["stack", "one cache", "a cache each"])
@pytest.mark.parametrize("later", [None, ks.padding(torch.ones(5, 4), 1)])
def test_a_call_that_sees_a_skipped_token_is_refused(arrangement, later):
    model, x, caches = decoder(), tokens(KEEP), [KVCache(), KVCache()]
    parts = [model] if arrangement == "stack" else model.layers

    def run(x, mask):
        for depth, part in enumerate(parts):
            x = part(x, mask=mask, cache=caches[depth if arrangement == "a cache each" else 0])

    run(x[:, :3], ks.padding(KEEP[:, :3], rows=True))
    with pytest.raises(ValueError, match=r"slot 0 of sequence 2.*rows=False"):
        run(x[:, 3:4], later)


@torch.no_grad()
def test_a_step_with_a_finished_beam_takes_as_many_operators_late_as_early():
    model, cache, counts = decoder(depth=1), KVCache(), []
    for length in range(1, 13):
        with torch.profiler.profile() as profile:
            mask = ks.valid_lengths([length, 1], 1, length, rows=True)
            model(torch.randn(2, 1, DIM), mask=mask, cache=cache)
            cache.reorder([0, 1])
        counts.append(len(profile.events()))
    assert counts[-1] == counts[3]


def test_gradients_are_right_after_a_crop_and_a_step_without_them():
    model, x, cache = decoder(cross_attention=False), tokens(KEEP), KVCache()
    out = in_steps(model, x, [3, 4], cache=cache)
    cache.crop(2)
    with torch.no_grad():
        model(-x[:, :3], cache=cache)
    close(gradients(out, model, x), gradients(model(x), model, x))


def test_modes_may_change_between_steps():
    model, x, memory, cache, outs = decoder(), tokens(KEEP), tokens(MEMORY_KEEP), KVCache(), []
    inference, off, on = torch.inference_mode, torch.no_grad, torch.enable_grad
    for mode in (inference, off, on, inference, on, off, inference):
        with mode():
            outs.append(in_steps(model, x, [1], memory, cache=cache, **masks()))
            cache.reorder(range(5))
    close(torch.cat(outs, 1), model(x, memory, **masks()))


@torch.no_grad()
def test_buffers_are_rarely_copied_and_the_memory_is_projected_once():
    model, cache, memory = decoder(depth=1), KVCache(), torch.randn(2, 5, DIM)
    projected = []
    attention = model.layers[0].multihead_attn
    attention.register_forward_pre_hook(lambda _, inputs: projected.append(inputs[1].numel()))
    with torch.profiler.profile() as profile:
        for _ in range(100):
            model(torch.randn(2, 1, DIM), memory, cache=cache)
    made = [event for event in profile.events() if event.name in ("aten::new_zeros", "aten::cat")]
    assert 0 < len(made) <= 2 * math.log2(100)
    assert sum(projected) == memory.numel()


@torch.no_grad()
def test_padding_in_a_prompt_costs_nothing():
    model, rows = decoder(depth=1), []
    model.layers[0].linear1.register_forward_hook(lambda *a: rows.append(a[2].shape[:2].numel()))
    in_steps(model, tokens(KEEP), [5, 1, 1], mask=ks.padding(KEEP, rows=True))
    assert sum(rows) == KEEP.sum()


def test_a_layer_that_a_stack_uses_twice():
    model, x, memory = Decoder([*decoder(depth=1).layers] * 2), tokens(KEEP), tokens(MEMORY_KEEP)
    close(in_steps(model, x, [3, 1, 3], memory), model(x, memory))


def test_one_cache_serves_modules_that_are_stacked_by_hand():
    own, cross = (stirred(MultiheadAttention(DIM, HEADS)) for _ in range(2))
    layer, x, memory = decoder().layers[0], tokens(KEEP), tokens(MEMORY_KEEP)

    def model(x, memory, mask, memory_mask, cache=None):
        x = x + own(x, mask=mask, cache=cache)
        x = x + cross(x, memory, mask=memory_mask, cache=cache)
        return layer(x, mask=mask, cache=cache)

    options = masks()
    options["mask"] &= ks.causal(7)
    close(in_steps(model, x, [3, 1, 3], memory, **options), model(x, memory, **options))


@pytest.mark.parametrize("length", [1, 6])
@pytest.mark.parametrize("order", ["AA", "AAB", "ABA", "ABAB", "SS"])
def test_a_module_that_is_used_twice_by_hand_is_refused(order, length):
    stack, cache, x = decoder(), KVCache(), torch.randn(2, length, DIM)
    parts = dict(zip("ABS", [*stack.layers, stack], strict=True))
    with pytest.raises(ValueError, match="used twice"):  # noqa: PT012
        for name in order:
            x = parts[name](x, cache=cache)
    assert cache.length == length


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("stacks", [False, True])
def test_clones_that_are_chained_by_hand_decode_in_equal_chunks(stacks, size):
    first, x, cache = decoder() if stacks else decoder().layers[0], tokens(KEEP), KVCache()
    first(x, cache=KVCache())
    second = copy.deepcopy(first)
    outs = [second(first(chunk, cache=cache), cache=cache) for chunk in x.split(size, 1)]
    close(torch.cat(outs, 1), second(first(x)))


def test_outputs_may_be_fed_back_as_the_next_tokens():
    model, cache, inputs = decoder(), KVCache(), [torch.randn(2, 1, DIM)]
    inputs.append(model(inputs[0], cache=cache).clone())
    inputs += [model(inputs[1], cache=cache)]
    close(model(inputs[2], cache=cache), model(torch.cat(inputs, 1))[:, 2:])


def test_stacks_share_a_cache_only_in_a_chain():
    first, second, x, cache = decoder(), decoder(), tokens(KEEP), KVCache()
    outs = [second(first(chunk, cache=cache), cache=cache) for chunk in x.split([1, 6], 1)]
    close(torch.cat(outs, 1), second(first(x)))
    cache.crop(0)
    first(x[:, :1], cache=cache)
    with pytest.raises(ValueError, match="none of this module"):
        second(x[:, 1:2], cache=cache)


def test_layers_in_another_order_are_refused():
    model, x, cache, shared = decoder(depth=3), tokens(KEEP), KVCache(), KVCache()
    a, b, c = model.layers
    model(x[:, :3], cache=cache)
    for layers in [b, a, c], [a, b], [a, b, c, a], [a, b, copy.deepcopy(c)]:
        model.layers = nn.ModuleList(layers)
        with pytest.raises(ValueError, match="not those that filled the cache"):
            model(x[:, 3:], cache=cache)
    b(a(x[:, :3], cache=shared), cache=shared)
    with pytest.raises(ValueError, match="order of the first step"):
        b(x[:, 3:], cache=shared)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_the_memory_that_filled_the_cache_passes(mode):
    with mode():
        model, x, cache = decoder(), tokens(KEEP), KVCache()
        memory = tokens(MEMORY_KEEP, math.nan).detach()
        mask = ks.padding(MEMORY_KEEP, 1)
        for same in memory, memory.clone(), memory.mT.contiguous().mT, memory:
            model(x[:, :1], same, memory_mask=mask, cache=cache)
        memory[0, 0, 0] += 1
        for other in memory, memory.flip(0), None:
            with pytest.raises(ValueError, match="not the one that filled"):
                model(x[:, :1], other, cache=cache)
        assert cache.length == 4


def test_a_cache_is_not_saved_but_its_model_is():
    model, x, cache = decoder(), tokens(KEEP), KVCache()
    model(x, cache=cache)
    with pytest.raises(TypeError, match="deepcopy"):
        torch.save(cache, io.BytesIO())
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


@torch.no_grad()
def test_a_deep_copy_goes_its_own_way():
    model, x, cache = decoder(), tokens(KEEP), KVCache()
    model(x[:, :3], cache=cache)
    twin = copy.deepcopy(cache)
    model(x[:, 3:4], cache=twin)
    model(-x[:, 3:], cache=cache)
    close(model(x[:, 4:], cache=twin), model(x)[:, 4:])


@torch.no_grad()
def test_a_cache_cropped_to_nothing_takes_a_new_batch_and_memory():
    model, x, memory, cache = decoder(), tokens(KEEP), tokens(MEMORY_KEEP), KVCache()
    model(x, memory, cache=cache)
    cache.crop(0)
    close(model(x[:2], -memory[:2], cache=cache), model(x[:2], -memory[:2]))


@pytest.mark.parametrize("form", [list, tuple, np.uint8, lambda i: torch.tensor(i).short()])
def test_indices_in_any_form(form):
    model, x, cache = decoder(), tokens(KEEP), KVCache()
    model(x[:, :5], cache=cache)
    cache.reorder(form([3, 3, 0]))
    cache.crop(form([4])[0])
    close(model(x[[3, 3, 0], 4:], cache=cache), model(x[[3, 3, 0]])[:, 4:])


@torch.no_grad()
def test_a_refused_or_interrupted_call_changes_nothing():
    model, x, memory, cache = decoder(), tokens(KEEP), tokens(MEMORY_KEEP), KVCache()
    model(x[:, :3], memory, cache=cache)
    step = -x[:, 3:5]
    for call, message in [
        (lambda: model(step, memory, mask=ks.causal(2), cache=cache), r"\(5, 4, 2, 5\)"),
        (lambda: model(step[:2], memory[:2], cache=cache), "2 sequences but the cache holds 5"),
        (lambda: model(step, memory[:, :4], cache=cache), "not the one that filled"),
        (lambda: model(step.double(), memory, cache=cache), "x is torch.float64"),
        (lambda: decoder()(step, cache=cache), "none of this module"),
        (lambda: model(step, cache={}), "cache is a dict"),
        (lambda: cache.reorder([0, 5]), "indices holds 5"),
        (lambda: cache.reorder([-1]), "indices holds -1"),
        (lambda: cache.reorder([[0]]), "indices has shape"),
        (lambda: cache.reorder([True] * 5), "indices is torch.bool"),
        (lambda: cache.crop(4), "length is 4"),
        (lambda: cache.crop(-1), "length is -1"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(step, memory, cache=cache)
    assert cache.length == 3
    close(model(x[:, 3:], memory, cache=cache), model(x, memory)[:, 3:])


def test_a_step_that_broke_off_between_layers_stacked_by_hand_is_noticed():
    (first, second), x, cache = decoder().layers, tokens(KEEP), KVCache()
    second(first(x[:, :3], cache=cache), cache=cache)
    first(x[:, 3:], cache=cache)
    with pytest.raises(ValueError, match="7 tokens of this module but 3 of another"):
        first(x[:, 3:], cache=cache)
    cache.crop(cache.length)
    close(second(first(x[:, 3:], cache=cache), cache=cache), second(first(x))[:, 3:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
def test_a_fork_and_its_original_go_their_own_ways(fork, mode):
    model, x, cache = decoder(), torch.randn(2, 5, DIM), KVCache()
    with mode():
        model(x[:, :3], cache=cache)
        other = fork(cache)
        model(x[:, 3:4], cache=cache)
        close(model(x[:, 4:], cache=other), model(x[:, [0, 1, 2, 4]])[:, 3:])
        close(model(x[:, 4:], cache=cache), model(x)[:, 4:])

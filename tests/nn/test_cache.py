import copy
import math

import numpy as np
import pytest
import torch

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
STRICT = ks.causal(7, offset=-1)  # token 0 sees nothing, and only later tokens see it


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


@pytest.mark.parametrize("seed", range(30))
def test_under_any_masks_even_where_only_a_later_call_sees_a_token(seed):
    torch.manual_seed(seed)
    model, x, memory = decoder(rotary=Rotary()), tokens(KEEP), tokens(MEMORY_KEEP)
    options = {"mask": random_mask(5, 7, 7), "memory_mask": random_mask(5, 7, 5)}
    options["positions"] = torch.randint(50, (5, 7))
    sees = (options["mask"] & ks.causal(7)).row_counts().any(1).expand(5, 7)
    expected = model(x, memory, **options)[sees]
    with torch.set_grad_enabled(seed % 3 == 0):
        out = in_steps(model, x, CHUNKS[seed % 4], memory, **options)[sees]
    close(out, expected)
    if out.requires_grad:
        close(gradients(out, model, x, memory), gradients(expected, model, x, memory))


@pytest.mark.parametrize("seed", range(20))
@torch.no_grad()
def test_any_run_of_steps_reorders_and_crops(seed):
    torch.manual_seed(seed)
    model, cache = decoder(rotary=Rotary()), KVCache()
    x, memory = torch.randn(4, 40, DIM), torch.randn(4, 5, DIM)
    mask, memory_mask = random_mask(4, 40, 40), random_mask(4, 40, 5)
    for _ in range(8):
        start, size = cache.length, int(torch.randint(1, 6, ()))
        x[:, start:] = torch.randn_like(x[:, start:])
        out = in_steps(model, x.clone(), [size], memory, mask, memory_mask, cache)
        rows = slice(start, start + size)
        sees = (mask & ks.causal(40)).row_counts().any(1).expand(len(x), 40)[:, rows]
        close(out[sees], model(x, memory, mask=mask, memory_mask=memory_mask)[:, rows][sees])
        order = torch.randint(len(x), (int(torch.randint(1, 6, ())),))
        cache.reorder(order)
        x, memory, mask, memory_mask = x[order], memory[order], mask[order], memory_mask[order]
        cache.crop(max(0, cache.length - int(torch.randint(3, ()))))


@torch.no_grad()
def test_a_skipped_token_does_not_follow_later_changes_to_the_input():
    model, x, cache = decoder(), tokens(KEEP), KVCache()
    first = x[:, :1].clone()
    assert not model(first, mask=STRICT[:, :, :1, :1], cache=cache).any()
    first.zero_()
    close(in_steps(model, x, [6], mask=STRICT, cache=cache), model(x, mask=STRICT)[:, 1:])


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
    with pytest.raises(ValueError, match=r"slot 0.*ks\.nn\.Decoder"):
        in_steps(model, x, [1, 1], memory, STRICT, options["memory_mask"])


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
    for call, words in [
        (lambda: model(step, memory, mask=ks.causal(2), cache=cache), r"must fit \(5, 4, 2, 5\)"),
        (lambda: model(step[:2], memory[:2], cache=cache), "2 sequences but the cache holds 5"),
        (lambda: model(step, memory[:, :4], cache=cache), "4 tokens but the cache holds 5"),
        (lambda: model(step, memory.double(), cache=cache), "memory is torch.float64"),
        (lambda: decoder()(step, cache=cache), "none of this module"),
        (lambda: model(step, cache={}), "cache is a dict"),
        (lambda: cache.reorder([0, 5]), "indices holds 5"),
        (lambda: cache.reorder([-1]), "indices holds -1"),
        (lambda: cache.reorder([[0]]), "indices has shape"),
        (lambda: cache.reorder([True] * 5), "indices is torch.bool"),
        (lambda: cache.crop(4), "length is 4"),
        (lambda: cache.crop(-1), "length is -1"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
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

import copy

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from keyspan.hf.arguments import cache_in
from tests.hf.models import (
    CACHE,
    MARKERS,
    NUMBERS,
    TOKENS,
    assert_close,
    pair,
    skip_static_chunks,
    switched,
)
from tools.hf_sweep import checks

CACHES = [{}, {"cache_implementation": "static"}, {"use_cache": False}]


def generate(model, rows, **options):
    usual = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    result = model.generate(
        rows, output_logits=True, return_dict_in_generate=True, **usual | options
    )
    return result.sequences[:, -8:], torch.stack(result.logits)


@pytest.mark.parametrize("options", [*CACHES, {"num_beams": 3}, {"prefill_chunk_size": 5}], ids=str)
@pytest.mark.parametrize("name", ["gpt2", "mistral", "gemma2", "llama4_text"])
def test_left_padding_and_holes(name, options):
    skip_static_chunks(name, options)
    keep = checks.padded_mask("left")
    keep[0, 4:6] = 0
    results = [
        generate(m, checks.tokens(2, 12), attention_mask=keep, **options) for m in pair(name)
    ]
    assert_close(*results)


@pytest.mark.parametrize("options", [*CACHES, {"num_beams": 3}], ids=str)
def test_an_encoder_decoder(options):
    options = {"attention_mask": checks.padded_mask("right"), "decoder_start_token_id": 0} | options
    assert_close(*(generate(model, checks.tokens(2, 12), **options) for model in pair("t5")))


@pytest.mark.parametrize("options", CACHES, ids=str)
@pytest.mark.parametrize("name", ["gpt2", "roberta"])
def test_right_padding_is_no_restart(name, options):
    options = {"attention_mask": checks.padded_mask("right")} | options
    assert_close(*(generate(model, checks.tokens(2, 12), **options) for model in pair(name)))


@pytest.mark.parametrize("options", [*CACHES, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("marker", MARKERS)
def test_generate_refuses_documents(marker, options):
    with pytest.raises(ValueError, match="Pass the last document alone"):
        generate(switched("gpt2"), TOKENS, **{marker: MARKERS[marker]}, **options)


@pytest.mark.parametrize(
    "markers",
    [
        *({name: value} for name, value in MARKERS.items()),
        {"attention_mask": 3 - NUMBERS},
        {"seq_idx": torch.ones(1, 7, dtype=torch.int32)},
    ],
)
@torch.no_grad()
def test_generate_refuses_documents_after_a_cached_prefix(markers):
    model = switched("llama")
    cache = cache_in(model(TOKENS[:, :5]))
    with pytest.raises(ValueError, match="Pass the last document alone"):
        generate(model, TOKENS, **{CACHE: cache}, **markers)
    assert cache.get_seq_length() == 5


@pytest.mark.parametrize("cut", [0, 3, 5])
@pytest.mark.parametrize("marker", ["attention_mask", "position_ids", "seq_idx"])
@torch.no_grad()
def test_a_call_with_a_cache_refuses_documents(marker, cut):
    model = switched("gpt2")
    cache = cache_in(model(TOKENS[:, :cut])) if cut else DynamicCache()
    marks = MARKERS[marker][:, 0 if marker == "attention_mask" else cut :]
    with pytest.raises(ValueError, match="Pass the last document alone"):
        model(TOKENS[:, cut:], **{marker: marks, CACHE: cache})
    assert cache.get_seq_length() == cut


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize("fork", [lambda x: x, copy.copy, copy.deepcopy, DynamicCache])
@torch.no_grad()
def test_the_cache_of_documents_refuses_to_be_used(marker, fork):
    model, reference = pair("gpt2")
    cache = cache_in(model(TOKENS, **{marker: MARKERS[marker]}))
    for user in (model, reference):
        with pytest.raises(ValueError, match="comes from input that marked documents"):
            user(TOKENS[:, :1], **{CACHE: fork(cache)})


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@torch.no_grad()
def test_any_sequence_of_calls_equals_eager_or_is_refused(name, seed):
    """Both models get the same chunks, masks, positions, crops, reorders and copies."""
    random = np.random.default_rng(seed)
    models, caches = pair(name), [DynamicCache(), DynamicCache()]
    keep = torch.ones(3, 0, dtype=torch.long)
    for _ in range(14):
        action = random.choice(["call", "call", "call", "mark", "crop", "reorder", "copy"])
        past = keep.shape[1]
        if action == "crop" and past > 2:
            keep = keep[:, :-2]
            for cache in caches:
                cache.crop(-2)
        elif action == "reorder" and past:
            order = torch.from_numpy(random.integers(0, 3, 3))
            keep = keep[order]
            for cache in caches:
                cache.reorder_cache(order)
        elif action == "copy" and past:
            fork = [copy.deepcopy, DynamicCache][random.integers(2)]
            caches = [fork(cache) for cache in caches]
        elif action in ("call", "mark"):
            new = int(random.integers(1, 5))
            real = torch.from_numpy(random.random((3, new)) < 0.8)
            mask = torch.cat([keep, real.long()], 1)
            slots = torch.arange(past, past + new)[None]
            counted = (mask.cumsum(1) - 1).clamp(min=0)[:, past:]
            positions = [None, slots, counted, 2 * counted][random.integers(4)]
            tokens = torch.from_numpy(random.integers(20, 200, (3, new)))
            inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
            if action == "mark" and (real.any(1) & keep.any(1)).any():
                marks = [
                    {"position_ids": (real.cumsum(1) - 1).clamp(min=0)},
                    {"attention_mask": torch.cat([keep, 2 * real], 1)},
                    {"seq_idx": torch.ones_like(tokens)},
                ][random.integers(3)]
                with pytest.raises(ValueError, match="Pass the last document alone"):
                    models[0](**inputs | marks, **{CACHE: caches[0]})
            ours, theirs = (
                model(**inputs, **{CACHE: cache}).logits[real]
                for model, cache in zip(models, caches, strict=True)
            )
            assert_close(ours, theirs)
            keep = mask


@pytest.mark.parametrize("options", CACHES, ids=str)
def test_padding_that_real_tokens_read_is_refused(options):
    model, _ = pair("recurrent_gemma")
    with pytest.raises(ValueError, match="pads on the left"):
        generate(model, checks.tokens(2, 12), attention_mask=checks.padded_mask("left"), **options)

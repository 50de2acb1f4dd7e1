import copy

import pytest
import torch
from transformers import StaticCache

from tests.hf.models import MARKERS, NUMBERS, POSITIONS, TOKENS, apart, assert_close, pair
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


def test_right_padding_is_no_restart():
    keep = checks.padded_mask("right")
    assert_close(*(generate(m, checks.tokens(2, 12), attention_mask=keep) for m in pair("gpt2")))


@pytest.mark.parametrize("options", [*CACHES, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("marker", ["position_ids", "attention_mask"])
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "llama4_text"])
def test_the_last_document_carries_on(name, marker, options):
    model, reference = pair(name)
    ours = generate(model, TOKENS, **{marker: MARKERS[marker]}, **options)
    assert_close(ours, generate(reference, TOKENS[:, 5:], **options))


@pytest.mark.parametrize("marker", MARKERS)
@torch.no_grad()
def test_it_carries_on_by_hand_without_markers(marker):
    model, reference = pair("gpt2")
    cache = model(TOKENS, **{marker: MARKERS[marker]}).cache
    cache.crop(-3)
    steps = [model(TOKENS[:, 9:10], cache=copy.deepcopy(cache)).logits]
    steps.append(model(TOKENS[:, 9:], cache=cache).logits[:, 1:])
    assert_close(torch.cat(steps, 1), apart(reference)[:, 9:])


@pytest.mark.parametrize("cut", [3, 5, 6])
@torch.no_grad()
def test_a_document_may_start_in_a_later_call(cut):
    model, reference = pair("gpt2")
    for name, cached in (("position_ids", cut), ("attention_mask", 0)):
        cache = model(TOKENS[:, :cut], **{name: MARKERS[name][:, :cut]}).cache
        logits = model(TOKENS[:, cut:], cache=cache, **{name: MARKERS[name][:, cached:]}).logits
        assert_close(logits, apart(reference)[:, cut:])


@torch.no_grad()
def test_documents_follow_the_rows_of_a_cache():
    model, reference = pair("llama")
    rows, numbers = TOKENS.repeat(2, 1), torch.cat([NUMBERS, 3 - NUMBERS.flip(1)])
    cache = model(rows[:, :-1], attention_mask=numbers[:, :-1]).cache
    cache.reorder_cache(torch.tensor([1, 0, 1]))
    logits = model(rows[[1, 0, 1], -1:], cache=cache).logits
    expected = [apart(reference, lengths=lengths) for lengths in ((7, 5), (5, 7), (7, 5))]
    assert_close(logits, torch.cat(expected)[:, -1:])
    cache.layers[-1].keys = cache.layers[-1].keys + 1
    with pytest.raises(ValueError, match="changed outside the model"):
        model(rows[[1, 0, 1], -1:], cache=cache)


@torch.no_grad()
def test_a_cache_that_is_reset_forgets_its_documents():
    model, reference = pair("llama")
    cache = StaticCache(model.config, max_cache_len=16)
    model(TOKENS, position_ids=POSITIONS, cache=cache)
    cache.reset()
    model(TOKENS[:, :11], cache=cache)
    assert_close(model(TOKENS[:, 11:], cache=cache).logits, reference(TOKENS).logits[:, 11:])


@pytest.mark.parametrize("options", CACHES, ids=str)
def test_padding_that_real_tokens_read_is_refused(options):
    model, _ = pair("recurrent_gemma")
    with pytest.raises(ValueError, match="pads on the left"):
        generate(model, checks.tokens(2, 12), attention_mask=checks.padded_mask("left"), **options)

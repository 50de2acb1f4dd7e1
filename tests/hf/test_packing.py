"""`enable(model, pack=True)` against `enable(model)`."""

import contextlib
import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.neftune import neftune_post_forward_hook

import keyspan.hf
from keyspan.hf import arguments
from keyspan.hf.arguments import cache_in
from tests.hf.models import (
    CACHE,
    NUMBERS,
    TOKENS,
    apart,
    assert_close,
    eager,
    skip_static_chunks,
    with_head,
)
from tests.hf.test_generation import CACHES, generate
from tests.hf.test_switch import snapshot
from tools.hf_sweep import checks, tiny

ROWS, KEEP = checks.grouped_batch()
REAL = KEEP.bool()
BATCH = {"input_ids": ROWS, "attention_mask": KEEP}
DISTINCT = 14 + 2 + 6 + 11 + 3  # the real tokens, with each shared prefix once


def pair(model):
    return keyspan.hf.enable(copy.deepcopy(model), pack=True), keyspan.hf.enable(model)


@contextlib.contextmanager
def linear_rows(model):
    """Collects how many rows each call of a linear layer computes."""
    counts = []
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                hooks.enter_context(
                    layer.register_forward_hook(
                        lambda _, args, output: counts.append(args[0].shape[:-1].numel())
                    )
                )
        yield counts


def assert_same_step(models, real=REAL, **inputs):
    """The loss, every output on real tokens, and all gradients."""
    results = []
    for model in models:
        torch.manual_seed(1)
        model.zero_grad()
        output = model(**inputs)
        output.loss.backward()
        tensors = {name: x for name, x in output.items() if isinstance(x, torch.Tensor)}
        results.append(
            {name: x[real] if x.ndim == 3 else x for name, x in tensors.items()}
            | {name: x.grad for name, x in model.named_parameters()}
        )
    assert_close(*results)


@pytest.mark.parametrize(("name", "tokens"), [("llama", DISTINCT), ("bert", int(KEEP.sum()))])
def test_no_linear_layer_computes_padding_or_a_prefix_twice(name, tokens):
    model, reference = pair(eager(name))
    with linear_rows(model) as counts:
        ours = model(**BATCH, output_hidden_states=True)
    assert set(counts) == {tokens}
    theirs = reference(**BATCH, output_hidden_states=True)
    states = [(x.logits, *x.hidden_states) for x in (ours, theirs)]
    for a, b in zip(*states, strict=True):
        assert_close(a[REAL], b[REAL])
        assert not a[~REAL].any()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "llama4_text", "opt", "roberta", "modernbert"])
def test_random_batches(name, seed):
    random = np.random.default_rng(seed)
    rows = torch.from_numpy(random.integers(20, 200, (6, 16)))
    keep = torch.from_numpy(random.random((6, 16)) < 0.8).long()
    for row in range(1, 6):
        source, shared = random.integers(row), random.integers(17)
        rows[row, :shared], keep[row, :shared] = rows[source, :shared], keep[source, :shared]
    labels = rows.masked_fill(torch.from_numpy(random.random((6, 16)) < 0.6), -100)  # on pads too
    positions = {"position_ids": (keep.cumsum(1) + 1) * keep} if seed % 2 else {}
    inputs = {"input_ids": rows, "attention_mask": keep, "labels": labels, **positions}
    assert_same_step(pair(eager(name)), keep.bool(), **inputs)


HEADS = {
    "SequenceClassification": {"labels": torch.tensor([0, 1, 1, 0, 1])},
    "TokenClassification": {"labels": (ROWS % 2).masked_fill(ROWS % 3 == 0, -100)},
    "QuestionAnswering": {"start_positions": ROWS[:, 0] % 14, "end_positions": ROWS[:, 1] % 14},
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "opt", "bert", "albert", "distilbert", "xlm-roberta", "modernbert"]
)
def test_each_head(name, head):
    if (name, head) == ("opt", "TokenClassification"):
        pytest.skip("transformers has no such model")
    models = pair(with_head(name, head))
    assert_same_step(models, **BATCH, **HEADS[head])
    with linear_rows(models[0]) as counts:
        models[0](**BATCH)
    assert head == "QuestionAnswering" or max(counts, default=0) <= KEEP.sum() + len(KEEP)


def test_multiple_choice():
    inputs = {name: x[:4].view(2, 2, 14) for name, x in BATCH.items()}
    assert_same_step(
        pair(with_head("bert", "MultipleChoice")), **inputs, labels=NUMBERS[0, 4:6] - 1
    )


def test_a_classifier_whose_pad_id_is_set_later():
    model = with_head("llama", "SequenceClassification")
    model.config.pad_token_id = None
    models = pair(model)
    for each in models:
        each.config.pad_token_id = 0
    assert_same_step(models, **BATCH, **HEADS["SequenceClassification"])


@pytest.mark.parametrize("name", ["bert", "albert"])
def test_a_bare_model_pools_each_sequence(name):
    model, reference = pair(with_head(name, ""))
    inputs = BATCH | {"token_type_ids": ROWS % 2, "return_dict": False}
    (hidden, pooled), expected = model(**inputs), reference(**inputs)
    assert_close(hidden[REAL], expected[0][REAL])
    assert_close(pooled, expected[1])
    assert not hidden[1, 11:].any()


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "bert", "doge"])
def test_attentions(name):
    ours, theirs = (model(**BATCH, output_attentions=True) for model in pair(eager(name)))
    assert_close(ours.logits[REAL], theirs.logits[REAL])
    for a, b in zip(ours.attentions, theirs.attentions, strict=True):
        assert_close(a.transpose(1, 2)[REAL], b.transpose(1, 2)[REAL])


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_a_routers_loss_and_logits(name):
    models = pair(eager(name))
    inputs = BATCH | {"output_router_logits": True}
    assert_same_step(models, **inputs, labels=ROWS.masked_fill(~REAL, -100))
    ours, theirs = (model.model(**inputs).router_logits[0] for model in models)
    assert_close(ours[REAL.flatten()], theirs[REAL.flatten()])


@pytest.mark.parametrize("name", ["mixtral", "jetmoe"])
def test_a_model_with_a_router_packs_a_call_that_fills_a_cache(name):
    assert (
        not keyspan.hf.enable(eager(name), pack=True)(**BATCH, use_cache=True).logits[1, -1].any()
    )


@pytest.mark.parametrize("kept", [1, 6, torch.tensor([9, 4, 5])], ids=str)
def test_logits_to_keep(kept):
    model, reference = pair(eager("llama"))
    with linear_rows(model) as counts:
        ours = model(**BATCH, logits_to_keep=kept).logits
    real = REAL[:, kept] if isinstance(kept, torch.Tensor) else REAL[:, -kept:] | (kept == 1)
    assert_close(ours[real], reference(**BATCH, logits_to_keep=kept).logits[real])
    assert counts[-1] <= real.sum()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("options", [*CACHES, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "llama4_text"])
def test_generate_packs_its_prompt(name, options, side):
    skip_static_chunks(name, options)
    model, reference = pair(eager(name))
    rows, keep = checks.tokens(2, 12).repeat(2, 1), checks.padded_mask(side).repeat(2, 1)
    lengths = []
    layer = next(x for x in model.modules() if type(x).__name__.endswith(("Block", "DecoderLayer")))
    with layer.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[:2])):
        ours = generate(model, rows, attention_mask=keep, **options)
    assert_close(ours, generate(reference, rows, attention_mask=keep, **options))
    assert lengths[0] == (1, 12 + 6 + (side == "right"))


@torch.no_grad()
def test_the_cache_is_an_ordinary_one():
    model, reference = pair(eager("gemma2"))
    step = {"input_ids": ROWS[:, :2], "attention_mask": torch.cat([KEEP, 0 * KEEP[:, :2] + 1], 1)}
    ours, theirs = (cache_in(each(**BATCH)) for each in (model, reference))
    assert [type(layer) for layer in ours.layers] == [type(layer) for layer in theirs.layers]
    assert_close(*(reference(**step, **{CACHE: cache}).logits for cache in (ours, theirs)))


def noise_hook(module, args, output):
    return output + torch.randn_like(output)


@pytest.mark.parametrize("noise", ["dropout", "attention", "hook", "neftune", "evaluation"])
def test_rows_are_not_merged_while_noise_is_active(noise):
    settings = {"attention_dropout": 0.5} if noise == "attention" else {}
    model = keyspan.hf.enable(tiny.build("causal", "llama", **settings), pack=True).train()
    layer = model.model.layers[0]
    if noise in ("dropout", "evaluation"):
        model.train(noise == "dropout")
        layer.mlp = torch.nn.Sequential(layer.mlp, torch.nn.Dropout(0.5))
    elif noise == "hook":
        layer.mlp.register_forward_hook(noise_hook)
    elif noise == "neftune":
        model.model.embed_tokens.register_forward_hook(noise_hook)
    with torch.no_grad():
        logits = model(TOKENS.repeat(2, 1)).logits
    assert not torch.allclose(logits[0, -1], logits[1, -1])


def test_neftune_draws_the_noise_of_the_padded_batch():
    models = pair(eager("llama").train())
    for model in models:
        model.model.embed_tokens.neftune_noise_alpha = 50
        model.model.embed_tokens.register_forward_hook(neftune_post_forward_hook)
    assert_same_step(models, **BATCH, labels=ROWS.masked_fill(~REAL, -100))


@pytest.mark.parametrize("differing", ["position_ids", "token_type_ids", "inputs_embeds"])
def test_rows_with_other_inputs_are_not_merged(differing):
    model, reference = pair(eager("gpt2"))
    inputs = {"input_ids": TOKENS.repeat(3, 1)}
    offsets = torch.tensor([[0], [0], [1]])
    if differing == "inputs_embeds":
        inputs = {differing: model.transformer.wte(inputs["input_ids"]) * (1 + offsets[..., None])}
    else:
        inputs[differing] = torch.arange(12) + offsets
    assert_close(model(**inputs).logits, reference(**inputs).logits)


def test_each_sequences_embeddings_get_their_own_gradient():
    gradients = []
    for model in pair(eager("llama")):
        embeddings = model.model.embed_tokens(ROWS).detach().requires_grad_()
        model(inputs_embeds=embeddings, attention_mask=KEEP).logits[REAL].square().sum().backward()
        gradients.append(embeddings.grad)
    checks.assert_near("gradient", *gradients, 1e-5)


def test_a_hook_on_the_embeddings_sees_each_slots_own_gradient():
    outputs, gradients = [], []
    for model in pair(eager("llama")):
        model.model.embed_tokens.register_forward_hook(lambda *hook: outputs.append(hook[2]))
        gradients += torch.autograd.grad(model(**BATCH).logits[REAL].square().sum(), outputs[-1])
    checks.assert_near("gradient", *gradients, 1e-5)


def test_a_decoder_that_is_told_to_see_the_future_shares_nothing():
    ours, theirs = (model(**BATCH, is_causal=False).logits for model in pair(eager("llama")))
    assert_close(ours[REAL], theirs[REAL])


def test_rotary_frequencies_that_follow_the_padded_length():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    models = pair(tiny.build("causal", "llama", rope_parameters=rope, max_position_embeddings=16))
    keep = (torch.arange(40) < torch.tensor([[20], [9]])).long()
    ours, theirs = (model(checks.tokens(2, 40), keep).logits[keep == 1] for model in models)
    assert_close(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    models = pair(eager("gemma2").train())
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    with linear_rows(models[0]) as counts:
        assert_same_step(models, **BATCH, labels=ROWS.masked_fill(~REAL, -100))
    assert set(counts) == {DISTINCT + 2}  # a label follows the hole, and the shared left padding


def test_calls_that_cannot_be_packed_run_as_they_are():
    model, reference = pair(eager("llama"))
    assert_close(model(TOKENS, NUMBERS).logits, apart(reference))
    causal = {"input_ids": ROWS, "attention_mask": keyspan.causal(14)}
    assert torch.equal(model(**causal).logits, reference(**causal).logits)
    assert torch.equal(model(TOKENS).logits, reference(TOKENS).logits)
    assert model(ROWS, 0 * KEEP).logits.shape == (5, 14, tiny.VOCABULARY)


def test_rows_with_different_images_are_not_merged():
    models = pair(eager("gemma3"))
    config = models[0].config
    rows = TOKENS.repeat(2, 1)
    rows[:, 3:7] = config.image_token_id
    size = config.vision_config.image_size
    inputs = {"input_ids": rows, "pixel_values": torch.randn(2, 3, size, size)}
    for model in models:
        model.model.multi_modal_projector.avg_pool = torch.nn.AdaptiveAvgPool2d(2)
    assert_close(*(model(**inputs).logits for model in models))


@pytest.mark.parametrize(
    ("name", "reason"), [("lfm2", "a convolution"), ("t5", "an encoder-decoder")]
)
@pytest.mark.parametrize("enabled", [False, True])
def test_a_model_that_cannot_be_packed_is_refused(name, reason, enabled):
    model = keyspan.hf.enable(eager(name)) if enabled else eager(name)
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"cannot pack: .*{reason}"):
        keyspan.hf.enable(model, pack=True)
    assert snapshot(model) == before
    inputs = tiny.inputs(model, TOKENS)
    assert_close(model(**inputs).logits, eager(name)(**inputs).logits)


def test_packing_follows_copies_and_ends_with_enable_or_disable():
    model = keyspan.hf.enable(eager("llama"), pack=True)
    expected = model(**BATCH).logits
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(**BATCH).logits, expected)
    assert keyspan.hf.enable(twin)(**BATCH).logits[1, -1].any()
    assert snapshot(keyspan.hf.disable(model)) == snapshot(eager("llama"))
    with pytest.raises(TypeError, match="True or False"):
        keyspan.hf.enable(model, pack="no")


def test_a_resized_vocabulary_is_still_spared():
    model = keyspan.hf.enable(eager("llama"), pack=True)
    model.resize_token_embeddings(300, mean_resizing=False)
    with linear_rows(model) as counts:
        assert model(**BATCH).logits.shape == (5, 14, 300)
    assert set(counts) == {DISTINCT}


@pytest.mark.parametrize("own_loss", [False, True])
def test_a_large_vocabulary(own_loss):
    model = eager("llama")
    model.resize_token_embeddings(5000, mean_resizing=False)
    model, reference = pair(model)
    assert not model(**BATCH).logits[~REAL].any()
    if own_loss:
        logits = [each(**BATCH).logits[REAL] for each in (model, reference)]
        checks.assert_same("own loss", *map(checks.with_gradients, (model, reference), logits))
    else:
        assert_same_step((model, reference), **BATCH, labels=ROWS.masked_fill(~REAL, -100))


def test_threads_pack_their_own_batches():
    model, reference = pair(eager("llama"))

    def run(length, model=model):
        rows = ROWS[:, :length]
        return model(rows, KEEP[:, :length], labels=rows.masked_fill(~REAL[:, :length], -100)).loss

    lengths = [*range(5, 15)] * 2
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, lengths)), [run(n, reference) for n in lengths])


def test_a_batch_goes_to_the_host_once(monkeypatch):
    model, transfers = keyspan.hf.enable(eager("gemma2"), pack=True), []

    def to_host(tensors):
        transfers.append(sorted(tensors))
        return arguments.to_host(tensors)

    monkeypatch.setattr("keyspan.hf.calls.to_host", to_host)
    model(**BATCH, labels=ROWS)
    assert [names for names in transfers if names] == [["attention_mask", "input_ids", "labels"]]


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_torch_compile_does_not_recompile_for_each_batch(name):
    torch.compiler.reset()
    model, reference = pair(eager(name))
    graphs, counts = [], []

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(model, backend=count)
    for batch, length in [(5, 14), (4, 13), (5, 12), (3, 14), (4, 10), (5, 11)]:
        rows, keep = ROWS[:batch, :length].clone(), KEEP[:batch, :length].clone()
        real = keep.bool()
        ours, theirs = (
            each(rows, keep, labels=rows.masked_fill(~real, -100)) for each in (compiled, reference)
        )
        assert_close((ours.loss, ours.logits[real]), (theirs.loss, theirs.logits[real]))
        counts.append(len(graphs))
    assert counts[1] == counts[-1]  # the second batch shows which sizes vary
    assert any("keyspan.attention" in graph.code for graph in graphs)


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(name, autocast):
    exact = eager(name)(**BATCH).logits[REAL]
    models = pair(eager(name).to(torch.float32 if autocast else torch.bfloat16))
    with torch.autocast("cpu", enabled=autocast), torch.inference_mode():
        ours, theirs = (model(**BATCH, labels=ROWS.masked_fill(~REAL, -100)) for model in models)
    assert (ours.logits[REAL] - exact).norm() <= 2 * (theirs.logits[REAL] - exact).norm()
    assert not ours.logits[1, -1].any()


def test_nothing_holds_the_logits_after_a_call():
    model = keyspan.hf.enable(eager("llama"), pack=True)
    gc.disable()
    try:
        logits = weakref.ref(model(**BATCH, labels=ROWS).logits)
        assert logits() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("rows", [checks.tokens(2, 12), TOKENS.repeat(2, 1)])
def test_hooked_embeddings_run_once_whether_or_not_the_batch_is_packed(rows):
    model, shapes = keyspan.hf.enable(eager("llama"), pack=True), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    with torch.no_grad():
        model(rows)
    assert shapes == [(2, 12)]


def test_shifted_labels_that_are_flat():
    labels = ROWS.masked_fill(~REAL, -100)
    assert_same_step(pair(eager("llama")), **BATCH, labels=labels, shift_labels=ROWS.flatten())


def test_a_row_that_is_longer_than_the_models_buffer_of_token_types():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ChineseCLIPTextConfig(
        vocab_size=256, num_hidden_layers=1, max_position_embeddings=40, **sizes
    )
    models = pair(tiny.randomise(transformers.ChineseCLIPTextModel(config)))
    assert_close(*(model(**BATCH).last_hidden_state[REAL] for model in models))

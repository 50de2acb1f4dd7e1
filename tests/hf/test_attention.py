import pytest
import torch
import transformers
from transformers.models.vit import modeling_vit

import keyspan as ks
import keyspan.hf
from keyspan.hf.attention import attention_function
from tests.hf.models import POSITIONS, TOKENS, assert_close, eager, pair, switched
from tools.hf_sweep import checks, tiny


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gpt_oss", "bert", "t5"])
def test_output_attentions(name):
    model, reference = pair(name)
    inputs = tiny.inputs(model, checks.tokens(2, 12), attention_mask=checks.padded_mask("right"))
    ours, theirs = (m(**inputs, output_attentions=True) for m in (model, reference))
    kinds = [key for key in theirs if key.endswith("attentions") and theirs[key]]
    assert kinds
    for kind in kinds:
        for a, b in zip(ours[kind], theirs[kind], strict=True):
            assert_close(a[:, :, :6], b[:, :, :6])
    assert not any(key.endswith("attentions") for key in model(**inputs))


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "bert", "t5"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_as_eager(name, autocast):
    exact = checks.padded(eager(name), "left")
    models = [eager(name).to(torch.float32 if autocast else torch.bfloat16) for _ in range(2)]
    with torch.autocast("cpu", enabled=autocast):
        keyspan.hf.enable(models[0])
        ours, theirs = (checks.padded(model, "left") for model in models)
    for a, b, right in zip(ours, theirs, exact, strict=True):
        assert (a - right).norm() <= 2 * (b - right).norm()


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
@pytest.mark.parametrize("additive", [False, True])
def test_a_4d_mask_is_obeyed(name, additive):
    model, reference = pair(name)
    allowed = (torch.rand(1, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    added = torch.randn(1, 1, 12, 12) * additive
    added = added.masked_fill(~allowed, torch.finfo(torch.float32).min)
    extra = {} if name == "t5" else {"position_ids": POSITIONS}  # the mask has the last word
    ours = model(
        **tiny.inputs(model, TOKENS, attention_mask=added if additive else allowed), **extra
    )
    theirs = reference(**tiny.inputs(model, TOKENS, attention_mask=added), **extra)
    assert_close(ours.logits, theirs.logits)


def test_a_keyspan_mask_is_obeyed():
    model, reference = pair("llama")
    mask = ks.prefix_lm([4], 12)
    expected = reference(TOKENS, attention_mask=mask.to_additive()).logits
    assert_close(model(TOKENS, attention_mask=mask).logits, expected)


def test_nan_in_padding_stays_there():
    model, keep = switched("llama"), checks.padded_mask("left")
    embeddings = torch.randn(2, 12, 64)
    poisoned = embeddings.masked_fill(keep[..., None] == 0, torch.nan)
    clean, dirty = (model(inputs_embeds=x, attention_mask=keep)[0] for x in (embeddings, poisoned))
    assert torch.equal(clean[keep == 1], dirty[keep == 1])


def test_a_batch_of_only_padding_has_finite_gradients():
    model = switched("llama").train()
    model(TOKENS, attention_mask=torch.zeros_like(TOKENS)).logits.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_dropout_applies_only_in_training():
    model = keyspan.hf.enable(tiny.build("causal", "llama", attention_dropout=0.5))
    assert torch.equal(model(TOKENS).logits, model(TOKENS).logits)
    assert not torch.equal(model.train()(TOKENS).logits, model(TOKENS).logits)


def test_whisper_whose_encoder_passes_no_mask():
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in _WHISPER.items()}
    config = transformers.WhisperConfig(d_model=32, max_source_positions=10, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    inputs = {"input_features": torch.randn(1, 80, 20), "decoder_input_ids": TOKENS}
    theirs = model(**inputs, output_attentions=True)
    ours = keyspan.hf.enable(model)(**inputs, output_attentions=True)
    for key in ("last_hidden_state", "encoder_attentions", "cross_attentions"):
        assert_close(ours[key], theirs[key])


_WHISPER = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}


def test_an_image_among_the_tokens():
    model, reference = pair("gemma3")
    vision = model.config.vision_config
    for each in (model, reference):
        each.model.multi_modal_projector.avg_pool = torch.nn.AdaptiveAvgPool2d(2)
    row = TOKENS.clone()
    row[0, 3:7] = model.config.image_token_id
    inputs = {
        "input_ids": row,
        "pixel_values": torch.randn(1, 3, vision.image_size, vision.image_size),
        "token_type_ids": (row == model.config.image_token_id).long(),
    }
    assert_close(model(**inputs).logits, reference(**inputs).logits)
    inputs["position_ids"] = torch.tensor([[*range(8), *range(4)]])
    assert_close(model(**inputs).logits[:, 8:], reference(row[:, 8:]).logits)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "bert"])
def test_the_weights_that_are_returned_get_eagers_gradient(name):
    gradients = []
    for model in pair(name):
        output = model(TOKENS, output_attentions=True)
        output.attentions[0].retain_grad()
        output.logits.square().mean().backward()
        gradients.append([output.attentions[0].grad, model.get_input_embeddings().weight.grad])
    assert_close(*gradients)


def test_nan_in_padding_stays_there_when_weights_are_returned():
    model, keep = switched("llama"), checks.padded_mask("left")
    embeddings = torch.randn(2, 12, 64).masked_fill(keep[..., None] == 0, torch.nan)
    output = model(inputs_embeds=embeddings, attention_mask=keep, output_attentions=True)
    assert output.logits[keep == 1].isfinite().all()


def test_a_keyword_that_keyspan_does_not_know_is_refused():
    class Layer(torch.nn.Module):
        def forward(self, x, **others):
            return attention_function(self, x, x, x, None, temperature=2.0, **others)

    class Plain(torch.nn.Module):
        def forward(self, x, **others):
            return attention_function(self, x, x, x, None, **others)

    x = torch.randn(1, 2, 3, 4)
    with pytest.raises(ValueError, match="passes temperature to its attention"):
        Layer()(x)
    assert torch.equal(Plain()(x, modality="text")[0], Plain()(x)[0])


def test_a_keyword_that_only_eager_attention_reads_is_refused(monkeypatch):
    def eager_attention(module, query, key, value, attention_mask, dropout=0.0, **others):
        return others.get("gate")

    class Layer(modeling_vit.ViTAttention):
        pass

    monkeypatch.setattr(modeling_vit, "eager_attention_forward", eager_attention)
    x = torch.randn(1, 2, 3, 4)
    with pytest.raises(ValueError, match="passes gate to its attention"):
        attention_function(Layer(transformers.ViTConfig()), x, x, x, None, gate=x)

"""Heads other than the usual ones, and those that users write themselves."""

import copy

import pytest
import torch
import transformers
from torch import nn

import keyspan.hf
from tests.hf.models import MARKERS, NUMBERS, TOKENS, assert_close, eager, with_head
from tests.hf.test_packing import BATCH, KEEP, REAL, ROWS, assert_same_step, linear_rows, pair
from tools.hf_sweep import tiny


class Head(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.out = nn.Linear(config.hidden_size, 3)
        self.post_init()


class MeanOfAllSlots(Head):
    def forward(self, input_ids, attention_mask):
        return self.out(self.bert(input_ids, attention_mask).last_hidden_state.mean(1))


class MeanOfRealTokens(Head):
    def forward(self, input_ids, attention_mask):
        hidden, _ = self.bert(input_ids, attention_mask, None, None, return_dict=False)
        return {"logits": self.out((hidden * attention_mask[..., None]).sum(1))}


class Tagger(Head):
    def forward(self, input_ids, attention_mask, **others):
        """`others` are not passed on. They can ask for steps that the probe never sees."""
        hidden = self.bert(input_ids, attention_mask).last_hidden_state
        if others.get("second_batch"):
            self.bert(input_ids.flip(0), attention_mask.flip(0))
        if others.get("reorder"):
            return self.out(hidden.flip(0)).flip(0)
        return self.out(hidden)


class StrictTagger(Head):
    def forward(self, input_ids, attention_mask):
        return (self.out(self.bert(input_ids, attention_mask)[0]),)


def built(head):
    return tiny.randomise(head(eager("bert").config))


@pytest.mark.parametrize(("head", "reads_all"), [(MeanOfAllSlots, True), (MeanOfRealTokens, False)])
def test_a_custom_head_gets_the_slots_that_it_reads(head, reads_all):
    model, reference = pair(built(head))
    with linear_rows(model) as counts:
        assert_close(model(**BATCH), reference(**BATCH))
    assert max(counts) == (KEEP.numel() if reads_all else KEEP.sum() + 2)  # the pooler reads two


@pytest.mark.parametrize("step", ["none", "second_batch", "reorder"])
def test_a_custom_heads_linear_layer_may_get_anything(step):
    assert_close(*(model(**BATCH, **{step: True})[REAL] for model in pair(built(Tagger))))


def test_a_custom_head_may_change_shared_tokens_in_place():
    class Steered(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, steering=0):
            hidden = self.model(input_ids, attention_mask, use_cache=False).last_hidden_state
            hidden += steering
            return self.lm_head(hidden)

    steered = eager("llama")
    steered.__class__ = Steered
    models, steering = pair(steered), torch.randn(5, 1, 64)
    with torch.inference_mode():
        assert_close(*(model(**BATCH, steering=steering)[REAL] for model in models))
        with linear_rows(models[0]) as counts:
            models[0](**BATCH)
    assert len(set(counts)) == 1


def test_a_custom_head_that_cannot_be_tried_is_refused():
    class WithFeatures(Head):
        def forward(self, input_ids, attention_mask, features):
            return self.out(self.bert(input_ids, attention_mask).pooler_output + features)

    model, inputs = built(WithFeatures), BATCH | {"features": torch.randn(5, 64)}
    expected = model(**inputs)
    with pytest.raises(ValueError, match=r"enable\(model.base_model, pack=True\)"):
        keyspan.hf.enable(model, pack=True)
    keyspan.hf.enable(model.base_model, pack=True)
    assert_close(model(**inputs)[:3], expected[:3])


def test_a_head_that_is_replaced_after_enable():
    class Slot(nn.Module):
        index = -1

        def forward(self, hidden):
            return hidden[:, self.index, :2]

    model, reference = pair(with_head("xlm-roberta", "SequenceClassification"))
    model.classifier = reference.classifier = Slot()
    assert_close(model(**BATCH).logits, reference(**BATCH).logits)
    Slot.index = 0
    with linear_rows(keyspan.hf.enable(model, pack=True)) as counts:
        assert_close(model(**BATCH).logits, reference(**BATCH).logits)
    assert max(counts) < KEEP.numel()


def test_a_head_whose_weights_start_at_zero():
    trained = with_head("bert", "QuestionAnswering")
    model = copy.deepcopy(trained)
    for weight in model.qa_outputs.parameters():
        nn.init.zeros_(weight)
    keyspan.hf.enable(model, pack=True).load_state_dict(trained.state_dict())
    assert_close(model(**BATCH).start_logits, keyspan.hf.enable(trained)(**BATCH).start_logits)


@pytest.mark.parametrize("head", [Tagger, StrictTagger])
def test_positions_restart_under_a_head_that_does_not_pass_them_on(head):
    model = built(head)
    alone = [model(x, torch.ones_like(x))[0].view(-1, 3) for x in TOKENS.split([5, 7], 1)]
    assert_close(keyspan.hf.enable(model)(TOKENS, NUMBERS)[0].view(-1, 3), torch.cat(alone))


def test_a_head_for_both_tokens_and_rows():
    models = pair(built(transformers.BertForPreTraining))
    labels = ROWS.masked_fill(ROWS % 2 == 0, -100)
    assert_same_step(models, **BATCH, labels=labels, next_sentence_label=ROWS[:, 0] % 2)
    for marker, value in MARKERS.items():
        with pytest.raises(ValueError, match="one result for a whole row"):
            models[1](TOKENS, **{marker: value})
    assert models[1].bert(TOKENS, NUMBERS).pooler_output is None


def test_a_language_model_whose_subclass_pools():
    class Scorer(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **others):
            return super().forward(input_ids, **others).logits[:, -1, 0]

    model = eager("llama")
    model.__class__ = Scorer
    with pytest.raises(ValueError, match="one result for a whole row"):
        keyspan.hf.enable(model)(TOKENS, attention_mask=NUMBERS)


def test_a_model_that_pools_without_a_pooler():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    model = keyspan.hf.enable(transformers.CLIPTextModel(config).eval())
    assert model(TOKENS, NUMBERS, return_dict=False)[1] is None
    with pytest.raises(ValueError, match="no pooler that could run apart"):
        keyspan.hf.enable(model, pack=True)

import copy

import numpy as np
import pytest
import torch
import transformers

import keyspan as ks
import keyspan.hf
from keyspan.hf.markers import read_documents
from tests.hf.models import (
    MARKERS,
    NUMBERS,
    POSITIONS,
    TOKENS,
    apart,
    assert_close,
    eager,
    pair,
    switched,
)
from tools.hf_sweep import checks, tiny


def ids(length, batch=1, first=0, **markers):
    names = {"mask": "attention_mask", "positions": "position_ids", "cu": "cu_seq_lens_q"}
    given = {names.get(name, name): torch.tensor(value) for name, value in markers.items()}
    documents = read_documents(given, (batch, length), first)
    return documents and documents.ids.tolist()


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        ({"positions": [[0, 1, 0, 0, 1]]}, [[1, 1, 2, 3, 3]]),
        ({"positions": [[5, 6, 2, 3, 4]], "first": 2}, [[1, 1, 2, 2, 2]]),
        ({"positions": [[0, 1, 2, 3, 4]], "first": 2}, None),
        ({"positions": [[5, 6, 2, 3, 4]], "cu": [0, 2, 5]}, [[1, 1, 2, 2, 2]]),
        ({"positions": [[0, 0, 0, 0, 0]]}, None),
        ({"positions": [[7, 0, 0, 0, 0]], "mask": [[0, 1, 1, 1, 1]]}, None),
        ({"positions": [[0, 1, 2, 2, 3]]}, None),
        ({"positions": [[[0, 4, 5, 2, 3]]] * 3}, None),
        ({"positions": [[0, 1, 7, 8, 20]]}, None),
        ({"positions": [[0, 0, 1, 0, 2]], "mask": [[0, 1, 1, 0, 1]]}, None),
        ({"positions": [[0, 1, 9, 0, 1]], "mask": [[1, 1, 0, 1, 1]]}, [[1, 1, 0, 2, 2]]),
        ({"mask": [[3, 3, 1, 1, 0]]}, [[1, 1, 2, 2, 0]]),
        ({"mask": [[1.0, 0.0, 1.0, 2.0, 2.0]]}, [[1, 0, 1, 2, 2]]),
        ({"mask": [[1, 1, 1, 2, 2]], "positions": [[0, 0, 1, 2, 3]]}, [[1, 2, 2, 3, 3]]),
        ({"cu": [0, 2, 2, 5]}, [[1, 1, 2, 2, 2]]),
        ({"cu": [0, 1, 3], "mask": [[0, 1, 1, 1, 0]]}, [[0, 1, 2, 2, 0]]),
        ({"cu": [0, 5, 7, 10], "batch": 2}, [[1] * 5, [1, 1, 2, 2, 2]]),
        ({"positions": [[[0, 1, 1, 1, 3]], [[0, 1, 1, 2, 3]], [[0, 1, 2, 1, 3]]]}, None),
        ({"positions": [[[0, 1, 2, 0, 1]]] * 3}, [[1, 1, 1, 2, 2]]),
        ({"positions": [[[0, 1, 2, 0, 1]]] + [[[0, 1, 1, 2, 3]]] * 3}, [[1, 1, 1, 2, 2]]),
    ],
)
def test_where_documents_start(markers, expected):
    assert ids(5, **markers) == expected


@pytest.mark.parametrize(
    ("markers", "message"),
    [
        ({"mask": [[1, 2, 1, 2, 2]]}, "in separate places"),
        ({"mask": [[1, 1, 2, 2, 1]]}, "in separate places"),
        ({"positions": [[5, 6, 2, 3, 4]]}, "fall to 2 at slot 2 of row 0"),
        ({"positions": [[0, 1, 2, 0, 1]], "first": 2}, "position_ids_start=2"),
        ({"positions": [[0, 1, 2, 0, 1]], "first": 2, "cu": [0, 3, 5]}, "position_ids_start=2"),
        ({"cu": [0, 2, 4]}, "cu_seq_lens_q ends at 4"),
        ({"seq_idx": [[0, 1]]}, "seq_idx is"),
    ],
)
def test_markers_that_could_be_misread(markers, message):
    with pytest.raises(ValueError, match=message):
        ids(5, **markers)


@pytest.mark.parametrize("name", ["gpt2", "llama4_text", "gemma2", "modernbert", "bert"])
def test_random_rows_equal_their_documents_alone(name):
    model, reference = pair(name)
    random = np.random.default_rng(0)
    for _ in range(3):
        numbers = np.sort(random.integers(1, 5, (2, 20)))
        numbers[0, : random.integers(5)] = numbers[1, 20 - random.integers(5) :] = 0
        numbers, rows = torch.from_numpy(numbers), checks.tokens(2, 20)
        logits = model(rows, attention_mask=numbers).logits
        for row, own, ours in zip(rows, numbers, logits, strict=True):
            lengths = own[own > 0].unique(return_counts=True)[1].tolist()
            assert_close(ours[own > 0], apart(reference, row[own > 0][None], lengths)[0])


@pytest.mark.parametrize("marker", MARKERS)
def test_one_document_changes_no_bit_of_another(marker):
    model, changed = switched("gpt2"), TOKENS.clone()
    changed[0, :5] += 1
    a, b = (model(row, **{marker: MARKERS[marker]}).logits for row in (TOKENS, changed))
    assert torch.equal(a[:, 5:], b[:, 5:])
    assert_close(a, apart(eager("gpt2")))


def test_default_positions_are_restarted_and_others_kept():
    model, reference = pair("gpt2")
    slots = torch.arange(12)[None]
    assert_close(model(TOKENS, attention_mask=NUMBERS, position_ids=slots).logits, apart(reference))
    logits = model(TOKENS, attention_mask=NUMBERS, position_ids=slots + 3).logits
    assert_close(logits[:, 5:], reference(TOKENS[:, 5:], position_ids=slots[:, 5:] + 3).logits)


@pytest.mark.parametrize("marker", MARKERS)
def test_a_subclass_that_passes_its_arguments_on(marker):
    class Named(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, **others):
            return super().forward(input_ids, **others)

    class Unnamed(transformers.GPT2LMHeadModel):
        def forward(self, *arguments, **others):
            return super().forward(*arguments, **others)

    for subclass in (Named, Unnamed):
        model = eager("gpt2")
        model.__class__ = subclass
        logits = keyspan.hf.enable(model)(TOKENS, **{marker: MARKERS[marker]}).logits
        assert_close(logits, apart(eager("gpt2")))


def test_positions_on_several_axes_are_not_made_up():
    with pytest.raises(ValueError, match="no position_ids that place its images"):
        switched("llama")(TOKENS, attention_mask=NUMBERS, image_grid_thw=torch.tensor([[1, 2, 2]]))


def test_positional_arguments_and_embeddings():
    model, reference = pair("llama")
    assert_close(model(TOKENS, NUMBERS, None).logits, apart(reference))
    embeddings = model.get_input_embeddings()(TOKENS)
    assert_close(model(inputs_embeds=embeddings, position_ids=POSITIONS).logits, apart(reference))


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_a_gap_in_the_positions_is_no_boundary(name):
    model, reference = pair(name)
    inputs = {"input_ids": TOKENS, "position_ids": 2 * torch.arange(12)[None], "use_cache": False}
    expected = reference(**inputs, attention_mask=torch.ones_like(TOKENS)).logits
    assert_close(model(**inputs).logits, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["persimmon", "t5"])
def test_checkpointed_layers_recompute_with_their_own_documents(name, reentrant):
    settings = {"dropout_rate": 0.0} if name == "t5" else {}
    kind = "seq2seq" if name == "t5" else "causal"
    model, reference = (tiny.build(kind, name, **settings).train() for _ in range(2))
    keyspan.hf.enable(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    numbers = [NUMBERS, 3 - NUMBERS.flip(1)]
    ours = [model(**tiny.inputs(model, TOKENS, attention_mask=n)).logits for n in numbers]
    theirs = [apart(reference), apart(reference, lengths=(7, 5))]
    checks.assert_same(
        name,
        checks.with_gradients(model, torch.cat(ours)),
        checks.with_gradients(reference, torch.cat(theirs)),
    )


def test_an_encoder_decoder_pairs_documents_by_number():
    model, reference = pair("t5")
    targets = checks.tokens(1, 7)
    numbers = torch.tensor([[2, 2, 2, 1, 1, 1, 1]])
    logits = model(TOKENS, NUMBERS, targets, numbers).logits
    assert_close(logits[:, :3], reference(TOKENS[:, 5:], decoder_input_ids=targets[:, :3]).logits)
    assert_close(logits[:, 3:], reference(TOKENS[:, :5], decoder_input_ids=targets[:, 3:]).logits)


@pytest.mark.parametrize(
    "inputs",
    [
        {"attention_mask": NUMBERS, "decoder_input_ids": TOKENS},
        {"decoder_attention_mask": NUMBERS, "decoder_input_ids": TOKENS},
        {"attention_mask": NUMBERS, "decoder_attention_mask": NUMBERS, "labels": TOKENS},
        {"cu_seq_lens_q": MARKERS["cu_seq_lens_q"], "decoder_input_ids": TOKENS},
        {"position_ids": POSITIONS, "decoder_input_ids": TOKENS},
    ],
)
def test_an_encoder_decoder_that_cannot_pair_them_refuses(inputs):
    with pytest.raises(ValueError, match="does not pair its documents"):
        switched("t5")(TOKENS, **inputs)


@pytest.mark.parametrize("name", ["t5", "t5gemma"])  # the second shifts before its encoder runs
def test_labels_are_not_shifted_across_documents_when_a_wrapper_calls_forward(name):
    model = keyspan.hf.enable(tiny.build("seq2seq", name))
    inputs = {"attention_mask": NUMBERS, "decoder_attention_mask": NUMBERS, "labels": TOKENS}
    with pytest.raises(ValueError, match="labels would be shifted"):
        model.forward(TOKENS, **inputs)
    inputs["decoder_input_ids"] = TOKENS
    assert_close(model.forward(TOKENS, **inputs).logits, model(TOKENS, **inputs).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("marker", MARKERS)
def test_a_convolution_refuses_packing_even_while_its_weights_are_zero(marker, dtype):
    model = eager("lfm2").to(dtype)
    model.model.layers[1].conv.conv.weight.data.zero_()
    with pytest.raises(ValueError, match="a convolution"):
        keyspan.hf.enable(model)(TOKENS, **{marker: MARKERS[marker]})


@pytest.mark.parametrize("limit", ["floor_scale", "expert_capacity"])
def test_layers_that_count_along_the_row_refuse_long_packed_rows(limit):
    model = keyspan.hf.enable(tiny.build("causal", "llama4_text", **{limit: 20}))
    assert_close(model(TOKENS, position_ids=POSITIONS).logits, apart(model))
    with pytest.raises(ValueError, match=limit):
        model(TOKENS.repeat(1, 2), position_ids=POSITIONS.repeat(1, 2))


def test_a_model_that_packs_for_the_model_inside_it():
    class Packer(transformers.PreTrainedModel):
        def __init__(self, inner):
            super().__init__(inner.config)
            self.inner = inner

        def forward(self, input_ids):
            positions = torch.arange(input_ids.shape[1]).repeat(1, len(input_ids))
            return self.inner(input_ids.view(1, -1), position_ids=positions)

    packer = keyspan.hf.enable(Packer(eager("llama")))
    assert_close(packer(TOKENS.view(2, 6)).logits, apart(eager("llama"), lengths=(6, 6)))


@pytest.mark.parametrize("flash_arguments", [False, True])
def test_trainer_with_a_flattening_collator(flash_arguments, tmp_path):
    data = [{"input_ids": row.tolist()} for row in checks.tokens(1, 24)[0].split([5, 9, 3, 7])]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=flash_arguments)
    model, reference = pair("llama")
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, per_device_train_batch_size=4, optim="sgd", learning_rate=1.0,
        max_grad_norm=0, use_cpu=True, save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    transformers.Trainer(model, arguments, collator, data).train()
    for sample in data:
        row = torch.tensor([sample["input_ids"]])
        reference(row, labels=row, num_items_in_batch=20).loss.backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours, theirs - theirs.grad)


@pytest.mark.parametrize(
    ("name", "positions"),
    [
        ("bert", [0] * 6),
        ("gpt2", [3] * 6),
        ("llama", [0, 1, 2, 2, 3, 4]),
        ("llama", [4, 9] + [9] * 4),
    ],
)
def test_positions_that_mark_nothing_give_eagers_output(name, positions):
    model, reference = pair(name)
    inputs = {"input_ids": TOKENS[:, :6], "position_ids": torch.tensor([positions])}
    expected = reference(**inputs, attention_mask=torch.ones(1, 6)).logits
    assert_close(model(**inputs).logits, expected)


def test_a_fall_is_taken_under_the_callers_own_mask():
    model, reference = pair("llama")
    inputs = {"input_ids": TOKENS[:, :6], "position_ids": torch.tensor([[0, 1, 2, 3, 2, 3]])}
    with pytest.raises(ValueError, match="4-D tensor"):
        model(**inputs)
    expected = reference(**inputs, attention_mask=torch.ones(1, 6)).logits
    assert_close(model(**inputs, attention_mask=ks.causal(6)).logits, expected)


@pytest.mark.parametrize("flash_arguments", [False, True])
def test_a_collator_must_start_at_the_models_first_position(flash_arguments):
    reference = tiny.build("masked", "xlm-roberta")
    model = keyspan.hf.enable(copy.deepcopy(reference))
    samples = [{"input_ids": row.tolist()} for row in TOKENS[0].split([5, 7])]

    def logits(start):
        collator = transformers.DataCollatorWithFlattening(
            position_ids_start=start, return_flash_attn_kwargs=flash_arguments
        )
        return model(**collator(samples)).logits

    with pytest.raises(ValueError, match="position_ids_start=2"):
        logits(0)
    assert_close(logits(2), apart(reference))


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize("name", ["bert", "distilbert", "llama"])
def test_a_head_that_pools_refuses_documents(name, marker):
    config = tiny.build("causal" if name == "llama" else "masked", name).config
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    with pytest.raises(ValueError, match="pack=True"):
        keyspan.hf.enable(model)(TOKENS, **{marker: MARKERS[marker]})


def test_no_result_stands_for_a_row_of_documents():
    model = keyspan.hf.enable(transformers.AutoModel.from_config(eager("bert").config).eval())
    assert model(TOKENS).pooler_output is not None
    assert model(TOKENS, NUMBERS).pooler_output is None
    assert model(TOKENS, NUMBERS, return_dict=False)[1] is None
    answerer = transformers.AutoModelForQuestionAnswering.from_config(eager("bert").config)
    assert keyspan.hf.enable(answerer)(TOKENS, NUMBERS).start_logits.shape == (1, 12)
    with pytest.raises(ValueError, match="one result for a whole row"):
        answerer(TOKENS, NUMBERS, start_positions=TOKENS[:, 0], end_positions=TOKENS[:, 0])


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize("name", ["gpt2", "opt", "bert"])
def test_the_loss_is_that_of_the_documents_alone(name, marker):
    model, reference = pair(name)
    documents = TOKENS.split([5, 7], 1)
    counts = [5, 7] if name == "bert" else [4, 6]
    losses = [n * reference(x, labels=x).loss for n, x in zip(counts, documents, strict=True)]
    labels, expected = TOKENS.clone(), sum(losses) / sum(counts)
    for call in (model, model.forward):
        assert_close(call(TOKENS, labels=labels, **{marker: MARKERS[marker]}).loss, expected)
    assert torch.equal(labels, TOKENS)
    if name != "bert":
        shifted = torch.nn.functional.pad(TOKENS[:, 1:], (0, 1), value=-100)
        output = model(TOKENS, labels=labels, shift_labels=shifted, **{marker: MARKERS[marker]})
        assert_close(output.loss, expected)

"""Real weights, from the Hugging Face Hub."""

import copy

import pytest
import torch
import transformers

import keyspan.hf
from tools.hf_sweep import checks, tiny

pytestmark = pytest.mark.downloads

MODELS = {
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": transformers.AutoModel,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
}
TEXTS = [
    "The capital of France is",
    "A mask says which keys each query may see, and",
    "Hello there",
]


@pytest.fixture(scope="module", params=MODELS)
def loaded(request):
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    reference = MODELS[request.param].from_pretrained(request.param, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return keyspan.hf.enable(copy.deepcopy(reference)), reference, tokenizer


def run(model, rows, **others):
    return model(**tiny.inputs(model, rows, **others))[0]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded(loaded, side):
    *models, tokenizer = loaded
    batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    keep = batch.attention_mask
    outputs = [run(model, batch.input_ids, attention_mask=keep)[keep == 1] for model in models]
    checks.assert_same(side, *map(checks.with_gradients, models, outputs))


def test_packed(loaded):
    model, reference, tokenizer = loaded
    documents = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
    if model.config.is_encoder_decoder:
        marker = {"attention_mask": torch.cat([0 * d + 1 + n for n, d in enumerate(documents)], 1)}
    else:
        marker = {"position_ids": torch.cat([torch.arange(d.shape[1]) for d in documents])[None]}
    ours = run(model, torch.cat(documents, 1), **marker)
    theirs = torch.cat([run(reference, document) for document in documents], 1)
    checks.assert_same("packed", *map(checks.with_gradients, (model, reference), (ours, theirs)))


def test_generated_tokens(loaded):
    *models, tokenizer = loaded
    if not models[0].can_generate():
        pytest.skip("an encoder")
    batch = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    for options in ({}, {"num_beams": 2}, {"cache_implementation": "static"}):
        ours, theirs = (m.generate(**batch, max_new_tokens=5, **options) for m in models)
        assert torch.equal(ours, theirs)


@torch.no_grad()
def test_bfloat16(loaded):
    _, reference, tokenizer = loaded
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")

    def real(model):
        keep = batch.attention_mask
        return run(model, batch.input_ids, attention_mask=keep)[keep == 1].float()

    half = copy.deepcopy(reference).bfloat16()
    exact, theirs, ours = real(reference), real(half), real(keyspan.hf.enable(half))
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
    assert half._keyspan.findings.documents_fault is None

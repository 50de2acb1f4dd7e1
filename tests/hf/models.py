"""Tiny random models, and the rows that the tests give them."""

import copy
import functools
from inspect import signature

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import LlamaModel

import keyspan.hf
from tools.hf_sweep import tiny
from tools.hf_sweep.checks import tokens

_KINDS = {"t5": "seq2seq", "bart": "seq2seq"}
_KINDS |= dict.fromkeys(["albert", "bert", "distilbert", "modernbert", "xlm-roberta"], "masked")

# The keyword for a cache, which transformers has renamed.
CACHE = "cache" if "cache" in signature(LlamaModel.forward).parameters else "past_key_values"

TOKENS = tokens(1, 12)
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6]])
NUMBERS = torch.tensor([[1] * 5 + [2] * 7])
MARKERS = {
    "position_ids": POSITIONS,
    "attention_mask": NUMBERS,
    "cu_seq_lens_q": torch.tensor([0, 5, 12], dtype=torch.int32),
    "seq_idx": NUMBERS - 1,
}


@functools.cache
def _built(name):
    with torch.random.fork_rng():
        return tiny.build(_KINDS.get(name, "causal"), name)


def skip_before(version, reason):
    """A mark for a case that older transformers cannot run, with or without keyspan."""
    return pytest.mark.skipif(Version(transformers.__version__) < Version(version), reason=reason)


def skip_static_chunks(name, options):
    is_old = Version(transformers.__version__) < Version("5.27")
    if is_old and name == "llama4_text" and options.get("cache_implementation") == "static":
        pytest.skip("this transformers cannot build a chunked mask for a static cache")


def eager(name):
    return copy.deepcopy(_built(name))


def with_head(name, head):
    """The tiny model with another head, such as "TokenClassification", or "" for none."""
    config = copy.deepcopy(_built(name).config)
    config.pad_token_id = config.pad_token_id or 0
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    return tiny.randomise(auto.from_config(config, attn_implementation="eager"))


def switched(name):
    return keyspan.hf.enable(eager(name))


def pair(name):
    return switched(name), eager(name)


def apart(model, row=TOKENS, lengths=(5, 7)):
    """The logits of a row's documents, each run alone."""
    documents = row.split(list(lengths), 1)
    return torch.cat([model(**tiny.inputs(model, document)).logits for document in documents], 1)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)

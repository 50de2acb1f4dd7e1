"""Pretrained transformers models, against their own `sdpa` attention."""

import copy
import functools
import operator

import torch
import transformers

import keyspan.hf
from benchmarks.race import race, report

SMOL, GPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
MINI, T5 = "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"
CLASSES = {MINI: transformers.AutoModel, T5: transformers.AutoModelForSeq2SeqLM}


@functools.cache
def load(name):
    """Two models on the same weights, so that where those lie in memory favours neither."""
    auto = CLASSES.get(name, transformers.AutoModelForCausalLM)
    peer = auto.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    ours = copy.deepcopy(peer, {id(weight): weight for weight in peer.parameters()})
    return {"keyspan": keyspan.hf.enable(ours), "sdpa": peer}


def compare(label, name, run, rounds):
    """Race `run(model)`, and report it if both models give the same."""
    results = {}

    def runner(key):
        return lambda: results.update({key: run(load(name)[key])})

    times = race({key: runner(key) for key in load(name)}, rounds)
    ours, theirs = results["keyspan"], results["sdpa"]
    tolerance = 1e-3 * theirs.abs().max().item() if theirs.is_floating_point() else 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    report(f"{name.split('/')[1].removesuffix('-Instruct')} {label}", times)


def tokens(*shape):
    return torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))


def packed(length, document=256):
    """Without `use_cache=False`, `sdpa` would let the documents read each other."""
    positions = torch.arange(length)[None] % document
    return {"input_ids": tokens(1, length), "position_ids": positions, "use_cache": False}


def ragged(batch, length, side):
    lengths = torch.linspace(length, length // 8, batch)
    keep = (torch.arange(length) < lengths[:, None]).long()
    return {
        "input_ids": tokens(batch, length),
        "attention_mask": keep.flip(1) if side == "left" else keep,
    }


@torch.no_grad()
def packed_forward():
    batch = packed(4096)
    compare("4,096 packed, hidden states", SMOL, lambda m: m.model(**batch)[0], rounds=2)
    compare("4,096 packed, logits", SMOL, lambda m: m(**batch).logits[0, ::64].clone(), rounds=2)


def fine_tuning_step():
    batch = packed(2048)
    labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)

    def step(model):
        model.zero_grad()
        model.train()(**batch, labels=labels).loss.backward()
        return model.eval().model.layers[0].self_attn.q_proj.weight.grad

    compare("2,048 packed, forward + backward", SMOL, step, rounds=2)


@torch.no_grad()
def ragged_embedding():
    for size in ((32, 64), (32, 256)):
        batch = ragged(*size, "right")
        compare(f"embeds {size}, ragged", MINI, lambda m, batch=batch: m(**batch)[0], rounds=5)


def generation():
    cases = [(SMOL, 1, 32), (SMOL, 4, 256), (GPT, 1, 32), (GPT, 4, 256), (T5, 4, 256)]
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    for name, batch, length in cases:
        prompt = ragged(batch, length, "right" if name == T5 else "left")
        run = operator.methodcaller("generate", **prompt, **options)
        compare(f"generates 32 after {(batch, length)}", name, run, rounds=3)


def main():
    transformers.logging.disable_progress_bar()
    packed_forward()
    fine_tuning_step()
    ragged_embedding()
    generation()

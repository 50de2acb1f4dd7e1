"""A decoder-only model trains on documents that are packed end to end, and that stay apart.

A document is a word and its mirror image, such as `fade=edaf.`. The model learns on packed rows
only, and then completes left-padded prompts through a cache.
"""

import argparse
import random

import torch
from torch import nn
from tqdm import trange

import keyspan as ks

PAD, END = 0, 1
ALPHABET = "_.=abcdefgh"
LONGEST = 6


def make_word():
    return "".join(random.choices(ALPHABET[3:], k=random.randint(2, LONGEST)))


def encode(texts):
    return torch.tensor([[ALPHABET.index(letter) for letter in text] for text in texts])


def packed_row(length):
    """As many whole documents as fit, and then padding."""
    row = ""
    while len(row) + 2 * len(word := make_word()) + 2 <= length:
        row += f"{word}={word[::-1]}."
    return row.ljust(length, "_")


class Model(nn.Module):
    def __init__(self, dim=64, heads=4):
        super().__init__()
        # Rotary positions are relative, so a document may start anywhere in a row.
        options = {"kv_heads": 2, "rotary": ks.nn.Rotary(100), "norm_first": True}
        layers = [
            ks.nn.DecoderLayer(dim, heads, 2 * dim, cross_attention=False, **options)
            for _ in range(2)
        ]
        self.letters = nn.Embedding(len(ALPHABET), dim)
        self.decoder = ks.nn.Decoder(layers, nn.LayerNorm(dim))
        self.head = nn.Linear(dim, len(ALPHABET))

    def forward(self, tokens, mask, cache=None):
        return self.head(self.decoder(self.letters(tokens), mask=mask, cache=cache))


def document_mask(tokens):
    ids = ks.convert.ids_from_eos(tokens, END)
    return ks.documents(ids.masked_fill(tokens == PAD, -1), pad=-1)


def train(model, steps, batch=4, length=128):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, steps, pct_start=0.1)
    for _ in (bar := trange(steps, desc="training")):
        tokens = encode(packed_row(length) for _ in range(batch))
        logits = model(tokens, document_mask(tokens))[:, :-1]
        inside = tokens[:, :-1] > END  # a document's end predicts nothing of the next one
        loss = nn.functional.cross_entropy(logits[inside], tokens[:, 1:][inside])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def packing_error(model):
    """How far the logits of a packed row are from those of its documents, each run alone."""
    row = packed_row(128)
    tokens, documents = encode([row]), [f"{text}." for text in row.split(".")[:-1]]
    alone = torch.cat([model(encode([text]), None) for text in documents], 1)
    return (model(tokens, document_mask(tokens))[:, : alone.shape[1]] - alone).abs().max().item()


@torch.no_grad()
def complete(model, words):
    tokens, cache = encode(f"{word}=".rjust(LONGEST + 1, "_") for word in words), ks.nn.KVCache()
    for _ in range(LONGEST + 1):
        new = tokens[:, cache.length :]
        logits = model(new, ks.padding(tokens != PAD, q_len=new.shape[1]), cache)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(2)], 1)
    texts = ["".join(ALPHABET[token] for token in row[LONGEST + 1 :]) for row in tokens.tolist()]
    return [text.partition(".")[0] for text in texts]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="training steps")
    options = parser.parse_args(arguments)
    random.seed(0)
    torch.manual_seed(0)
    model = Model()
    train(model, options.steps)
    print(f"packed against alone: {packing_error(model.eval()):.1e} apart at most")
    words = [make_word() for _ in range(500)]
    answers = complete(model, words)
    right = sum(answer == word[::-1] for word, answer in zip(words, answers, strict=True))
    print(f"mirrored: {right / len(words):.1%} exact on {len(words)} random words")
    print(*(f"{word}={answer}." for word, answer in zip(words[:5], answers[:5], strict=True)))


if __name__ == "__main__":
    main()

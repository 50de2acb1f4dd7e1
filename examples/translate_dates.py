"""An encoder-decoder learns to turn dates in words into ISO form, from ragged batches.

Run it with `--no-causal` to see why a decoder needs its mask: it learns to copy the next
character from its input, so the training loss collapses and decoding fails. It needs
Matplotlib, to save a heat map of the attention from the answer to the question.
"""

import argparse
import calendar
import datetime
import random
import string

import torch
from torch import nn
from tqdm import trange

import keyspan as ks

PAD, START, END = 0, 1, 2
ALPHABET = "_^$" + string.ascii_lowercase + string.digits + " ,-:T"
FORMS = [
    "{month} {day}, {year}",
    "{day} {month:.3} {year}",
    "{weekday}, {month} {day} {year}",
    "{weekday:.3} {day} {month} {year}",
    "in {year}, on day {day} of {month}",
]
LONGEST = len("2000-01-01T00:00$")


def make_pairs():
    """Each day of 80 years once, so that no held-out date is ever trained on."""
    days = [datetime.date(1950, 1, 1) + datetime.timedelta(n) for n in range(80 * 365)]
    random.shuffle(days)
    return [make_pair(day) for day in days]


def make_pair(day):
    """Half of the dates have a time, so that the targets are ragged too."""
    names = {"month": calendar.month_name[day.month], "weekday": calendar.day_name[day.weekday()]}
    words = random.choice(FORMS).format(day=day.day, year=day.year, **names).lower()
    if random.random() < 0.5:
        return words, day.isoformat()
    hour, minute = random.randrange(24), random.randrange(60)
    return f"{words} at {hour}:{minute:02}", f"{day.isoformat()}T{hour:02}:{minute:02}"


def encode(texts):
    rows = [torch.tensor([ALPHABET.index(letter) for letter in text]) for text in texts]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)


def decode(tokens):
    return ["".join(ALPHABET[token] for token in row).partition("$")[0] for row in tokens.tolist()]


class Translator(nn.Module):
    def __init__(self, causal, dim=64, heads=4):
        super().__init__()
        self.letters, self.places = nn.Embedding(len(ALPHABET), dim), nn.Embedding(LONGEST, dim)
        options = {"norm_first": True, "rotary": ks.nn.Rotary(100)}
        self.encoder = ks.nn.Encoder(
            [ks.nn.EncoderLayer(dim, heads, 2 * dim, **options) for _ in range(2)],
            nn.LayerNorm(dim),
        )
        self.decoder = ks.nn.Decoder(
            [ks.nn.DecoderLayer(dim, heads, 2 * dim, causal=causal, **options)], nn.LayerNorm(dim)
        )
        self.head = nn.Linear(dim, len(ALPHABET))

    def read(self, source):
        return self.encoder(self.letters(source), mask=ks.padding(source != PAD, rows=True))

    def write(self, target, source, memory, cache=None):
        """The logits after each token. The decoder adds the causal mask itself."""
        start, length = cache.length if cache else 0, target.shape[1]
        x = self.letters(target) + self.places.weight[start : start + length]
        mask = None if cache else ks.padding(target != PAD, rows=True)
        memory_mask = ks.padding(source != PAD, q_len=length)
        return self.head(self.decoder(x, memory, mask=mask, memory_mask=memory_mask, cache=cache))


def train(model, pairs, steps, batch=32):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, steps, pct_start=0.1)
    for _ in (bar := trange(steps, desc="training")):
        sources, targets = zip(*random.sample(pairs, batch), strict=True)
        source, target = encode(sources), encode(f"^{text}$" for text in targets)
        logits = model.write(target[:, :-1], source, model.read(source))
        loss = nn.functional.cross_entropy(logits.mT, target[:, 1:], ignore_index=PAD)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
    return loss.item()


@torch.no_grad()
def greedy(model, source):
    memory, cache = model.read(source), ks.nn.KVCache()
    tokens = torch.full((len(source), 1), START)
    for _ in range(LONGEST):
        logits = model.write(tokens[:, -1:], source, memory, cache)
        tokens = torch.cat([tokens, logits.argmax(2)], 1)
    return decode(tokens[:, 1:])


@torch.no_grad()
def beam_search(model, source, width=4):
    """Each sentence starts as one beam. A beam that has ended repeats END at no cost."""
    memory, cache, count = model.read(source), ks.nn.KVCache(), len(source)
    tokens, scores = torch.full((count, 1), START), torch.zeros(count, 1)
    for _ in range(LONGEST):
        odds = model.write(tokens[:, -1:], source, memory, cache)[:, 0].log_softmax(1)
        odds[tokens[:, -1] == END] = torch.eye(len(ALPHABET))[END].log()
        first = torch.arange(count)[:, None] * scores.shape[1]
        scores, best = (scores[..., None] + odds.view(*scores.shape, -1)).flatten(1).topk(width)
        parents = (first + best // len(ALPHABET)).flatten()
        cache.reorder(parents)
        source, memory = source[parents], memory[parents]
        tokens = torch.cat([tokens[parents], best.view(-1, 1) % len(ALPHABET)], 1)
    return decode(tokens[::width, 1:])


@torch.no_grad()
def save_heat_map(model, source, answer, path):
    """Draw which letters of `source` each head reads, as the decoder writes `answer`."""
    tokens = encode([source])
    with ks.nn.record_weights(model) as weights:
        model.write(encode([f"^{answer}"]), tokens, model.read(tokens))
    cross = weights["decoder.layers.0.multihead_attn"]
    figure = ks.plot.attention_weights(
        cross, None, labels=list(source), query_labels=list(f"{answer}$")
    )
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="training steps")
    parser.add_argument("--causal", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--heat-map", default="attention.png", help="the picture to write")
    options = parser.parse_args(arguments)
    random.seed(0)
    torch.manual_seed(0)
    pairs, model = make_pairs(), Translator(options.causal)
    sources, targets = zip(*pairs[:500], strict=True)
    print(f"training loss: {train(model, pairs[500:], options.steps):.4f}")
    for name, search in [("greedy", greedy), ("beams", beam_search)]:
        answers = search(model.eval(), encode(sources))
        right = sum(answer == target for answer, target in zip(answers, targets, strict=True))
        print(f"{name}: {right / len(targets):.1%} exact on {len(targets)} held-out dates")
    for source, answer in zip(sources[:5], answers[:5], strict=True):
        print(f"{source:>44} -> {answer}")
    save_heat_map(model, sources[0], targets[0], options.heat_map)
    print(f"heat map: {options.heat_map}")


if __name__ == "__main__":
    main()

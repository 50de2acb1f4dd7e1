"""What the demo trains: a byte-level decoder, on paragraphs, with a choice of attention."""

import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from keyspan.functional.attention import attention
from keyspan.mask.builders import causal, documents
from keyspan.mask.convert import ids_from_lengths

LAYERS, HEADS, DIM, BATCH = 2, 2, 64, 8
SHORTEST, LONGEST = 400, 2048  # bytes in a paragraph

# Causal attention within each paragraph of a batch. All four tensors are (1, heads, tokens, dim).
AttentionFn = Callable[[Tensor, Tensor, Tensor], Tensor]
# Makes that function from the lengths of the batch's paragraphs.
AttentionFactory = Callable[[list[int]], AttentionFn]


def keyspan_attention(lengths: list[int]) -> AttentionFn:
    mask = documents(ids_from_lengths(lengths)) & causal(sum(lengths))
    return lambda q, k, v: attention(q, k, v, mask)


def sdpa_per_paragraph(lengths: list[int]) -> AttentionFn:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = zip(q.split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2), strict=True)
        outs = [F.scaled_dot_product_attention(*part, is_causal=True) for part in parts]
        return torch.cat(outs, 2)

    return attend


def sdpa_padded(lengths: list[int]) -> AttentionFn:
    """Pad on the right, which lies in every real token's future and so needs no mask."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]

    def padded(x: Tensor) -> Tensor:
        tokens = x[0].transpose(0, 1)  # (tokens, heads, dim)
        rows = pad_sequence(list(tokens.split(lengths)), batch_first=True)
        return rows.transpose(1, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = F.scaled_dot_product_attention(padded(q), padded(k), padded(v), is_causal=True)
        tokens = out.transpose(1, 2)[real]
        return tokens.transpose(0, 1)[None]

    return attend


# The first does the least work, and the second keeps many threads busy. A mask is far slower.
SDPA = {"on each paragraph alone": sdpa_per_paragraph, "on a padded batch": sdpa_padded}


def paragraphs() -> list[bytes]:
    """Return the paragraphs of Python's own documentation that have a suitable length."""
    from pydoc_data.topics import topics

    found = {part.encode() for topic in topics.values() for part in topic.split("\n\n")}
    return sorted(part for part in found if SHORTEST <= len(part) <= LONGEST)


class TextBatch(NamedTuple):
    """Paragraphs end to end, so that neither side spends time on padding."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor
    lengths: list[int]


def batches(texts: list[bytes], count: int) -> Iterator[TextBatch]:
    draws = random.Random(0)
    for _ in range(count):
        chosen = draws.sample(texts, BATCH)
        lengths = [len(text) - 1 for text in chosen]
        tokens = torch.tensor([byte for text in chosen for byte in text[:-1]])
        targets = torch.tensor([byte for text in chosen for byte in text[1:]])
        positions = torch.cat([torch.arange(length) for length in lengths])
        yield TextBatch(tokens, targets, positions, lengths)


class ByteLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 3 * DIM))
        self.out = nn.Linear(DIM, DIM)
        self.feed = nn.Sequential(
            nn.LayerNorm(DIM), nn.Linear(DIM, 2 * DIM), nn.ReLU(), nn.Linear(2 * DIM, DIM)
        )

    def forward(self, x: Tensor, attend: AttentionFn) -> Tensor:
        qkv = self.qkv(x).view(*x.shape[:2], 3, HEADS, -1)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = attend(q, k, v).transpose(1, 2)
        x = x + self.out(attended.reshape(x.shape))
        return x + self.feed(x)


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, DIM)
        self.positions = nn.Embedding(LONGEST, DIM)
        nn.init.normal_(self.positions.weight, std=0.1)
        self.layers = nn.ModuleList(ByteLayer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 256))

    def forward(self, batch: TextBatch, attend: AttentionFn) -> Tensor:
        """Return the loss."""
        logits = self.logits(batch.tokens[None], batch.positions, attend)
        return F.cross_entropy(logits[0], batch.targets)

    def logits(self, tokens: Tensor, positions: Tensor, attend: AttentionFn) -> Tensor:
        """Score the next byte after each of `(batch, length)` `tokens`."""
        x = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            x = layer(x, attend)
        return self.head(x)


def new_model() -> ByteModel:
    """Return a model whose weights are the same every time."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return ByteModel()


class Trainer:
    """A decoder that starts from fixed weights, and the seconds that each of its steps took."""

    def __init__(self, make_attention: AttentionFactory, texts: list[bytes]) -> None:
        self._model = new_model()
        self._make_attention = make_attention
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 5e-3)
        self.step_times: list[float] = []
        self.attention_times: list[float] = []
        for batch in batches(texts, 1):  # compiling and other first costs are not timed
            self._model(batch, make_attention(batch.lengths)).backward()

    def step(self, batch: TextBatch) -> float:
        start = time.perf_counter()
        attend = self._make_attention(batch.lengths)
        self.attention_times.append(time.perf_counter() - start)
        self._optimizer.zero_grad()
        loss = self._model(batch, self._timed(attend))
        loss.backward()
        self._optimizer.step()
        self.step_times.append(time.perf_counter() - start)
        return loss.item()

    def _timed(self, attend: AttentionFn) -> AttentionFn:
        """Wrap `attend` so that its forward and backward passes add to this step's time."""

        def start(*_: object) -> None:
            self.attention_times[-1] -= time.perf_counter()

        def stop(*_: object) -> None:
            self.attention_times[-1] += time.perf_counter()

        def timed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            start()
            out = attend(q, k, v)
            stop()
            out.register_hook(start)
            torch.autograd.graph.register_multi_grad_hook((q, k, v), stop)
            return out

        return timed


def attention_seconds(make_attention: AttentionFactory, texts: list[bytes]) -> float:
    """Train for two steps, and return the seconds spent in attention."""
    trainer = Trainer(make_attention, texts)
    for batch in batches(texts, 2):
        trainer.step(batch)
    return sum(trainer.attention_times)

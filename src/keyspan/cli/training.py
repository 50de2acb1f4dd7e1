"""The demo's decoder, its text and its training step."""

import random
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from keyspan.cli.ways import Attend, Way

LAYERS, HEADS, DIM, BATCH = 2, 2, 64, 8
SHORTEST, LONGEST = 400, 2048  # bytes in a paragraph


def paragraphs() -> list[bytes]:
    from pydoc_data.topics import topics

    found = {part.encode() for topic in topics.values() for part in topic.split("\n\n")}
    return sorted(part for part in found if SHORTEST <= len(part) <= LONGEST)


class Batch(NamedTuple):
    """Paragraphs end to end, so that neither side spends time on padding."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor
    lengths: list[int]


def batches(texts: list[bytes], count: int) -> Iterator[Batch]:
    draws = random.Random(0)
    for _ in range(count):
        chosen = draws.sample(texts, BATCH)
        lengths = [len(text) - 1 for text in chosen]
        tokens = torch.tensor([byte for text in chosen for byte in text[:-1]])
        targets = torch.tensor([byte for text in chosen for byte in text[1:]])
        yield Batch(tokens, targets, torch.cat([torch.arange(n) for n in lengths]), lengths)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 3 * DIM))
        self.out = nn.Linear(DIM, DIM)
        self.feed = nn.Sequential(
            nn.LayerNorm(DIM), nn.Linear(DIM, 2 * DIM), nn.ReLU(), nn.Linear(2 * DIM, DIM)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        parts = self.qkv(x).view(1, len(x), 3, HEADS, -1).unbind(2)
        mixed = attend(*(part.transpose(1, 2) for part in parts))
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.feed(x)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, DIM), nn.Embedding(LONGEST, DIM)
        nn.init.normal_(self.positions.weight, std=0.1)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 256))

    def forward(self, batch: Batch, attend: Attend) -> Tensor:
        x = self.tokens(batch.tokens) + self.positions(batch.positions)
        for block in self.blocks:
            x = block(x, attend)
        return F.cross_entropy(self.head(x), batch.targets)


class Trainer:
    """A decoder that starts from fixed weights, and the seconds that each of its steps took."""

    def __init__(self, way: Way, texts: list[bytes]) -> None:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self._model = Decoder()
        self._way, self._optimizer = way, torch.optim.AdamW(self._model.parameters(), 5e-3)
        self.step_times: list[float] = []
        self.attention_times: list[float] = []
        for batch in batches(texts, 1):  # compiling and other first costs are not timed
            self._model(batch, way(batch.lengths)).backward()

    def step(self, batch: Batch) -> float:
        start = time.perf_counter()
        attend = self._way(batch.lengths)
        self.attention_times.append(time.perf_counter() - start)
        self._optimizer.zero_grad()
        loss = self._model(batch, self._timed(attend))
        loss.backward()
        self._optimizer.step()
        self.step_times.append(time.perf_counter() - start)
        return loss.item()

    def _timed(self, attend: Attend) -> Attend:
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


def trial(way: Way, texts: list[bytes]) -> float:
    """The seconds that `way` spends on attention in a few steps."""
    trainer = Trainer(way, texts)
    for batch in batches(texts, 2):
        trainer.step(batch)
    return sum(trainer.attention_times)

import re

import pytest
import torch

from keyspan.cli import demo, training


def test_the_demo_draws_the_masks_and_both_sides_learn_alike(keyspan, monkeypatch):
    monkeypatch.setattr(demo, "STEPS", 10)
    code, out, _ = keyspan("demo")
    assert code == 0
    lengths = "".join(re.findall(r"[■·]  (\d)", out))
    assert lengths == "423" * 5 + "12345" + "111222323423423"
    losses = torch.tensor(
        [[float(a), float(b)] for a, b in re.findall(r"^ +\d+ +(\S+) +(\S+) +■", out, re.M)]
    )
    torch.testing.assert_close(losses[:, 0], losses[:, 1], atol=2e-4, rtol=0)
    assert losses[-1, 0] < losses[0, 0] - 1
    assert len(re.findall(r"\d ms +[\d.]+ ms +[\d.]+×", out)) == 2
    assert "Those 12 slots become 6 tokens" in out
    (slots, padded), (tokens, packed) = re.findall(r"(\d+) (?:slots|tokens) +loss (\S+)", out)
    assert int(tokens) < int(slots) - 6 * 256  # at least the six repeats of a prompt are gone
    assert float(packed) == pytest.approx(float(padded), abs=2e-4)


@pytest.mark.parametrize("way", training.SDPA.values())
def test_each_way_computes_the_same(way):
    qkv = torch.randn(3, 1, 2, 9, 8)
    torch.testing.assert_close(way([4, 2, 3])(*qkv), training.keyspan_attention([4, 2, 3])(*qkv))


def test_the_clock_counts_attention_forward_and_backward_and_nothing_else(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(training.time, "perf_counter", lambda: now[0])

    def takes(x, forward, backward):
        now[0] += forward
        x = x.clone()
        x.register_hook(lambda _: now.__setitem__(0, now[0] + backward))
        return x.clone()

    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: takes(x, 1000, 1000))
    texts = [b"some text"] * training.BATCH
    trainer = training.Trainer(lambda _: lambda q, k, v: takes(q, 1, 10) + k + v, texts)
    trainer.step(next(training.batches(texts, 1)))
    assert trainer.attention_times == [11 * training.LAYERS]
    assert trainer.step_times == [2011 * training.LAYERS]

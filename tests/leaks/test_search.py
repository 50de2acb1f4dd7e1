import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import keyspan as ks
from keyspan.leaks import check_leaks

X = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
CAUSAL = ks.causal(6)


def branch(x, leaky):
    return F.pad(x, (0, 0, -1, 1) if leaky else (0, 0, 1, -1))


class ZeroInitialised(nn.Module):
    """A branch behind both a zero gate and a zero projection."""

    def __init__(self, leaky):
        super().__init__()
        self.leaky, self.gate, self.out = leaky, nn.Parameter(torch.zeros(())), nn.Linear(4, 4)
        nn.init.zeros_(self.out.weight)

    def forward(self, x):
        return x + self.gate * self.out(branch(x, self.leaky))


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("leaky", [True, False])
def test_a_branch_behind_zero_weights_is_checked(leaky, named):
    models = [ZeroInitialised(leaky)]
    report = check_leaks(models[0] if named else lambda x: models[0](x), X, CAUSAL)
    assert len(report.leaks) == 10 * leaky
    assert ["still zero, such as gate" in note for note in report.notes] == [True] * leaky
    assert not models[0].gate.any()
    assert not models[0].out.weight.any()


def test_a_frozen_zero_stays_zero():
    assert check_leaks(ZeroInitialised(True).requires_grad_(False), X, CAUSAL).ok


KEEPS = {
    "torch": lambda self: torch.rand(()) < 0.3,
    "python": lambda self: random.random() < 0.3,
    "numpy": lambda self: np.random.rand() < 0.3,
    "own generator": lambda self: torch.rand((), generator=self.generator) < 0.3,
    "each sequence": lambda self: torch.empty(2, 1, 1).bernoulli_(0.3),
    "by dropout": lambda self: F.dropout(torch.ones(2, 1, 1), 0.7),
}


class StochasticDepth(nn.Module):
    def __init__(self, keep, leaky):
        super().__init__()
        self.keep, self.leaky, self.generator = keep, leaky, torch.Generator().manual_seed(0)

    def forward(self, x):
        x = x + F.dropout(x, 0.1)
        return x + self.keep(self) * branch(x, self.leaky)


@pytest.mark.parametrize("keep", KEEPS.values(), ids=KEEPS)
def test_a_branch_that_stochastic_depth_skips_is_checked(keep):
    for seed in range(4):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        before = torch.get_rng_state()
        assert check_leaks(StochasticDepth(keep, True), X, CAUSAL).patterns == ["one step ahead"]
        assert torch.equal(torch.get_rng_state(), before)
    assert check_leaks(StochasticDepth(keep, False), X, CAUSAL).ok


def test_dropout_alone_costs_no_more_passes():
    def fn(x):
        return ks.attention(*[F.dropout(x, 0.1)[:, None]] * 3, CAUSAL, dropout=0.1)[:, 0]

    assert check_leaks(fn, X, CAUSAL).passes == check_leaks(torch.sin, X, CAUSAL).passes


NOISES = [
    torch.randn_like,
    lambda x: torch.rand(x.shape),
    lambda x: torch.empty_like(x).bernoulli_(0.5),
    lambda x: torch.empty(len(x), 1).uniform_(),
]


@pytest.mark.parametrize("leaky", [True, False])
@pytest.mark.parametrize("noise", NOISES)
def test_noise_that_an_expert_draws_by_hand_is_no_leak(noise, leaky):
    def fn(x):
        tokens = (x + branch(x, leaky)).flatten(0, 1)
        out = tokens.clone()
        for chosen in tokens[:, 0] > 0, tokens[:, 0] <= 0:
            out[chosen] += noise(tokens[chosen])
        return out.view_as(x)

    report = check_leaks(fn, X, CAUSAL)
    assert report.patterns == ["one step ahead"] * leaky

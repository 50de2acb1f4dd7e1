import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

import keyspan as ks
from keyspan.leaks import check_leaks


class Stateful(nn.Module):
    """Sound, and it changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls, self.history = nn.Linear(4, 4), 0, []
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("previous", torch.zeros(4))

    def forward(self, x):
        noise = torch.rand(()) + random.random() + np.random.rand()
        out = self.linear(x) + self.total + self.previous + self.calls + len(self.history) + noise
        self.total += x.sum((0, 1))
        self.previous, self.calls = x.mean((0, 1)), self.calls + 1
        self.history.append(x.zero_())
        self.register_buffer("late", x)
        return out


def holding(model):
    holder = {"model": model}
    return lambda x: holder["model"](x)


def random_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: lambda x: model.forward(x),
        lambda model: functools.partial(model.forward),
        holding,
    ],
)
def test_a_check_leaves_no_trace(wrap):
    model, x = Stateful(), torch.randn(2, 5, 4, requires_grad=True)
    model.linear.weight.grad = torch.ones(4, 4)
    total, before, values = model.total, random_state(), x.detach().clone()
    assert check_leaks(wrap(model), x, ks.causal(5)).ok
    assert random_state() == before
    assert torch.equal(x, values)
    assert (x.grad, model.linear.bias.grad, model.linear.weight.grad.sum()) == (None, None, 16)
    assert model.total is total
    assert {name: b.abs().sum() for name, b in model.named_buffers()} == {"total": 0, "previous": 0}
    assert (model.calls, model.history, model.training) == (0, [], True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap", [lambda m: m, torch.jit.script, functools.partial(torch.compile, backend="eager")]
)
def test_batch_statistics_stay_and_a_pending_backward_still_runs(wrap):
    norm, x = nn.BatchNorm1d(5), torch.randn(3, 5, 4)
    model = wrap(norm)
    loss = model(x).square().sum()
    before = [buffer.clone() for buffer in model.buffers()]
    assert check_leaks(model, x, ks.causal(5)).patterns == ["another sequence"]
    assert all(map(torch.equal, model.buffers(), before))
    loss.backward()


def test_an_interrupted_check_leaves_no_trace():
    model, x = Stateful(), torch.randn(2, 5, 4)
    before = random_state()

    def fn(x):
        model(x)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check_leaks(fn, x, ks.causal(5))
    assert (model.calls, model.total.sum(), random_state()) == (0, 0, before)
    model(x)
    assert model.calls == 1


def test_a_check_runs_under_inference_mode():
    with torch.inference_mode():
        report = check_leaks(nn.BatchNorm1d(5), torch.randn(3, 5, 4), ks.causal(5))
    assert (len(report.across), report.notes) == (6, [])

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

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


WRITES = {
    "in place": lambda self, mean: self.code.add_(mean),
    "through data": lambda self, mean: self.code.data[1:].lerp_(mean[1:], 0.5),
    "as out": lambda self, mean: torch.add(self.code, mean, out=self.code.data),
    "new data": lambda self, mean: setattr(self.code, "data", mean),
    "new parameter": lambda self, mean: setattr(self, "code", nn.Parameter(mean)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("shift", [0, -1])
def test_weights_that_a_pass_writes_to_are_put_back(write, shift):
    class Codebook(nn.Module):
        def __init__(self):
            super().__init__()
            self.code = nn.Parameter(torch.arange(4.0))

        def forward(self, x):
            out = x.roll(shift, 1) + self.code
            write(self, x.mean((0, 1)))
            return out

    model = Codebook()
    code = model.code
    assert check_leaks(model, torch.randn(2, 5, 4), ks.causal(5)).ok == (shift == 0)
    assert model.code is code
    assert code.tolist() == [0, 1, 2, 3]


def test_an_embedding_is_not_renormalised():
    model = nn.Embedding(9, 4, max_norm=0.1)
    before = model.weight.clone()
    assert check_leaks(model, torch.arange(8).view(2, 4), ks.causal(4)).ok
    assert torch.equal(model.weight, before)


def test_own_generators_and_nested_containers_are_restored():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.generators = torch.Generator(), np.random.default_rng(0), random.Random(0)
            self.state = {"totals": [torch.zeros(())], "log": []}
            self.state["itself"] = self.state

        def forward(self, x):
            first, second, third = self.generators
            self.state["log"].append(x)
            noise = torch.rand((), generator=first) + second.random() + third.random()
            return x + self.state["totals"][0].add_(noise)

    model, x = Noisy(), torch.randn(2, 5, 4)
    assert check_leaks(model, x, ks.causal(5)).ok
    assert not model.state["log"]
    assert torch.equal(model(x), Noisy()(x))


def test_a_compiled_model_is_not_compiled_again_for_each_pass():
    counter = CompileCounter()
    layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3))
    model = torch.compile(layers, backend=counter, fullgraph=True)
    assert check_leaks(model, torch.randn(2, 12, 4), ks.causal(12)).ok
    assert counter.frame_count == 1

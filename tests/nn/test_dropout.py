import pytest
import torch

from keyspan.nn.dropout import Dropout
from tests.nn.models import KEEP, MEMORY_KEEP, decoder, masks, tokens


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.99])
def test_each_element_is_dropped_at_the_rate_on_its_own(rate):
    x = torch.ones(1001, 999, requires_grad=True)
    out = Dropout(rate)(x)
    dropped = (out == 0).flatten()
    neighbours = dropped[:-1:2] & dropped[1::2]  # from one random int64
    for events, chance in [(dropped[::2], rate), (dropped[1::2], rate), (neighbours, rate**2)]:
        spread = (chance * (1 - chance) / len(events)) ** 0.5
        assert abs(events.double().mean() - chance) < 4 * spread
    assert out.unique().tolist() == [0, pytest.approx(1 / (1 - rate))]
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_extremes(dtype):
    x = torch.ones(5, dtype=dtype)
    assert torch.equal(Dropout(0.0)(x), x)
    assert torch.equal(Dropout(0.5).eval()(x), x)
    assert Dropout(1 - 1e-12)(x).dtype == dtype
    assert not any(Dropout(rate)(x).any() for rate in (1.0, 1 - 1e-12))


def test_a_model_drops_by_the_seed_and_only_in_training():
    model, x, memory = decoder(dropout=0.3), tokens(KEEP), tokens(MEMORY_KEEP)

    def run(seed):
        torch.manual_seed(seed)
        return model(x, memory, **masks())

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    assert not torch.equal(run(1), run(2))  # the attention weights are dropped too
    model.eval()
    assert torch.equal(run(1), run(2))

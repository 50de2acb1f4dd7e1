"""Modules and a state dict that keyspan 0.1.0 saved, with an input and the output that it gave."""

from pathlib import Path

import pytest
import torch
from torch import nn

import keyspan as ks
from keyspan.nn import Decoder, DecoderLayer, Encoder, EncoderLayer, MultiheadAttention, Rotary
from tests.nn.models import close, in_steps

DATA = Path(__file__).parents[1] / "data"


def from_state(state):
    options = {"kv_heads": 1, "rotary": Rotary(100), "activation": "gelu"}
    modules = nn.ModuleDict()
    modules["encoder"] = Encoder([EncoderLayer(4, 2, 4, norm_first=True)], nn.LayerNorm(4))
    modules["decoder"] = Decoder([DecoderLayer(4, 2, 4, **options)])
    modules["attention"] = MultiheadAttention(4, 2, memory_dim=3)
    modules.load_state_dict(state)
    return modules


@pytest.mark.parametrize("whole", [True, False])
def test_what_the_first_release_saved_loads_and_runs(whole):
    saved = torch.load(DATA / "state_0.1.0.pt")
    if whole:
        modules = torch.load(DATA / "modules_0.1.0.pt", weights_only=False)
    else:
        modules = from_state(saved["state"])
    x, mask = saved["x"], ks.valid_lengths([3, 2], 3, rows=True)
    with ks.nn.record_weights(modules) as weights:
        memory = modules["encoder"](x, mask=mask)
        y = modules["decoder"](x, memory, mask=mask, memory_mask=mask)
        close(modules["attention"](y, x[..., :3]), saved["out"])
    assert len(weights) == 4
    close(in_steps(modules["decoder"], x, [1, 2], memory, mask, mask), y)

import pytest
import torch
from torch import nn

from keyspan.leaks import check_leaks
from tests.leaks.zoo import BATCH, DIM, LEAKY, LENGTH, SOUND

FORMS = ["float32", "bfloat16", "ids", "autocast"]


def check(case, form, seed=0):
    torch.manual_seed(seed)
    model, inputs = case.build(), torch.randn(BATCH, LENGTH, DIM)
    if form == "ids":
        model, inputs = (
            nn.Sequential(nn.Embedding(50, DIM), model),
            torch.randint(50, inputs.shape[:2]),
        )
    elif form != "autocast":
        model, inputs = model.to(getattr(torch, form)), inputs.to(getattr(torch, form))
    with torch.autocast("cpu", enabled=form == "autocast"):
        return check_leaks(model, inputs, case.mask, depth=case.depth)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LEAKY)
def test_a_leaky_model_is_caught_and_named(name, form):
    case = LEAKY[name]
    report = check(case, form)
    assert not report.ok
    assert report.patterns == (case.patterns or report.patterns)
    assert "float64" not in str(report)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name, form):
    report = check(SOUND[name], form)
    assert report.ok, str(report)
    assert report.notes == []

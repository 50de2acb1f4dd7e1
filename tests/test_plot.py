import math

import pytest
import torch
from matplotlib import pyplot

import keyspan as ks
from keyspan.mask.pictures.grid import HIDDEN, LEAK
from keyspan.plot import attention_weights
from tests.mask.pictures.conftest import _close_figures  # noqa: F401
from tests.mask.pictures.pixels import colour_at

ZERO, TOP, NAN = (68, 1, 84), (253, 231, 36), (255, 0, 255)
WEIGHTS = torch.tensor([[1, 0, 0], [0, 1, 1e-9], [math.nan, 1e-9, 1]])


@pytest.mark.parametrize(
    ("weights", "mask"),
    [
        (WEIGHTS, ks.causal(3)),
        (WEIGHTS.tolist(), ks.causal(3).to_dense()[0, 0].numpy()),
        (WEIGHTS[None].bfloat16(), ks.causal(3).to_dense()[0]),
        (WEIGHTS[None, None].double().requires_grad_(), ks.causal(3)),
    ],
)
def test_hidden_small_leaked_and_nan_cells_all_differ(weights, mask):
    ax = attention_weights(weights, mask).axes[0]
    assert [[colour_at(ax, query, key) for key in range(3)] for query in range(3)] == [
        [TOP, HIDDEN, HIDDEN],
        [ZERO, TOP, LEAK],
        [NAN, ZERO, TOP],
    ]


def test_a_mask_broadcasts_over_the_panels():
    mask = ks.valid_lengths([1, 2], 2)
    axes = attention_weights(ks.masked_softmax(torch.zeros(2, 3, 2, 2), mask), mask).axes[:6]
    assert [colour_at(ax, 0, 1) == HIDDEN for ax in axes] == [True] * 3 + [False] * 3


def test_one_large_or_leaked_weight_survives_scaling_down():
    weights = torch.zeros(768, 768)
    weights[601, 100], weights[100, 601] = 1, 1e-6
    ax = attention_weights(weights, ks.causal(768)).axes[0]
    assert [colour_at(ax, *cell) for cell in [(601, 100), (100, 601), (500, 9)]] == [
        TOP,
        LEAK,
        ZERO,
    ]


@pytest.mark.parametrize(
    ("scale", "shares"),
    [
        ("linear", [1, 1e-2, 1e-4, 0]),
        ("log", [1, 0.5, 0, 0]),
        (0.02, [1, 0.5, 0.005, 0]),
        (torch.tensor(0.02).double(), [1, 0.5, 0.005, 0]),
    ],
)
def test_the_scale_maps_weights_to_colours(scale, shares):
    weights = torch.tensor([[1, 1e-2, 1e-4, 0, 0]])
    ax = attention_weights(weights, ks.valid_lengths([4], 1, 5), scale=scale).axes[0]
    for key, share in enumerate(shares):
        expected = pyplot.colormaps["viridis"](float(share), bytes=True)[:3]
        assert colour_at(ax, 0, key) == pytest.approx(tuple(map(int, expected)), abs=2)
    assert colour_at(ax, 0, 4) == HIDDEN


@pytest.mark.parametrize("scale", ["sqrt", 0, -1, math.nan, None, True, [1]])
def test_a_wrong_scale_is_refused(scale):
    with pytest.raises((TypeError, ValueError), match="scale is"):
        attention_weights(torch.eye(2), None, scale=scale)


def test_a_leak_that_only_float64_holds_is_drawn():
    weights = torch.tensor([[1, 1e-60], [0, 1]], dtype=torch.float64)
    assert colour_at(attention_weights(weights, ks.causal(2)).axes[0], 0, 1) == LEAK


def test_without_a_mask_nothing_is_hidden():
    assert colour_at(attention_weights(torch.eye(2), None, ax=pyplot.gca()).axes[0], 0, 1) == ZERO


@pytest.mark.parametrize(
    ("weights", "mask", "error", "message"),
    [
        (torch.ones(3), None, ValueError, r"weights has shape \(3,\)"),
        (torch.eye(3).bool(), None, TypeError, r"mask\.plot"),
        (torch.eye(3), ks.causal(4), ValueError, "mask is"),
        (torch.eye(3), torch.eye(3), TypeError, "mask is torch.float32"),
    ],
)
def test_bad_input_is_refused(weights, mask, error, message):
    with pytest.raises(error, match=message):
        attention_weights(weights, mask)

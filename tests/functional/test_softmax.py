import math
import random

import numpy as np
import pytest
import torch

import keyspan as ks
from tests.support import TOLERANCE, random_mask, results, same_bits

DTYPES = list(TOLERANCE)


def uniform_over(lengths, keys=5):
    lengths = torch.tensor(lengths)[..., None]
    return (torch.arange(keys) < lengths) / lengths.clamp(min=1)


PADDING = [[4] * 5, [2] * 5, [3] * 5]
DECODER = [[1, 2, 3, 4, 5]] * 3
BOTH = [[1, 2, 3, 4, 4], [1, 2, 2, 2, 2], [1, 2, 3, 3, 3]]


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"lengths": [4, 2, 3]}, PADDING),
        ({"mask": ks.causal(5)}, DECODER),
        ({"mask": ks.causal(5), "lengths": [4, 2, 3]}, BOTH),
        ({"mask": ks.causal(5).to_dense()[0], "lengths": np.array([4.0, 2, 3])}, BOTH),
        ({"lengths": BOTH}, BOTH),
    ],
)
def test_the_three_sentences(options, lengths):
    want = uniform_over(lengths)
    assert torch.equal(ks.masked_softmax(torch.zeros(3, 5, 5), **options), want)
    assert torch.equal(
        ks.masked_softmax(torch.zeros(15, 5), lengths=np.ravel(lengths)), want.view(15, 5)
    )
    filled = ks.masked_fill(torch.ones(3, 5, 5), value=-1e6, **options)
    assert torch.equal(filled, torch.where(want > 0, 1, -1e6))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(25))
def test_random_calls(seed, dtype):
    rng = random.Random(seed)
    shape = (2, 3, rng.choice([1, 7, 40]), rng.choice([1, 9, 16, 64, 131, 300]))
    mask = random_mask(rng, *shape)
    allowed = (
        mask.to_dense()
        if isinstance(mask, ks.Mask)
        else torch.tensor(True)
        if mask is None
        else mask
    )
    scores = (3 * torch.randn(shape)).to(dtype).masked_fill(~allowed, math.nan)
    scores = rng.choice([scores, scores.mT.contiguous().mT])
    d_out = torch.randn(shape).to(dtype).masked_fill(~allowed, math.nan)

    def dense(scores):
        weights = torch.where(allowed, scores, -1e300).softmax(-1)
        return torch.where(allowed, weights, 0)

    got = results(ks.masked_softmax, {"scores": scores}, d_out, mask=mask)
    want = results(dense, {"scores": scores.double()}, d_out)
    for name, value in got.items():
        assert value.dtype == dtype
        assert not (value * ~allowed).any()
        torch.testing.assert_close(value.double(), want[name], rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_known_faults(dtype):
    scores = torch.tensor([[1.0, 2, 3], [-6e4, -6e4, 0], [math.nan, 1, 2]], dtype=dtype)
    got = results(ks.masked_softmax, {"scores": scores}, lengths=[0, 2, 2])
    assert got["out"][:2].tolist() == [[0, 0, 0], [0.5, 0.5, 0]]
    assert got["out"][2, :2].isnan().all()
    assert got["out"][2, 2] == got["scores"][2, 2] == 0
    assert not got["scores"][0].any()


def test_scores_below_the_textbooks_fill():
    assert ks.masked_softmax(torch.tensor([[-2e6, -2e6, 0]]), lengths=[2]).tolist() == [
        [0.5, 0.5, 0]
    ]


def test_a_fill_too_large_for_float16_is_rounded():
    scores = torch.ones(1, 2, dtype=torch.float16)
    assert ks.masked_fill(scores, value=-1e9, lengths=[1]).tolist() == [[1, -math.inf]]
    assert scores.tolist() == [[1, 1]]


def test_integers_are_filled_too():
    assert ks.masked_fill(torch.tensor([[7, 8]]), value=-1, lengths=[1]).tolist() == [[7, -1]]


def test_float64_passes_gradcheck():
    scores = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: ks.masked_softmax(x, lengths=[0, 3]), scores)


def test_compiles_whole():
    def step(scores, lengths):
        return ks.masked_softmax(scores, ks.causal(5), lengths=lengths)

    compiled, scores = (
        torch.compile(step, fullgraph=True, backend="aot_eager"),
        torch.randn(3, 5, 5),
    )
    got, want = (
        results(f, {"scores": scores}, lengths=torch.tensor([4, 0, 3])) for f in (compiled, step)
    )
    assert all(same_bits(got[name], want[name]) for name in want)


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((5,), {}, ValueError, "scores is"),
        ((3, 5), {"lengths": [1, 2]}, ValueError, r"lengths of shape \(3,\)"),
        ((3, 4, 5), {"lengths": [1] * 12}, ValueError, r"\(3,\) or \(3, 4\)"),
        ((2, 5), {"lengths": [1, 6]}, ValueError, "lengths holds 6"),
        ((2, 5), {"lengths": [1, 1.5]}, ValueError, "lengths holds 1.5"),
        ((2, 5), {"lengths": [True, False]}, TypeError, "lengths is torch.bool"),
        ((2, 5), {"mask": torch.ones(2, 5)}, TypeError, "ks.padding"),
        ((2, 2, 5), {"mask": torch.ones(2, 5).bool()}, ValueError, "batch or the queries"),
        (
            (2, 5, 5),
            {"mask": ks.Mask.from_dense(torch.ones(1, 2, 5, 5).bool())},
            ValueError,
            "mask is",
        ),
    ],
)
def test_refusals(shape, options, error, message):
    with pytest.raises(error, match=message):
        ks.masked_softmax(torch.zeros(shape), **options)


def test_flags_are_filled_too():
    filled = ks.masked_fill(torch.tensor([[True, True]]), value=False, lengths=[1])
    assert filled.tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        (torch.float32, None, TypeError),
        (torch.int8, 300, ValueError),
        (torch.uint8, -1, ValueError),
    ],
)
def test_a_fill_that_the_scores_cannot_hold_is_refused(dtype, value, error):
    with pytest.raises(error, match=r"^value "):
        ks.masked_fill(torch.ones(1, 2, dtype=dtype), value=value, lengths=[1])


@pytest.mark.parametrize("lengths", [torch.tensor([2, 3]), torch.tensor([2.0, 3.0]), [2, 3], 2])
def test_valid_lengths_in_place_of_the_mask_are_pointed_to_their_keyword(lengths):
    with pytest.raises(TypeError, match="lengths="):
        ks.masked_softmax(torch.zeros(2, 2, 4), lengths)
    with pytest.raises(TypeError, match="lengths="):
        ks.masked_fill(torch.zeros(2, 2, 4), lengths, value=0)

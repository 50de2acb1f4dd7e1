"""Operators and indexing agree with the same on bool tensors."""

import random

import numpy as np
import pytest
import torch

import keyspan as ks
from keyspan.mask import spans
from keyspan.mask.core import spans_of
from keyspan.mask.spans import sources, store
from tests.masks import SIZES, assert_is, composed


@pytest.fixture(params=["whole", "in pieces"])
def rng(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(store, "CHUNK_SPANS", 7)
        monkeypatch.setattr(sources, "CHUNK_SPANS", 7)
        monkeypatch.setattr(sources, "_CHUNK_CELLS", 200)
    torch.manual_seed(0)
    return random.Random(request.param)


def draw(rng, depth=3):
    return composed(rng, rng.choice([0, 1, 3, 3]), *rng.choices([*SIZES, 20, 45], k=2), depth)


def test_random_expressions(rng):
    for _ in range(300):
        assert_is(*draw(rng))


def _index(rng, size, vector, rising):
    if vector:
        picks = rng.choices(range(-size, size), k=rng.randrange(9)) if size else []
        flags = torch.rand(size) < 0.5
        return rng.choice([flags, sorted({i % size for i in picks}) if rising else picks])
    if size and rng.random() < 0.2:
        return rng.randrange(-size, size)
    ends = [rng.choice([None, rng.randint(-size - 2, size + 2)]) for _ in range(2)]
    return rng.choice([slice(None), slice(*ends, rng.choice([None, 1, 2, 5, 10**30]))])


def test_random_indices(rng):
    for _ in range(400):
        (mask, cells), vector = draw(rng, rng.randrange(2)), rng.randrange(6)
        key = [_index(rng, size, axis == vector, axis == 3) for axis, size in enumerate(mask.shape)]
        for axis, item in enumerate(key):
            if axis >= 2 or mask.shape[axis] > 1 or mask.shape[axis] == 0:
                places = np.arange(mask.shape[axis])[
                    item.numpy() if torch.is_tensor(item) else item
                ]
                cells = cells.index_select(axis, torch.tensor(places.tolist(), dtype=int).view(-1))
        assert_is(mask[tuple(key)], cells)


def test_spans_round_trip(rng):
    for _ in range(60):
        mask, _ = draw(rng, 1)
        assert ks.Mask.from_spans(*mask.to_spans(), mask.shape[3]).equal(mask)


def test_rows_that_share_their_spans(rng):
    """Scattered padding and ids keep each distinct row once, and act like any other mask."""
    keep, ids = torch.rand(3, 90) < 0.5, torch.randint(3, (1, 90))
    masks = [ks.padding(keep), ks.padding(keep.flip(1), rows=True), ks.documents(ids)]
    assert all(isinstance(spans_of(mask), spans.Shared) for mask in masks)
    masks += [masks[0] & ks.causal(90), ks.window(90, left=40, right=9) & masks[2]]
    assert all(isinstance(spans_of(mask), spans.Clipped) for mask in masks[3:])
    for a in masks:
        x = a.to_dense()
        assert_is(~a, ~x)
        assert_is(a[:, :, 3:80:2, 1::3], x[:, :, 3:80:2, 1::3])
        assert_is(a[:, :, -1], x[:, :, -1:])
        assert str(a) == str(ks.Mask.from_spans(*a.to_spans(), 90))
        for b in [*masks, ks.causal(90), ks.Mask.from_dense(torch.rand(1, 2, 90, 90) < 0.5)]:
            assert_is(a & b, x & b.to_dense())
            assert_is(b | a, x | b.to_dense())
            assert a.equal(b) == (a is b)
            assert (a & b).equal(b & a)
        own, plain = spans_of(a), spans_of(ks.Mask.from_dense(x))
        for name in ("first", "starts", "ends"):
            assert np.array_equal(getattr(own, name), getattr(plain, name))


def test_ellipsis_and_short_keys():
    mask = ks.valid_lengths([1, 2, 3], 4) & ks.causal(4)
    assert mask[..., 1:].equal(mask[:, :, :, 1:])
    assert mask[1, ..., 2].equal(mask[1:2, :, :, 2:3])
    assert mask[torch.tensor(1)].equal(mask[np.int8(1), :])
    assert mask[...].equal(mask)


def test_a_broadcast_axis_stays_one():
    mask = ks.causal(3)
    for key in (5, slice(2, 9), [0, 4, 4], torch.tensor([True, False, True]), (0, 7)):
        assert mask[key].equal(mask)


def test_equal_needs_the_same_shape_and_cells():
    assert not ks.full(2, 3).equal(ks.full(3, 2))
    assert not ks.full(2).equal(ks.valid_lengths([2, 2], 2))
    assert not ks.causal(3).equal(ks.full(3))
    assert ks.causal(1, 3).equal(ks.full(1, 3))

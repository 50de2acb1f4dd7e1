"""Other libraries' forms of packed documents."""

import itertools
import random

import pytest
import torch

from keyspan import convert


def test_all_forms_of_one_packing_agree():
    rng = random.Random(0)
    for _ in range(30):
        lengths = [rng.randint(1, 4) for _ in range(rng.randrange(6))]
        ids = [name for name, length in enumerate(lengths) for _ in range(length)]
        bounds = [0, *itertools.accumulate(lengths)]
        positions = [2 + place for length in lengths for place in range(length)]
        tokens = [
            token for length in lengths for token in [7] * (length - 1) + [rng.choice([0, 1])]
        ]
        assert convert.ids_from_lengths(lengths).tolist() == ids
        assert convert.ids_from_cu_seqlens(bounds).tolist() == ids
        assert convert.ids_from_positions([positions] * 2).tolist() == [ids] * 2
        assert convert.ids_from_eos([tokens] * 2, [0, 1]).tolist() == [ids] * 2
        assert convert.to_cu_seqlens(ids).tolist() == bounds


def test_short_sequences_are_filled_with_minus_one():
    assert convert.ids_from_lengths([[1, 0, 1], []], 3).tolist() == [[0, 2, -1], [-1] * 3]
    assert convert.ids_from_cu_seqlens([0, 1, 1, 2], 3).tolist() == [0, 2, -1]


def test_cu_seqlens_splits_sequences_and_skips_padding():
    bounds = convert.to_cu_seqlens([[0, 4, 0, 4], [4, 4, 2, 0], [0, 0, 0, 0]], pad=0)
    torch.testing.assert_close(bounds, torch.tensor([0, 2, 4, 5], dtype=torch.int32))


REFUSED = {
    "lengths holds -1": lambda: convert.ids_from_lengths([2, -1]),
    "lengths mixes depths": lambda: convert.ids_from_lengths([[2], 1]),
    "total is 2. Pass 3": lambda: convert.ids_from_lengths([2, 1], 2),
    r"cu_seqlens is \[2 3\].*ids_from_lengths": lambda: convert.ids_from_cu_seqlens([2, 3]),
    r"cu_seqlens is \[0 3 2\]": lambda: convert.ids_from_cu_seqlens([0, 3, 2]),
    r"cu_seqlens is \[\]": lambda: convert.ids_from_cu_seqlens([]),
    r"position_ids has shape \(1, 1, 1\)": lambda: convert.ids_from_positions([[[0]]]),
    "ids holds 1 in separate places": lambda: convert.to_cu_seqlens([1, 2, 1]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()

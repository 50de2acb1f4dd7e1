import contextlib
import io
import tracemalloc

import numpy as np
import pytest

import keyspan as ks
from keyspan.mask.core import spans_of
from keyspan.mask.pictures import grid
from keyspan.mask.pictures.grid import HIDDEN, VISIBLE, colours, coverage, printable
from keyspan.mask.spans import Shared, listed


@pytest.mark.parametrize("seed", range(20))
def test_coverage_is_the_mean_of_each_part(seed):
    random = np.random.default_rng(seed)
    q_len, kv_len = random.integers(1, 30, 2)
    height, width = random.integers(1, q_len + 1), random.integers(1, kv_len + 1)
    cells = random.random((2, 2, q_len, kv_len)) < random.random()
    bands, edges = np.arange(q_len) * height // q_len, np.arange(width + 1) * kv_len // width
    parts = [np.split(cells[1, 0, bands == band], edges[1:-1], 1) for band in range(height)]
    expected = [[part.mean() for part in row] for row in parts]
    assert coverage(spans_of(ks.Mask.from_dense(cells)), 2, height, width).tolist() == expected


def test_a_nearly_empty_or_full_cell_stands_out():
    empty, few, most, full = colours(np.array([0, 1e-9, 1 - 1e-9, 1])).astype(int)
    assert (tuple(empty), tuple(full)) == (HIDDEN, VISIBLE)
    assert min(abs(few - empty).max(), abs(full - most).max()) > 40


def test_control_characters_are_spelt_out():
    assert printable("é 中$\\\n\x1b[2J\x9b\u202e\ud800") == r"é 中$\\n\x1b[2J\x9b\u202e\ud800"


def test_text_names_its_panels_and_says_what_is_left_out():
    assert str(ks.valid_lengths([1, 2], 1, 2)) == "batch 0\n■ ·\nbatch 1\n■ ■"
    lines = str(ks.valid_lengths([50] * 9, 1, 4000)).splitlines()
    assert lines[1] == "▪" + " ·" * 39
    assert lines[-2:] == ["(and 1 more)", "(1 × 4000, scaled down to 1 × 40)"]
    assert str(ks.full(0, 3)) == "(an empty mask of shape (1, 1, 0, 3))"


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "cp932", "latin-1", "ascii"])
def test_a_mask_prints_in_an_encoding_that_lacks_its_symbols(encoding):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    with contextlib.redirect_stdout(pipe):
        print(ks.causal(2))
        print(ks.valid_lengths([3], 1, 80))
    assert pipe.buffer.getvalue().splitlines() == [
        b"# .",
        b"# #",
        b"# +" + b" ." * 38,
        b"(1 x 80, scaled down to 1 x 40)",
    ]


@pytest.mark.parametrize("pooled", [2, 4096])
def test_shared_rows_look_like_listed_ones(pooled, monkeypatch):
    monkeypatch.setattr(grid, "_SHARED_ROWS_AT_ONCE", pooled)
    spans = spans_of(ks.documents(np.random.default_rng(0).integers(5, size=(2, 300)), pad=0))
    assert isinstance(spans, Shared)
    for panel in 0, 1:
        assert np.array_equal(coverage(spans, panel, 7, 11), coverage(listed(spans), panel, 7, 11))


def test_padding_with_holes_is_drawn_without_listing_its_rows():
    mask = ks.padding(np.arange(8192) % 2)  # 256 MB of spans, were each row listed
    tracemalloc.start()
    text, peak = str(mask), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text.count("▪") == 40 * 40
    assert peak < 2**22

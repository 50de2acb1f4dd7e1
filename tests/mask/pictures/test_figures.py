import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot

import keyspan as ks
from keyspan.mask.pictures.grid import HIDDEN, VISIBLE
from tests.mask.pictures.pixels import colour_at


def texts(labels):
    return [label.get_text() for label in labels]


def test_each_panel_shows_its_own_cells():
    cells = torch.rand(2, 2, 3, 5, generator=torch.Generator().manual_seed(0)) < 0.5
    with matplotlib.rc_context({"image.origin": "lower"}):
        axes = ks.Mask.from_dense(cells).plot().axes
    assert axes[2].get_title() == "batch 1, head 0"
    for ax, panel in zip(axes, cells.flatten(0, 1), strict=True):
        assert ax.yaxis_inverted()
        for query, key in np.ndindex(3, 5):
            assert colour_at(ax, query, key) == (VISIBLE if panel[query, key] else HIDDEN)


def test_a_million_tokens_keep_their_positions_and_a_narrow_window():
    (ax,) = ks.window(10**6, left=3, right=0).plot().axes
    centres = (np.arange(256) + 0.5) * 10**6 / 256
    assert all(colour_at(ax, centre, centre) != HIDDEN for centre in centres)
    assert colour_at(ax, 200_000, 800_000) == colour_at(ax, 800_000, 200_000) == HIDDEN


def test_labels_stay_text():
    labels = ["$x^2$", r"$\oops{$", r"\$", "<b>&", "a\nb", "\0\x1b[2J", "_", "%s {0}"]
    shown = ["$x^2$", r"$\oops{$", r"\$", "<b>&", r"a\nb", r"\x00\x1b[2J", "_", "%s {0}"]
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ks.causal(8).plot(labels=labels).savefig(file, format="svg")
    written = [e.text for e in ElementTree.fromstring(file.getvalue()).iterfind(".//{*}text")]
    assert [text for text in written if text in shown] == shown * 2


def test_labels_stay_out_of_tex():
    with matplotlib.rc_context({"text.usetex": True}):
        (ax,) = ks.causal(2).plot(labels=[r"\input{x}", "%"]).axes
        assert not any(t.get_usetex() for t in ax.get_xticklabels() + ax.get_yticklabels())


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, iter])
def test_queries_take_the_last_labels(form):
    (ax,) = ks.causal(2, 3).plot(labels=form([7, 8, 9])).axes
    assert (texts(ax.get_xticklabels()), texts(ax.get_yticklabels())) == (list("789"), list("89"))


def test_sequences_and_queries_may_have_labels_of_their_own():
    mask = ks.valid_lengths([1, 2], 3, 2)
    _, ax = mask.plot(labels=np.array([["a", "b"], ["c", "d"]]), query_labels="xyz").axes
    assert (texts(ax.get_xticklabels()), texts(ax.get_yticklabels())) == (list("cd"), list("xyz"))


def test_many_labels_are_thinned_and_long_ones_cut():
    (ax,) = ks.causal(1000).plot(labels=["w" * 500, *range(1, 1000)]).axes
    assert texts(ax.get_xticklabels())[:3] == ["w" * 39 + "…", "21", "42"]


def test_it_draws_on_given_axes():
    figure, (left, right) = pyplot.subplots(1, 2)
    assert ks.causal(3).plot(ax=right) is figure
    assert (len(left.images), colour_at(right, 0, 2)) == (0, HIDDEN)


@pytest.mark.parametrize(
    ("mask", "options", "error", "message"),
    [
        (ks.causal(3), {"labels": ["a"]}, ValueError, "Pass 3 labels"),
        (ks.causal(2, 3), {"query_labels": "abc"}, ValueError, "query_labels has"),
        (ks.causal(3), {"labels": 3}, TypeError, "labels is 3"),
        (ks.causal(3), {"ax": "left"}, TypeError, "ax is a str"),
        (ks.full(0, 3), {}, ValueError, "nothing to draw"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(mask, options, error, message):
    with pytest.raises(error, match=message):
        mask.plot(**options)
    assert pyplot.get_fignums() == []


def test_given_axes_hold_one_panel():
    with pytest.raises(ValueError, match=r"mask\[0, 0\]"):
        ks.valid_lengths([1, 2], 2).plot(ax=pyplot.gca())


@pytest.mark.parametrize("batch", [1, 3, 9])
@pytest.mark.parametrize(("q_len", "kv_len"), [(5, 5), (2, 30), (30, 2), (2000, 2000)])
def test_nothing_falls_off_the_figure(batch, q_len, kv_len):
    figure = ks.valid_lengths([1] * batch, q_len, kv_len).plot()
    figure.canvas.draw()
    drawn = figure.get_tightbbox()
    assert all(figure.bbox_inches.padded(0.01).contains(*corner) for corner in drawn.corners())

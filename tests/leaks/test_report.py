import pytest
import torch
from matplotlib import pyplot

import keyspan as ks
from keyspan.leaks import check_leaks
from keyspan.mask.pictures.grid import HIDDEN, LEAK, VISIBLE
from tests.mask.pictures.pixels import colour_at

X = torch.ones(2, 4, 3)


def reads(*cells):
    weights = torch.eye(4).repeat(2, 1, 1)
    for cell in cells:
        weights[cell] = 1
    return lambda x: weights @ x


@pytest.mark.parametrize(
    ("mask", "cells", "patterns"),
    [
        (ks.causal(4), [(1, 1, 2)], ["one step ahead"]),
        (ks.causal(4), [(1, 1, 2), (0, 0, 3)], ["the future"]),
        (ks.prefix_lm([2], 4), [(0, 0, 3)], ["the future"]),
        (ks.window(4, left=1, right=0), [(0, 0, 3)], ["the future"]),
        (ks.window(4, left=1, right=1), [(0, 0, 3), (0, 3, 0)], ["hidden keys"]),
        (ks.documents([1, 1, 2, 2]), [(0, 1, 2), (1, 3, 0)], ["another document"]),
        (
            ks.padding([0, 1, 1, 1]) & ks.causal(4),
            [(0, 2, 0), (0, 1, 3)],
            ["padding", "the future"],
        ),
    ],
)
def test_patterns(mask, cells, patterns):
    assert check_leaks(reads(*cells), X, mask).patterns == patterns


def test_the_words_say_who_read_what_and_how_strongly():
    def fn(ids):
        return torch.stack([100.0 + 25 * ids[:, 1], ids[:, 1] + 1.0], 1)

    report = check_leaks(fn, [[1, 0]], ks.causal(2))
    assert report.strengths == {(0, 0, 1): 0.25}
    assert "Outputs read one step ahead (1 case)" in str(report)
    assert "sequence 0: output 0 read input 1, and moved by 25% of its size" in str(report)
    assert str(check_leaks(reads(), X, ks.causal(4))) == (
        "No leak found: 8 outputs checked in 6 passes."
    )


def test_a_report_is_neither_true_nor_false():
    with pytest.raises(TypeError, match=r"report\.ok"):
        bool(check_leaks(reads(), X, ks.causal(4)))


def test_the_plot_shows_the_leaky_sequence_with_its_own_labels():
    figure = check_leaks(reads((1, 1, 2)), X, ks.causal(4)).plot(
        labels=[list("abcd"), list("wxyz")]
    )
    (ax,) = figure.axes
    assert ax.get_title() == "batch 1"
    assert [label.get_text() for label in ax.get_xticklabels()] == list("wxyz")
    assert [colour_at(ax, 1, key) for key in range(4)] == [VISIBLE, VISIBLE, LEAK, HIDDEN]
    pyplot.close(figure)


def test_a_clean_report_plots_the_allowed_mask():
    figure = check_leaks(reads(), X, ks.window(4, left=1, right=0), depth=2).plot()
    assert [colour_at(figure.axes[0], 3, key) for key in range(4)] == [HIDDEN, *[VISIBLE] * 3]
    pyplot.close(figure)

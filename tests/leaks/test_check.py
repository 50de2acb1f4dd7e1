import numpy as np
import pytest
import torch
from torch import nn

import keyspan as ks
from keyspan.leaks import assert_no_leaks, check, check_leaks, probe, search

X = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
CAUSAL = ks.causal(6)


def peek(x):
    return x + nn.functional.pad(x[:, 1:], (0, 0) * (x.ndim - 2) + (0, 1))


@pytest.mark.parametrize("seed", range(25))
def test_witnesses_are_exactly_the_hidden_cells_that_are_read(seed):
    torch.manual_seed(seed)
    batch, length = seed % 3 + 1, seed % 11 + 2
    allowed = torch.rand(batch, length, length) < 0.4
    allowed[:, 0, 0] = True
    read = allowed | (torch.rand(batch, length, length) < 0.04)
    x = torch.randn(batch, length, 3)
    report = check_leaks(lambda x: read.float() @ x, x, ks.Mask.from_dense(allowed[:, None]))
    own_padding = torch.eye(length, dtype=torch.bool) & ~allowed.any(1, keepdim=True)
    leaks = read & ~allowed & ~own_padding & allowed.any(2, keepdim=True)
    assert report.leaks == [tuple(cell) for cell in leaks.nonzero().tolist()]
    assert report.across == []
    assert report.ok == (not leaks.any())


def test_dependence_between_sequences_is_no_leak_within_one():
    def fn(x):
        return torch.stack([x[0], x[1], x[2] + x[0].flip(0)])

    report = check_leaks(fn, torch.randn(3, 6, 4), CAUSAL)
    assert (report.ok, report.leaks, report.across) == (False, [], [(2, 0)])


def test_a_window_widens_with_depth():
    def fn(x):
        return x + nn.functional.pad(x, (0, 0, 2, -2))

    window = ks.window(6, left=1, right=0)
    assert check_leaks(fn, X[:1], window).leaks == [(0, i + 2, i) for i in range(4)]
    assert check_leaks(fn, X, window, depth=np.int8(2)).ok


def test_a_leak_that_no_single_key_shows_has_a_witness():
    def fn(ids):  # moves only when three of the last four tokens have changed
        return (ids + ((ids[:, 2:] != 0).sum(1, keepdim=True) >= 3)).float()

    report = check_leaks(fn, [[1, 1, 0, 0, 0, 0]], ks.valid_lengths([2], 6, rows=True))
    assert report.leaks == [(0, 0, 4), (0, 1, 4)]


def test_swapping_two_ids_does_not_hide_from_a_mean():
    def fn(ids):
        return ids + ids.float().mean(1, keepdim=True)

    assert not check_leaks(fn, [[0, 1, 0, 1]], ks.valid_lengths([2], 4, rows=True)).ok


def test_only_tokens_that_are_present_are_used():
    ids, seen = torch.tensor([[[5, 70], [9, 80], [5, 90]]]), []
    assert check_leaks(lambda x: seen.append(x) or x.cumsum(1), ids, ks.causal(3)).ok
    assert torch.cat(seen).flatten(0, 1).unique(dim=0).tolist() == [[5, 70], [5, 90], [9, 80]]


def test_a_function_of_positive_values_raises_no_alarm():
    past = torch.ones(6, 6).tril()
    assert check_leaks(lambda x: past @ x.log(), X.abs(), CAUSAL).ok
    assert check_leaks(lambda x: past @ peek(x.log()), X.abs(), CAUSAL).patterns == [
        "one step ahead"
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_faint_leak_is_found_in_any_precision(dtype):
    x = torch.randn(1, 6, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert not check_leaks(lambda x: x + 1e-4 * peek(x), x, CAUSAL).ok


@pytest.mark.parametrize("size", [0.0, 1e-20, 1e20])
def test_a_leak_is_found_at_any_scale(size):
    assert len(check_leaks(peek, X * size, CAUSAL).leaks) == 10


def test_outputs_may_be_integers_or_bools():
    assert not check_leaks(lambda x: peek(x) > 0, X, CAUSAL).ok
    assert not check_leaks(lambda x: peek(x) + 2**40, [[1, 2, 3]], ks.causal(3)).ok
    assert check_leaks(lambda x: x.argmax(2), X, CAUSAL).ok


def test_nan_in_padding_is_no_obstacle():
    keep = torch.arange(6) < 4
    x, mask = X.masked_fill(~keep[:, None], torch.nan), ks.padding(keep, rows=True)
    assert check_leaks(lambda x: ks.attention(*[x[:, None]] * 3, mask)[:, 0], x, mask).ok


def test_a_model_that_fails_in_the_replay_is_judged_as_it_is():
    def fn(x):
        if torch.is_inference_mode_enabled():
            raise TypeError("no inference")
        return peek(x)

    report = check_leaks(fn, X, CAUSAL)
    assert len(report.leaks) == 10
    assert "no inference" in report.notes[0]


@pytest.mark.parametrize(
    "form",
    [list, np.array, lambda ids: np.array(ids, np.uint16), lambda ids: torch.tensor(ids).char()],
)
@pytest.mark.parametrize("mask", [ks.causal(3), np.tri(3, dtype=bool), ks.causal(3).to_dense()])
def test_every_form_of_input_gives_the_same_witnesses(form, mask):
    report = check_leaks(lambda ids: peek(ids.long()), form([[3, 1, 2]]), mask)
    assert report.leaks == [(0, 0, 1), (0, 1, 2)]


def test_lists_of_floats_and_strided_inputs_reach_a_layer():
    layer = nn.Linear(4, 4)
    assert check_leaks(layer, X.tolist(), CAUSAL).ok
    assert check_leaks(layer, X[:1, :1].expand(2, 6, 4), CAUSAL).ok


def test_a_sound_model_takes_the_passes_that_it_reports():
    calls, mask = [], ks.valid_lengths([3, 200], 300, rows=True)
    report = check_leaks(lambda x: calls.append(1) or x, torch.randn(2, 300), mask)
    assert report.passes == len(calls) == 4  # as given, the padding, and each sequence


def test_the_search_stops_at_many_witnesses(monkeypatch):
    for module in search, check:
        monkeypatch.setattr(module, "MAX_LEAKS", 5)
    report = check_leaks(lambda x: x + x.sum(1, keepdim=True), X, CAUSAL)
    assert len(report.leaks) == 6
    assert report.notes == ["The search stopped at 6 cases."]


def test_only_a_slot_that_no_row_sees_may_read_itself():
    strictly_causal = ks.causal(6, offset=-1)
    for depth in 1, 3:
        report = check_leaks(lambda x: x, X[:1], strictly_causal, depth=depth)
        assert report.leaks == [(0, i, i) for i in range(1, 5)]
        assert report.patterns == ["their own position"]
    assert check_leaks(lambda x: x.roll(1, 1), X, strictly_causal).ok
    assert check_leaks(lambda x: x, X, ks.valid_lengths([2, 4], 6)).ok
    all_but_itself = ~ks.window(6, left=0, right=0)
    assert len(check_leaks(lambda x: x, X, all_but_itself).leaks) == 12
    assert check_leaks(lambda x: x, X, all_but_itself, depth=2).ok


def zero_head():
    head = nn.Linear(4, 4)
    nn.init.zeros_(head.weight)
    return lambda x: head(peek(x))


@pytest.mark.parametrize("run", [check_leaks, assert_no_leaks])
@pytest.mark.parametrize(
    "fn",
    [
        zero_head(),
        torch.ones_like,
        lambda x: torch.randn_like(x),
        lambda x: x * (torch.arange(6) >= 4)[:, None],  # only padding moves
    ],
)
def test_outputs_that_never_move_are_refused(run, fn):
    with pytest.raises(ValueError, match="nothing could be checked"):
        run(fn, X, CAUSAL & ks.valid_lengths([4], 6, rows=True))


def test_a_model_that_ignores_only_its_padding_is_not_refused():
    keep = torch.arange(6) < 4
    mask = ks.padding(keep, rows=True)
    assert_no_leaks(lambda x: x * keep[:, None], X[:1], mask)
    assert_no_leaks(lambda ids: ids * keep, [[1, 2, 3, 4, 5, 6]], mask)


def test_a_mask_that_hides_nothing_is_noted_and_fails_a_test():
    assert "hides nothing" in str(check_leaks(peek, X[:1], ks.full(6)))
    with pytest.raises(ValueError, match="nothing could be checked"):
        assert_no_leaks(peek, X[:1], ks.window(6, left=2, right=2), depth=3)


def test_only_a_long_check_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(probe, "PROGRESS_DELAY", 1e9)
    check_leaks(peek, X, CAUSAL)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(probe, "PROGRESS_DELAY", 0)
    check_leaks(peek, X, CAUSAL)
    assert "Checking for leaks" in capsys.readouterr().err


def test_assert_no_leaks_raises_the_report():
    assert assert_no_leaks(lambda x: x.cumsum(1), X, CAUSAL) is None
    with pytest.raises(AssertionError, match="one step ahead"):
        assert_no_leaks(peek, X, CAUSAL)


GENERATOR = torch.Generator()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"fn": 3}, TypeError, "fn is a int"),
        ({"fn": lambda x: (x, x)}, TypeError, "fn returned a tuple"),
        ({"fn": lambda x: x.transpose(0, 1)}, ValueError, "batch first"),
        ({"fn": lambda x: x.sum()}, ValueError, r"fn returned shape \(\)"),
        ({"fn": lambda x: x * torch.nan}, ValueError, "NaN or Inf at batch 0, position 0"),
        ({"fn": lambda x: x + torch.rand(4, generator=GENERATOR)}, ValueError, "same inputs"),
        ({"fn": nn.LazyLinear(3)}, ValueError, "no weights yet"),
        ({"inputs": torch.full((2, 6), 7)}, ValueError, "only the id 7"),
        ({"inputs": torch.zeros(6)}, ValueError, r"inputs has shape \(6,\)"),
        ({"inputs": torch.zeros(0, 6)}, ValueError, "inputs has shape"),
        ({"inputs": {"input_ids": X}}, TypeError, "inputs must hold numbers"),
        ({"inputs": torch.zeros(1, 2**15 + 1)}, ValueError, r"limit is 2\*\*15"),
        ({"mask": None}, TypeError, "mask is a NoneType"),
        ({"mask": torch.ones(2, 6)}, TypeError, "ks.padding"),
        ({"mask": torch.ones(2, 6, 6, dtype=torch.bool)}, ValueError, r"mask\[:, None\]"),
        ({"mask": ks.causal(5)}, ValueError, "6 queries and 6 keys"),
        ({"mask": ks.valid_lengths([1, 2, 3], 6)}, ValueError, "batch of 1 or 2"),
        ({"mask": ~ks.full(6)}, ValueError, "no output would be checked"),
        ({"depth": 0}, ValueError, "depth is 0"),
        ({"depth": 1.5}, ValueError, "depth holds 1.5"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        check_leaks(**{"fn": peek, "inputs": X, "mask": CAUSAL, **change})

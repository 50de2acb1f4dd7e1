"""Nothing passes where the mask hides, and nothing visible is covered up."""

import math

import pytest
import torch

import keyspan as ks
from tests.support import qkv, results, same_bits

POISONS = [math.nan, math.inf, -6e4]
FEATURES = {"plain": {}, "all": {"softcap": 4.0, "dropout": 0.2, "return_lse": True}}


def mean_of_visible(attend, values, mask, q_len=None):
    v = torch.tensor(values).view(1, 1, -1, 1).float()
    return (
        attend(torch.zeros(1, 1, q_len or len(values), 1), torch.zeros_like(v), v, mask)
        .flatten()
        .tolist()
    )


@pytest.mark.parametrize(
    ("values", "mask", "right"),
    [
        ([1, 2, 6], ks.valid_lengths([0], 3), [0, 0, 0]),
        ([1, 2, 6], ks.Mask.from_blocked(torch.ones(3, 3).triu(1).bool()), [1, 1.5, 3]),
        ([1, 2, 6], ks.causal(1, 3), [3]),
        ([1, 2, 6], ks.causal(3) & ks.window(3, left=1, right=1), [1, 1.5, 4]),
        ([1, 3, math.nan], ks.valid_lengths([2], 3), [2, 2, 2]),
        ([1, math.inf, 3], ks.padding([[1, 0, 1]]), [2, 2, 2]),
        ([1, math.inf, 3], ks.causal(3), [1, math.inf, math.inf]),
    ],
    ids=["all hidden", "torch.nn", "one query", "window", "NaN value", "hole", "visible Inf"],
)
def test_known_faults(attend, values, mask, right):
    if attend.is_sdpa:  # it gives NaN for an Inf that only some rows see
        right = [math.nan if x == math.inf else x for x in right]
    assert mean_of_visible(attend, values, mask, len(right)) == pytest.approx(right, nan_ok=True)


@pytest.mark.parametrize("q_len", [1, 20])
def test_very_low_scores_still_beat_a_hidden_key(attend, q_len):
    k, v = torch.tensor([-2e6, -2e6, 0.0]).view(1, 1, 3, 1), torch.eye(3).view(1, 1, 3, 3)
    tensors = {"q": torch.ones(1, 1, q_len, 1), "k": k, "v": v}
    mask = ks.valid_lengths([2], q_len, 3)
    got = results(attend, tensors, d_out=torch.ones(1, 1, q_len, 3), mask=mask)
    assert got["out"][0, 0].tolist() == [[0.5, 0.5, 0]] * q_len
    assert got["v"][0, 0, 2, 0] == 0
    # PyTorch's fused kernels save a log-sum-exp, which at -2e6 has lost most of the sum's bits.
    assert attend.is_sdpa or got["v"][0, 0, :2, 0].tolist() == [q_len / 2, q_len / 2]


def hiding(how, q_len, kv_len):
    """Which cells are visible, and the options that say so."""
    allowed = (torch.rand(1, 1, q_len, kv_len) < 0.6) & ks.causal(q_len, kv_len).to_dense()
    allowed[..., 0, :] = False
    if how == "bias":
        return allowed[0, 0], {"bias": torch.zeros(allowed.shape).masked_fill(~allowed, -math.inf)}
    return allowed[0, 0], {"mask": ks.Mask.from_dense(allowed)}


def prepare(attend, how, q_len, dtype, features):
    allowed, options = hiding(how, q_len, 75)
    tensors = qkv(1, 2, q_len, 75, 16, dtype, kv_heads=1)
    if how == "bias":
        tensors["bias"] = options.pop("bias").to(dtype)
    return allowed, tensors, options | attend.supported(FEATURES[features])


@pytest.mark.parametrize(("how", "features"), [("mask", "plain"), ("bias", "all")])
@pytest.mark.parametrize("q_len", [6, 70])
def test_a_key_changes_no_bit_of_rows_that_do_not_see_it(attend, dtype, how, features, q_len):
    allowed, tensors, options = prepare(attend, how, q_len, dtype, features)
    clean = results(attend, tensors, **options)
    for key, poison, names in zip(
        (3, 71, 40, 72), [*POISONS, math.nan], ("kv", "kv", "kv", "v"), strict=True
    ):
        spoiled = {name: tensors[name].index_fill(2, torch.tensor(key), poison) for name in names}
        got, blind = results(attend, tensors | spoiled, **options), ~allowed[:, key]
        for name in got.keys() & {"out", "lse", "q", "bias"}:
            assert same_bits(got[name][:, :, blind], clean[name][:, :, blind]), (name, poison)
        assert not math.isnan(poison) or got["out"][:, :, ~blind].isnan().all()


@pytest.mark.parametrize(("how", "features"), [("mask", "plain"), ("bias", "all")])
@pytest.mark.parametrize("q_len", [6, 70])
def test_a_row_changes_no_bit_of_keys_that_it_does_not_see(attend, dtype, how, features, q_len):
    allowed, tensors, options = prepare(attend, how, q_len, dtype, features)
    d_out, row = torch.randn_like(tensors["q"]), torch.tensor(q_len - 2)
    clean, unseen = results(attend, tensors, d_out, **options), ~allowed[row]
    trials = [(tensors | {"q": tensors["q"].index_fill(2, row, x)}, d_out) for x in POISONS[:2]]
    for spoiled, flowing in [*trials, (tensors, d_out.index_fill(2, row, math.nan))]:
        got = results(attend, spoiled, flowing, **options)
        for name in "kv":
            assert same_bits(got[name][:, :, unseen], clean[name][:, :, unseen]), name
        assert how == "mask" or not got["bias"][..., ~allowed].any()
    assert got["v"][:, :, ~unseen].isnan().all()


@pytest.mark.parametrize("how", ["mask", "bias"])
@pytest.mark.parametrize("q_len", [2, 70])
def test_a_row_that_sees_nothing_gives_zeros(attend, dtype, how, q_len):
    _, tensors, options = prepare(attend, how, q_len, dtype, "all")
    d_out = torch.randn_like(tensors["q"])
    tensors["q"][:, :, 0] = d_out[:, :, 0] = math.nan
    for sinks in ({}, {"sinks": torch.ones(2, dtype=dtype)}):
        got = results(attend, tensors | attend.supported(sinks), d_out, **options)
        if not attend.is_sdpa:
            assert got.pop("lse")[0, :, 0].tolist() == [1 if sinks else -math.inf] * 2
        assert not got["out"][:, :, 0].any()
        assert not got["q"][:, :, 0].any()
        assert all(x.isfinite().all() for x in got.values())


def test_a_bias_in_hidden_cells_is_not_read(attend):
    tensors, mask = qkv(1, 1, 40, 40, 16) | {"bias": torch.randn(1, 1, 40, 40)}, ks.causal(40)
    clean = results(attend, tensors, mask=mask)
    tensors["bias"] = tensors["bias"].masked_fill(~mask.to_dense(), math.nan)
    got = results(attend, tensors, mask=mask)
    assert all(same_bits(got[name], clean[name]) for name in got)


def test_left_padding_trains_with_nan_in_its_slots(attend):
    keep = torch.arange(70) >= torch.tensor([[0], [37], [70]])
    padded = ~keep[:, None, :, None]
    tensors = {name: x.masked_fill(padded, math.nan) for name, x in qkv(3, 1, 70, 70, 16).items()}
    for x in results(attend, tensors, mask=ks.padding(keep) & ks.causal(70)).values():
        assert x.isfinite().all()
        assert not (x * padded).any()


@pytest.mark.parametrize("q_len", [2, 20])
def test_a_visible_nan_shows_even_under_a_weight_of_zero(attend, q_len):
    k = torch.tensor([0.0, -1e4, 0.0]).view(1, 1, 3, 1)
    v = torch.tensor([1.0, math.nan, 2.0]).view(1, 1, 3, 1)
    mask = ks.valid_lengths([[2] + [1] * (q_len - 1)], q_len, 3)
    out = attend(torch.ones(1, 1, q_len, 1), k, v, mask).flatten()
    assert out[0].isnan()
    assert (out[1:] == 1).all()

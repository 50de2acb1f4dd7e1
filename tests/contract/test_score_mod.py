"""Score functions: their values and gradients, and the promises under them."""

import math

import pytest
import torch

import keyspan as ks
from tests import oracle
from tests.score.expressions import random_expression, score_function
from tests.support import assert_matches_reference, qkv, random_call, results, same_bits

OWN = ("q", "k", "v", "bias", "sinks")


def reading(function, make):
    """`function`, which hands all tensors but attention's own to `make` for its `score_mod`."""

    def call(**arguments):
        names = [
            name for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()
        ]
        device = getattr(function, "device", "cpu")
        read = {name: arguments.pop(name).to(device) for name in names if name not in OWN}
        return function(**arguments, score_mod=make(**read))

    call.device = getattr(function, "device", "cpu")
    return call


@pytest.fixture
def trains(backend):
    if backend == "triton":
        pytest.skip("the backward pass of a function that reads a trained tensor runs on portable")


def assert_matches(attend, make, tensors, **options):
    definition = reading(oracle.attention, make)
    assert_matches_reference(reading(attend, make), tensors, definition=definition, **options)


@pytest.mark.parametrize("seed", range(30))
def test_random_expressions_and_the_gradients_of_what_they_read(attend, trains, seed):
    tensors, options = random_call(seed + 1000, torch.float32)
    options.pop("score_mod")
    source, read = random_expression(seed, (*tensors["q"].shape[:3], tensors["k"].shape[2]))
    trained = {name: x for name, x in read.items() if x.is_floating_point()}

    def make(**leaves):
        return score_function(source, read | leaves)

    assert_matches(attend, make, tensors | trained, **options)


@pytest.mark.parametrize(("q_len", "offset"), [(150, None), (70, 5), (1, [149, 30]), (4, [90, 0])])
def test_alibi_and_a_relative_table(attend, trains, dtype, q_len, offset):
    def make(slopes, table):
        alibi = ks.alibi(slopes, q_len, 150, offset=offset)
        relative = ks.relative_bias(table, q_len, 150, offset=offset)
        return lambda score, *cell: relative(alibi(score, *cell), *cell)

    tensors = qkv(2, 4, q_len, 150, 16, dtype, kv_heads=2)
    tensors |= {"slopes": (torch.rand(4) / 8).to(dtype), "table": torch.randn(4, 41).to(dtype)}
    assert_matches(attend, make, tensors, mask=ks.causal(q_len, 150, offset=offset))


@pytest.mark.parametrize("q_len", [2, 70])
def test_a_function_may_ignore_the_score_or_leave_it_alone(attend, q_len):
    tensors = qkv(1, 2, q_len, 70, 16)
    for score_mod in (
        lambda s, *_: s,
        lambda s, b, h, i, j: j / 9,
        lambda s, *_: torch.ones_like(s),
    ):
        assert_matches_reference(attend, tensors, score_mod=score_mod)


@pytest.mark.parametrize("q_len", [1, 70])
def test_sequences_that_share_their_keys_keep_their_own_index(attend, q_len):
    def make(table):
        return lambda s, b, h, i, j: s * table[b, h, i, j]

    tensors = qkv(1, 2, q_len, 70, 16) | {"q": torch.randn(3, 2, q_len, 16)}
    assert_matches(attend, make, tensors | {"table": torch.randn(3, 2, q_len, 70)})


def test_a_dot_of_two_rows(attend, trains):
    def make(rows, keys):
        def score_mod(score, b, h, i, j):
            if score.shape:  # the oracle's whole tensors
                return score + (rows[b, h, i] * keys[b, j]).sum(-1)
            return score + torch.dot(rows[b, h, i], keys[b, j])

        return score_mod

    read = {"rows": torch.randn(2, 2, 70, 6), "keys": torch.randn(2, 70, 6)}
    assert_matches(attend, make, qkv(2, 2, 70, 70, 16) | read, mask=ks.causal(70))


@pytest.mark.parametrize("shape", [(1, 2, 20, 20), (2, 1, 20, 1), (1, 1, 1, 1)], ids=str)
def test_it_comes_after_the_cap_and_the_bias(attend, trains, shape):
    bias = torch.randn(shape)
    bias[:, :, 3:4] = -math.inf
    tensors = qkv(2, 2, 20, 20, 16) | {"bias": bias, "sinks": torch.randn(2)}
    assert_matches_reference(attend, tensors, softcap=2.0, score_mod=lambda s, *_: s.sin() * s)


@pytest.mark.parametrize("q_len", [3, 70])
def test_minus_infinity_hides_as_the_mask_does(attend, dtype, q_len):
    def hiding(score, b, h, i, j):
        return torch.where((j < 20 * i) & (j % 3 != 1), score / 2, -math.inf)

    visible = (torch.arange(75) < 20 * torch.arange(q_len)[:, None]) & (torch.arange(75) % 3 != 1)
    tensors, d_out = qkv(1, 2, q_len, 75, 16, dtype), torch.randn(1, 2, q_len, 16)
    assert_matches_reference(attend, tensors, score_mod=hiding, return_lse=True)
    clean = results(attend, tensors, d_out, score_mod=hiding)
    tensors["q"][:, :, 0] = d_out[:, :, 0] = math.nan  # this row sees nothing
    tensors["k"][:, :, 1::3] = tensors["v"][:, :, 1::3] = math.nan
    got = results(attend, tensors, d_out, score_mod=hiding)
    assert all(torch.equal(got[name], clean[name]) for name in got)
    assert not got["out"][:, :, 0].any()

    tensors["v"][:, :, 30] = math.nan
    out = attend(**tensors, score_mod=hiding)
    assert out[:, :, visible[:, 30]].isnan().all()
    assert same_bits(out[:, :, ~visible[:, 30]], clean["out"][:, :, ~visible[:, 30]])


@pytest.mark.parametrize("q_len", [3, 70])
def test_what_it_gives_for_a_hidden_cell_never_matters(attend, trains, q_len):
    """Past the diagonal, the function and its derivatives are NaN or infinite."""

    def make(gain, table):
        def score_mod(score, b, h, i, j):
            distance = i + (70 - q_len) - j + 1
            return score * gain * distance.sqrt() / distance + table[h, j] * distance.log()

        return score_mod

    def make_tame(gain, table):
        return lambda s, b, h, i, j: make(gain, table)(s, b, h, i, j.minimum(i + (70 - q_len)))

    tensors = qkv(1, 2, q_len, 70, 16) | {"gain": torch.tensor(0.7), "table": torch.randn(2, 70)}
    definition = reading(oracle.attention, make_tame)
    mask = ks.causal(q_len, 70)
    assert_matches_reference(reading(attend, make), tensors, definition=definition, mask=mask)


@pytest.mark.parametrize("q_len", [3, 70])
def test_a_visible_nan_from_it_shows(attend, q_len):
    def score_mod(score, b, h, i, j):
        return torch.where((i == 1) & (j == 5), math.nan, score)

    out = attend(**qkv(1, 1, q_len, 70, 16), score_mod=score_mod)
    assert out[0, 0].isnan().all(-1).tolist() == [row == 1 for row in range(q_len)]


@pytest.mark.parametrize("q_len", [3, 70])
@pytest.mark.parametrize(
    "index",
    [
        lambda i, j: j,
        lambda i, j: -1 - j,
        lambda i, j: j + (i * j) % 1,
        lambda i, j: 2**40 * (j // 50),
    ],
    ids=["key", "negative", "cell", "huge"],
)
def test_an_index_out_of_range_raises_only_in_a_visible_cell(attend, device, q_len, index):
    table = torch.randn(50, device=device)
    call = qkv(1, 2, q_len, 70, 16) | {"score_mod": lambda s, b, h, i, j: s + table[index(i, j)]}
    hiding = torch.zeros(1, 1, 1, 70).index_fill(3, torch.arange(50, 70), -math.inf)
    masked = attend(**call, mask=ks.valid_lengths(50, q_len, 70))
    torch.testing.assert_close(masked, attend(**call, bias=hiding))
    with pytest.raises(IndexError, match=r"out of range \(it reads tensors of shape \(50,\)\)"):
        attend(**call, mask=ks.valid_lengths([[50] * (q_len - 1) + [51]], q_len, 70))


def test_each_call_sees_the_current_values(attend, device):
    tensors, slopes, gain = qkv(1, 2, 20, 20, 16), torch.rand(2), 0.5

    def score_mod(score, b, h, i, j):
        return gain * score + slopes.to(score.device)[h] * (j - i)

    for _ in range(2):
        assert_matches_reference(attend, tensors, score_mod=score_mod)
        gain += 1
        slopes.mul_(0.5)


def test_the_same_call_gives_the_same_bits(attend, trains):
    def make(table):
        return lambda s, b, h, i, j: s + table[(i * j) % 7] + table[(i - j).clamp(-3, 3)]

    tensors = qkv(2, 2, 200, 200, 16) | {"table": torch.randn(7)}
    first, second = (results(reading(attend, make), tensors) for _ in range(2))
    assert all(same_bits(first[name], second[name]) for name in first)


@pytest.mark.parametrize("sizes", [(0, 2, 3, 3), (1, 2, 0, 3), (1, 2, 3, 0)], ids=str)
def test_empty_axes(attend, trains, sizes):
    def make(table):
        return lambda s, b, h, i, j: s + table[b, h, i, j]

    got = results(reading(attend, make), qkv(*sizes, 4) | {"table": torch.zeros(sizes)})
    assert not any(x.any() for x in got.values())

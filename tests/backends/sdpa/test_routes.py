"""Each way in which the sdpa back end runs a mask, against the oracle."""

import functools
import math
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import keyspan as ks
from keyspan.backends.contract import Problem
from keyspan.backends.partition import BlockCosts
from keyspan.backends.sdpa import routes
from keyspan.backends.sdpa.pieces import find_pieces
from keyspan.mask.core import spans_of
from tests import gpus
from tests.support import assert_matches_reference, qkv, random_call, results, same_bits

attend = functools.partial(ks.attention, backend="sdpa")

N = 90
LENGTHS = torch.tensor([N, 37, 0])
KEEP = torch.arange(N) < LENGTHS[:, None]


def tree_of(mask):
    ids = torch.arange(4 * 40).view(4, 40)
    ids[:, :15], ids[1, :25] = ids[0, :15].clone(), ids[0, :25].clone()
    return ks.pack(mask, ids).mask


def documents():
    return ks.documents(torch.arange(N)[None] // torch.tensor([[20], [1], [64]]))


# Masks, and the windows of the varlen calls that run them.
PIECES = {
    "padding": (lambda: ks.padding(KEEP), [(-1, -1)]),
    "holes": (lambda: ks.padding(torch.rand(3, N) < 0.6), [(-1, -1)]),
    "left padding": (lambda: ks.padding(KEEP.flip(1)) & ks.causal(N), [(-1, 0)]),
    "right padding": (lambda: ks.padding(KEEP) & ks.causal(N), [(-1, -1), (-1, 0)]),
    "padded rows": (lambda: ks.padding(KEEP, rows=True) & ks.causal(N), [(-1, 0)]),
    "documents": (documents, [(-1, -1)]),
    "causal documents": (lambda: documents() & ks.causal(N), [(-1, 0)]),
    "local documents": (lambda: documents() & ks.window(N, left=7, right=3), [(7, 3)]),
    "window": (lambda: ks.window(N, left=7, right=0), [(7, 0)]),
    "prefix": (lambda: ks.prefix_lm(30, N), [(-1, -1), (-1, 0)]),
    "chunk of a prompt": (lambda: ks.causal(20, N), [(-1, 0)]),
    "ragged cache": (lambda: ks.causal(1, N, offset=[5, 80, 0]), [(-1, -1)]),
    "prefix tree": (lambda: tree_of(ks.causal(40)), [(-1, 0)]),
    "prefix tree of windows": (lambda: tree_of(ks.window(40, left=9, right=0)), [(9, 0)]),
}


@pytest.fixture(params=["cpu", "cuda", "mps"])
def platform(request, monkeypatch):
    """Run as on each platform, with the smallest blocks."""
    smallest = BlockCosts(call=0, key=0, most=math.inf, by_sequence=False)
    monkeypatch.setattr(routes, "CPU_COSTS", smallest)
    monkeypatch.setattr(routes, "DEVICE_COSTS", smallest)
    with gpus.pretend(request.param):
        yield request.param


def tensors_for(mask, dtype=torch.float16):
    return qkv(mask.shape[0] if mask.shape[0] > 1 else 2, 4, *mask.shape[2:], 8, dtype, kv_heads=2)


@pytest.mark.parametrize("name", PIECES)
def test_common_masks_are_pieces(name):
    build, windows = PIECES[name]
    mask = spans_of(build())
    assert [call.window for call in find_pieces(mask, mask.shape[0], 32)] == windows


@pytest.mark.parametrize("seed", range(4))
def test_pieces_hold_just_the_visible_cells_of_any_mask(seed):
    rng, found = random.Random(seed), 0
    torch.manual_seed(seed)
    for _ in range(100):
        m, n = rng.randint(1, 9), rng.randint(1, 9)
        offsets = [rng.randint(-3, 6) for _ in range(2)]
        left, right = (rng.choice([None, 0, 1, 3]) for _ in range(2))
        mask = ks.window(m, n, left=left, right=right, offset=rng.choice([None, offsets]))
        other = ks.Mask.from_dense(torch.rand(2, 1, rng.choice([1, m]), n).expand(2, 1, m, n) < 0.8)
        mask = rng.choice([mask, mask & other, mask | ~other])
        cells = torch.block_diag(*mask.to_dense()[:, 0].expand(2, m, n))
        calls = find_pieces(spans_of(mask), 2, 32)
        held = torch.zeros(cells.shape)
        for call in calls or ():
            for piece in range(len(call.cu_queries) - 1):
                rows = torch.tensor(call.queries[slice(*call.cu_queries[piece : piece + 2])])
                keys = torch.tensor(call.keys[slice(*call.cu_keys[piece : piece + 2])])
                left, right = (None if limit < 0 else limit for limit in call.window)
                seen = ks.window(len(rows), len(keys), left=left, right=right).to_dense()[0, 0]
                held[rows[:, None], keys] += seen
        assert calls is None or torch.equal(held, cells.float())
        found += calls is not None
    assert found > 40


@pytest.mark.parametrize("name", PIECES)
def test_common_masks_are_right_and_let_no_nan_change_a_bit(platform, name):
    mask = PIECES[name][0]()
    tensors = tensors_for(mask)
    assert_matches_reference(attend, tensors, mask=mask)

    allowed = mask.to_dense()[:, 0].expand(len(tensors["q"]), -1, -1)
    row, key = allowed.shape[1] // 2, 18
    d_out = torch.randn_like(tensors["q"])
    clean = results(attend, tensors, d_out, mask=mask)
    for spoiled in ("q", "k", "v", "d_out"):
        is_row = spoiled in ("q", "d_out")
        given = tensors | {"d_out": d_out}
        given[spoiled] = given[spoiled].index_fill(
            2, torch.tensor(row if is_row else key), math.nan
        )
        flowing = given.pop("d_out")
        got = results(attend, given, flowing, mask=mask)
        touched = allowed[:, row] if is_row else allowed[:, :, key]
        for result in ("k", "v") if is_row else ("out", "q"):
            ours, theirs = got[result].transpose(1, 2), clean[result].transpose(1, 2)
            assert same_bits(ours[~touched], theirs[~touched]), (spoiled, result)
            assert ours[touched].isnan().all(), (spoiled, result)


@pytest.mark.parametrize("seed", range(20))
def test_random_calls_in_many_blocks(platform, seed):
    tensors, options = random_call(seed, torch.float64, (1, 40, 130, 200), (1, 8))
    tensors.pop("sinks", None)
    assert_matches_reference(attend, tensors, mask=options["mask"], scale=options["scale"])


@pytest.mark.parametrize("name", ["right padding", "window", "ragged cache"])
@pytest.mark.parametrize("biased", [False, True])
def test_keys_that_all_sequences_share(platform, name, biased):
    mask = PIECES[name][0]()
    tensors = tensors_for(mask)
    tensors |= {"k": tensors["k"][:1], "v": tensors["v"][:1]}
    if biased:
        tensors["bias"] = torch.randn(1, 4, *mask.shape[2:]).half()

    def shared(q, k, v, mask, bias=None):
        numbers = {"scale": q.shape[3] ** -0.5, "softcap": 0.0, "dropout": 0.0}
        return routes.attention(Problem(q, k, v, spans_of(mask), bias, None, None, **numbers))

    assert_matches_reference(shared, tensors, mask=mask)


def test_the_largest_float_in_unseen_keys_and_empty_rows_changes_nothing(platform):
    mask = ks.padding(KEEP, rows=True) & ks.causal(N)
    tensors = tensors_for(mask, torch.float32)
    padded, largest = ~KEEP[:, None, :, None], torch.finfo().max
    huge = {name: x.masked_fill(padded, largest) for name, x in tensors.items()}
    clean, got = (results(attend, x, mask=mask) for x in (tensors, huge))
    assert all(same_bits(clean[name], got[name]) for name in clean)


@pytest.mark.parametrize("length", [1, 3, 70])
@pytest.mark.parametrize("name", ["q", "k"])
def test_a_row_of_nan_scores_shows_where_nothing_is_hidden(name, length):
    tensors = qkv(1, 1, length, length, 8)
    tensors[name].fill_(math.nan)
    assert attend(**tensors).isnan().all()


def test_a_visible_nan_in_the_bias_spoils_only_its_row(platform):
    tensors, mask = qkv(1, 1, 9, 9, 8) | {"bias": torch.randn(1, 1, 9, 9)}, ks.causal(9)
    tensors["bias"][0, 0, 4, 2] = math.nan
    got, rows = results(attend, tensors, mask=mask), torch.arange(9)
    assert torch.equal(got["out"].isnan().any(3)[0, 0], rows == 4)
    assert torch.equal(got["k"].isnan().any(3)[0, 0], rows <= 4)
    assert torch.equal(got["bias"].isnan()[0, 0], (rows[:, None] == 4) & (rows <= 4))


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_is_not_positive(platform, scale):
    mask = documents() & ks.causal(N)
    assert_matches_reference(attend, tensors_for(mask), mask=mask, scale=scale)


def test_a_mask_that_hides_everything(platform):
    mask = ks.valid_lengths([0], 5)
    assert not any(x.any() for x in results(attend, tensors_for(mask), mask=mask).values())


@pytest.mark.parametrize("form", [lambda mask: mask, ks.Mask.to_dense], ids=["spans", "bool"])
def test_a_batch_too_large_for_one_launch(platform, form, monkeypatch):
    monkeypatch.setattr(routes, "MOST_SEQUENCES", 1)
    mask = ks.padding(KEEP) & ks.causal(N)
    tensors = tensors_for(mask) | {"bias": torch.randn(3, 1, 1, N).half()}
    assert_matches_reference(attend, tensors, mask=form(mask))


def test_varlen_of_pytorch_2_11_gets_a_key_head_for_each_query_head(monkeypatch):
    from torch.nn.attention import varlen

    def older(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, run=varlen.varlen_attn):
        return run(q, k, v, cu_q, cu_k, max_q, max_k, scale=scale, window_size=window_size)

    monkeypatch.setattr(varlen, "varlen_attn", older)
    mask = documents() & ks.causal(N)
    with gpus.pretend("cuda"):
        assert_matches_reference(attend, tensors_for(mask), mask=mask)


@pytest.mark.parametrize("name", ["left padding", "window", "padding"])
def test_heads_stay_inside_positions_and_a_mask_outlives_inference_mode(platform, name):
    mask = PIECES[name][0]()
    tensors = {
        x: y.transpose(1, 2).contiguous().transpose(1, 2) for x, y in tensors_for(mask).items()
    }
    with torch.inference_mode():
        attend(**tensors, mask=mask)
    assert results(attend, tensors, mask=mask)["out"].transpose(1, 2).is_contiguous()


def test_dropout_is_pytorchs_and_a_checkpoint_repeats_it():
    tensors = qkv(1, 2, 20, 20, 8)

    def theirs(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, None, 0.3, True)

    ours = functools.partial(checkpoint, attend, use_reentrant=False)
    got = results(lambda q, k, v: ours(q, k, v, ks.causal(20), dropout=0.3), tensors)
    torch.testing.assert_close(got, results(theirs, tensors))


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
@pytest.mark.parametrize("form", [lambda mask: mask, ks.Mask.to_dense], ids=["spans", "bool"])
def test_one_compiled_graph_obeys_each_mask_and_lets_no_nan_through(form, dropout):
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    tensors = tensors_for(ks.padding(KEEP))
    tensors["v"][2] = math.nan
    with gpus.pretend("cuda"):
        masks = ks.padding(KEEP) & ks.causal(N), ks.padding(KEEP.flip(1)) & documents()
        for mask, stance in zip(masks, ("default", "fail_on_recompile"), strict=True):
            with torch.compiler.set_stance(stance):
                got = results(compiled, tensors, mask=form(mask), dropout=dropout)
            torch.testing.assert_close(got, results(attend, tensors, mask=mask), atol=1e-2, rtol=0)


def test_a_traced_graph_keeps_no_mask():
    q, k, v = qkv(1, 1, 6, 6, 4).values()
    other = ks.window(6, left=1, right=1)
    for form in (lambda mask: mask, ks.Mask.to_dense):
        graph = make_fx(lambda q, k, v, mask: attend(q, k, v, mask))(q, k, v, form(ks.causal(6)))
        torch.testing.assert_close(graph(q, k, v, form(other)), attend(q, k, v, other))


@pytest.mark.parametrize("mask", [None, ks.causal(6), ks.causal(6).to_dense()])
def test_gradients_for_each_sample(mask):
    x = torch.randn(3, 1, 2, 6, 4)

    def loss(x, backend):
        return ks.attention(x, x, x, mask, backend=backend).square().sum()

    ours, right = (
        torch.vmap(torch.func.grad(loss), (0, None))(x, b) for b in ("sdpa", "reference")
    )
    torch.testing.assert_close(ours, right)

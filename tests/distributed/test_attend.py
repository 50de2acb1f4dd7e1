import functools
import random

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import keyspan as ks
from keyspan.distributed import Layout, attention, costs, deal
from tests import oracle
from tests.distributed.support import long_masks, square_mask, traffic, whole_attention
from tests.support import assert_matches_reference, qkv, results, same_bits


def random_calls(dtype, seeds, group=None):
    for seed in seeds:
        rng = random.Random(seed)
        torch.manual_seed(seed)
        batch, kv_heads, n = rng.choice([1, 3]), rng.choice([1, 2]), rng.choice([1, 2, 5, 67, 203])
        heads = kv_heads * rng.choice([1, 3])
        tensors = qkv(batch, heads, n, n, 16, dtype, kv_heads, rng.choice([16, 24]))
        if rng.random() < 0.5:
            tensors["sinks"] = torch.randn(heads).to(dtype)
        options = {"scale": rng.choice([None, 0.3]), "softcap": rng.choice([None, 2.0])}
        mask = square_mask(rng, batch, heads, n)
        assert_matches_reference(whole_attention, tensors, mask=mask, group=group, **options)


@pytest.mark.parametrize(
    ("dtype", "seeds"),
    [
        (torch.float32, range(40)),
        (torch.float64, range(40, 50)),
        (torch.bfloat16, range(50, 60)),
        (torch.float16, range(60, 70)),
    ],
    ids=str,
)
def test_outputs_and_gradients_are_those_of_one_process(on_ranks, dtype, seeds):
    on_ranks(random_calls, dtype, seeds)


def edges():
    for batch, n in [(1, 0), (0, 5), (2, 1)]:
        tensors = qkv(batch, 2, n, n, 8) | {"sinks": torch.randn(2)}
        for mask in (ks.causal(n), ks.full(n), ~ks.full(n)):
            assert_matches_reference(whole_attention, tensors, mask=mask)


def test_empty_shards_batches_and_masks(on_ranks):
    on_ranks(edges)


def under_a_chosen_backend():
    tensors, mask = qkv(1, 2, 70, 70, 8), ks.causal(70)
    with ks.backend("sdpa"):
        assert_matches_reference(whole_attention, tensors, mask=mask)
        with pytest.raises(ValueError, match='backend="sdpa" cannot take softcap'):
            whole_attention(**tensors, mask=mask, softcap=2.0)


def test_ks_backend_reaches_each_rank(on_ranks):
    on_ranks(under_a_chosen_backend)


def subgroups():
    pair, single = dist.new_group([0, 2]), dist.new_group([1])
    ours, theirs = (single, pair) if dist.get_rank() == 1 else (pair, single)
    with pytest.raises(ValueError, match="group leaves this process out"):
        Layout(ks.causal(4), theirs)
    random_calls(torch.float32, range(10) if ours is pair else range(10, 15), ours)


def test_subgroups_work_on_their_own(crews):
    crews[3].run(subgroups)


def strided_shards():
    layout = Layout(ks.causal(70))

    def attend(x, sharded=True):
        if not sharded:
            return ks.attention(*x.permute(2, 0, 3, 1, 4), layout.mask, sinks=[0.5, -1.0])
        q, k, v = layout.shard(x, 1).permute(2, 0, 3, 1, 4)
        return layout.gather(attention(q, k, v, layout, sinks=[0.5, -1.0]))

    packed = {"x": torch.randn(2, 70, 3, 2, 16)}
    torch.testing.assert_close(results(attend, packed), results(attend, packed, sharded=False))


def test_views_of_one_projection(on_ranks):
    on_ranks(strided_shards)


def one_gradient_at_a_time():
    mask, tensors = ks.causal(70), qkv(1, 2, 70, 70, 16) | {"sinks": torch.randn(2)}
    want = results(ks.attention, tensors, mask=mask)
    for name, x in tensors.items():
        others = {other: y for other, y in tensors.items() if other != name}
        got = results(whole_attention, {name: x}, mask=mask, **others)
        torch.testing.assert_close(got[name], want[name])


def test_frozen_inputs(on_ranks):
    on_ranks(one_gradient_at_a_time)


def repeat():
    tensors = qkv(2, 4, 300, 300, 32, kv_heads=2) | {"sinks": torch.randn(4)}
    before = {name: x.clone() for name, x in tensors.items()}
    first, second = (results(whole_attention, tensors, mask=ks.causal(300)) for _ in range(2))
    assert all(same_bits(first[name], second[name]) for name in first)
    assert all(same_bits(tensors[name], before[name]) for name in before)
    return [x.numpy().tobytes() for x in first.values()]


def test_the_same_bits_on_every_run_and_rank(on_ranks):
    first, *others = on_ranks(repeat)
    assert all(other == first for other in others)


def accuracy(dtype):
    def pytorch(q, k, v):
        return sdpa(q, k, v, is_causal=True)

    tensors = qkv(1, 4, 512, 512, 64, dtype)
    ours, theirs = results(whole_attention, tensors, mask=ks.causal(512)), results(pytorch, tensors)
    for name, want in results(pytorch, {name: x.double() for name, x in tensors.items()}).items():
        assert (ours[name] - want).norm() <= 2 * (theirs[name] - want).norm(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_error_is_at_most_twice_that_of_pytorch(on_ranks, dtype):
    on_ranks(accuracy, dtype)


def poison(seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        mask = square_mask(random.Random(seed), 2, 2, 90)
        dense = mask.to_dense().expand(2, 2, 90, 90)
        tensors, d_out = qkv(2, 2, 90, 90, 16), torch.randn(2, 2, 90, 16)
        clean = results(whole_attention, tensors, d_out, mask=mask)
        chosen = torch.rand(2, 2, 90) < 0.03
        value = [torch.nan, torch.inf, -1e30][seed % 3]

        def spoil(x, where=chosen, value=value):
            return x.masked_fill(where[..., None], value)

        bad_keys = tensors | {"k": spoil(tensors["k"]), "v": spoil(tensors["v"])}
        got = results(whole_attention, bad_keys, d_out, mask=mask)
        blind = ~(dense & chosen[:, :, None]).any(3)
        assert all(same_bits(got[name][blind], clean[name][blind]) for name in ("out", "q"))
        assert seed % 3 or got["out"][~blind].isnan().all()

        empty = ~dense.any(3)
        bad_rows = tensors | {"q": spoil(tensors["q"], chosen | empty)}
        got = results(whole_attention, bad_rows, spoil(d_out, chosen | empty), mask=mask)
        unseen = ~(dense & chosen[..., None]).any(2)
        assert all(same_bits(got[name][unseen], clean[name][unseen]) for name in "kv")
        assert not got["out"][empty].any()
        assert not got["q"][empty].any()


def test_nothing_hidden_changes_one_bit_across_ranks(on_ranks):
    on_ranks(poison, range(18))


def moved(name):
    n, key_bytes = 4096, 2 * 16 * 4
    mask = long_masks(n)[name]
    layout, tensors = Layout(mask), qkv(mask.shape[0], 4, n, n, 16, kv_heads=2)
    q, k, v = (layout.shard(x).requires_grad_() for x in tensors.values())
    kept = []
    remember = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with traffic() as forward, remember:
        out = attention(q, k, v, layout)
    with traffic() as backward:
        out.sum().backward()
    keys = int(costs(mask, deal(mask, dist.get_world_size())).received[dist.get_rank()])
    assert forward == [("all_reduce", 16), *[("all_to_all_single", keys * key_bytes)] * 2]
    assert max(x.shape[2] for x in kept if x.ndim == 4) <= q.shape[2] + keys
    return keys, sum(size for _, size in backward) / (2 * key_bytes)


@pytest.mark.parametrize("name", ["window", "packed", "padded rows"])
def test_a_rank_receives_and_holds_only_the_keys_that_it_sees(on_ranks, name):
    received, returned = zip(*on_ranks(moved, name), strict=True)
    assert sum(received) == sum(returned)
    assert name == "padded rows" or max(received) < 4096 / 10


def autocast():
    mask, tensors = ks.causal(70), qkv(1, 2, 70, 70, 16) | {"sinks": torch.randn(2)}
    with torch.autocast("cpu", torch.bfloat16), traffic() as narrow:
        got = results(whole_attention, tensors, mask=mask)
        want = results(ks.attention, tensors, mask=mask)
    torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)
    with traffic() as plain:
        results(whole_attention, {name: x.bfloat16() for name, x in tensors.items()}, mask=mask)
    assert [call for call in narrow if call[0] == "all_to_all_single"] == [
        call for call in plain if call[0] == "all_to_all_single"
    ]


def test_autocast_sends_16_bit_keys(on_ranks):
    on_ranks(autocast)


def wrapped(how):
    with torch.inference_mode(how == "inference_mode"):
        layout = Layout(ks.causal(70))

    def layers(q, k, v):
        return attention(attention(q, k, v, layout).tanh(), k, v, layout)

    def attend(q, k, v, run):
        return layout.gather(run(*map(layout.shard, (q, k, v))))

    checkpointed = functools.partial(checkpoint, layers, use_reentrant=False)
    run = checkpointed if how == "checkpoint" else layers
    tensors = qkv(1, 2, 70, 70, 16)
    want = results(
        lambda q, k, v: ks.attention(ks.attention(q, k, v, layout.mask).tanh(), k, v, layout.mask),
        tensors,
    )
    torch.testing.assert_close(results(attend, tensors, run=run), want)


@pytest.mark.parametrize("how", ["inference_mode", "checkpoint"])
def test_two_layers_under(on_ranks, how):
    on_ranks(wrapped, how)


def other_default_device():
    tensors, mask = qkv(2, 2, 70, 70, 16), ks.valid_lengths([70, 9], 70)
    want = ks.attention(**tensors, mask=mask, scale=0.5)
    with torch.device("meta"):
        got = whole_attention(**tensors, mask=mask, scale=0.5)
    torch.testing.assert_close(got, want)


def test_the_default_device_plays_no_part(on_ranks):
    on_ranks(other_default_device)


def second_derivative():
    tensors = qkv(2, 2, 21, 21, 8, torch.float64) | {"sinks": torch.randn(2, dtype=torch.float64)}
    leaves = [x.requires_grad_() for x in tensors.values()]

    def penalty_gradients(attend, mask):
        out = attend(**tensors, mask=mask)
        gradients = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in gradients), leaves)

    for mask in ks.causal(21), ks.valid_lengths([21, 4], 21, rows=True):
        expected = penalty_gradients(functools.partial(ks.attention, backend="reference"), mask)
        torch.testing.assert_close(penalty_gradients(whole_attention, mask), expected)


def test_second_derivatives_are_those_of_one_process(on_ranks):
    on_ranks(second_derivative)


def with_a_score_function():
    def through(attend):
        def call(table, gains, **arguments):
            relative = ks.relative_bias(table, n)
            return attend(**arguments, score_mod=lambda s, *at: relative(s * gains[at[2]], *at))

        return call

    for n in (1, 203):
        tensors = qkv(2, 2, n, n, 16) | {"table": torch.randn(2, 31), "gains": torch.randn(n)}
        mask = ks.window(n, left=50, right=3) & ks.valid_lengths([n, n // 2], n)
        definition = through(oracle.attention)
        assert_matches_reference(through(whole_attention), tensors, definition, mask=mask)

    q, short = tensors["q"], torch.zeros(n - 1)
    with pytest.raises(IndexError, match="out of range"):  # the last row is on one rank
        whole_attention(q, q, q, mask, score_mod=lambda s, b, h, i, j: s + short[i])
    with pytest.raises(ValueError, match="Ranks disagree on score_mod"):
        whole_attention(q, q, q, mask, score_mod=lambda s, *_: s * dist.get_rank())


def test_a_score_function_gets_the_positions_of_the_whole_sequence(on_ranks):
    on_ranks(with_a_score_function)


def shared_keys():
    tensors = qkv(1, 2, 50, 50, 8) | {"q": torch.randn(3, 2, 50, 8)}
    for mask in ks.causal(50), ks.valid_lengths([40, 9, 30], 50):
        assert_matches_reference(whole_attention, tensors, mask=mask)


def test_keys_with_a_batch_of_one_serve_every_sequence(on_ranks):
    on_ranks(shared_keys)

"""`DTensor`s on a mesh of gloo processes, against the same call in one process."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import keyspan as ks
from tests.distributed.support import Crew
from tests.support import qkv, results


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    crew = Crew(2, tmp_path_factory)
    yield crew.run
    crew.stop()


def spread(x, placement):
    return distribute_tensor(x, init_device_mesh("cpu", (2,)), [placement])


def sharded(function, placement):
    """`function` by way of sharded queries, and of keys and values that start out whole."""

    def call(q, k, v, **options):
        q, k, v = (type(like).from_local(x, like.device_mesh, [Replicate()]) for x in (q, k, v))
        found = function(q.redistribute(placements=[placement]), k, v, **options)
        found = found if isinstance(found, tuple) else (found,)
        assert all(x.placements == (placement,) for x in found)
        return tuple(x.full_tensor() for x in found)

    like = spread(torch.ones(1), Replicate())
    return call


def check_attention(axis, batch, kv_heads):
    tensors = qkv(batch, 4, 6, 6, 8, kv_heads=kv_heads)
    tensors |= {"bias": torch.randn(1, 4, 6, 6), "sinks": torch.randn(4)}
    cells = torch.rand(batch, 4, 6, 6) < 0.6
    for mask in None, ks.causal(6), ks.Mask.from_dense(cells), cells[:, :1]:
        got, want = (
            results(function, tensors, mask=mask, return_lse=True)
            for function in (sharded(ks.attention, Shard(axis)), ks.attention)
        )
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("batch", "kv_heads"), [(2, 4), (3, 2), (1, 1)])
def test_attention(on_ranks, axis, batch, kv_heads):
    on_ranks(check_attention, axis, batch, kv_heads)


def check_score_mod(axis):
    def reading(function):
        def call(table, **tensors):
            return function(**tensors, score_mod=lambda s, *cell: s * table[cell], return_lse=True)

        return call

    tensors = qkv(3, 4, 6, 6, 8) | {"table": torch.randn(3, 4, 6, 6)}
    functions = sharded(ks.attention, Shard(axis)), ks.attention
    torch.testing.assert_close(*[results(reading(function), tensors) for function in functions])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_score_function_gets_the_whole_batchs_indices(on_ranks, axis):
    on_ranks(check_score_mod, axis)


def check_drop_in(axis):
    tensors, attend = qkv(2, 4, 6, 6, 8, kv_heads=2), ks.scaled_dot_product_attention
    cells = torch.rand(2, 4, 6, 6) < 0.6
    for mask in None, cells, cells[0, 0], cells.float().log():
        options = {"attn_mask": mask, "is_causal": True, "enable_gqa": True}
        want = attend(*tensors.values(), **options)
        inputs = [spread(x, Shard(axis)) for x in tensors.values()]
        torch.testing.assert_close(attend(*inputs, **options).full_tensor(), want)
        if mask is not None:
            options["attn_mask"] = spread(mask, Shard(axis) if mask.ndim == 4 else Replicate())
            torch.testing.assert_close(attend(*inputs, **options).full_tensor(), want)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_drop_in(on_ranks, axis):
    on_ranks(check_drop_in, axis)


def dropped_weights():
    zeros, identity = torch.zeros(2, 1, 16, 4), torch.eye(16).repeat(2, 1, 1, 1)
    q, v = spread(zeros, Shard(0)), spread(identity, Shard(0))
    return ks.attention(q, q, v, dropout=0.5).to_local().tolist()


def test_ranks_with_one_seed_drop_different_weights(on_ranks):
    first, second = on_ranks(dropped_weights)
    assert first != second


def check_refusals():
    x = torch.randn(2, 6, 4, 8)
    with pytest.raises(ValueError, match=r"keyspan\.distributed"):
        ks.attention(*[spread(x, Shard(2))] * 3)
    with pytest.raises(ValueError, match="3 heads"):
        ks.attention(spread(x, Shard(1)), x[:, :3], x[:, :3])


def test_refusals(on_ranks):
    on_ranks(check_refusals)

import pytest
import torch
import torch.distributed as dist

import keyspan as ks
from keyspan.distributed import Layout, deal
from tests.distributed.support import traffic
from tests.support import same_bits

DTYPES = torch.float32, torch.bfloat16, torch.bool, torch.int16, torch.int64, torch.complex64


def round_trips():
    for n in (0, 1, 2, 11):
        layout = Layout(ks.causal(n))
        assert torch.equal(
            layout.positions, deal(layout.mask, dist.get_world_size())[dist.get_rank()]
        )
        for dtype in DTYPES:
            for shape, dim in [((n,), 0), ((2, n), -1), ((2, 3, n, 4), 2), ((0, n, 1), 1)]:
                whole = (torch.randn(shape) * 3).round().to(dtype)
                part = layout.shard(whole, dim)
                assert torch.equal(part, whole.index_select(dim, layout.positions))
                assert same_bits(layout.gather(part, dim), whole)


def test_gather_undoes_shard_for_any_dtype_axis_and_length(on_ranks):
    on_ranks(round_trips)


def gradients():
    layout = Layout(ks.causal(11))
    x, weights = torch.randn(2, 3, 11, requires_grad=True), torch.randn(2, 3, 11)
    (want,) = torch.autograd.grad((x.sin() * weights).sum(), x, create_graph=True)
    one_loss = (layout.gather(layout.shard(x).sin()) * weights).sum()
    loss_of_a_shard = (layout.shard(x).sin() * layout.shard(weights)).sum()
    for loss in (one_loss, loss_of_a_shard):
        (got,) = torch.autograd.grad(loss, x, create_graph=True)
        torch.testing.assert_close(got, want)
        (second,) = torch.autograd.grad(got.sum(), x)
        torch.testing.assert_close(second, -x.sin() * weights)


def test_every_rank_gets_the_gradients_of_one_process(on_ranks):
    on_ranks(gradients)


def shard_alone():
    layout = Layout(ks.causal(12))
    layout.positions.zero_()
    with traffic() as calls:
        return layout.shard(torch.arange(12), 0).tolist(), calls, repr(layout)


def test_shard_sends_nothing_and_positions_are_a_copy(on_ranks):
    shards, calls, texts = zip(*on_ranks(shard_alone), strict=True)
    assert list(shards) == [rows.tolist() for rows in deal(ks.causal(12), len(shards))]
    assert not any(calls)
    assert f"rank 1 of {len(shards)}: {len(shards[1])} rows" in texts[1]


def refusals():
    layout = Layout(ks.causal(12))
    with pytest.raises(ValueError, match=r"x is \(1, 12, 2, 4\), but dim 2 must hold 12"):
        layout.shard(torch.zeros(1, 12, 2, 4))
    with pytest.raises(ValueError, match=r"x is \(1, 12\), but dim 2"):
        layout.shard(torch.zeros(1, 12))
    with pytest.raises(TypeError, match="x is a list"):
        layout.shard([0] * 12, 0)
    with pytest.raises(TypeError, match="sparse"):
        layout.shard(torch.zeros(12).to_sparse(), 0)
    with pytest.raises(ValueError, match="this rank's shard"):
        layout.gather(torch.zeros(12), 0)
    with pytest.raises(TypeError, match="group is a list"):
        Layout(ks.causal(12), [0, 1])


def test_refusals(on_ranks):
    on_ranks(refusals)


def test_a_layout_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        Layout(ks.causal(4))

import random

import pytest
import torch

import keyspan as ks
from keyspan.distributed import costs, deal
from tests.distributed.support import long_masks, square_mask


def loads(mask, shards):
    work = mask.row_counts().sum((0, 1))
    return torch.stack([work[rows].sum() for rows in shards]).double()


def runs(rows):
    return int((rows.diff() > 1).sum()) + bool(len(rows))


@pytest.mark.parametrize("seed", range(60))
def test_any_mask_is_dealt_evenly_and_in_few_runs(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    n, ranks = rng.choice([0, 1, 2, 7, 100, 601]), rng.choice([1, 2, 3, 5, 8, 13])
    mask = square_mask(rng, 2, 3, n)
    shards = deal(mask, ranks)
    assert len(shards) == ranks
    assert torch.cat(shards).sort().values.tolist() == list(range(n))
    assert all((rows.diff() > 0).all() for rows in shards)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    assert sum(map(runs, shards)) <= 2 * ranks - 1
    heaviest_row = max(mask.row_counts().sum((0, 1)).tolist(), default=0)
    assert loads(mask, shards).max() <= 1.01 * loads(mask, shards).mean() + 2 * heaviest_row


@pytest.mark.parametrize(
    ("n", "ranks"), [(4099, 2), (4099, 3), (50_000, 7), (2**17, 64), (2**20, 512)]
)
def test_the_busiest_rank_is_within_3_percent_of_the_mean(n, ranks):
    for name, mask in long_masks(n).items():
        work = loads(mask, deal(mask, ranks))
        assert work.max() <= 1.03 * work.mean(), name


def test_a_few_rows_that_see_everything_are_spread_out():
    n = 2**15
    seeing = (torch.arange(n) < 256).view(1, 1, n, 1) * n
    mask = ks.window(n, left=16, right=16) | ks.Mask.from_spans(0 * seeing, seeing, n)
    work = loads(mask, deal(mask, 8))
    assert work.max() <= 1.05 * work.mean()


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
@pytest.mark.parametrize("name", ["packed", "packed both ways", "window"])
def test_local_masks_move_a_small_share_of_an_all_gather(name, ranks):
    n = 2**16
    mask = long_masks(n)[name]
    received = costs(mask, deal(mask, ranks)).received
    assert received.sum() <= (0.02 if name == "window" else 0.06) * n * (ranks - 1)


def test_even_work_is_cut_into_one_run_a_rank():
    mask = ks.documents(torch.arange(4096) // 128) & ks.causal(4096)
    shards = deal(mask, 8)
    assert torch.equal(torch.cat(shards), torch.arange(4096))
    assert not costs(mask, shards).received.any()


@pytest.mark.parametrize("seed", range(20))
def test_costs_count_what_the_dense_mask_shows(seed):
    torch.manual_seed(seed)
    mask = square_mask(random.Random(seed), 2, 3, 50)
    dense, shards = mask.to_dense(), torch.randperm(50).split([20, 0, 1, 29])
    counted = costs(mask, shards)
    for rank, rows in enumerate(shards):
        seen = dense[:, :, rows].any(2).any(1)
        assert counted.work[rank] == dense[:, :, rows].sum()
        assert counted.received[rank] == seen.sum() - seen[:, rows].sum()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: deal(ks.causal(4).to_dense(), 2), TypeError, "mask is a Tensor"),
        (lambda: deal(None, 2), TypeError, "ks.full"),
        (lambda: deal(ks.causal(4, 6), 2), ValueError, "q_len equal to kv_len"),
        (lambda: deal(ks.causal(4), 0), ValueError, "ranks is 0"),
        (lambda: deal(ks.causal(4), 1.5), ValueError, "ranks holds 1.5"),
        (lambda: costs(ks.causal(4), [[0, 4]]), ValueError, "shards holds 4"),
        (lambda: costs(ks.causal(4), [0, 1]), ValueError, "one vector of positions per rank"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()

"""Two single-threaded processes against one, and computed layouts for up to 512 ranks."""

import os
import random
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import keyspan as ks
from benchmarks.cases import Case, draw
from benchmarks.race import race, report
from keyspan.distributed import Layout, attention, costs, deal

SHAPE = (1, 4, 16384, 64)
TOKENS, RANKS = 2**20, (8, 64, 512)
KEY_BYTES = 2 * 8 * 128 * 2  # a key and its value: 8 heads of 128 in bfloat16


def main():
    print(f"Measured: {SHAPE}, gloo on loopback, one thread a process")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (Path(folder, "store").as_uri(),), nprocs=2)
    print(f"\nComputed, not measured: {TOKENS:,} tokens, one layer's forward pass\n")
    print(table())


def measure(rank, store):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    for kind in ("causal", "documents", "window"):
        for backward in (False, True):
            times = two_against_one(Case(kind, 1, SHAPE[2]).mask(), backward)
            if rank == 0:
                report(f"{kind}, {'forward + backward' if backward else 'forward'}", times)
    dist.destroy_process_group()


def two_against_one(mask, backward):
    """Each turn ends at a barrier, so it lasts until the slower rank is done."""
    torch.manual_seed(0)
    layout, whole = Layout(mask), draw(SHAPE, 4)
    shards = [layout.shard(x) for x in whole]

    def step(function, q, k, v, d_out, how):
        inputs = [x.detach().requires_grad_(backward) for x in (q, k, v)]
        out = function(*inputs, how)
        return (out, *torch.autograd.grad(out, inputs, d_out)) if backward else (out,)

    def two():
        step(attention, *shards, layout)
        dist.barrier()

    def one():
        if dist.get_rank() == 0:
            step(ks.attention, *whole, mask)
        dist.barrier()

    want = [layout.shard(x) for x in step(ks.attention, *whole, mask)]
    torch.testing.assert_close(step(attention, *shards, layout), want, rtol=1e-4, atol=1e-4)
    return race({"keyspan": two, "one process": one})


def long_masks():
    n, rng = TOKENS, random.Random(0)
    lengths = torch.tensor([int(2048 * rng.lognormvariate(0, 1)) for _ in range(1024)])
    ids = torch.repeat_interleave(lengths)[:n]
    return {
        "causal": ks.causal(n),
        "packed causal documents": ks.documents(ids) & ks.causal(n),
        "causal, 40% padding": ks.valid_lengths([n * 3 // 5], n, rows=True) & ks.causal(n),
        "window of 4,096": ks.window(n, left=4095, right=0),
    }


def zigzag(ranks):
    """Rank r takes chunks r and 2 * ranks - 1 - r, which balances a plain causal mask."""
    chunks = torch.arange(TOKENS).tensor_split(2 * ranks)
    return [torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(ranks)]


def table():
    """The busiest rank's work over the mean, and the MiB that a rank receives, in Markdown."""
    lines = [
        "| mask | ranks | busiest | zigzag's busiest | mean MiB | most MiB | all-gather MiB |",
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: |",
    ]
    for name, mask in long_masks().items():
        by_row = mask.row_counts().flatten()
        for ranks in RANKS:
            work, received = costs(mask, deal(mask, ranks))
            theirs = torch.stack([by_row[rows].sum() for rows in zigzag(ranks)])
            busiest = [f"{x.max() / x.double().mean():.2f}" for x in (work, theirs)]
            keys = received.double().mean(), received.max(), TOKENS - TOKENS // ranks
            sizes = [f"{int(count) * KEY_BYTES / 2**20:,.0f}" for count in keys]
            lines.append(f"| {' | '.join([name, str(ranks), *busiest, *sizes])} |")
    return "\n".join(lines)

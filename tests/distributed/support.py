"""Processes that run checks for the tests, and what those checks share."""

import contextlib
import datetime
import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist

import keyspan as ks
import keyspan.distributed

LOOPBACK = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
PATIENCE = 600  # seconds; only a hang should ever reach it


class Crew:
    """A process group. After a failure its ranks may be out of step, so it starts afresh."""

    def __init__(self, size, folders):
        self.size, self.folders, self.processes, self.pipes = size, folders, [], []

    def run(self, function, *arguments):
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments))
        try:
            return self._answers()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.processes, self.pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = (self.folders.mktemp("gloo") / "store").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, store, theirs))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def _answers(self):
        answers = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in answers]:
            ready = wait(waiting, PATIENCE)
            assert ready, f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                failure, answers[pipe] = pipe.recv()
                assert not failure, f"on rank {self.pipes.index(pipe)}:\n{failure}"
        return [answers[pipe] for pipe in self.pipes]


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store, timeout, size, rank)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((None, function(*arguments)))
        except BaseException:  # what pytest.raises throws is not an Exception
            pipe.send((traceback.format_exc(), None))


def whole_attention(q, k, v, mask, *, group=None, backend=None, **options):
    """`ks.attention` by way of shards, or in one process if a `backend` is named."""
    if backend is not None:
        return ks.attention(q, k, v, mask, backend=backend, **options)
    layout = keyspan.distributed.Layout(mask, group)
    shards = [layout.shard(x) for x in (q, k, v)]
    return layout.gather(keyspan.distributed.attention(*shards, layout, **options))


def last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


@contextlib.contextmanager
def traffic():
    """List each collective in the block as `(name, the bytes that it delivers to this rank)`."""
    calls = []

    def spy(name):
        def call(result, *arguments, collective=getattr(dist, name), **options):  # noqa: B008
            parts = result if isinstance(result, list) else [result]
            calls.append((name, sum(getattr(part, "nbytes", 0) for part in parts)))
            return collective(result, *arguments, **options)

        return call

    names = "all_reduce", "all_to_all_single", "all_gather", "all_gather_object"
    with mock.patch.multiple(dist, **{name: spy(name) for name in names}):
        yield calls


def long_masks(n):
    """The masks that balance is promised for. Documents have very uneven lengths."""
    draw = torch.Generator().manual_seed(n)
    lengths = (torch.randn(4096, generator=draw).exp() * n / 256).long().clamp(1, n // 16)
    documents = ks.documents(torch.repeat_interleave(lengths)[:n])
    return {
        "causal": ks.causal(n),
        "packed": documents & ks.causal(n),
        "packed both ways": documents,
        "padded keys": ks.valid_lengths([n * 3 // 5], n) & ks.causal(n),
        "padded rows": ks.valid_lengths([n * 3 // 5, n // 7], n, rows=True) & ks.causal(n),
        "padded left": ks.padding(torch.arange(n) > n * 0.9, rows=True),
        "window": ks.window(n, left=n // 256, right=0),
    }


def square_mask(rng, batch, heads, n):
    """A random self-attention mask, with or without a batch and heads of its own."""
    batch, heads = rng.choice([1, batch]), rng.choice([1, heads])
    makers = [
        lambda: ks.causal(n),
        lambda: ks.window(n, left=rng.randrange(40), right=rng.randrange(10)),
        lambda: ks.valid_lengths(torch.randint(n + 1, (batch,)), n, rows=rng.random() < 0.5),
        lambda: ks.documents((torch.rand(batch, n) < 0.05).cumsum(1)),
        lambda: ks.Mask.from_spans(*torch.randint(n + 1, (2, batch, heads, n, 2)), n),
        lambda: ks.Mask.from_dense(torch.rand(batch, heads, n, n) < rng.random() ** 4),
    ]
    a, b = rng.choice(makers)(), rng.choice(makers)()
    return rng.choice([a, a, a & b, a | b, ~a])

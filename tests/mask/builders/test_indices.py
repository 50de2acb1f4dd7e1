"""The builders that take indices, against their rules as dense tensors."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
import torch

import keyspan as ks
from tests.masks import assert_is


def totals(lengths):
    return [0, *itertools.accumulate(lengths)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_varlen_is_a_block_for_each_sequence(seed, causal):
    rng = random.Random(seed)
    queries = rng.choices([0, 1, 2, 5], k=seed % 5)
    keys = rng.choices([0, 1, 3, 7], k=seed % 5) if seed % 2 else queries
    blocks = [torch.ones(q, k, dtype=torch.bool) for q, k in zip(queries, keys, strict=True)]
    if causal:
        blocks = [block.tril(block.shape[1] - block.shape[0]) for block in blocks]
    cells = torch.block_diag(torch.ones(0, 0, dtype=torch.bool), *blocks)
    cu_k = totals(keys) if seed % 2 else None
    assert_is(ks.varlen(totals(queries), cu_k, causal=causal), cells[None, None])


@pytest.mark.parametrize("seed", range(30))
def test_selected_is_the_union_of_its_blocks(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kv_len, block = rng.choice([0, 1, 7, 16, 50]), rng.choice([1, 1, 2, 5, 64])
    shape = [rng.choice(sizes) for sizes in ([0, 1, 2, 2], [1, 3], [0, 1, 6, 6], [0, 1, 4, 20])]
    indices = torch.randint(-1, -(-kv_len // block), shape, generator=generator)
    cells = (torch.arange(kv_len) // block == indices[..., None]).any(3)
    assert_is(ks.selected(indices, kv_len, block=block), cells)


@pytest.mark.parametrize("seed", range(40))
def test_paged_is_each_token_up_to_the_query(seed):
    rng = random.Random(seed)
    batch, q_len, page_size = (
        rng.choice([0, 1, 3, 3]),
        rng.choice([0, 1, 4, 9]),
        rng.choice([1, 3, 4]),
    )
    kv_len = 8 * page_size + rng.randrange(page_size)
    table, lengths = [], [rng.randint(0, 6 * page_size) for _ in range(batch)]
    cells = torch.zeros(batch, 1, q_len, kv_len, dtype=torch.bool)
    for b, length in enumerate(lengths):
        pages = rng.sample(range(8), 6)  # sequences may share pages, as under a common prompt
        pages = sorted(pages) if rng.random() < 0.5 else pages
        used = -(-length // page_size)
        table.append(pages[:used] + [rng.choice([-1, 0, 2**62])] * (6 - used))
        for i, token in itertools.product(range(q_len), range(length)):
            slot = pages[token // page_size] * page_size + token % page_size
            cells[b, 0, i, slot] = token <= length - q_len + i
    table = torch.tensor(table, dtype=torch.int64).view(batch, 6)
    assert_is(ks.paged(table, lengths, q_len, kv_len, page_size=page_size), cells)


@pytest.mark.parametrize(
    "form", [tuple, np.array, lambda x: np.array(x, np.uint8), lambda x: torch.tensor(x).int()]
)
def test_every_form_of_input_gives_the_same_mask(form):
    assert ks.varlen(form([0, 2, 5]), form([0, 1, 4])).equal(ks.varlen([0, 2, 5], [0, 1, 4]))
    assert ks.selected(form([[100, 0]]), 999, block=9).equal(ks.selected([[100, 0]], 999, block=9))
    paged = ks.paged([[100, 1]], [12], 2, 999, page_size=9)
    assert ks.paged(form([100, 1]), form([12]), 2, 999, page_size=9).equal(paged)


def test_memory_does_not_grow_with_the_keys():
    slots = 2**31 - 1
    tracemalloc.start()
    masks = [
        ks.varlen([0, 1, 2], [0, 5, slots]),
        ks.selected([[slots - 1, 0, 7]], slots),
        ks.paged([[2**26, 0, 9]], [40], 2, slots, page_size=16),
        ks.paged(torch.arange(1024), 4096, 4096, slots, page_size=4),  # adjacent pages are one span
    ]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert [mask.row_counts().max() for mask in masks] == [slots - 5, 3, 40, 4096]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ks.varlen([2, 3]), ValueError, "cu_q is .* start at 0"),
        (lambda: ks.varlen([0, 1, 3], [0, 3, 2]), ValueError, "cu_k is .* never fall"),
        (lambda: ks.varlen([]), ValueError, "cu_q has shape"),
        (lambda: ks.varlen([[0, 3]]), ValueError, "cu_q has shape"),
        (lambda: ks.varlen([0, 1], [0, 1, 2]), ValueError, "cu_q has 2 entries and cu_k 3"),
        (lambda: ks.varlen([0, 2**30]), ValueError, r"limit is 2\*\*28"),
        (lambda: ks.varlen([0, 3], causal="no"), TypeError, "causal is 'no'"),
        (lambda: ks.selected([[4]], 4), ValueError, r"indices holds 4.* -1\.\.3"),
        (lambda: ks.selected([[3]], 5, block=2), ValueError, "indices holds 3"),
        (lambda: ks.selected([[-2]], 4), ValueError, "indices holds -2"),
        (lambda: ks.selected([[[0]]], 4), ValueError, r"indices\[:, None\]"),
        (lambda: ks.selected([[True]], 4), TypeError, "must hold integers"),
        (lambda: ks.selected([[0]], 4, block=0), ValueError, "block is 0"),
        (lambda: ks.paged([[0, -1]], [3], 1, 8, page_size=2), ValueError, r"table\[0, 1\] is -1"),
        (lambda: ks.paged([[3]], [2], 1, 7, page_size=2), ValueError, r"table\[0, 0\] is 3"),
        (lambda: ks.paged([[0, 1, 1]], [5], 1, 8, page_size=2), ValueError, "page 1 twice"),
        (lambda: ks.paged([[0]], [3], 1, 8, page_size=2), ValueError, "lengths holds 3"),
        (lambda: ks.paged([[0], [1]], [1], 1, 8, page_size=2), ValueError, "one length for each"),
        (lambda: ks.paged([[0]], [1], 1, 8, page_size=0), ValueError, "page_size is 0"),
    ],
)
def test_bad_input_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


COMPILED = {
    "varlen": (lambda cu: ks.varlen(cu, causal=True), [[0, 2, 6], [0, 5, 6]]),
    "varlen, combined": (lambda cu: ks.causal(6) & ks.varlen(cu, cu), [[0, 2, 6], [0, 5, 6]]),
    "selected": (lambda x: ks.selected(x, 6, block=2), [[[0, 2]] * 6, [[1, -1]] * 6]),
    "paged": (lambda x: ks.paged(x, x[:1] + 4, 6, 6, page_size=2), [[2, 0, 1], [0, 1, 2]]),
}


@pytest.mark.parametrize("options", [{}, {"fullgraph": True}, {"fullgraph": True, "dynamic": True}])
@pytest.mark.parametrize(("build", "inputs"), COMPILED.values(), ids=COMPILED)
def test_one_graph_serves_new_indices(build, inputs, options):
    def step(x, indices):
        return ks.attention(x, x, x, build(indices))

    torch.compiler.reset()
    x = torch.randn(1, 2, 6, 8)
    compiled = torch.compile(step, backend="aot_eager", **options)
    for stance, indices in zip(["default", "fail_on_recompile"], inputs, strict=True):
        with torch.compiler.set_stance(stance):
            out = compiled(x, torch.tensor(indices))
        assert torch.equal(out, step(x, torch.tensor(indices)))


def test_compiled_totals_that_do_not_fit_the_inputs_raise():
    def step(x, cu):
        return ks.attention(x, x, x, ks.varlen(cu))

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    with pytest.raises((RuntimeError, ValueError), match=r"assertion failed|do not fit"):
        compiled(torch.randn(1, 2, 6, 8), torch.tensor([0, 2, 5]))

"""A plan says what its mask says, whatever that was made from, and stays small."""

import itertools
import random
import signal

import numpy as np
import pytest
import torch

import keyspan as ks
from keyspan.backends.plan import plan_of
from keyspan.backends.plan.layout import FULL, TILE
from keyspan.mask import builders
from keyspan.mask.core import spans_of
from tests.masks import composed
from tests.support import run_python

GRAINS = (1, 8, 16, 64)


def stretches_of(plan, tile):
    """Read a tile's stretches as `layout` describes them, each with its bitmasks or None."""
    first, count, own_before, lent, borrowed, _ = plan.tiles[tile].tolist()
    places = list(range(first, first + count - borrowed))
    places[own_before:own_before] = range(lent, lent + borrowed)
    for *ranges, bitmask, step in plan.stretches[places].tolist():
        own = None if bitmask == FULL else plan.bitmasks[bitmask + np.arange(ranges[1]) * step]
        yield *ranges, step, own


def cells_of(plan, grain):
    batch, heads, q_len, kv_len = plan.shape
    cells = np.zeros((len(plan.tiles) - 1, TILE, kv_len), bool)
    for tile in range(len(cells)):
        reached = 0
        for key, keys, row, rows, _, bitmasks in stretches_of(plan, tile):
            assert reached <= key < key + keys <= kv_len
            reached = key + keys
            assert row % grain == rows % grain == 0 <= row < row + rows <= TILE
            if bitmasks is None:
                cells[tile, row : row + rows, key:reached] = True
            else:
                bits = bitmasks >> np.arange(TILE)[:, None] & 1
                assert bits.sum() == bits[row : row + rows].sum() > 0
                cells[tile, :, key:reached] = bits
    cells = cells.reshape(batch, heads, plan.tiles_per_head * TILE, kv_len)
    return torch.from_numpy(cells[:, :, :q_len])


def contents(plan):
    """All that a kernel reads of a plan, wherever that is stored."""
    tiles = [
        [(*numbers, None if own is None else own.tolist()) for *numbers, own in stretches]
        for stretches in (stretches_of(plan, tile) for tile in range(len(plan.tiles) - 1))
    ]
    return plan.shape, plan.tiles["work"].tolist(), tiles


def size_of(plan):
    return plan.tiles.nbytes + plan.stretches.nbytes + plan.bitmasks.nbytes


def random_masks():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        yield composed(rng, rng.choice([1, 2]), *rng.choices([0, 1, 9, 64, 70, 200], k=2), 1)
    holes = torch.rand(2, 700) < 0.7
    wide = [ks.padding(holes), ks.padding(holes, rows=True), ks.window(700, left=300, right=9)]
    for mask in [*wide, ks.padding(holes | (torch.arange(700) > 20)), ks.causal(300, 700)]:
        yield mask, mask.to_dense()


def test_a_plan_reproduces_its_mask_from_spans_or_cells():
    for (mask, cells), grain in itertools.product(random_masks(), GRAINS):
        plan = plan_of(spans_of(mask), grain)
        assert torch.equal(cells_of(plan, grain), cells)
        assert contents(plan_of(cells.contiguous(), grain)) == contents(plan)


@pytest.mark.parametrize("distinct", list(itertools.product([1, 2], [1, 3], [1, 70], [1, 150])))
def test_strides_do_not_change_a_plan(distinct):
    torch.manual_seed(0)
    cells = (torch.rand(distinct) < 0.6).expand(2, 3, 70, 150)
    want = contents(plan_of(cells.contiguous(), 16))
    spread = torch.stack([~cells, cells], -1)[..., 1]
    inset = torch.nn.functional.pad(cells, (3, 2, 1, 0))[:, :, 1:, 3:-2]
    for view in (cells, cells.mT.contiguous().mT, spread, inset):
        assert contents(plan_of(view, 16)) == want


def test_spans_keep_their_plan_and_a_tensor_does_not():
    mask, cells = ks.causal(70), torch.ones(1, 1, 70, 70, dtype=torch.bool)
    assert plan_of(spans_of(mask), 16) is plan_of(spans_of(mask), 16)
    plan_of(cells, 16)
    assert torch.equal(cells_of(plan_of(cells.tril_(), 16), 16), mask.to_dense())


def test_heaviest_first():
    plan = plan_of(spans_of(ks.valid_lengths([5, 200, 90], 200)), 16)
    assert plan.heaviest_first.tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    "make",
    [
        ks.full,
        ks.causal,
        lambda n: ks.window(n, left=n // 3, right=0),
        lambda n: ks.documents(torch.arange(n) // (n // 7)) & ks.causal(n),
        lambda n: ks.valid_lengths([n // 2], n, rows=True),
        lambda n: builders.global_tokens(torch.arange(n) % (n // 4) == 0),
        lambda n: builders.block_diffusion(16, n // 2),
    ],
)
def test_size_is_linear(make):
    for n in (2**12, 2**18):
        plan = plan_of(spans_of(make(n)), 16)
        assert size_of(plan) <= 32 * n


def key_masks(n):
    keys = torch.arange(n)
    runs = (torch.rand(n // 30 + 1) < 0.5).repeat_interleave(30)[:n]
    return [keys % 5 != 0, keys % 20 < 10, keys % 200 < 100, torch.rand(n) < 0.1, runs]


def with_holes(keep):
    n, holes = keep.shape[-1], ks.padding(keep)
    yield holes
    yield holes & ks.causal(n)
    yield holes & ks.window(n, left=n // 2, right=n // 8)
    yield ks.documents(torch.arange(n) // (n // 2)) & holes & ks.causal(n)


def test_tiles_that_borrow_say_what_their_cells_do():
    keep = torch.stack(key_masks(1100))
    interleaved = ks.documents(torch.arange(1100) % 2) & ks.causal(1100)
    for mask, grain in itertools.product([*with_holes(keep), interleaved], (16, 64)):
        plan, cells = plan_of(spans_of(mask), grain), mask.to_dense()
        assert plan.tiles["borrowed"].any()
        assert torch.equal(cells_of(plan, grain), cells)
        assert contents(plan) == contents(plan_of(cells, grain))


def test_a_key_mask_with_holes_has_a_plan_of_linear_size():
    for n in 2**12, 2**15:
        for keep in key_masks(n):
            forms = [*map(spans_of, with_holes(keep)), keep.expand(1, 1, n, n)]
            assert max(size_of(plan_of(form, 16)) for form in forms) <= 100 * n


def test_attention_under_holes_and_causal_at_131072_keys():
    code = """
    import torch, keyspan as ks

    n = 2**17
    keep = torch.arange(n) % 256 == 0
    keep[-3000:] = torch.arange(3000) % 5 != 0
    keep[:9000] = torch.arange(9000) % 2 == 0
    mask = ks.padding(keep) & ks.causal(n)
    v = torch.arange(n).float().view(1, 1, n, 1)
    out = ks.attention(0 * v, v, v, mask).flatten()
    want = (v.flatten().double() * keep).cumsum(0) / keep.cumsum(0)
    print(mask.nbytes <= 20 * n, torch.allclose(out.double(), want, rtol=1e-5))
    """
    assert run_python(code, memory_gb=1.5) == "True True\n"


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="needs a timer signal")
def test_ctrl_c_while_planning_is_a_keyboard_interrupt():
    code = """
    import signal, torch
    from keyspan.backends.plan import plan_of

    cells = (torch.rand(1, 1, 2048, 2048) < 0.5).expand(16, 1, -1, -1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    plan_of(cells, 16)
    for tries in range(1, 21):
        try:
            signal.setitimer(signal.ITIMER_REAL, tries * 1e-4)
            while True:
                plan_of(cells, 16)
        except KeyboardInterrupt:
            print(end=".")
    """
    assert run_python(code) == "." * 20

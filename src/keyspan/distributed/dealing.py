"""Which rank owns which positions, and what that costs. Nothing here needs a process group."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyspan.mask.arguments import Ints, integer, integers
from keyspan.mask.core import Mask
from keyspan.mask.spans import Array

_SLACK = 0.01  # a rank may work this much over the mean, where that buys a cheaper cut


def deal(mask: Mask, ranks: int) -> list[Tensor]:
    """Each rank's positions, rising: equal in number, equal in visible work, and in few runs.

    >>> import keyspan as ks
    >>> deal(ks.causal(8), 2)
    [tensor([2, 3, 4, 5]), tensor([0, 1, 6, 7])]
    >>> deal(ks.documents([0, 0, 1, 1, 2, 2, 3, 3]), 2)
    [tensor([0, 1, 2, 3]), tensor([4, 5, 6, 7])]
    """
    work, ranks = _work(mask), integer("ranks", ranks, 1)
    shards = _halve(np.arange(len(work)), work, ranks, (1 + _SLACK) * work.sum() / ranks)
    return [torch.from_numpy(rows) for rows in shards]


class Costs(NamedTuple):
    """One number for each rank, summed over the sequences of the mask."""

    work: Tensor  # the visible cells in its rows
    received: Tensor  # the keys that its rows see and other ranks own


def costs(mask: Mask, shards: Sequence[Ints]) -> Costs:
    """What each rank computes and receives if it owns the positions in its entry of `shards`.

    >>> import keyspan as ks
    >>> costs(ks.causal(4), [[0, 1], [2, 3]])
    Costs(work=tensor([3, 7]), received=tensor([0, 2]))
    """
    work = _work(mask)
    each = [integers("shards", rows, 0, len(work) - 1) for rows in shards]
    if any(rows.ndim != 1 for rows in each):
        shapes = [tuple(rows.shape) for rows in each]
        raise ValueError(f"shards holds shapes {shapes}. Pass one vector of positions per rank.")
    totals = [
        (work[rows.numpy()].sum(), wanted_keys(mask[:, :, rows], rows).sum()) for rows in each
    ]
    return Costs(*torch.from_numpy(np.array(totals, np.int64).reshape(-1, 2).T))


def wanted_keys(own_rows: Mask, positions: Tensor) -> Array:
    """As `(batch, length)` bools, the keys outside `positions` that the rows at them see."""
    seen = own_rows.to("cpu").key_counts().any(1).numpy()
    seen[:, positions.numpy()] = False
    return seen


def _work(mask: Mask) -> Array:
    """The visible cells at each position."""
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}. Pass a Mask: Mask.from_dense converts a bool "
            "tensor, and ks.full(length) hides nothing."
        )
    if mask.shape[2] != mask.shape[3]:
        raise ValueError(
            f"mask is {mask.shape}, but keys are sharded like queries. "
            "Pass a self-attention mask, with q_len equal to kv_len."
        )
    return mask.to("cpu").row_counts().numpy().sum((0, 1))


def _halve(rows: Array, work: Array, ranks: int, limit: float) -> list[Array]:
    """Split `rows` and `ranks` in two, and so on down to single ranks."""
    if ranks == 1 or not len(rows):
        return [rows] * ranks
    lower = ranks // 2
    count = len(rows) * lower // ranks
    start = _best_arc(rows, work, count, (lower, ranks - lower), limit)
    arc = np.roll(np.arange(len(rows)) < count, start)
    return [
        *_halve(rows[arc], work[arc], lower, limit),
        *_halve(rows[~arc], work[~arc], ranks - lower, limit),
    ]


def _best_arc(rows: Array, work: Array, count: int, ranks: tuple[int, int], limit: float) -> int:
    """With `rows` bent into a ring, the start of an arc of `count` that splits work as `ranks`.

    The arcs hold their fair share of the work on average, and each differs from the next by one
    row. So one of them is fair to within a row, for any mask, and it takes two cuts at most.
    """
    before = np.concatenate([[0], work, work[:count]]).cumsum()
    inside = before[count:-1] - before[: len(rows)]
    load = np.maximum(inside / ranks[0], (before[len(rows)] - inside) / ranks[1])
    starts = np.flatnonzero(load <= max(limit, load.min()))
    # After a new cut, a rank fetches about what its first row sees. An old cut is free.
    cuts = np.stack([starts, (starts + count) % len(rows)])
    prices = work[cuts] * (rows[cuts] == rows[cuts - 1] + 1)
    return int(starts[prices.sum(0).argmin()])

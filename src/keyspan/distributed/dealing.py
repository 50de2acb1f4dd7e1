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
    """Return each rank's rising positions: equal in number and in visible work, and in few runs.

    >>> import keyspan as ks
    >>> deal(ks.causal(8), 2)
    [tensor([2, 3, 4, 5]), tensor([0, 1, 6, 7])]
    >>> deal(ks.documents([0, 0, 1, 1, 2, 2, 3, 3]), 2)
    [tensor([0, 1, 2, 3]), tensor([4, 5, 6, 7])]
    """
    work = _work_by_position(mask)
    ranks = integer("ranks", ranks, 1)
    limit = (1 + _SLACK) * work.sum() / ranks
    shards = _halve(np.arange(len(work)), work, ranks, limit)
    return [torch.from_numpy(positions) for positions in shards]


class Costs(NamedTuple):
    """One number for each rank, summed over the sequences of the mask."""

    work: Tensor  # the visible cells in its rows
    received: Tensor  # the keys that its rows see and other ranks own


def costs(mask: Mask, shards: Sequence[Ints]) -> Costs:
    """Count what each rank computes and receives if it owns the positions in its entry of `shards`.

    >>> import keyspan as ks
    >>> costs(ks.causal(4), [[0, 1], [2, 3]])
    Costs(work=tensor([3, 7]), received=tensor([0, 2]))
    """
    work = _work_by_position(mask)
    owned = [integers("shards", positions, 0, len(work) - 1) for positions in shards]
    if any(positions.ndim != 1 for positions in owned):
        shapes = [tuple(positions.shape) for positions in owned]
        raise ValueError(f"shards holds shapes {shapes}. Pass one vector of positions per rank.")
    computed = [work[positions.numpy()].sum() for positions in owned]
    received = [remote_keys(mask[:, :, positions], positions).sum() for positions in owned]
    return Costs(
        work=torch.from_numpy(np.array(computed, np.int64)),
        received=torch.from_numpy(np.array(received, np.int64)),
    )


def remote_keys(own_rows: Mask, positions: Tensor) -> Array:
    """Mark, as `(batch, length)` bools, the keys that `own_rows` see outside `positions`."""
    seen = own_rows.to("cpu").key_counts().any(1).numpy()
    seen[:, positions.numpy()] = False
    return seen


def _work_by_position(mask: Mask) -> Array:
    """Count the visible cells of each row, over all sequences and heads."""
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


def _halve(positions: Array, work: Array, ranks: int, limit: float) -> list[Array]:
    """Split `positions` between two halves of the ranks, and so on down to single ranks.

    `work` is that of each position, and `limit` the most that one rank should get.
    """
    if ranks == 1 or not len(positions):
        return [positions] * ranks
    lower_ranks = ranks // 2
    in_arc = _best_arc(positions, work, lower_ranks, ranks - lower_ranks, limit)
    lower = _halve(positions[in_arc], work[in_arc], lower_ranks, limit)
    upper = _halve(positions[~in_arc], work[~in_arc], ranks - lower_ranks, limit)
    return lower + upper


def _best_arc(
    positions: Array, work: Array, arc_ranks: int, other_ranks: int, limit: float
) -> Array:
    """Treat `positions` as a ring, and mark the arc of it that `arc_ranks` of the ranks get.

    The arc's length is those ranks' share of the positions. On average such arcs hold a fair share
    of the work too, and each differs from the next by one row. So for any mask one of them is
    fair to within a row, and it takes two cuts at most.
    """
    count = len(positions)
    arc_length = count * arc_ranks // (arc_ranks + other_ranks)
    work_before = np.concatenate([[0], work, work[:arc_length]]).cumsum()
    arc_work = work_before[arc_length:-1] - work_before[:count]  # by the arc's start
    other_work = work_before[count] - arc_work
    busiest = np.maximum(arc_work / arc_ranks, other_work / other_ranks)
    fair_starts = np.flatnonzero(busiest <= max(limit, busiest.min()))

    # After a new cut, a rank fetches about what its first row sees. An old cut is free.
    cuts = np.stack([fair_starts, (fair_starts + arc_length) % count])
    is_new = positions[cuts] == positions[cuts - 1] + 1
    traffic = (work[cuts] * is_new).sum(0)
    start = fair_starts[traffic.argmin()]
    return np.roll(np.arange(count) < arc_length, start)

"""Checking a collective call's arguments on all ranks at once.

If only one rank raised, the others would wait for it in the next collective. So every rank raises
when one refuses its input, or when ranks were given arguments that do not match.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from keyspan.score.form import ScoreIndexError

Group: TypeAlias = "dist.ProcessGroup | None"

_DIGEST_BYTES = 7  # so that a digest and its negative fit in an int64


class _RankStatus(NamedTuple):
    """What one rank was given, and the error that its own checks raised, if any."""

    facts: dict[str, object]
    error_type: type[Exception] | None = None
    message: str = ""


def control_device(group: Group) -> torch.device:
    """Choose the device for small messages: the host if `group` allows, as that stalls no GPU."""
    devices = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in devices else devices[0])


@contextlib.contextmanager
def agreement(group: Group, call: str) -> Iterator[dict[str, object]]:
    """Yield a dict for the facts that must be equal on all ranks, and compare them on exit.

    Every rank raises if the block raises on any rank, or if the facts differ. When all is well,
    the cost is one all-reduce of 16 bytes.
    """
    facts: dict[str, object] = {"the function called": call}
    try:
        yield facts
    except Exception as error:
        _gather_if_unequal(group, _RankStatus(facts, _plain_type(error), str(error)))
        raise
    statuses = _gather_if_unequal(group, _RankStatus(facts))
    for rank, status in enumerate(statuses):
        if status.error_type is not None:
            # Raising the same type makes an `except` take the same branch on every rank.
            raise status.error_type(f"Rank {rank} refused its input: {status.message}")
    for rank, status in enumerate(statuses):
        for name, first in statuses[0].facts.items():
            if repr(status.facts[name]) != repr(first):
                raise ValueError(
                    f"Ranks disagree on {name}: rank 0 has {first}, and rank {rank} has "
                    f"{status.facts[name]}. Make it the same on every rank of the group."
                )


def _plain_type(error: Exception) -> type[Exception]:
    """Return the type under which the other ranks raise `error`."""
    for known in ScoreIndexError, TypeError, ValueError:
        if isinstance(error, known):
            return known
    return RuntimeError


def _gather_if_unequal(group: Group, status: _RankStatus) -> list[_RankStatus]:
    """Return every rank's status, or an empty list if their digests are all equal."""
    sha = hashlib.sha256(repr(status).encode())
    digest = int.from_bytes(sha.digest()[:_DIGEST_BYTES])
    # One maximum over the digest and its negative finds both the largest and the smallest.
    extremes = torch.tensor([digest, -digest], device=control_device(group))
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.tolist() == [digest, -digest]:
        return []
    statuses = [status] * dist.get_world_size(group)
    dist.all_gather_object(statuses, status, group)
    return statuses

"""Making every rank raise if one would: the others would wait for it in the next collective."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import NamedTuple, NoReturn, TypeAlias

import torch
import torch.distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"


class _Report(NamedTuple):
    facts: dict[str, object]
    fault: tuple[type[Exception], str] | None


def control_device(group: Group) -> torch.device:
    """Where `group` takes small messages: on the host if it can, which stalls no accelerator."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


@contextlib.contextmanager
def agreement(group: Group, call: str) -> Iterator[dict[str, object]]:
    """Run checks that fill a dict. All ranks raise unless all pass them and fill it alike.

    When all is well, that costs one all-reduce of 16 bytes.
    """
    facts: dict[str, object] = {"the function called": call}
    try:
        yield facts
    except Exception as error:
        kind = next((k for k in (TypeError, ValueError) if isinstance(error, k)), RuntimeError)
        _reports_if_unequal(group, _Report(facts, (kind, str(error))))
        raise
    if reports := _reports_if_unequal(group, _Report(facts, None)):
        _refuse(reports)


def _reports_if_unequal(group: Group, report: _Report) -> list[_Report]:
    digest = int.from_bytes(hashlib.sha256(repr(report).encode()).digest()[:7])
    extremes = torch.tensor([digest, -digest], device=control_device(group))
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.tolist() == [digest, -digest]:
        return []
    reports = [report] * dist.get_world_size(group)
    dist.all_gather_object(reports, report, group)
    return reports


def _refuse(reports: list[_Report]) -> NoReturn:
    for rank, (_, fault) in enumerate(reports):
        if fault is not None:
            # The same type as there, so that an `except` takes the same branch on every rank.
            raise fault[0](f"Rank {rank} refused its input: {fault[1]}")
    name, first, rank, other = next(
        (name, first, rank, facts[name])
        for rank, (facts, _) in enumerate(reports)
        for name, first in reports[0].facts.items()
        if repr(facts[name]) != repr(first)
    )
    raise ValueError(
        f"Ranks disagree on {name}: rank 0 has {first}, and rank {rank} has {other}. "
        "Make it the same on every rank of the group."
    )

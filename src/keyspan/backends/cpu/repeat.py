"""Launches that are laid out once, and run again on other tensors of the same layout.

They serve problems that have only `q`, `k`, `v`, a mask and a scale.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient, unfused
from keyspan.backends.cpu import calls, threads
from keyspan.backends.cpu.arguments import ATTENTION
from keyspan.backends.cpu.blocks import GRAIN
from keyspan.backends.cpu.score_mod.calls import TaskLimits
from keyspan.backends.cpu.simd import INT_BYTES
from keyspan.backends.plan import plan_of
from keyspan.mask.spans import Spans


def _slot(name: str) -> int:
    """Return where the record holds a field. A tensor's entry begins with its address."""
    return ATTENTION.type.offset(name) // INT_BYTES


_SCRATCH, _HEAVIEST_FIRST = _slot("scratch"), _slot("heaviest_first")


class RepeatedLaunch:
    """A kernel's record with all but its addresses and its plan. It keeps no tensor.

    Args:
        launches: One for a mask that all heads share, and one for a mask with heads.
        groups: An example of each NamedTuple that the kernel reads.
        names: The record's tensors, in the order in which `run` is given their addresses.
    """

    def __init__(
        self, launches: Sequence[Any], groups: tuple[Any, ...], names: Sequence[str]
    ) -> None:
        self.is_possible = not any(launch.results_shape for launch in launches)
        self._launches = launches
        self._records = [ATTENTION.pack(groups, launch.arguments) for launch in launches]
        self._slots = [_slot(name) for name in names]
        self._is_backward = isinstance(groups[-1], Gradients)

    def run(self, mask: Spans | Tensor, addresses: Sequence[int], owners: Sequence[Tensor]) -> None:
        """Run the kernel on `addresses`, which lie in the memory of `owners`."""
        plan = plan_of(mask, GRAIN)
        mask_has_heads = plan.shape[1] > 1
        launch = self._launches[mask_has_heads]
        scratch = owners[0].new_empty_strided((launch.scratch_bytes,), (1,), dtype=torch.uint8)
        record = ATTENTION.pack((plan.addresses,), self._records[mask_has_heads])
        for slot, address in zip(self._slots, addresses):  # noqa: B905
            record[slot] = address
        record[_SCRATCH] = scratch.data_ptr()
        if self._is_backward and launch.threads > 1 and plan.shape[0] > 1:
            record[_HEAVIEST_FIRST] = plan.heaviest_first.ctypes.data
        threads.run(launch.kernel, record, launch.threads, (owners, scratch, plan, self))


def forward(names: Sequence[str], problem: Problem, result: Result) -> RepeatedLaunch:
    """Lay out the forward pass for problems like this one."""
    q, v, thread_count = problem.q, problem.v, torch.get_num_threads()
    launches = [
        calls.forward_launch(
            q.shape, v.shape, q.dtype, thread_count, mask_has_heads, has_dropout=False
        )
        for mask_has_heads in (False, True)
    ]
    return RepeatedLaunch(launches, (problem, result), names)


def backward(
    names: Sequence[str],
    problem: Problem,
    result: Result,
    d_result: ResultGradient,
    gradients: Gradients,
) -> RepeatedLaunch:
    """Lay out the backward pass for problems like this one."""
    q, v, thread_count = problem.q, problem.v, torch.get_num_threads()
    launch = calls.backward_launch(
        q.shape, v.shape, q.dtype, thread_count, None, TaskLimits(), unfused(problem)
    )
    return RepeatedLaunch([launch, launch], (problem, result, d_result, gradients), names)

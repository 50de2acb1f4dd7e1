"""Preparing a score function for one launch of a kernel.

Many cells add to one entry of a trained tensor, and the sum must have the same bits whichever
thread gets which task. So tasks that could meet add to separate copies of the sums, which are added
up in a fixed order afterwards. There is a copy for each sequence, head and group of rows, except:

- along an axis that the tensor is indexed by, as `table[head, ...]` is by the heads, since those
  cells never meet;
- where the copies would take too much memory. One task then spans that axis.
"""

import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from torch import Tensor

from keyspan.backends.cpu.arguments import ScorePasses
from keyspan.backends.cpu.score_mod import passes
from keyspan.backends.cpu.score_mod.passes import ValueLayout
from keyspan.backends.plan.layout import TILE
from keyspan.score.derivative import derivative_of
from keyspan.score.form import ScoreMod, fault_error

_MOST_GROUPS = 16  # of rows, which is how many threads can share one head
_SMALL_SUMS = 2**18  # entries that any call can afford for one tensor
_AXES = {"batch": "batch", "head": "head", "group": "q_idx"}  # and the position along each

_serial_numbers = itertools.count()


@functools.cache
def _compile(emit: Callable[..., None], *arguments: Any) -> tuple[int, Any]:
    """The address of the pass that `emit` defines, and what keeps its code alive."""
    name = f"keyspan.score_mod.{next(_serial_numbers)}"
    with global_compiler_lock:
        library = cpu_target.target_context.codegen().create_library(name)
        module = library.create_ir_module(name)
        emit(module, name, *arguments)
        library.add_ir_module(module)
        return library.get_pointer_to_function(name), library


@functools.lru_cache(maxsize=256)
def _indexed_by(record: str, number: int) -> set[str]:
    """The positions that every read of a tensor has as its index along one and the same axis."""
    reads = derivative_of(record, (number,)).d_reads
    found = set(_AXES.values()) if not reads else set()
    for indices in zip(*[read.operands for read in reads], strict=True):
        # An index that was checked is `where(outside, 0, index)`.
        ops = {index.operands[2].op if index.op == "where" else "" for index in indices}
        found |= ops if len(ops) == 1 else set()
    return found


class TaskLimits(NamedTuple):
    """How the backward pass may be cut into tasks, so that no two add to the same sum."""

    spans_batch: bool = False
    spans_heads: bool = False
    groups: int = 0  # of rows, a power of two. A part holds whole groups, unless this is 0


class GradientSums:
    """The float64 sums of the trained tensors' gradients, in their copies."""

    def __init__(self, score_mod: ScoreMod, trained: Sequence[int], q: Tensor) -> None:
        batch, heads, self.q_len, _ = q.shape
        tiles = math.ceil(self.q_len / TILE)
        self.groups = min(_MOST_GROUPS, 2 ** (tiles.bit_length() - 1))
        spanned = set()  # the axes that one task must cover
        self.arrays: dict[int, Any] = {}  # each `(batch, head, group, *tensor.shape)`
        affordable = max(_SMALL_SUMS, q.numel())
        for number in trained:
            tensor, indexed_by = score_mod.tensors[number], _indexed_by(score_mod.record, number)
            copies = {"batch": batch, "head": heads, "group": self.groups}
            copies |= {axis: 1 for axis, position in _AXES.items() if position in indexed_by}
            for axis in ("group", "batch", "head"):
                if copies[axis] > 1 and math.prod(copies.values()) * tensor.numel() > affordable:
                    copies[axis] = 1
                    spanned.add(axis)
            self.arrays[number] = np.zeros((*copies.values(), *tensor.shape))
        groups = 1 if "group" in spanned else self.groups if trained else 0
        self.limits = TaskLimits("batch" in spanned, "head" in spanned, groups)

    def values(self) -> list[int]:
        """The values that `ValueLayout.names` lists for the sums."""
        values = []
        for array in self.arrays.values():
            strides = [
                stride * (size > 1) for size, stride in zip(array.shape, array.strides, strict=True)
            ]
            values += [array.ctypes.data, *strides]
        return [*values, self.q_len, self.groups]

    def write(self, gradients: Sequence[Tensor]) -> None:
        """Add up the copies. NumPy does that on one thread, and so in one order."""
        for array, gradient in zip(self.arrays.values(), gradients, strict=True):
            copies = array.reshape(-1, gradient.numel())
            with np.errstate(invalid="ignore"):
                total = copies[0] if len(copies) == 1 else copies.sum(0)
            gradient.copy_(torch.from_numpy(total).view(gradient.shape))


class PreparedScoreMod:
    """A score function's passes, and the memory that they read. Keep it while a kernel runs."""

    def __init__(self, score_mod: ScoreMod, lane_op: str, sums: GradientSums | None = None) -> None:
        """`lane_op` is the position along the lanes. `sums` is given for the backward kernel."""
        record, tensors, floats, ints = self._score_mod = score_mod
        layout = ValueLayout(len(ints), len(floats), tuple(x.ndim for x in tensors), trained=())
        forward, _ = _compile(passes.emit_forward, record, layout, lane_op)
        values = list(ints)
        for tensor in tensors:
            values += [tensor.data_ptr(), *[stride * tensor.itemsize for stride in tensor.stride()]]
        backward = 0
        if sums is not None:
            values += sums.values()
            derivative = derivative_of(record, tuple(sums.arrays))
            if derivative.d_reads or derivative.d_score is not derivative.d_result:
                layout = layout._replace(trained=tuple(sums.arrays))
                backward, _ = _compile(passes.emit_backward, record, layout)
        self._sums = sums
        self._values = (ctypes.c_int64 * (1 + len(floats) + len(values)))()
        struct.pack_into(f"q{len(floats)}d{len(values)}q", self._values, 0, 0, *floats, *values)
        self.passes = ScorePasses(forward, backward, ctypes.addressof(self._values))

    def raise_any_fault(self) -> None:
        if self._values[0]:
            raise fault_error(self._score_mod)

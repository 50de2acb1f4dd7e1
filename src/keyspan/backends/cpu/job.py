"""The record through which Python describes a call to a kernel."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from keyspan.backends import dropout
from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient
from keyspan.backends.cpu import threads
from keyspan.backends.cpu.codegen import kernel
from keyspan.backends.cpu.formats import KINDS
from keyspan.backends.cpu.host import MULTIPLIES_PAIRS
from keyspan.backends.cpu.matrix import Matrix, matrix
from keyspan.backends.cpu.room import room_bytes
from keyspan.backends.jit import inner
from keyspan.backends.plan import Plan

GRAIN = 16  # the plan's rows come in multiples of this, which every vector width divides

Record = Any


def fields(names: str, kind: Any = np.int64) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


# Steps are in bytes, and 0 along an axis that broadcasts. `at` is 0 for a tensor that is absent.
TENSOR = np.dtype(fields("at batch head row step kind"))

# A record starts with two counters for its threads, of tasks and of rooms, and their address.
COUNTERS = fields("tasks_taken rooms_taken counters")

_JOB = np.dtype(
    [
        *COUNTERS,
        *fields("threads scratch room"),
        *fields("batch heads kv_heads q_len kv_len dim v_dim"),
        *fields("piece"),  # how many terms of a dot product are summed at once
        *fields("paired"),  # whether dot products are taken in `pairs`
        *fields("tiles stretches words tiles_per_head plan_batch plan_head"),  # steps in tiles
        *fields("scale softcap dropout_rescale", np.float64),
        *fields("dropout_threshold seed sinks peak total"),  # the threshold is -1 without dropout
        *fields("q k v bias out", TENSOR),
        *fields("parts"),  # how many tasks share the work of one head
        *fields("folded partials"),  # decoding only
        *fields("order batch_span head_span unfused"),  # backward only, from here on
        *fields("d_total inverse delta"),
        *fields("d_out d_q d_k d_v d_bias", TENSOR),
    ]
)
JOB = numba.from_dtype(_JOB)


def packer(record: np.dtype) -> Callable[[Sequence[float]], Any]:
    """A function that lays out values for the fields after `COUNTERS`, and zeros for the rest."""
    codes = "".join(
        "d" if kind == np.float64 else "q" * (kind.itemsize // 8)
        for kind, *_ in (record.fields or {}).values()
    )
    buffer = ctypes.c_int64 * len(codes)

    def pack(values: Sequence[float]) -> Any:
        packed = buffer()
        struct.pack_into(codes[2 : 3 + len(values)], packed, 16, ctypes.addressof(packed), *values)
        return packed

    return pack


_pack = packer(_JOB)


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def describe(x: Tensor | None) -> tuple[int, ...]:
    """A 4-D tensor as the fields of `TENSOR`."""
    if x is None:
        return 0, 0, 0, 0, 0, 0
    (batch, heads, rows, columns), (a, b, c, d), size = x.shape, x.stride(), x.itemsize
    return (
        x.data_ptr(),
        a * size if batch > 1 else 0,
        b * size if heads > 1 else 0,
        c * size if rows > 1 else 0,
        d * size if columns > 1 else 0,
        KINDS[x.dtype],
    )


@inner
def rows_of(x: Record, batch: int, head: int, row: int) -> Matrix:
    """One head of a `TENSOR`, from `row` on."""
    return matrix(x.at + batch * x.batch + head * x.head + row * x.row, x.row, x.step, x.kind)


@inner
def per_row(job: Record, batch: int, head: int, row: int) -> int:
    """The offset of a row in a float32 `(batch, heads, q_len)` tensor."""
    return 4 * ((batch * job.heads + head) * job.q_len + row)


def backward_fields(d_result: ResultGradient, gradients: Gradients) -> list[int]:
    return [
        *map(address, (d_result.row_sum, d_result.inv_sum, gradients.delta)),
        *(field for x in (d_result.out, *gradients[:4]) for field in describe(x)),
    ]


def launch(
    function: Callable[[Record], None],
    problem: Problem,
    result: Result,
    plan: Plan,
    team: int,
    extra: Sequence[int] = (),
    spare: int = 0,
    memory: object = None,
) -> None:
    """Run `function(job)` on `team` threads, each with a room and `spare` bytes after it.

    `extra` is the job's fields from `parts` on, and `memory` owns what they point to.
    """
    q, k, v, _, bias, sinks, seed, scale, softcap, rate = problem
    (batch, heads, q_len, dim), (_, kv_heads, kv_len, v_dim) = q.shape, v.shape
    room = room_bytes(dim, v_dim) + spare
    scratch = torch.empty(team * room, dtype=torch.uint8, device="cpu")
    (plan_batch, plan_heads, _, _), per_head = plan.shape, plan.tiles_per_head
    job = _pack(
        (
            *(team, scratch.data_ptr(), room),
            *(batch, heads, kv_heads, q_len, kv_len, dim, v_dim),
            32 if q_len < GRAIN or kv_len < GRAIN else 64,  # PyTorch's short products round less
            # The backward pass must find the bits of `decode`'s scores, which has no pairs.
            MULTIPLIES_PAIRS and q_len > GRAIN and q.dtype == torch.bfloat16,
            *plan.addresses,
            *(per_head, plan_heads * per_head * (plan_batch > 1), per_head * (plan_heads > 1)),
            *(scale, softcap, dropout.rescale(rate)),
            *((-1, 0) if seed is None else (dropout.threshold(rate), int(seed))),
            *(address(sinks), result.row_max.data_ptr(), result.row_sum.data_ptr()),
            *describe(q),
            *describe(k),
            *describe(v),
            *describe(bias),
            *describe(result.out),
            *extra,
        )
    )
    threads.run(kernel(function, JOB), job, team, (problem, result, plan, scratch, memory))

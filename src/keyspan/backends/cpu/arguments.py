"""The record through which Python describes a call to a kernel.

Its layout is derived from NamedTuples: those of `contract`, and the few below. Python fills it from
instances of them, and a kernel reads each field by its name, as `args.q` or `args.kv_len`.
"""

import ctypes
import itertools
import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

import numba
import numpy as np
from torch import Tensor

from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient
from keyspan.backends.cpu.codegen import I64, Builder, Value, primitive
from keyspan.backends.cpu.dtypes import DTYPES
from keyspan.backends.cpu.matrix import Matrix, float_matrix
from keyspan.backends.cpu.simd import INT_BYTES, emit_fetch_and_increment, float_at, i64
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import PlanAddresses

# A tensor in a record. `address` is 0 for None, and only a 4-D tensor has the other fields. A
# stride is 0 along an axis of size 1, which therefore broadcasts.
_TENSOR_FIELDS = "address", "batch_stride", "head_stride", "row_stride", "column_stride", "dtype"
_TENSOR = np.dtype([(name, np.int64) for name in _TENSOR_FIELDS])
TensorRecord = Annotated[Any, numba.from_dtype(_TENSOR)]
_write_tensor_fields = struct.Struct("q" * len(_TENSOR_FIELDS)).pack_into
_write_address = struct.Struct("q").pack_into

_NUMBER_CODES = {int: "q", bool: "q", float: "d"}  # as both `struct` and NumPy read them
COUNTER_BYTES = 64  # at the start of each row of `CallMemory.task_results`
_COUNTERS = "tasks_taken", "threads_started"


def _write_tensor(record: Any, offset: int, x: Tensor) -> None:
    if x.ndim != 4:
        _write_address(record, offset, x.data_ptr())
        return
    batch, heads, rows, columns = x.shape
    batch_stride, head_stride, row_stride, column_stride = x.stride()
    itemsize = x.itemsize
    _write_tensor_fields(
        record,
        offset,
        x.data_ptr(),
        batch_stride * itemsize if batch > 1 else 0,
        head_stride * itemsize if heads > 1 else 0,
        row_stride * itemsize if rows > 1 else 0,
        column_stride * itemsize if columns > 1 else 0,
        DTYPES[x.dtype],
    )


class Record:
    """The layout of a record that holds the tensors and numbers of some NamedTuple classes.

    A field that repeats the name of an earlier one is its gradient, and gets the prefix `d_`.
    Fields of other types are left out.
    """

    def __init__(self, *groups: Any) -> None:
        self._fields: dict[str, Any] = dict.fromkeys(_COUNTERS, np.int64)
        self._writers = {group: self._add_group(group) for group in groups}
        dtype = np.dtype(list(self._fields.items()))
        self._buffer = ctypes.c_int64 * (dtype.itemsize // INT_BYTES)
        self.type = numba.from_dtype(dtype)

    def _add_field(self, name: str, dtype: Any) -> int:
        """Append a field, and return its offset."""
        offset = np.dtype(list(self._fields.items())).itemsize
        self._fields[f"d_{name}" if name in self._fields else name] = dtype
        return offset

    def _add_group(self, group: Any) -> Callable[[Any, Any], None]:
        """Append a class's fields, and return a function that writes an instance to a record."""
        hints = get_type_hints(group)
        tensors = [name for name, hint in hints.items() if hint in (Tensor, Tensor | None)]
        codes = {name: _NUMBER_CODES[hint] for name, hint in hints.items() if hint in _NUMBER_CODES}
        tensor_offsets = [(name, self._add_field(name, _TENSOR)) for name in tensors]
        number_offsets = [self._add_field(name, code) for name, code in codes.items()]
        write_numbers = struct.Struct("".join(codes.values())).pack_into
        is_number = [name in codes for name in hints]

        def write(record: Any, values: Any) -> None:
            for name, offset in tensor_offsets:
                if (x := getattr(values, name)) is not None:
                    _write_tensor(record, offset, x)
            if number_offsets:
                write_numbers(record, number_offsets[0], *itertools.compress(values, is_number))

        return write

    def pack(self, groups: tuple[Any, ...], base: Any = None) -> Any:
        """A record filled from instances of its classes. Other fields are as in `base`, or 0."""
        record = self._buffer() if base is None else self._buffer.from_buffer_copy(base)
        for values in groups:
            self._writers[type(values)](record, values)
        return record

    def counter(self, name: str) -> Any:
        """A primitive that takes the record, and gives its threads 0, 1, 2... each number once."""
        offset = self.type.offset(name)

        @primitive(i64(self.type))
        def take(builder: Builder, args: Value) -> Value:
            at = builder.add(builder.ptrtoint(args, I64), I64(offset))
            return emit_fetch_and_increment(builder, at)

        return take


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    v_dim: int
    dot_depth: int  # a dot product is summed in pieces of this many terms, which rounds less
    bfloat16_dots: bool  # whether q·k and d_out·v come from `bfloat16_matmul`


class Team(NamedTuple):
    threads: int
    scratch_bytes: int  # for each thread
    scratch_offsets: int  # the address of an int64 for each area of a thread's scratch
    scratch_row_stride: int


class CallMemory(NamedTuple):
    scratch: Tensor  # each thread's, one after another
    # A row for each set of tasks whose results the last of them merges. It starts with a counter.
    task_results: Tensor | None


class DropoutNumbers(NamedTuple):
    dropout_threshold: int
    dropout_rescale: float


class ScorePasses(NamedTuple):
    """The addresses of a score function's C functions, or 0 for none, and of what they read."""

    score_forward: int
    score_backward: int
    score_values: int


class DecodeTasks(NamedTuple):
    folded_heads: int  # the query heads that a task computes together
    splits: int  # the tasks that share those heads' keys


class BackwardTasks(NamedTuple):
    task_sequences: int  # how many sequences one task spans
    task_kv_heads: int  # and how many heads of keys
    parts: int  # the tasks that share those heads
    key_sequences: int  # how many sequences share one `k` and `v`: 1, or all
    tiles_per_key: int  # how many tiles use one head of keys
    deferred_keys: int  # see `backward_tasks`. Unless it is 0, `carries_keys` is true
    deferred_bytes: int  # for each tile
    unfused: bool  # see `contract`
    carries_keys: bool  # whether a sum of dK or dV may be long enough for `sums` to carry it


class BiasErrors(NamedTuple):
    d_bias_errors: Tensor  # like `d_bias`: the rounding errors of its sums, if they are long


class SequenceOrder(NamedTuple):
    heaviest_first: int  # the address of an int64 for each sequence, or 0 for the batch's order


ATTENTION = Record(
    Problem,
    Result,
    Sizes,
    PlanAddresses,
    Team,
    CallMemory,
    DropoutNumbers,
    DecodeTasks,
    BackwardTasks,
    SequenceOrder,
    BiasErrors,
    ResultGradient,
    Gradients,
    ScorePasses,
)
Arguments = Annotated[Any, ATTENTION.type]

take_task = ATTENTION.counter("tasks_taken")
take_thread_number = ATTENTION.counter("threads_started")


@inner
def rows_of(x: TensorRecord, batch: int, head: int, row: int) -> Matrix:
    """`x[batch, head, row:]`."""
    address = x.address + batch * x.batch_stride + head * x.head_stride + row * x.row_stride
    return Matrix(address, x.row_stride, x.column_stride, x.dtype)


@inner
def per_row(args: Arguments, x: TensorRecord, batch: int, head: int, query: int) -> Matrix:
    """`x[batch, head, query:]` of a per-row tensor, as a matrix of one row."""
    return float_matrix(float_at(x.address, (batch * args.heads + head) * args.q_len + query), 0)

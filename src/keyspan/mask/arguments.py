"""Reads masks, lengths, ids and offsets in every form that users write them.

A function whose name ends in `_array` reads values with NumPy, so it belongs inside an `untraced`
function. All the others can be traced.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from keyspan import torch_internals
from keyspan.mask import onnx_forms
from keyspan.mask.encoding import untraced
from keyspan.mask.limits import MAX_LENGTH, check_shape, check_storage
from keyspan.mask.spans import Array, Shape

Ints: TypeAlias = int | float | np.number | Sequence[Any] | Array | Tensor

CPU = torch.device("cpu")
_FEW_NUMBERS = 32  # numbers, which Python reduces faster than NumPy
MAX_OFFSET = 2**60
UNLIMITED = 2 * MAX_OFFSET  # further than any offset reaches, and safe to add to one
_MAKE_MASK = (
    "Use ks.padding(keep) for a tokenizer's 0/1 mask, or Mask.from_dense for a bool matrix in "
    "which True means may attend, such as `x == 1` for flags or `x == 0` for an additive mask."
)
_INT64_MIN, _INT64_MAX = -(2**63), 2**63 - 1


def device_of(value: object) -> torch.device:
    """Return the device of a tensor, and the CPU for anything else."""
    return value.device if isinstance(value, Tensor) else CPU


def _to_lists(value: Any) -> Any:
    """Turn the tensors in nested lists, which may be on any device, into lists too."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | Tensor):
        return [_to_lists(item) for item in value]
    return value.tolist() if isinstance(value, Tensor) else value


def _unexpand_index(strides: Sequence[int]) -> tuple[Any, ...]:
    """Return the index that takes one entry of each broadcast axis."""
    return *(slice(None if step else 1) for step in strides), ...


def _traced_tensor(value: Any) -> Tensor:
    """Convert `value` while compiling. `torch.as_tensor` would recompile for each new number."""
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value, device="cpu")
    values = torch.tensor(value, device="cpu")
    if values.is_floating_point():  # the default type may be too narrow for whole numbers
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return values


def as_tensor(name: str, value: Any) -> Tensor:
    """Return `value` as a tensor of bools or real numbers, which may share its memory."""
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided:
            raise TypeError(f"{name} is nested or sparse. Pass an ordinary tensor.")
        if not torch_internals.is_traced():
            check_storage(name, value)
        return value
    if torch_internals.is_compiling():
        return _traced_tensor(value)
    try:
        array = np.asarray(_to_lists(value))
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Give all of its rows one length.") from error
    if array.dtype == object and all(isinstance(item, int) for item in array.flat):
        raise ValueError(f"{name} holds a number that does not fit in 64 bits. Use smaller ones.")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, got {value!r:.60}. Pass integers.")
    # PyTorch takes neither read-only memory, negative strides nor a foreign byte order.
    native = np.dtype(f"{array.dtype.kind}{min(array.dtype.itemsize, 8)}")
    if 0 not in array.strides:
        return torch.from_numpy(array.astype(native))
    return torch.from_numpy(array[_unexpand_index(array.strides)].astype(native)).expand(
        array.shape
    )


def bool_mask(name: str, value: Any, ndims: Sequence[int] = (4,), advice: str = "") -> Tensor:
    """Return `value` as a bool tensor whose number of axes is among `ndims`.

    This is the one validator of a bool mask. `advice` is added to the error for a wrong type.
    """
    if not isinstance(value, Tensor | np.ndarray | list | tuple):
        raise TypeError(f"{name} is a {type(value).__name__}. {_MAKE_MASK} {advice}".strip())
    cells = as_tensor(name, value)
    if cells.dtype != torch.bool:
        raise TypeError(
            f"{name} is {cells.dtype}: its numbers could be flags or a bias. "
            f"{_MAKE_MASK} {advice}".strip()
        )
    if cells.ndim in ndims:
        return cells
    if cells.ndim == 3 and 4 in ndims:
        fault = (
            "its first axis could be the batch or the heads.\n"
            f"Pass {name}[:, None] for one mask per sequence."
        )
    elif cells.ndim == 2:
        fault = (
            "its first axis could be the batch or the queries.\n"
            f"Pass ks.padding({name}, q_len) for (batch, kv_len), or Mask.from_dense({name}) for "
            "(q_len, kv_len). Where True means hidden, as in torch.nn, use "
            f"ks.padding(~{name}) or Mask.from_blocked({name})."
        )
    else:
        fault = f"it needs {' or '.join(map(str, ndims))} axes.\nAdd the missing ones with size 1."
    raise ValueError(f"{name} is {tuple(cells.shape)}: {fault}")


def distinct(values: Tensor) -> Tensor:
    """Undo `expand`: return `values` with size 1 on each axis whose stride is 0."""
    return values[_unexpand_index(values.stride())]


def on_host(values: Tensor) -> Tensor:
    """Return `values` on the CPU, with a last stride of 1 or 0. Broadcast axes are not copied."""
    if values.is_cpu and values.stride(-1) <= 1:
        return values
    return distinct(values).contiguous().cpu().expand(values.shape)


def _check_integer_type(name: str, values: Tensor) -> None:
    if values.dtype == torch.bool or values.dtype.is_complex:
        raise TypeError(
            f"{name} is {values.dtype}: it must hold integers. "
            "For a bool mask use ks.padding or Mask.from_dense."
        )


def _extremes(array: Array) -> tuple[Any, Any]:
    if array.size > _FEW_NUMBERS:
        return array.min(), array.max()
    numbers = array.ravel().tolist()
    return min(numbers), max(numbers)


def integer_array(
    name: str, values: Tensor, low: int = _INT64_MIN, high: int = _INT64_MAX
) -> Array:
    """Return `values` as int64, each in `low..high`. The array may share their memory."""
    _check_integer_type(name, values)
    if values.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values. Pass real ones.")
    fractional = values.dtype.is_floating_point
    # The cast comes after the copy to the host, since some devices have no float64.
    array = (values.cpu().double() if fractional else values).numpy(force=True)
    if fractional:
        whole = np.isfinite(array) & (array == np.floor(array))
        if not whole.all():
            raise ValueError(f"{name} holds {array[~whole].flat[0]}. Pass whole numbers.")
    if array.size and (array.dtype.kind != "i" or (low, high) != (_INT64_MIN, _INT64_MAX)):
        for extreme in map(int, _extremes(array)):
            if not low <= extreme <= high:
                raise ValueError(f"{name} holds {extreme}. Pass values in the range {low}..{high}.")
    return array.astype(np.int64, copy=False)


def running_totals_array(name: str, values: Tensor) -> Array:
    """Return FlashAttention's `cu_seqlens`, which start at 0 and never fall along the last axis."""
    totals = integer_array(name, values, 0, MAX_LENGTH)
    if not totals.shape[-1] or totals[..., 0].any() or (np.diff(totals) < 0).any():
        raise ValueError(
            f"{name} is {totals}: it must start at 0 and never fall. "
            "For the lengths themselves use ks.convert.ids_from_lengths."
        )
    return totals


def flag_array(name: str, values: Tensor) -> Array:
    """Return bools, or zeros and ones, as a bool array that may share their memory."""
    if values.dtype == torch.bool:
        return values.numpy(force=True)
    return integer_array(name, values, 0, 1).astype(bool)


@untraced(
    lambda values, *_: torch.empty(values.shape, dtype=torch.int64, device="cpu"),
    onnx=onnx_forms.whole_numbers,
)
def _whole_numbers(values: Tensor, name: str, low: int, high: int) -> Tensor:
    return torch.from_numpy(integer_array(name, values, low, high).copy())


def integers(name: str, value: Ints, low: int = _INT64_MIN, high: int = _INT64_MAX) -> Tensor:
    """Return a copy of `value` as int64 on the CPU, each of its numbers in `low..high`."""
    values = as_tensor(name, value)
    _check_integer_type(name, values)
    return _whole_numbers(values, name, low, high)


def integer(name: str, value: Any, low: float = 0) -> int:
    """Return `value` as one whole number that is at least `low`."""
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        values = integers(name, value)
        if values.ndim:
            raise TypeError(f"{name} has shape {tuple(values.shape)}. Pass one integer.")
        value = int(values)
    if value < low:
        raise ValueError(f"{name} is {value}. Pass {low} or more.")
    return value


def one_id(name: str, value: Any) -> int:
    """Return `value` as one id, which may be any int64."""
    value = integer(name, value, _INT64_MIN)
    if value > _INT64_MAX:
        raise ValueError(f"{name} is {value}, which no id can be. Pass one that fits in 64 bits.")
    return value


def sizes(q_len: int | None, kv_len: int | None) -> tuple[int, int]:
    """Return `q_len` and `kv_len` as integers. One that is `None` equals the other."""
    if q_len is None and kv_len is None:
        raise TypeError("q_len and kv_len are both None. Pass at least one of them.")
    q_len = integer("kv_len", kv_len) if q_len is None else integer("q_len", q_len)
    kv_len = q_len if kv_len is None else integer("kv_len", kv_len)
    check_shape((1, 1, q_len, kv_len))
    return q_len, kv_len


def by_sequence(name: str, values: Tensor) -> Tensor:
    """Return `values` as `(batch, length)`. A vector is one sequence."""
    if values.ndim not in (1, 2):
        raise ValueError(f"{name} has shape {tuple(values.shape)}. Pass it as (batch, length).")
    return values if values.ndim == 2 else values[None]


def sequences(name: str, values: Tensor) -> int:
    """Return how many sequences `values`, a number or a `(batch,)` vector, is for."""
    if values.ndim > 1:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}. Pass one number, or one per sequence."
        )
    return values.numel()


def read_offset(offset: Ints | None, q_len: int, kv_len: int) -> tuple[Tensor | None, Shape]:
    """Return `offset` as a tensor, and the shape of a mask that has it."""
    if offset is None:
        return None, (1, 1, q_len, kv_len)
    offsets = as_tensor("offset", offset)
    shape = sequences("offset", offsets), 1, q_len, kv_len
    check_shape(shape)
    return offsets, shape


def position_array(offsets: Tensor | None, shape: Sequence[int]) -> Array:
    """Return each query's position among the keys, in a shape that broadcasts to `shape[:3]`."""
    _, _, q_len, kv_len = shape
    if offsets is None:
        return np.arange(kv_len - q_len, kv_len)
    first = integer_array("offset", offsets, -MAX_OFFSET, MAX_OFFSET)
    return first.reshape(-1, 1, 1) + np.arange(q_len)


@untraced(
    lambda _, shape: torch.empty(*shape[:3], 1, dtype=torch.int64, device="cpu"),
    onnx=onnx_forms.positions,
)
def _positions(offsets: Tensor | None, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(position_array(offsets, shape)).view(*shape[:3], 1)


def positions(q_len: int, kv_len: int, offset: Ints | None = None) -> Tensor:
    """Return each query's position among the keys, as `(batch, 1, q_len, 1)`."""
    return _positions(*read_offset(offset, q_len, kv_len))


def reach(name: str, keys: int | None) -> int:
    """Return how many keys a window reaches on one side, which is `UNLIMITED` for `None`."""
    if keys is None:
        return UNLIMITED
    keys = integer(name, keys, -math.inf)
    if keys < 0:
        raise ValueError(
            f"{name} is {keys}: a window cannot be negative. Pass {name}=None for no limit."
        )
    return min(keys, UNLIMITED)


def require_own_positions(what: str, q_len: int, kv_len: int) -> None:
    """Refuse more queries than keys, where each query must be one of the last keys."""
    if q_len > kv_len:
        raise ValueError(
            f"{what} needs each query's position among the keys, but q_len is {q_len} and kv_len "
            f"only {kv_len}. For cross-attention use ks.documents(ids, query_ids=...)."
        )


def flags(name: str, values: Tensor) -> Tensor:
    """Return bools, or zeros and ones, as bools on the CPU."""
    return values.cpu() if values.dtype == torch.bool else integers(name, values, 0, 1).bool()


@untraced(lambda x, *_: torch.empty_like(x), onnx=onnx_forms.require_false)
def _require_false(fault: Tensor, message: str) -> Tensor:
    if fault:
        raise ValueError(message)
    return fault.clone()


def raise_if(x: Tensor, fault: Tensor, message: str) -> Tensor:
    """Return a copy of `x` that raises a `ValueError` if `fault` is set, also in a traced graph."""
    return x.masked_fill(_require_false(fault, message).to(x.device), 0)

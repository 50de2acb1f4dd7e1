"""Implements `mask[b, h, q, k]` on encoded spans, one axis at a time."""

import math
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan.mask import onnx_forms, spans
from keyspan.mask.arguments import as_tensor, integer, integers
from keyspan.mask.encoding import decode, encode, untraced
from keyspan.mask.limits import MAX_LENGTH, check_shape
from keyspan.mask.spans import Shape

_AXIS_NAMES = ("batch", "heads", "q_len", "kv_len")


@untraced(onnx=onnx_forms.take_slice)
def _slice(encoded: Tensor, axis: int, start: int, stop: int, step: int) -> Tensor:
    if axis == 3:
        return encode(spans.take_keys(decode(encoded), range(start, stop, step)))
    return encode(spans.take(decode(encoded), axis, np.arange(start, stop, step)))


@untraced(onnx=onnx_forms.take)
def _pick(encoded: Tensor, axis: int, index: Tensor) -> Tensor:
    source = decode(encoded)
    places = index.numpy() % max(source.shape[axis], 1)
    if axis < 3:
        return encode(spans.take(source, axis, places))
    if (np.diff(places) <= 0).any():
        raise ValueError("The index on kv_len does not rise. Sort it and drop its repeats.")
    return encode(spans.take_keys(source, places))


def _item_per_axis(key: Any) -> list[Any]:
    """Return the four items of a subscript, with `...` and missing axes written out."""
    items = list(key) if isinstance(key, tuple) else [key]
    for place, item in enumerate(items):
        if isinstance(item, EllipsisType):  # under torch.compile, `is` would fix a slice's bounds
            other_items = len(items) - 1
            items[place : place + 1] = [slice(None)] * (len(_AXIS_NAMES) - other_items)
            break
    if len(items) > 4 or any(isinstance(item, NoneType | EllipsisType) for item in items):
        raise ValueError(f"A mask stays 4-D, so {key!r} cannot index it. Write mask[b, h, q, k].")
    return items + [slice(None)] * (4 - len(items))


def _index_vector(name: str, item: Any, size: int | None) -> Tensor:
    """Return `item` as a vector of indices. `size` is `None` for an axis that broadcasts."""
    index = as_tensor(name, item)
    is_bool = index.dtype == torch.bool
    if index.ndim > 1 or (is_bool and (index.ndim == 0 or size not in (None, index.shape[0]))):
        raise ValueError(
            f"{name} has shape {tuple(index.shape)}. "
            "Pass a vector of integers, or one bool for each entry."
        )
    index = index.nonzero() if is_bool else index
    check_shape((index.numel(), 1, 1, 1))
    if size is None:
        return integers(name, index).flatten()
    return integers(name, index, -size, size - 1).flatten()


def _bound(name: str, value: Any, size: int, default: int) -> int:
    """Return one end of a slice, in `0..size`. Unlike `slice.indices`, it keeps sizes symbolic."""
    if value is None:
        return default
    value = integer(name, value, -math.inf)
    return max(value + size, 0) if value < 0 else min(value, size)


def _select_on(encoded: Tensor, axis: int, size: int, item: Any) -> tuple[Tensor, int]:
    """Return the encoded spans and the size of `axis` after indexing it with `item`."""
    name = f"The index on {_AXIS_NAMES[axis]}"
    broadcasts = axis < 2 and size == 1
    if not isinstance(item, slice):
        index = _index_vector(name, item, None if broadcasts else size)
        return (encoded, 1) if broadcasts else (_pick(encoded, axis, index), index.shape[0])
    step = 1 if item.step is None else integer(f"The step on {_AXIS_NAMES[axis]}", item.step, 1)
    start, stop = _bound(name, item.start, size, 0), _bound(name, item.stop, size, size)
    count = max(0, (stop - start + step - 1) // step)
    if broadcasts or count == size:
        return encoded, size
    return _slice(encoded, axis, start, stop, min(step, MAX_LENGTH)), count


def select(encoded: Tensor, shape: Shape, key: Any) -> tuple[Tensor, Shape]:
    """Return the encoded spans and the shape of `mask[key]`."""
    items, result = _item_per_axis(key), list(shape)
    vectors = [not isinstance(i, slice | int) and as_tensor("index", i).ndim > 0 for i in items]
    if sum(vectors) > 1:
        raise ValueError(
            "Two index vectors could mean pairs or a grid. For a grid, index one axis at a time."
        )
    for axis in (2, 0, 1, 3):  # the queries first: that usually leaves the fewest rows
        if not _is_everything(items[axis]):
            encoded, result[axis] = _select_on(encoded, axis, shape[axis], items[axis])
    return encoded, (result[0], result[1], result[2], result[3])


def _is_everything(item: Any) -> bool:
    return (
        isinstance(item, slice) and item.start is None and item.stop is None and item.step is None
    )

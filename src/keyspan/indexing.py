"""What `mask[b, h, q, k]` selects."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan import spans
from keyspan.arguments import as_tensor, integer, integers
from keyspan.packing import pack, unpack, untraced
from keyspan.spans import Shape

_AXES = ("batch", "heads", "q_len", "kv_len")


@untraced()
def _slice(packed: Tensor, axis: int, start: int, stop: int, step: int) -> Tensor:
    if axis == 3:
        return pack(spans.take_keys(unpack(packed), range(start, stop, step)))
    return pack(spans.take(unpack(packed), axis, np.arange(start, stop, step)))


@untraced()
def _pick(packed: Tensor, axis: int, index: Tensor) -> Tensor:
    source = unpack(packed)
    places = index.numpy() % max(source.shape[axis], 1)
    if axis < 3:
        return pack(spans.take(source, axis, places))
    if (np.diff(places) <= 0).any():
        raise ValueError("The index on kv_len does not rise. Sort it and drop its repeats.")
    return pack(spans.take_keys(source, places))


def _four(key: Any) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    for place, item in enumerate(items):
        if item is Ellipsis:
            items[place : place + 1] = [slice(None)] * (5 - len(items))
            break
    if len(items) > 4 or any(item is None or item is Ellipsis for item in items):
        raise ValueError(f"A mask stays 4-D, so {key!r} cannot index it. Write mask[b, h, q, k].")
    return items + [slice(None)] * (4 - len(items))


def _index_vector(name: str, item: Any, size: int) -> Tensor:
    index = as_tensor(name, item)
    if index.ndim > 1 or (index.dtype == torch.bool and index.shape != (size,)):
        raise ValueError(
            f"{name} has shape {tuple(index.shape)}. Pass a vector of integers, or of {size} bools."
        )
    if index.dtype == torch.bool:
        index = index.nonzero()
    return integers(name, index, -size, size - 1).flatten()


def select(packed: Tensor, shape: Shape, key: Any) -> tuple[Tensor, Shape]:
    """The packed spans and the shape of `mask[key]`."""
    items, result = _four(key), list(shape)
    vectors = [not isinstance(i, slice | int) and as_tensor("index", i).ndim > 0 for i in items]
    if sum(vectors) > 1:
        raise ValueError(
            "Two index vectors could mean pairs or a grid. For a grid, index one axis at a time."
        )
    for axis in (2, 0, 1, 3):  # the queries first: that usually leaves the fewest rows
        item, size, name = items[axis], shape[axis], f"The index on {_AXES[axis]}"
        if isinstance(item, slice) and item.step is not None:
            integer(f"The step on {_AXES[axis]}", item.step, 1)
        if axis < 2 and size == 1:
            continue
        if isinstance(item, slice):
            start, stop, step = item.indices(size)
            result[axis] = max(0, (stop - start + step - 1) // step)
            if result[axis] != size:
                packed = _slice(packed, axis, start, stop, step)
        else:
            index = _index_vector(name, item, size)
            packed, result[axis] = _pick(packed, axis, index), len(index)
    return packed, (result[0], result[1], result[2], result[3])

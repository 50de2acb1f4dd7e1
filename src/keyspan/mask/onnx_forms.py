"""The operations on masks once more, in standard operators on bool tensors, for ONNX.

An ONNX graph cannot call keyspan. So while `torch.onnx.export` traces, a `Mask` holds its bool
cells in place of encoded spans, and each `untraced` function runs its namesake here. These do not
check that values are in range.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from keyspan.mask.encoding import as_cells


def _keys(kv_len: int) -> Tensor:
    return torch.arange(kv_len, device="cpu")


def whole_numbers(values: Tensor, *_: object) -> Tensor:
    return values.to("cpu", torch.int64)


def positions(offsets: Tensor | None, shape: Sequence[int]) -> Tensor:
    batch, _, q_len, kv_len = shape
    first = kv_len - q_len if offsets is None else whole_numbers(offsets).reshape(-1, 1, 1, 1)
    return (_keys(q_len)[:, None] + first).expand(batch, 1, q_len, 1)


def window(offsets: Tensor | None, shape: Sequence[int], left: int, right: int) -> Tensor:
    ahead = _keys(shape[3]) - positions(offsets, shape)
    return (ahead >= -left) & (ahead <= right)


def valid_lengths(lengths: Tensor, shape: Sequence[int], rows: bool) -> Tensor:
    ends = whole_numbers(lengths)
    ends = ends[:, None, :, None] if ends.ndim == 2 else ends.reshape(-1, 1, 1, 1)
    cells = (_keys(shape[3]) < ends).expand(shape)
    return cells & (positions(None, shape) < ends) if rows else cells


def padding(keep: Tensor, shape: Sequence[int], rows: bool) -> Tensor:
    real = keep.to("cpu", torch.bool)
    cells = real[:, None, None].expand(shape)
    return cells & real[:, None, shape[3] - shape[2] :, None] if rows else cells


def documents(ids: Tensor, query_ids: Tensor | None, q_len: int, pad: int | None) -> Tensor:
    asked = ids[:, ids.shape[1] - q_len :] if query_ids is None else query_ids
    keys = whole_numbers(ids)[:, None, None]
    cells = whole_numbers(asked)[:, None, :, None] == keys
    return cells if pad is None else cells & (keys != pad)


def prefix_lm(lengths: Tensor, shape: Sequence[int]) -> Tensor:
    return valid_lengths(lengths, shape, False) | (_keys(shape[3]) <= positions(None, shape))


def between(starts: Tensor, ends: Tensor, kv_len: int) -> Tensor:
    keys = _keys(kv_len)
    return ((starts[..., None] <= keys) & (keys < ends[..., None])).any(3)


def from_dense(allowed: Tensor) -> Tensor:
    return allowed.cpu()


def to_dense(mask: Tensor, *_: object) -> Tensor:
    return as_cells(mask)


def intersection(a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor:
    return as_cells(a) & as_cells(b)


def union(a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor:
    return as_cells(a) | as_cells(b)


def complement(mask: Tensor) -> Tensor:
    return ~as_cells(mask)


def row_counts(mask: Tensor, shape: Sequence[int]) -> Tensor:
    return as_cells(mask).sum(3)


def key_counts(mask: Tensor, shape: Sequence[int]) -> Tensor:
    return as_cells(mask).sum(2)


def take_slice(mask: Tensor, axis: int, start: int, stop: int, step: int) -> Tensor:
    return as_cells(mask)[(slice(None),) * axis + (slice(start, stop, step),)]


def take(mask: Tensor, axis: int, index: Tensor) -> Tensor:
    return as_cells(mask)[(slice(None),) * axis + (index,)]


def require_false(fault: Tensor, message: str) -> Tensor:
    """ONNX has no assertion, but ONNX Runtime raises for an index that is out of range."""
    return fault.reshape(1).index_select(0, fault.long().reshape(1))[0]

"""The masks that most Transformers need: padding, the future, windows and documents.

Where `q_len` and `kv_len` differ, the queries are the last `q_len` positions.
"""

import functools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from keyspan.mask import onnx_forms, spans
from keyspan.mask.arguments import (
    UNLIMITED,
    Ints,
    as_tensor,
    by_sequence,
    device_of,
    flag_array,
    integer_array,
    one_id,
    position_array,
    reach,
    read_offset,
    require_own_positions,
    sequences,
    sizes,
)
from keyspan.mask.core import Mask
from keyspan.mask.encoding import encode, untraced
from keyspan.mask.limits import check_shape

_MOST_CACHED_QUERIES = 4096  # a window of more queries is not kept for later calls

# These masks are built on every step. So each builder only checks shapes, and leaves the values to
# one function in NumPy, whose small operations cost a fraction of PyTorch's.


def full(q_len: int, kv_len: int | None = None) -> Mask:
    """Each query sees every key.

    >>> print(full(2, 3))
    ■ ■ ■
    ■ ■ ■
    """
    return window(q_len, kv_len, left=None, right=None)


def causal(q_len: int, kv_len: int | None = None, *, offset: Ints | None = None) -> Mask:
    """Each query sees its own position and all before it.

    Query `i` sits at `i + offset`. `offset` is a number or one per sequence, by default
    `kv_len - q_len`.

    >>> print(causal(2, 4))
    ■ ■ ■ ·
    ■ ■ ■ ■
    """
    return window(q_len, kv_len, left=None, right=0, offset=offset)


def window(
    q_len: int,
    kv_len: int | None = None,
    *,
    left: int | None,
    right: int | None,
    offset: Ints | None = None,
) -> Mask:
    """Each query sees its own position, `left` keys before it and `right` keys after it.

    `None` is unlimited. A sliding window of W keys is `left=W - 1, right=0`.

    >>> print(window(4, left=1, right=0))
    ■ · · ·
    ■ ■ · ·
    · ■ ■ ·
    · · ■ ■
    """
    offsets, shape = read_offset(offset, *sizes(q_len, kv_len))
    encoded = _window(offsets, shape, reach("left", left), reach("right", right))
    return Mask(encoded, shape, device_of(offset))


@untraced(onnx=onnx_forms.window)
def _window(offsets: Tensor | None, shape: Sequence[int], left: int, right: int) -> Tensor:
    if offsets is None and shape[2] <= _MOST_CACHED_QUERIES:
        # A copy, since each mask owns its memory.
        return encode(spans.Spans(_recent_window(None, tuple(shape), left, right).encoded.copy()))
    return encode(_window_spans(offsets, shape, left, right))


def _window_spans(
    offsets: Tensor | None, shape: Sequence[int], left: int, right: int
) -> spans.Spans:
    here = position_array(offsets, shape)
    starts = None if left == UNLIMITED else spans.clamp_keys(here - left, shape[3])
    return spans.one_a_row(shape, starts, spans.clamp_keys(here + (right + 1), shape[3]))


_recent_window = functools.lru_cache(maxsize=16)(_window_spans)


def valid_lengths(
    lengths: Ints, q_len: int, kv_len: int | None = None, *, rows: bool = False
) -> Mask:
    """Each query sees the first `lengths[b]` keys, or the first `lengths[b, i]`.

    `rows=True` also empties the rows whose own position is at or past their length.

    >>> print(valid_lengths([2], 3, rows=True))
    ■ ■ ·
    ■ ■ ·
    · · ·
    """
    q_len, kv_len = sizes(q_len, kv_len)
    lengths = as_tensor("lengths", lengths)
    if lengths.ndim > 2 or (lengths.ndim == 2 and lengths.shape[1] != q_len):
        raise ValueError(
            f"lengths has shape {tuple(lengths.shape)}. Pass (batch,) for one length per "
            f"sequence, or (batch, {q_len}) for one per query."
        )
    shape = lengths.shape[0] if lengths.ndim else 1, 1, q_len, kv_len
    check_shape(shape)
    _check_rows(rows, q_len, kv_len)
    return Mask(_valid_lengths(lengths, shape, rows), shape, lengths.device)


@untraced(onnx=onnx_forms.valid_lengths)
def _valid_lengths(lengths: Tensor, shape: Sequence[int], rows: bool) -> Tensor:
    ends = integer_array("lengths", lengths, 0, shape[3]).astype(np.int32)
    ends = ends[:, None] if ends.ndim == 2 else ends.reshape(-1, 1, 1)
    if rows:
        ends = ends * (position_array(None, shape).astype(np.int32) < ends)
    return encode(spans.one_a_row(shape, None, ends))


def padding(keep: Ints, q_len: int | None = None, *, rows: bool = False) -> Mask:
    """Each query sees the keys at which `keep`, a tokenizer's `(batch, kv_len)` mask, is 1.

    `rows=True` also empties the rows whose own position is padding.

    >>> print(padding([[0, 1, 1]], rows=True))
    · · ·
    · ■ ■
    · ■ ■
    """
    keep = by_sequence("keep", as_tensor("keep", keep))
    q_len, kv_len = sizes(q_len, keep.shape[1])
    shape = keep.shape[0], 1, q_len, kv_len
    check_shape(shape)
    _check_rows(rows, q_len, kv_len)
    return Mask(_padding(keep, shape, rows), shape, keep.device)


@untraced(onnx=onnx_forms.padding)
def _padding(keep: Tensor, shape: Sequence[int], rows: bool) -> Tensor:
    real = flag_array("keep", keep)
    if rows:
        return encode(spans.own_documents(real, shape[2], pad=False))
    return encode(spans.expand(spans.from_dense(real[:, None, None]), shape))


def documents(
    ids: Ints, q_len: int | None = None, *, pad: int | None = None, query_ids: Ints | None = None
) -> Mask:
    """Each query sees the keys with its own id in `(batch, kv_len)` `ids`, unless that is `pad`.

    `query_ids`, `(batch, q_len)`, gives the queries ids of their own, as in cross-attention.

    >>> print(documents([[1, 1, 2, 0]], pad=0))
    ■ ■ · ·
    ■ ■ · ·
    · · ■ ·
    · · · ·
    """
    ids = by_sequence("ids", as_tensor("ids", ids))
    if query_ids is not None:
        query_ids = by_sequence("query_ids", as_tensor("query_ids", query_ids))
        q_len = query_ids.shape[1] if q_len is None else q_len
    q_len, kv_len = sizes(q_len, ids.shape[1])
    shape = ids.shape[0], 1, q_len, kv_len
    check_shape(shape)
    if query_ids is None:
        require_own_positions("documents without query_ids", q_len, kv_len)
    elif query_ids.shape != (shape[0], q_len):
        raise ValueError(
            f"query_ids has shape {tuple(query_ids.shape)}. "
            f"Pass it as (batch, q_len), which is {(shape[0], q_len)}."
        )
    encoded = _documents(ids, query_ids, q_len, None if pad is None else one_id("pad", pad))
    return Mask(encoded, shape, ids.device)


@untraced(onnx=onnx_forms.documents)
def _documents(ids: Tensor, query_ids: Tensor | None, q_len: int, pad: int | None) -> Tensor:
    keys = integer_array("ids", ids)
    if query_ids is None:
        return encode(spans.own_documents(keys, q_len, pad))
    return encode(spans.matching(integer_array("query_ids", query_ids), keys, pad))


def prefix_lm(lengths: Ints, q_len: int, kv_len: int | None = None) -> Mask:
    """Each query sees the first `lengths[b]` keys, its own position and all before it.

    >>> print(prefix_lm([2], 4))
    ■ ■ · ·
    ■ ■ · ·
    ■ ■ ■ ·
    ■ ■ ■ ■
    """
    lengths = as_tensor("lengths", lengths)
    shape = sequences("lengths", lengths), 1, *sizes(q_len, kv_len)
    check_shape(shape)
    return Mask(_prefix_lm(lengths, shape), shape, lengths.device)


@untraced(onnx=onnx_forms.prefix_lm)
def _prefix_lm(lengths: Tensor, shape: Sequence[int]) -> Tensor:
    prefix = integer_array("lengths", lengths, 0, shape[3]).reshape(-1, 1, 1)
    return encode(spans.one_a_row(shape, None, np.maximum(prefix, position_array(None, shape) + 1)))


def _check_rows(rows: object, q_len: int, kv_len: int) -> None:
    if not isinstance(rows, bool):
        raise TypeError(f"rows is {rows!r:.60}. Pass True or False.")
    if rows:
        require_own_positions("rows=True", q_len, kv_len)

"""The masks that most Transformers need: padding, the future, windows and documents.

Where `q_len` and `kv_len` differ, the queries are the last `q_len` positions.
"""

import torch
from torch import Tensor

from keyspan import spans
from keyspan.arguments import (
    Ints,
    as_tensor,
    by_sequence,
    device_of,
    flags,
    integer,
    integers,
    one_per_sequence,
    positions,
    reach,
    require_own_positions,
    sizes,
)
from keyspan.limits import check_shape
from keyspan.mask import Mask, between, repeat_rows
from keyspan.packing import pack, untraced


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
    q_len, kv_len = sizes(q_len, kv_len)
    left, right = reach("left", left), reach("right", right)
    here = positions(q_len, kv_len, offset)
    return between(here - left, here + (right + 1), kv_len).to(device_of(offset))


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
    check_shape((len(lengths) if lengths.ndim else 1, 1, q_len, kv_len))
    ends = integers("lengths", lengths, 0, kv_len)
    ends = ends[:, None, :, None] if ends.ndim == 2 else one_per_sequence("lengths", ends)
    if rows:
        require_own_positions("rows=True", q_len, kv_len)
        ends = ends * (positions(q_len, kv_len) < ends)
    return between(_zeros(q_len), ends, kv_len).to(lengths.device)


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
    check_shape((len(keep), 1, q_len, kv_len))
    real = flags("keep", keep)
    if rows:
        require_own_positions("rows=True", q_len, kv_len)
        return _same_id(real[:, kv_len - q_len :], real, 0).to(keep.device)
    return repeat_rows(Mask.from_dense(real[:, None, None]), q_len).to(keep.device)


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
    check_shape((len(ids), 1, q_len, kv_len))
    keys = integers("ids", ids)
    if query_ids is None:
        require_own_positions("documents without query_ids", q_len, kv_len)
        queries = keys[:, kv_len - q_len :]
    elif query_ids.shape == (len(ids), q_len):
        queries = integers("query_ids", query_ids)
    else:
        raise ValueError(
            f"query_ids has shape {tuple(query_ids.shape)}. "
            f"Pass it as (batch, q_len), which is {(len(ids), q_len)}."
        )
    pad = None if pad is None else integer("pad", pad, -(2**63))
    return _same_id(queries, keys, pad).to(ids.device)


def prefix_lm(lengths: Ints, q_len: int, kv_len: int | None = None) -> Mask:
    """Each query sees the first `lengths[b]` keys, its own position and all before it.

    >>> print(prefix_lm([2], 4))
    ■ ■ · ·
    ■ ■ · ·
    ■ ■ ■ ·
    ■ ■ ■ ■
    """
    q_len, kv_len = sizes(q_len, kv_len)
    prefix = one_per_sequence("lengths", integers("lengths", lengths, 0, kv_len))
    check_shape((len(prefix), 1, q_len, kv_len))
    ends = torch.maximum(prefix, positions(q_len, kv_len) + 1)
    return between(_zeros(q_len), ends, kv_len).to(device_of(lengths))


def _zeros(q_len: int) -> Tensor:
    return torch.zeros(1, 1, q_len, 1, dtype=torch.int64, device="cpu")


def _same_id(queries: Tensor, keys: Tensor, pad: int | None) -> Mask:
    return Mask(_matching(queries, keys, pad), (len(keys), 1, queries.shape[1], keys.shape[1]))


@untraced()
def _matching(queries: Tensor, keys: Tensor, pad: int | None) -> Tensor:
    return pack(spans.matching(queries.numpy(), keys.numpy(), pad))

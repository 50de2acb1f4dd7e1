"""Checks encoded spans of unknown origin for all that a kernel relies on."""

import math
from typing import Any

import numpy as np

from keyspan.mask.limits import check_shape
from keyspan.mask.spans.store import AXES, CLIPPED, SHARED, Array, Spans, clip, from_rows


def _require(sound: Any, fault: str) -> None:
    if not sound:
        raise ValueError(f"This mask's data is damaged: {fault}. Build the mask again.")


def parse(encoded: Array) -> Spans:
    """Return a checked copy of the spans that an int32 array encodes."""
    _require(encoded.ndim == 1, "it is not a vector")
    encoded = encoded.copy()
    if len(encoded) and encoded[0] == CLIPPED:
        return _parse_clipped(encoded[1:])
    return (
        _parse_shared(encoded[1:])
        if len(encoded) and encoded[0] == SHARED
        else _parse_listed(encoded)
    )


def _parse_shape(encoded: Array) -> list[int]:
    _require(len(encoded) > AXES and encoded[:AXES].min() >= 0, "it has no shape")
    shape = encoded[:AXES].tolist()
    _require(AXES + math.prod(shape[:3]) < len(encoded), "it is too short")
    check_shape(shape)
    return shape


def _parse_clipped(encoded: Array) -> Spans:
    rows = math.prod(_parse_shape(encoded)[:3])
    bounds_end = AXES + (rows + 1) + 2 * rows  # the shape, `first`, and one span a row
    _require(bounds_end < len(encoded) and encoded[bounds_end] == SHARED, "its rows are missing")
    bounds, unclipped = (
        _parse_listed(encoded[:bounds_end]),
        _parse_shared(encoded[bounds_end + 1 :]),
    )
    _require(bounds.shape == unclipped.shape, "its parts differ in shape")
    return clip(unclipped, bounds)


def _parse_shared(encoded: Array) -> Spans:
    shape = _parse_shape(encoded)
    rows = math.prod(shape[:3])
    index, pool = encoded[AXES : AXES + rows], _parse_listed(encoded[AXES + rows :])
    _require(pool.shape[3] == shape[3], "its rows have another length")
    _require(((index >= 0) & (index < pool.rows)).all(), "a row is missing")
    return from_rows(shape, pool, index)


def _parse_listed(encoded: Array) -> Spans:
    kv_len, spans = _parse_shape(encoded)[3], Spans(encoded)
    first, starts, ends = spans.first, spans.starts, spans.ends
    _require(len(starts) == len(ends) and first[-1] == len(starts), "its size is wrong")
    _require(first[0] == 0 and (first[1:] > first[:-1]).all(), "rows overlap")
    _require((starts >= 0).all() and (ends <= kv_len).all(), "a span is outside the keys")
    opens = np.zeros(len(starts) + 1, bool)
    opens[first] = True
    nothing = (starts == 0) & (ends == 0) & opens[:-1] & opens[1:]
    _require(((starts < ends) | nothing).all(), "a span is empty")
    _require(((starts[1:] > ends[:-1]) | opens[1:-1]).all(), "spans are out of order")
    return spans

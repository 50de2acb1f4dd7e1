"""Adding a decoder's causal mask, and refusing a mask whose meaning that would change."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from keyspan.mask import builders, onnx_forms, spans
from keyspan.mask.core import Mask, operand_of
from keyspan.mask.encoding import decode, encode, untraced
from keyspan.mask.packing import end_to_end, hides_future
from keyspan.mask.spans import Shape, Spans
from keyspan.mask.spans.store import from_rows


def add_causal(mask: Mask | None, shape: Shape) -> Mask:
    """Return `mask`, which fits `shape`, with the future hidden."""
    causal = builders.causal(*shape[2:])
    if mask is None:
        return causal
    return Mask(_decoder_mask(operand_of(mask), operand_of(causal), mask.shape), mask.shape)


@untraced(onnx=onnx_forms.intersection)
def _decoder_mask(given: Tensor, causal: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the intersection, unless `given` shows later keys on purpose.

    Padding, documents and two-sided windows show later keys too, but they are symmetric: they say
    which tokens belong together, and nothing about their order.
    """
    mask = decode(given)
    if not mask.cached(_leaves_order_open, lambda: _leaves_order_open(mask)):
        raise ValueError(
            "mask shows some tokens a later one and is not symmetric, as with ks.prefix_lm, but "
            "the causal mask that this module adds would hide those keys. Build it with "
            "causal=False to use the mask as it is, or pass mask & ks.causal(...)."
        )
    return encode(spans.intersection(mask, decode(causal), shape))


def _leaves_order_open(mask: Spans) -> bool:
    """Return whether the new tokens see no later key, or those that are seen see each other."""
    batch, heads, q_len, kv_len = mask.shape
    if q_len < kv_len:
        mask = spans.take_keys(mask, range(kv_len - q_len, kv_len))
    if hides_future(mask) or _is_blocks(mask):
        return True
    panels = from_rows((batch * heads, 1, q_len, q_len), mask, np.arange(mask.rows))
    seen = spans.key_counts(panels)[:, 0] > 0
    return _is_symmetric(spans.listed(end_to_end(panels, seen, seen)))


def _is_blocks(square: Spans) -> bool:
    """Return whether each row sees one block of slots, whose own rows all see just that block.

    Padding and documents are so, and this test costs a fraction of `_is_symmetric`.
    """
    if not square.single:
        return False
    length = square.shape[3]
    codes = square.starts.astype(np.int64) * (length + 1) + square.ends
    run_numbers = np.concatenate([[0], (codes[1:] != codes[:-1]).cumsum()])
    (rows,) = square.ends.nonzero()
    origins = rows - rows % length
    first, last = origins + square.starts[rows], origins + square.ends[rows] - 1
    return bool(((codes[first] == codes[rows]) & (run_numbers[first] == run_numbers[last])).all())


def _is_symmetric(square: Spans) -> bool:
    """Return whether one square of cells equals its transpose, at the cost of sorting its spans.

    A span `start:end` of row `i` is a rectangle, with +1 at the corners `(i, start)` and
    `(i + 1, end)` and -1 at the other two. The cells are running sums of the corners along both
    axes, so they are symmetric just if the corners are: `plus - minus == plusᵀ - minusᵀ`, that is,
    if `plus + minusᵀ` is its own transpose.
    """
    top, size = square.owners(), square.shape[3] + 1
    rows = np.concatenate([top, top + 1, square.ends, square.starts])
    columns = np.concatenate([square.starts, square.ends, top, top + 1])
    return np.array_equal(np.sort(rows * size + columns), np.sort(columns * size + rows))

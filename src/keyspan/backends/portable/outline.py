"""Which blocks of a bool tensor have anything visible, found where the tensor is."""

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from keyspan.backends.plan.layout import TILE
from keyspan.mask import spans
from keyspan.mask.arguments import distinct
from keyspan.mask.spans import Spans


def outline(mask: Tensor) -> Spans:
    """Whole blocks that cover what is visible. One byte for each block comes to the host."""
    cells, (q_len, kv_len) = distinct(mask), mask.shape[2:]
    high, wide = (min(size, TILE) for size in cells.shape[2:])
    cells = pad(cells, (0, -cells.shape[3] % wide, 0, -cells.shape[2] % high))
    live = cells.unflatten(2, (-1, high)).any(3).unflatten(3, (-1, wide)).any(4)
    starts, ends = spans.to_padded(spans.from_dense(live.numpy(force=True)))
    scale = TILE if wide > 1 else kv_len
    by_tile = spans.between(starts * scale, ends * scale, kv_len)
    return spans.take(by_tile, 2, np.arange(q_len) // (TILE if high > 1 else q_len))

"""A mask as text, drawn from its spans."""

import numpy as np

from keyspan.mask.pictures.grid import coverage, notes, titles
from keyspan.mask.spans import Spans

SIDE = 40  # the most cells along an edge


def text(spans: Spans) -> str:
    """`■` is visible and `·` hidden. Scaled down, `▪` is a part that holds both."""
    height, width = (min(size, SIDE) for size in spans.shape[2:])
    lines = []
    for panel, title in enumerate(titles(spans.shape) if height and width else []):
        grid = coverage(spans, panel, height, width)
        lines += [title] if title else []
        lines += [" ".join(row) for row in np.select([grid == 1, grid == 0], ["■", "·"], "▪")]
    return "\n".join(lines + notes(spans.shape, height, width))

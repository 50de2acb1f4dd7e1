"""A mask as text, drawn from its spans."""

import sys

import numpy as np

from keyspan.mask.pictures.grid import coverage, notes, titles
from keyspan.mask.spans import Spans

MAX_TEXT_CELLS = 40  # along one edge

_SYMBOLS, _ASCII_SYMBOLS = "■▪·×", "#+.x"


def text(spans: Spans) -> str:
    """Draw a visible cell as `■`, a hidden one as `·`, and a scaled-down mix of both as `▪`."""
    height, width = (min(size, MAX_TEXT_CELLS) for size in spans.shape[2:])
    lines = []
    for panel, title in enumerate(titles(spans.shape)):
        if title:
            lines.append(title)
        shares = coverage(spans, panel, height, width)
        symbols = np.select([shares == 1, shares == 0], ["■", "·"], "▪")
        lines += [" ".join(row) for row in symbols]
    lines += notes(spans.shape, height, width)
    return for_stdout("\n".join(lines))


def for_stdout(drawing: str) -> str:
    """Replace the symbols in `drawing` with ASCII if standard output cannot encode them all."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        _SYMBOLS.encode(encoding)
    except UnicodeEncodeError:
        return drawing.translate(str.maketrans(_SYMBOLS, _ASCII_SYMBOLS))
    return drawing

"""A mask in a notebook. It needs no extra: the pictures are PNG files inside the HTML."""

import base64
import struct
import zlib

import numpy as np

from keyspan.mask.pictures.grid import colours, coverage, notes, titles
from keyspan.mask.spans import Array, Spans

_PANEL_PIXELS, _CELL_PIXELS = 256, 18  # the longest edge of each
_LEAST_RULED_PIXELS = 6  # cells of this size get white lines between them


def mask_html(spans: Spans) -> str:
    """Draw one picture for each sequence and head, with queries down and keys across."""
    height, width = (min(size, _PANEL_PIXELS) for size in spans.shape[2:])
    panels = []
    for panel, title in enumerate(titles(spans.shape)):
        cells = colours(coverage(spans, panel, height, width))
        encoded = base64.b64encode(_png(_enlarged(cells))).decode()
        image = f'<img alt="mask {title}" src="data:image/png;base64,{encoded}">'
        panels.append(f"<div><div>{title}</div>{image}</div>")
    caption = notes(spans.shape, height, width)
    if panels:
        caption.insert(0, f"Mask {spans.shape}: queries down, keys across, blue is visible")
    return (
        f'<div style="display:flex;flex-wrap:wrap;gap:12px">{"".join(panels)}</div>'
        f"<small>{' '.join(caption)}</small>"
    )


def _enlarged(cells: Array) -> Array:
    """Give each cell several pixels, and a lone row or column enough of them to be seen."""
    size = min(_CELL_PIXELS, _PANEL_PIXELS // max(cells.shape[:2]))
    down, across = (max(size, _CELL_PIXELS // count) for count in cells.shape[:2])
    pixels = cells.repeat(down, 0).repeat(across, 1)
    if size >= _LEAST_RULED_PIXELS:
        pixels[down - 1 :: down] = 255
        pixels[:, across - 1 :: across] = 255
    return pixels


def _png(pixels: Array) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    height, width, _ = pixels.shape
    header = struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)  # 8 bits each of R, G and B
    rows = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])  # a leading 0 means no filter
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows.tobytes()))
    return b"\x89PNG\r\n\x1a\n" + body + chunk(b"IEND", b"")

"""A mask in a notebook. It needs no extra: the pictures are PNG files inside the HTML."""

import base64
import struct
import zlib

import numpy as np

from keyspan.mask.pictures.grid import colours, coverage, notes, titles
from keyspan.mask.spans import Array, Spans

_SIDE, _CELL = 256, 18  # in pixels: the longest edge of a panel, and of a cell


def mask_html(spans: Spans) -> str:
    """One picture for each sequence and head, with queries down and keys across."""
    height, width = (min(size, _SIDE) for size in spans.shape[2:])
    panels = [
        _panel(title, _enlarged(colours(coverage(spans, panel, height, width))))
        for panel, title in enumerate(titles(spans.shape) if height and width else [])
    ]
    caption = [f"Mask {spans.shape}: queries down, keys across, blue is visible"] * bool(panels)
    return (
        f'<div style="display:flex;flex-wrap:wrap;gap:12px">{"".join(panels)}</div>'
        f"<small>{' '.join(caption + notes(spans.shape, height, width))}</small>"
    )


def _panel(title: str, pixels: Array) -> str:
    source = "data:image/png;base64," + base64.b64encode(_png(pixels)).decode()
    return f'<div><div>{title}</div><img alt="mask {title}" src="{source}"></div>'


def _enlarged(cells: Array) -> Array:
    """Several pixels a cell, and white lines between the cells where there is room."""
    size = min(_CELL, _SIDE // max(cells.shape[:2]))
    down, across = (max(size, _CELL // count) for count in cells.shape[:2])
    pixels = cells.repeat(down, 0).repeat(across, 1)
    if size >= 6:
        pixels[down - 1 :: down] = pixels[:, across - 1 :: across] = 255
    return pixels


def _png(pixels: Array) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    height, width, _ = pixels.shape
    header = struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)  # 8 bits each of R, G and B
    rows = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])  # a leading 0 means no filter
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows.tobytes()))
    return b"\x89PNG\r\n\x1a\n" + body + chunk(b"IEND", b"")

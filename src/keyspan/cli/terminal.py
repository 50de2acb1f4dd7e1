"""What the commands share: users' mistakes, and masks side by side."""

import argparse
import shutil
from collections.abc import Sequence

from keyspan.mask.core import Mask
from keyspan.mask.pictures.grid import PANELS, notes, printable
from keyspan.mask.pictures.text import MAX_TEXT_CELLS, for_stdout

_GAP = "    "


class UserError(Exception):
    """A mistake that one line explains. It gets no traceback."""


def whole_number(text: str, least: int = 1) -> int:
    """Read the value of an option."""
    try:
        number = int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None
    if not least <= number < 2**31:
        raise argparse.ArgumentTypeError(f"{number} is not in the range {least}..{2**31 - 1}")
    return number


def first_line(error: object) -> str:
    """Return the first line of a message, with its control characters escaped."""
    return printable(str(error).strip().partition("\n")[0])


def picture(mask: Mask) -> str:
    """Draw each sequence of a one-head mask, and beside each row the number of keys it sees."""
    batch, _, q_len, kv_len = mask.shape
    height, width = min(q_len, MAX_TEXT_CELLS), min(kv_len, MAX_TEXT_CELLS)
    # A line of a scaled-down picture stands for several rows, and shows the count of the last.
    last_rows = [((line + 1) * q_len - 1) // height for line in range(height)]
    panels = []
    for sequence in range(min(batch, PANELS)):
        lines = str(mask[sequence]).splitlines()[:height]
        counts = mask[sequence, :, last_rows].row_counts().flatten().tolist()
        panel = [f"{line}  {count}" for line, count in zip(lines, counts, strict=True)]
        if batch > 1:
            panel.insert(0, f"sequence {sequence}")
        panels.append(panel)
    return for_stdout("\n".join([_side_by_side(panels), *notes(mask.shape, height, width)]))


def _side_by_side(panels: Sequence[Sequence[str]]) -> str:
    """Join panels of lines, with as many abreast as the terminal's width holds."""
    width = max(len(line) for panel in panels for line in panel)
    columns = shutil.get_terminal_size().columns
    abreast = max(1, (columns + len(_GAP)) // (width + len(_GAP)))
    strips = []
    for first in range(0, len(panels), abreast):
        lines = []
        for parts in zip(*panels[first : first + abreast], strict=True):
            line = _GAP.join(part.ljust(width) for part in parts)
            lines.append(line.rstrip())
        strips.append("\n".join(lines))
    return "\n\n".join(strips)

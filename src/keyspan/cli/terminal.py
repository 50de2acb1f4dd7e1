"""What the commands share: users' mistakes, masks side by side, and the notice of compiling."""

import contextlib
import itertools
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from keyspan.mask.core import Mask
from keyspan.mask.pictures.grid import PANELS, notes, printable
from keyspan.mask.pictures.text import SIDE

_GAP = "    "


class UserError(Exception):
    """A mistake that one line explains. It gets no traceback."""


def first_line(error: object) -> str:
    """A message may quote a user's text, or a model's, and none of that may steer the terminal."""
    return printable(str(error).strip().partition("\n")[0])


def side_by_side(blocks: Sequence[Sequence[str]]) -> str:
    """Blocks of lines, as many in a row as the terminal holds."""
    width = max(len(line) for block in blocks for line in block)
    count = max(1, (shutil.get_terminal_size().columns + len(_GAP)) // (width + len(_GAP)))
    rows = []
    for first in range(0, len(blocks), count):
        lines = itertools.zip_longest(*blocks[first : first + count], fillvalue="")
        rows.append("\n".join(_GAP.join(p.ljust(width) for p in line).rstrip() for line in lines))
    return "\n\n".join(rows)


def picture(mask: Mask) -> str:
    """Each sequence of a one-head mask, with the number of keys that each row sees beside it."""
    batch, _, q_len, kv_len = mask.shape
    height, width = min(q_len, SIDE), min(kv_len, SIDE)
    last_rows = [((band + 1) * q_len - 1) // height for band in range(height)]
    blocks = []
    for b in range(min(batch, PANELS)):
        lines, counts = str(mask[b]).splitlines(), mask[b, :, last_rows].row_counts().flatten()
        rows = [f"{line}  {count}" for line, count in zip(lines, counts.tolist(), strict=False)]
        blocks.append([f"sequence {b}", *rows] if batch > 1 else rows)
    return "\n".join([side_by_side(blocks), *notes(mask.shape, height, width)])


@contextlib.contextmanager
def announce_compiling() -> Iterator[None]:
    """Say so, once, if a kernel is compiled in this block and not loaded from disk."""
    from numba.core import event

    class Notice(event.Listener):
        given = False

        def on_start(self, _: Any) -> None:
            if not self.given:
                print(
                    "Compiling kernels for this processor. Later runs skip this.", file=sys.stderr
                )
            self.given = True

        def on_end(self, _: Any) -> None:
            """Nothing to add."""

    sys.stdout.flush()
    with event.install_listener("numba:compile", Notice()):
        yield

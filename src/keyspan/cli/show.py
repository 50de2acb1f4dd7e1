"""`keyspan show` draws the mask that its flags describe."""

import argparse
import functools
import math
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keyspan.cli.terminal import UserError, picture, whole_number
from keyspan.mask import builders
from keyspan.mask.core import Mask
from keyspan.mask.limits import check_shape

SUMMARY = "Draw a mask, in the terminal or to a PNG or SVG file."


def _numbers(text: str) -> list[int]:
    """Read a list whose numbers are separated by commas, spaces or both."""
    text = text.strip(" ,[]()")
    if doubtful := _thousands(text):
        whole, parts = re.sub(r"\D", "", doubtful), re.findall(r"\d+", doubtful)
        several = " ".join(str(int(part)) for part in parts)
        raise argparse.ArgumentTypeError(
            f"{doubtful!r} is ambiguous: it could be one number or several. "
            f"Write {whole} or {several}."
        )
    items = re.findall(r"[^,\s\[\]()]+", text)
    if not items:
        raise argparse.ArgumentTypeError("A list is empty. Write its numbers as 4,2,3.")
    return [whole_number(item, least=0) for item in items]


def _thousands(text: str) -> str | None:
    """Return the first part of a list that reads as a number with a thousands separator."""
    # A leading zero, as in `1,024` or `1 024`, starts no number of a list.
    if padded := re.search(r"\b\d{1,3}[,\s]+0\d\d\b", text):
        return padded[0]
    words = [word.strip(",") for word in text.split()]
    # If spaces separate the numbers, a comma within one may not. Alone, `300,500` is a list.
    grouped = r"[1-9]\d{0,2}(,\d{3})+" if len(words) > 1 else r"[1-9],\d{3}"
    return next((word for word in words if re.fullmatch(grouped, word)), None)


class _ExtendNumbers(argparse.Action):
    """Reads a flag's words as one list: a shell cuts `4, 2, 3` into three unless it is quoted."""

    def __call__(self, parser: Any, options: Any, words: Any, flag: str | None = None) -> None:
        try:
            numbers = _numbers(" ".join(words))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        earlier = getattr(options, self.dest) or []
        setattr(options, self.dest, earlier + numbers)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A key is visible where every flag allows it. Lists take commas or spaces.\n\n"
        "examples:\n"
        "  keyspan show --lengths 4,2,3 --size 5 --causal\n"
        "  keyspan show --documents 300,500,200 --causal --output packed.png"
    )
    one = functools.partial(parser.add_argument, type=whole_number, metavar="N")
    many = functools.partial(parser.add_argument, action=_ExtendNumbers, metavar="N", nargs="+")
    flag = functools.partial(parser.add_argument, action="store_true")
    one("--size", help="the number of keys (default: as many as the lengths or documents need)")
    one("--queries", help="draw only the last N queries, as in decoding with a cache")
    many("--lengths", help="the real tokens of each sequence; the rest is padding")
    flag("--left-pad", help="put the padding of --lengths on the left")
    flag("--rows", help="also empty the rows that are the padding of --lengths")
    many("--documents", help="the lengths of documents that are packed into one sequence")
    flag("--causal", help="hide the future")
    many("--prefix", help="hide the future, except the first N keys of each sequence")
    one("--window", help="a sliding window: each query sees itself and the N - 1 keys before it")
    one("--chunk", help="each query sees its own chunk of N keys")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a .png or .svg file")


def run(options: argparse.Namespace) -> int:
    size = _size(options)
    _check_flags(options)
    try:
        mask = functools.reduce(operator.and_, _flag_masks(options, size))
    except ValueError as error:  # past one of the limits
        raise UserError(error) from error
    if options.output is None:
        print(picture(mask))
        print(f"Beside the rows: {_name_of_counts(mask)}.")
    else:
        _save(mask, options.output)
    visible = int(mask.row_counts().sum())
    cells = math.prod(mask.shape)
    print(f"Density {mask.density:.3g}: {visible} of {cells} cells are visible.")
    return 0


def _name_of_counts(mask: Mask) -> str:
    """Name the rows' counts of keys. They are valid lengths only if every row starts at key 0."""
    starts, _ = mask.to_spans()
    return "visible keys" if starts.any() else "valid lengths"


def _size(options: argparse.Namespace) -> int:
    """Return the number of keys, and refuse any flag that needs more."""
    lengths, documents, prefix = options.lengths, options.documents, options.prefix
    needs = {"--lengths": max(lengths or [0]), "--documents": sum(documents or [0])}
    size = options.size or max(needs.values())
    if not size:
        raise UserError("The mask has no size. Pass --size, as in: keyspan show --size 5 --causal")
    needs |= {"--prefix": max(prefix or [0]), "--queries": options.queries or 0}
    for flag, need in needs.items():
        if need > size:
            raise UserError(f"{flag} needs {need} keys, but the size is {size}. Raise --size.")
    return size


def _check_flags(options: argparse.Namespace) -> None:
    """Refuse flags that contradict each other."""
    lengths, prefix = options.lengths, options.prefix
    if lengths is None and (options.left_pad or options.rows):
        raise UserError("--left-pad and --rows say how to pad --lengths. Pass that too.")
    if prefix and options.causal:
        raise UserError(
            "--prefix is causal after its prefix, and --causal would undo it. Pass one."
        )
    if lengths and prefix and len(lengths) != len(prefix) and 1 not in (len(lengths), len(prefix)):
        raise UserError(
            f"--lengths has {len(lengths)} numbers and --prefix {len(prefix)}. "
            "Pass one of each for every sequence."
        )


def _flag_masks(options: argparse.Namespace, size: int) -> Iterator[Mask]:
    """Yield the mask of each flag that was given."""
    queries = options.queries or size
    batch = len(options.lengths or options.prefix or [0])
    check_shape((batch, 1, size, size))
    yield builders.causal(queries, size) if options.causal else builders.full(queries, size)
    if options.lengths:
        keep = np.arange(size) < np.array(options.lengths)[:, None]
        if options.left_pad:
            keep = keep[:, ::-1]
        yield builders.padding(keep, queries, rows=options.rows)
    if options.documents:
        ids = np.repeat(np.arange(len(options.documents)), options.documents)
        ids = np.pad(ids, (0, size - len(ids)), constant_values=-1)
        yield builders.documents(ids, queries, pad=-1)
    if options.prefix:
        yield builders.prefix_lm(options.prefix, queries, size)
    if options.window:
        yield builders.window(queries, size, left=options.window - 1, right=0)
    if options.chunk:
        yield builders.chunked(options.chunk, queries, size)


def _save(mask: Mask, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise UserError(f"--output is {str(path)!r}. Pass a name that ends in .png or .svg.")
    try:
        from keyspan.mask.pictures import figures
    except ImportError as error:
        raise UserError(error) from error
    figure = mask.plot()
    heading = f"Density {mask.density:.3g}"
    if max(mask.shape[2:]) <= figures.RULED:
        heading += f", {_name_of_counts(mask)} in blue"
        row_counts = mask.row_counts()[:, 0].tolist()
        for ax, counts in zip(figure.axes, row_counts, strict=False):
            figures.number_rows(ax, counts)
    figure.suptitle(heading, fontsize="medium")
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise UserError(f"Cannot write {str(path)!r}: {error.strerror}.") from error
    finally:
        figures.pyplot.close(figure)
    print(f"Wrote {str(path)!r}.")

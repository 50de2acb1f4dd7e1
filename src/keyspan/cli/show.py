"""`keyspan show`: a mask from flags."""

import argparse
import functools
import operator
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keyspan.cli.terminal import UserError, picture
from keyspan.mask import builders
from keyspan.mask.core import Mask
from keyspan.mask.limits import check_shape

SUMMARY = "Draw a mask, in the terminal or to a PNG or SVG file."


def _numbers(text: str) -> list[int]:
    """A shell cuts `4, 2, 3` into three words unless it is quoted, so a word may end in a comma."""
    items = [item for item in re.split(r"[,\s]+", text.strip(" []()")) if item]
    return [_number(item, least=0) for item in items]


def _number(text: str, least: int = 1) -> int:
    try:
        number = int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None
    if not least <= number < 2**31:
        raise argparse.ArgumentTypeError(f"{number} is not in the range {least}..{2**31 - 1}")
    return number


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A key is visible where every flag allows it. Lists take commas or spaces.\n\n"
        "examples:\n"
        "  keyspan show --lengths 4,2,3 --size 5 --causal\n"
        "  keyspan show --documents 300,500,200 --causal --output packed.png"
    )
    one = functools.partial(parser.add_argument, type=_number, metavar="N")
    many = functools.partial(
        parser.add_argument, type=_numbers, metavar="N", nargs="+", action="extend"
    )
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
    for name in "lengths", "documents", "prefix":
        if (words := getattr(options, name)) is not None:
            setattr(options, name, [number for word in words for number in word])
    size = _size(options)
    try:
        mask = functools.reduce(operator.and_, _parts(options, options.queries or size, size))
    except ValueError as error:  # past one of the limits
        raise UserError(error) from error
    if options.output is None:
        print(picture(mask))
        print(f"Beside the rows: {_numbers_mean(mask)}.")
    else:
        _save(mask, options.output)
    visible, cells = int(mask.row_counts().sum()), mask.shape[0] * mask.shape[2] * size
    print(f"Density {mask.density:.3g}: {visible} of {cells} cells are visible.")
    return 0


def _numbers_mean(mask: Mask) -> str:
    """The number of keys that a row sees is a valid length only if they start at key 0."""
    return "visible keys" if mask.to_spans()[0].any() else "valid lengths"


def _size(options: argparse.Namespace) -> int:
    """The number of keys, once the flags agree with it and with each other."""
    lengths, documents, prefix = options.lengths, options.documents, options.prefix
    if [] in (lengths, documents, prefix):
        raise UserError("A list is empty. Write its numbers as 4,2,3.")
    needs = {"--lengths": max(lengths or [0]), "--documents": sum(documents or [0])}
    size = options.size or max(needs.values())
    if not size:
        raise UserError("The mask has no size. Pass --size, as in: keyspan show --size 5 --causal")
    needs |= {"--prefix": max(prefix or [0]), "--queries": options.queries or 0}
    for flag, need in needs.items():
        if need > size:
            raise UserError(f"{flag} needs {need} keys, but the size is {size}. Raise --size.")
    if lengths is None and (options.left_pad or options.rows):
        raise UserError("--left-pad and --rows say how to pad --lengths. Pass that too.")
    if prefix and options.causal:
        raise UserError(
            "--prefix is causal after its prefix, and --causal would undo it. Pass one."
        )
    if lengths and prefix and len({len(lengths), len(prefix)} - {1}) > 1:
        raise UserError(
            f"--lengths has {len(lengths)} numbers and --prefix {len(prefix)}. "
            "Pass one of each for every sequence."
        )
    return size


def _parts(options: argparse.Namespace, queries: int, size: int) -> Iterator[Mask]:
    check_shape((len(options.lengths or options.prefix or [0]), 1, size, size))
    yield builders.causal(queries, size) if options.causal else builders.full(queries, size)
    if options.lengths:
        keep = np.arange(size) < np.array(options.lengths)[:, None]
        yield builders.padding(
            keep[:, ::-1] if options.left_pad else keep, queries, rows=options.rows
        )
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
        heading += f", {_numbers_mean(mask)} in blue"
        for ax, counts in zip(figure.axes, mask.row_counts()[:, 0].tolist(), strict=False):
            figures.number_rows(ax, counts)
    figure.suptitle(heading, fontsize="medium")
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise UserError(f"Cannot write {str(path)!r}: {error.strerror}.") from error
    finally:
        figures.pyplot.close(figure)
    print(f"Wrote {str(path)!r}.")

"""The `keyspan` command."""

import argparse
import codecs
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from keyspan.cli import check, demo, info, show
from keyspan.cli.terminal import UserError, first_line
from keyspan.mask.pictures.grid import printable

__all__ = ["main"]

_COMMANDS = {"demo": demo, "show": show, "check": check, "info": info}
_ASCII = str.maketrans("■▪·×", "#+.x")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. `argv` is by default the process's arguments."""
    _allow_any_encoding()
    try:
        options = _parser().parse_args(argv)
        code = _COMMANDS[options.command].run(options)
        sys.stdout.flush()
        return code
    except SystemExit as stop:  # argparse has printed the help, or the mistake
        return int(stop.code or 0)
    except UserError as error:
        print(f"keyspan {options.command}: {first_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="keyspan", description="Exact, leak-proof masked attention for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.SUMMARY,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_options(command)
    return parser


def _allow_any_encoding() -> None:
    """A terminal that lacks `■` gets `#`."""

    def plain(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        text = error.object[error.start : error.end].translate(_ASCII)
        return text.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("keyspan", plain)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="keyspan")

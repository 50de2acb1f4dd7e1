"""The `keyspan` command.

Each subcommand is a module with a `SUMMARY`, `add_options(parser)` and `run(options)`, which
returns the exit code.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from keyspan.cli import bench, check, demo, info, show, warm
from keyspan.cli.terminal import UserError, first_line
from keyspan.mask.pictures.grid import printable

__all__ = ["main"]

_COMMANDS = {"demo": demo, "show": show, "check": check, "bench": bench, "warm": warm, "info": info}
_USAGE_ERROR, _INTERRUPTED, _CLOSED_PIPE = 2, 130, 141  # exit codes, as a shell gives them


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. `argv` is by default the process's arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the user gave may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parser().parse_args(argv)
        code = _COMMANDS[options.command].run(options)
        sys.stdout.flush()
        return code
    except SystemExit as stop:  # argparse has printed the help, or the mistake
        return int(stop.code or 0)
    except UserError as error:
        print(f"keyspan {options.command}: {first_line(error)}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE


class _Parser(argparse.ArgumentParser):
    """A parser that escapes control characters when it quotes a wrong argument."""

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

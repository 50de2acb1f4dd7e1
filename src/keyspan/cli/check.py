"""`keyspan check`: the leak check on a Hugging Face model, as it comes and with keyspan."""

import argparse
import os
import textwrap
from typing import TYPE_CHECKING, Any

from keyspan.cli.terminal import UserError, announce_compiling, first_line
from keyspan.leaks import LeakReport, check_leaks

if TYPE_CHECKING:
    from keyspan.cli.models import Case

SUMMARY = "Check a Hugging Face model for leaks, as it comes and with keyspan enabled."

Result = LeakReport | str  # or why there is none


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It checks causality, left and right padding, and packing. It runs no remote code.\n\n"
        "exit codes:\n"
        "  0  no leak\n"
        "  1  the model leaks as it comes, and not with keyspan\n"
        "  2  the model could not be loaded or run\n"
        "  3  a leak that keyspan does not close"
    )
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")


def run(options: argparse.Namespace) -> int:
    # transformers fetches code from the Hub as kernels too, whatever trust_remote_code says.
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        from keyspan import hf
        from keyspan.cli import models
    except ImportError as error:
        raise UserError("This needs the hf extra: pip install 'keyspan[hf]'") from error
    model = models.load(options.model)
    cases = models.cases(model)
    print(f"Checking {first_line(options.model)}, a {type(model).__name__}.", flush=True)
    stock = {name: _attempt(case) for name, case in cases.items()}
    if not any(isinstance(result, LeakReport) for result in stock.values()):
        raise UserError(f"The model does not run on token ids alone: {next(iter(stock.values()))}")
    with announce_compiling():
        try:
            hf.enable(model)
        except Exception as error:  # its trial runs the model, which may fail in any way
            switched: dict[str, Result] = dict.fromkeys(cases, first_line(error))
        else:
            switched = {name: _attempt(case) for name, case in cases.items()}
    _print(stock, switched)
    leaky = [name for name in cases if _leaks(stock[name]) or _leaks(switched[name])]
    return 0 if not leaky else 1 if all(_passes(switched[name]) for name in leaky) else 3


def _attempt(case: "Case") -> Result:
    try:
        return check_leaks(*case)
    except Exception as error:  # a model may reject a form of input in any way
        return f"{type(error).__name__}: {first_line(error)}"


def _leaks(result: Result) -> bool:
    return isinstance(result, LeakReport) and not result.ok


def _passes(result: Result) -> bool:
    return isinstance(result, LeakReport) and result.ok


def _print(stock: dict[str, Result], switched: dict[str, Result]) -> None:
    def verdict(result: Result) -> str:
        return "ok" if _passes(result) else "LEAKS" if _leaks(result) else "refused"

    print(f"\n{'':24}{'as it comes':14}with keyspan")
    for name in stock:
        print(f"{name:24}{verdict(stock[name]):14}{verdict(switched[name])}")
    for column, results in ("As it comes", stock), ("With keyspan", switched):
        details: dict[str, Any] = {}
        for name, result in results.items():
            if not _passes(result) or (isinstance(result, LeakReport) and result.notes):
                details.setdefault(str(result), []).append(name)
        for detail, names in details.items():
            print(f"\n{column}, {', '.join(names)}:\n{textwrap.indent(detail, '  ')}")

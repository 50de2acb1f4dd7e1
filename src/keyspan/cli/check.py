"""`keyspan check` runs the leak check on a Hugging Face model, as it comes and with keyspan."""

import argparse
import os
import textwrap
from typing import TYPE_CHECKING, NamedTuple

from keyspan.cli.terminal import UserError, first_line
from keyspan.leaks import LeakReport, check_leaks

if TYPE_CHECKING:
    from keyspan.cli.models import LeakCase

SUMMARY = "Check a Hugging Face model for leaks, as it comes and with keyspan enabled."

_NO_LEAK, _LEAK_CLOSED, _LEAK_REMAINS = 0, 1, 3  # exit codes


class _Outcome(NamedTuple):
    """The report of one check, or the reason why there is none."""

    report: LeakReport | None = None
    refusal: str = ""

    @property
    def verdict(self) -> str:
        if self.report is None:
            return "refused"
        return "ok" if self.report.ok else "LEAKS"

    @property
    def details(self) -> str:
        """What the verdict leaves unsaid. It is empty for a pass that has no notes."""
        if self.report is None:
            return self.refusal
        return "" if self.report.ok and not self.report.notes else str(self.report)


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
    model = models.load_model(options.model)
    cases = models.leak_cases(model)
    print(f"Checking {first_line(options.model)}, a {type(model).__name__}.", flush=True)
    stock = _check_all(cases)
    if not any(result.report is not None for result in stock.values()):
        reason = next(iter(stock.values())).refusal
        raise UserError(f"The model cannot be checked on token ids alone: {reason}")
    try:
        hf.enable(model)
    except Exception as error:  # `enable` runs the model, which may fail in any way
        enabled = dict.fromkeys(cases, _Outcome(refusal=first_line(error)))
    else:
        enabled = _check_all(cases)
    _print_table(stock, enabled)
    _print_details("As it comes", stock)
    _print_details("With keyspan", enabled)
    return _exit_code(stock, enabled)


def _check_all(cases: dict[str, "LeakCase"]) -> dict[str, _Outcome]:
    results = {}
    for name, case in cases.items():
        try:
            results[name] = _Outcome(report=check_leaks(case.fn, case.inputs, case.mask))
        except Exception as error:  # a model may reject a form of input in any way
            results[name] = _Outcome(refusal=f"{type(error).__name__}: {first_line(error)}")
    return results


def _exit_code(stock: dict[str, _Outcome], enabled: dict[str, _Outcome]) -> int:
    leaky = [name for name in stock if "LEAKS" in (stock[name].verdict, enabled[name].verdict)]
    if not leaky:
        return _NO_LEAK
    if all(enabled[name].verdict == "ok" for name in leaky):
        return _LEAK_CLOSED
    return _LEAK_REMAINS


def _print_table(stock: dict[str, _Outcome], enabled: dict[str, _Outcome]) -> None:
    print(f"\n{'':24}{'as it comes':14}with keyspan")
    for name in stock:
        print(f"{name:24}{stock[name].verdict:14}{enabled[name].verdict}")


def _print_details(column: str, results: dict[str, _Outcome]) -> None:
    """Print what lies behind the verdicts of one column. Equal texts are printed once."""
    names_by_text: dict[str, list[str]] = {}
    for name, result in results.items():
        if result.details:
            names_by_text.setdefault(result.details, []).append(name)
    for text, names in names_by_text.items():
        print(f"\n{column}, {', '.join(names)}:\n{textwrap.indent(text, '  ')}")

"""Hold each causal-LM, masked-LM and seq2seq architecture to its eager attention.

Prints a line for each, then the table in docs/huggingface-models.md. Fails if any is wrong.
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # read on import; some default configs name a checkpoint

import argparse
import contextlib
import gc
import multiprocessing
import re
import resource
import sys
import traceback
import warnings
from collections import defaultdict

import psutil
import torch
import transformers

from tools.hf_sweep import checks, tiny
from tools.hf_sweep.checks import (
    MATCHES,
    NO_PACK,
    NOT_BUILT,
    REFUSED,
    UNPACKED,
    UNPADDED,
    WRONG,
    Outcome,
)

CPU_SECONDS, WALL_SECONDS, BYTES = 60, 600, 4 * 2**30


def describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())
    return (
        f"{type(error).__name__}: {text:.200} ({os.path.basename(place.filename)}:{place.lineno})"
    )


def work(kind, name, pipe):
    """Sends what to conclude if this process dies, and then the outcome."""
    memory = psutil.Process().memory_info().vms + BYTES
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    verdict = NOT_BUILT
    try:
        eager = tiny.build(kind, name)
        verdict = WRONG
        pipe.send(Outcome(verdict, "crashed, or passed a cap"))
        pipe.send(checks.judge(kind, eager))
    except Exception as error:
        pipe.send(Outcome(verdict, describe(error)))


def run_capped(kind, name):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work, args=(kind, name, sender))
    child.start()
    child.join(WALL_SECONDS)
    child.kill()
    outcome = Outcome(NOT_BUILT, "crashed, or passed a cap")
    while receiver.poll():
        outcome = receiver.recv()
    return outcome


def warm_up(cases):
    """Import and compile once, so that each forked child starts at its model."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    for kind, name in cases:
        with contextlib.suppress(Exception):  # the child will report it
            getattr(transformers, tiny.KINDS[kind][1][name])
    checks.judge("causal", tiny.build("causal", "gemma2"))
    gc.freeze()


def _gist(reason):
    """A refusal without its details and its advice, so that like ones share a row."""
    return re.sub(r"its \w+ has", "a model inside it has", reason.split(" (")[0].split(". ")[0])


def print_table(outcomes):
    groups = defaultdict(list)
    for (kind, name), (verdict, reason) in outcomes.items():
        why = "" if verdict == NOT_BUILT else _gist(reason)
        groups[verdict, why].append(name if kind == "causal" else f"{name} ({kind})")
    verdicts = [MATCHES, NO_PACK, UNPACKED, UNPADDED, REFUSED, NOT_BUILT, WRONG]
    print(f"\ntransformers {transformers.__version__}\n")
    print(f"| outcome | {' | '.join(tiny.KINDS)} |\n| --- | ---: | ---: | ---: |")
    for verdict in verdicts:
        found = [kind for (kind, _), outcome in outcomes.items() if outcome.verdict == verdict]
        print(f"| {verdict} | {' | '.join(str(found.count(kind)) for kind in tiny.KINDS)} |")
    print("\n| outcome | why | architectures |\n| --- | --- | --- |")
    for verdict, why in sorted(groups, key=lambda key: (verdicts.index(key[0]), key[1])):
        print(f"| {verdict} | {why} | {', '.join(groups[verdict, why])} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.hf_sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as llama; by default all")
    names = parser.parse_args().names
    cases = [(kind, name) for kind, (_, known) in tiny.KINDS.items() for name in sorted(known)]
    if unknown := set(names) - {name for _, name in cases}:
        parser.error(f"no architecture is called {' or '.join(sorted(unknown))}")
    cases = [case for case in cases if not names or case[1] in names]
    warm_up(cases)
    outcomes = {}
    for kind, name in cases:
        outcomes[kind, name] = outcome = run_capped(kind, name)
        print(f"{kind:8}{name:28}{outcome.verdict}  {outcome.reason}", flush=True)
    gc.unfreeze()
    print_table(outcomes)
    return any(outcome.verdict == WRONG for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())

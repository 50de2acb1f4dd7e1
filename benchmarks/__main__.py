"""Run all benchmarks, or those named: `python -m benchmarks grid decode`."""

import argparse
import importlib

import torch

from benchmarks.race import processor

# Each is a module with a `main()`.
NAMES = [
    "whole_models",
    "grid",
    "runtimes",
    "singles",
    "features",
    "score_mod",
    "softmax",
    "decode",
    "small",
    "new_mask",
    "interfaces",
    "vit",
    "resources",
    "scaling",
    "layers",
    "hf",
    "distributed",
    "backends",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=f"any of: {' '.join(NAMES)}")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"no benchmark is called {' or '.join(sorted(unknown))}")

print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
for name in names:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n## {name}: {module.__doc__.splitlines()[0]}", flush=True)
    module.main()

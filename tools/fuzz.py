"""A long, seeded run of random calls against the reference: `python -m tools.fuzz 0 5000`.

It prints the seed of each call that differs. `call_of` rebuilds the call from that.
"""

import argparse

import torch
from tqdm import trange

import keyspan as ks
from tests.support import assert_matches_reference, random_call

DTYPES = torch.float32, torch.float32, torch.bfloat16, torch.float16
LENGTHS = 1, 2, 5, 8, 9, 15, 16, 17, 31, 63, 64, 65, 79, 127, 129, 200, 333
DIMS = 1, 3, 8, 16, 17, 24, 32, 40, 64, 72, 96, 128, 256


def call_of(seed):
    return random_call(seed, DTYPES[seed % len(DTYPES)], LENGTHS, DIMS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--backend", default="cpu")
    arguments = parser.parse_args()
    torch.use_deterministic_algorithms(True)  # new tensors hold NaN, so an unwritten cell shows
    failures = 0
    for seed in trange(arguments.first, arguments.end, disable=None):
        tensors, options = call_of(seed)
        try:
            assert_matches_reference(ks.attention, tensors, backend=arguments.backend, **options)
        except AssertionError as error:
            failures += 1
            print(f"seed {seed}: {' '.join(str(error).split())}")
    raise SystemExit(f"{failures} calls differ" if failures else 0)


if __name__ == "__main__":
    main()

"""The sdpa and portable back ends on the grid, beside SDPA as users call it."""

import itertools

from benchmarks.cases import draw, grid
from benchmarks.race import race_functions, report, summarise


def main(backends=("sdpa", "portable"), passes=(False, True)):
    for backend, backward in itertools.product(backends, passes):
        ratios = []
        for shape, case in grid():
            contenders = {"keyspan": case.keyspan(backend=backend), "sdpa": case.sdpa()}
            rounds = 3 if shape[2] > 128 else 10
            times = race_functions(contenders, draw(shape), backward, rounds=rounds)
            ratios.append(report(f"{shape} {case.kind}", times))
        summarise(f'"{backend}", forward{" + backward" * backward}', ratios)

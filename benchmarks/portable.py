"""The portable back end on the grid, beside SDPA as users call it."""

from benchmarks.cases import draw, grid
from benchmarks.race import race_functions, report, summarise


def main():
    for backward in (False, True):
        ratios = []
        for shape, case in grid():
            contenders = {"keyspan": case.keyspan(backend="portable"), "sdpa": case.sdpa()}
            times = race_functions(contenders, draw(shape), backward, rounds=3)
            ratios.append(report(f"{shape} {case.kind}", times))
        summarise("forward + backward" if backward else "forward", ratios)

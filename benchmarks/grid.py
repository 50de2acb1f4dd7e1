"""Attention in float32 on three shapes and six masks."""

from benchmarks.cases import draw, grid
from benchmarks.race import race_functions, report, summarise


def main():
    for backward in (False, True):
        ratios = []
        for shape, case in grid():
            times = race_functions(case.contenders(flex=not backward), draw(shape), backward)
            ratios.append(report(f"{shape} {case.kind}", times))
        summarise("forward + backward" if backward else "forward", ratios)

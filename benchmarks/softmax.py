"""`masked_softmax` on the grid's scores, beside `masked_fill` and `softmax`."""

import torch

import keyspan as ks
from benchmarks.cases import grid
from benchmarks.race import race_functions, report, summarise


def textbook(scores, hidden):
    return scores.masked_fill(hidden, -1e6).softmax(-1)


def measure(shape, case, backward):
    torch.compiler.reset()
    mask, hidden, compiled = case.mask(), ~case.dense(), torch.compile(textbook, dynamic=False)
    scores = torch.randn(*shape[:3], case.n)
    # The textbook's rows that see nothing are averages, so only the others can be compared.
    live = ~hidden.all(-1, keepdim=True)
    for peer in (textbook, compiled):
        assert (ks.masked_softmax(scores, mask) - peer(scores, hidden) * live).abs().max() < 1e-5
    contenders = {
        "keyspan": lambda scores: ks.masked_softmax(scores, mask),
        "eager": lambda scores: textbook(scores, hidden),
        "compiled": lambda scores: compiled(scores, hidden),
    }
    return race_functions(contenders, [scores], backward, check=False, rounds=3)


def main():
    for backward in (False, True):
        ratios = [
            report(f"{shape[:3]} {case.kind}", measure(shape, case, backward))
            for shape, case in grid()
        ]
        summarise("forward + backward" if backward else "forward", ratios)

"""What a leak check found, in words and as a picture."""

import dataclasses
import math
import textwrap
from typing import Any, NamedTuple, NoReturn

import numpy as np

from keyspan.leaks.influence import Influence
from keyspan.leaks.patterns import ADVICE, patterns
from keyspan.mask.core import spans_of
from keyspan.mask.pictures.grid import HIDDEN, LEAK, PANELS, VISIBLE, printable
from keyspan.mask.pictures.labels import read_labels

MOST_LEAKS = 2**16  # the search ends with the key that brings it to this many witnesses
_EXAMPLES = 3


class Leak(NamedTuple):
    """In sequence `batch`, the output at `query` depends on the input at `key`."""

    batch: int
    query: int
    key: int


class Crossing(NamedTuple):
    """The outputs of sequence `batch` depend on the inputs of sequence `source`."""

    batch: int
    source: int


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LeakReport:
    """The result of `check_leaks`. Print it, or plot it.

    Attributes:
        leaks: `(batch, query, key)` witnesses, sorted.
        across: `(batch, source)` pairs of sequences, of which the first depends on the second.
        strengths: For each of both, the output's largest change over its largest value.
        passes: How many times `fn` ran.
        notes: What weakens the verdict.
    """

    leaks: list[Leak]
    across: list[Crossing]
    strengths: dict[tuple[int, ...], float]
    passes: int
    notes: list[str]
    _influence: Influence
    _batch: int

    @property
    def ok(self) -> bool:
        """Whether no leak was found, within a sequence or across."""
        return not self.leaks and not self.across

    @property
    def patterns(self) -> list[str]:
        """What was read, such as `"the future"`, `"padding"` or `"another sequence"`."""
        return list(self._by_pattern())

    def __bool__(self) -> NoReturn:
        raise TypeError("A report could be true for a pass or for a leak. Test report.ok.")

    def __repr__(self) -> str:
        return f"LeakReport(ok={self.ok}, leaks={len(self.leaks)}, across={len(self.across)})"

    def __str__(self) -> str:
        checked = np.broadcast_to(self._influence.checked, self._shape()[::2]).sum()
        scope = f"{checked} outputs checked in {self.passes} passes"
        lines = [f"No leak found: {scope}." if self.ok else f"Leaks found: {scope}."]
        for name, witnesses in self._by_pattern().items():
            lines += ["", *self._describe(name, witnesses)]
        return "\n".join(lines + [textwrap.fill(f"Note: {printable(n)}", 88) for n in self.notes])

    def plot(self, *, labels: Any = None) -> Any:
        """Draw the leaks over what was allowed (the `plot` extra), and return the figure.

        `labels` names the positions: one list, or one for each sequence.
        """
        from keyspan.mask.pictures import figures

        names = read_labels(labels, None, self._shape())
        leaky = sorted({witness[0] for witness in self.leaks or self.across})
        shown = leaky or list(range(self._influence.allowed.shape[0]))
        shape = (len(shown), *self._shape()[1:])
        keys = None if labels is None else [names[b].keys for b in shown]
        figure, axes = figures.frame(shape, keys, None, None)
        leaks = np.array(self.leaks, int).reshape(-1, 3)
        for b, ax in zip(shown[:PANELS], axes, strict=True):
            figures.draw_mask(ax, spans_of(self._influence.allowed[b]), 0)
            _, query, key = leaks[leaks[:, 0] == b].T
            figures.mark(ax, figures.peaks(query, key, np.ones(len(key)), shape) > 0, LEAK, shape)
            sources = [crossing.source for crossing in self.across if crossing.batch == b]
            ax.set_title(f"batch {b}" + f", reads {_count(len(sources), 'other')}" * bool(sources))
        figures.legend(figure, {"allowed": VISIBLE, "hidden": HIDDEN, "leak": LEAK}, shape)
        return figure

    def _shape(self) -> tuple[int, ...]:
        return self._batch, *self._influence.allowed.shape[1:]

    def _by_pattern(self) -> dict[str, list[Any]]:
        groups: dict[str, list[Any]] = {name: [] for name in ADVICE}
        names = patterns(np.array(self.leaks, int).reshape(-1, 3), self._influence)
        for name, leak in zip(names.tolist(), self.leaks, strict=True):
            groups[name].append(leak)
        groups["another sequence"] = self.across
        return {name: witnesses for name, witnesses in groups.items() if witnesses}

    def _describe(self, name: str, witnesses: list[Any]) -> list[str]:
        strongest = sorted(witnesses, key=self.strengths.__getitem__, reverse=True)[:_EXAMPLES]
        return [
            f"Outputs read {name} ({_count(len(witnesses), 'case')}). The strongest:",
            *(f"  {_who(w)}, and {_how_much(self.strengths[w])}" for w in strongest),
            textwrap.fill(ADVICE[name], 88),
        ]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def _who(witness: Leak | Crossing) -> str:
    if isinstance(witness, Crossing):
        return f"sequence {witness.batch} read sequence {witness.source}"
    return f"sequence {witness.batch}: output {witness.query} read input {witness.key}"


def _how_much(strength: float) -> str:
    if math.isinf(strength):
        return "moved from 0, or to NaN or Inf"
    return (
        f"moved by {strength:.0%} of its size"
        if strength >= 0.1
        else f"moved by {100 * strength:.2g}% of its size"
    )

"""What a leak check found, in words and as a picture."""

import dataclasses
import math
import textwrap
from typing import Any, NamedTuple, NoReturn

import numpy as np

from keyspan.leaks.allowed import Allowed
from keyspan.mask.core import spans_of
from keyspan.mask.pictures.grid import HIDDEN, LEAK, PANELS, VISIBLE, printable
from keyspan.mask.pictures.labels import read_labels
from keyspan.mask.spans import Array

_EXAMPLES = 3  # witnesses that are printed for each pattern
_LINE_WIDTH = 88

# A pattern names what an output read. Each has its usual causes.
_ADVICE = {
    "padding": "The padding mask may be missing, inverted, shifted or derived from the ids that "
    "the check changes, or a norm, a pool or a convolution may run over the padding.",
    "their own position": "The mask hides each of these from its own row. Look for a residual or "
    "a query that carries it, or for inputs that are not shifted.",
    "another document": "Attention may ignore the boundaries, or a convolution or a recurrent "
    "state may run across them.",
    "one step ahead": "Look for a causal mask that is off by one, or a centred convolution.",
    "the future": "The causal mask may be missing or inverted, or a norm, a pool or a router may "
    "run over the whole sequence.",
    "hidden keys": "If layers with a window are stacked, pass their number as depth.",
    "another sequence": "Look for a batch norm, an expert with a capacity, or a reshape or a "
    "batch_first that mixes the batch with the length.",
}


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
    _allowed: Allowed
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
        batch, _, length, _ = self._shape()
        checked = np.broadcast_to(self._allowed.checked, (batch, length)).sum()
        verdict = "No leak found" if self.ok else "Leaks found"
        lines = [f"{verdict}: {checked} outputs checked in {self.passes} passes."]
        for pattern, witnesses in self._by_pattern().items():
            lines += ["", *self._describe(pattern, witnesses)]
        for note in self.notes:
            lines.append(textwrap.fill(f"Note: {printable(note)}", _LINE_WIDTH))
        return "\n".join(lines)

    def plot(self, *, labels: Any = None) -> Any:
        """Draw the leaks over what was allowed (the `plot` extra), and return the figure.

        `labels` names the positions: one list, or one for each sequence.
        """
        from keyspan.mask.pictures import figures

        names = read_labels(labels, None, self._shape())
        leaky = sorted({witness.batch for witness in self.leaks or self.across})
        shown = leaky or list(range(self._allowed.mask.shape[0]))
        shape = (len(shown), *self._shape()[1:])
        key_labels = None if labels is None else [names[b].keys for b in shown]
        figure, axes = figures.frame(shape, key_labels, None, None)
        leaks = self._leak_table()
        for b, ax in zip(shown[:PANELS], axes, strict=True):
            figures.draw_mask(ax, spans_of(self._allowed.mask[b]), 0)
            _, queries, keys = leaks[leaks[:, 0] == b].T
            figures.mark(ax, figures.cells_holding(queries, keys, shape), LEAK, shape)
            title = f"batch {b}"
            if sources := sum(crossing.batch == b for crossing in self.across):
                title += f", reads {_count(sources, 'other')}"
            ax.set_title(title)
        figures.legend(figure, {"allowed": VISIBLE, "hidden": HIDDEN, "leak": LEAK}, shape)
        return figure

    def _shape(self) -> tuple[int, ...]:
        return self._batch, *self._allowed.mask.shape[1:]

    def _leak_table(self) -> Array:
        """Return the leaks as rows of `(batch, query, key)`."""
        return np.array(self.leaks, int).reshape(-1, 3)

    def _by_pattern(self) -> dict[str, list[Any]]:
        groups: dict[str, list[Any]] = {pattern: [] for pattern in _ADVICE}
        patterns = _classify(self._leak_table(), self._allowed)
        for pattern, leak in zip(patterns, self.leaks, strict=True):
            groups[pattern].append(leak)
        groups["another sequence"] = self.across
        return {pattern: witnesses for pattern, witnesses in groups.items() if witnesses}

    def _describe(self, pattern: str, witnesses: list[Any]) -> list[str]:
        strongest = sorted(witnesses, key=self.strengths.__getitem__, reverse=True)
        lines = [f"Outputs read {pattern} ({_count(len(witnesses), 'case')}). The strongest:"]
        for witness in strongest[:_EXAMPLES]:
            lines.append(f"  {_who_read_what(witness)}, and {_how_much(self.strengths[witness])}")
        return [*lines, textwrap.fill(_ADVICE[pattern], _LINE_WIDTH)]


def _classify(leaks: Array, allowed: Allowed) -> list[str]:
    """Name the pattern of each row of `(batch, query, key)`."""
    batch, query, key = leaks.T
    batch = batch % len(allowed.checked)  # the mask may serve every sequence
    first_key, end_key = _row_extents(allowed)
    document = _number_documents(first_key, end_key)

    is_padding = allowed.unseen[batch, key]
    is_foreign = document[batch, query] != document[batch, key]
    # A later key is "the future" only where the mask looks causal around the two positions.
    looks_causal = (first_key[batch, key] <= query) | (end_key[batch, query] == query + 1)
    is_ahead = (key > query) & looks_causal
    steps_ahead = (key - query)[is_ahead & ~is_padding & ~is_foreign]
    ahead_pattern = "one step ahead" if (steps_ahead == 1).all() else "the future"
    conditions = {
        "their own position": key == query,
        "padding": is_padding,
        "another document": is_foreign,
        ahead_pattern: is_ahead,
    }
    return np.select(list(conditions.values()), list(conditions), "hidden keys").tolist()


def _row_extents(allowed: Allowed) -> tuple[Array, Array]:
    """Return the start and end of the range that holds each row's keys and its own position."""
    starts, ends = (bounds[:, 0].numpy() for bounds in allowed.mask.to_spans())
    own = np.arange(starts.shape[1])
    first_key = np.where(allowed.checked, np.minimum(starts[..., 0], own), own)
    return first_key, np.maximum(ends.max(2), own + 1)


def _number_documents(first_key: Array, end_key: Array) -> Array:
    """Number the ranges of positions that no row looks into or out of."""
    cuts = np.arange(1, first_key.shape[1])
    furthest_ahead = np.maximum.accumulate(end_key, 1)
    furthest_back = np.minimum.accumulate(first_key[:, ::-1], 1)[:, ::-1]
    is_boundary = (furthest_ahead[:, :-1] <= cuts) & (furthest_back[:, 1:] >= cuts)
    return np.pad(is_boundary, [(0, 0), (1, 0)]).cumsum(1)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _who_read_what(witness: Leak | Crossing) -> str:
    if isinstance(witness, Crossing):
        return f"sequence {witness.batch} read sequence {witness.source}"
    return f"sequence {witness.batch}: output {witness.query} read input {witness.key}"


def _how_much(strength: float) -> str:
    if math.isinf(strength):
        return "moved from 0, or to NaN or Inf"
    percent = f"{100 * strength:.0f}" if strength >= 0.1 else f"{100 * strength:.2g}"
    return f"moved by {percent}% of its size"

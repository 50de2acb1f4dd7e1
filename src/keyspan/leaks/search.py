"""Screening for leaks in few passes, and tracing those that it finds to their keys."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import torch

from keyspan.leaks.cover import Cover, Pass
from keyspan.leaks.influence import Influence
from keyspan.leaks.probe import Probe
from keyspan.leaks.report import MOST_LEAKS, Crossing, Leak
from keyspan.mask.spans import Array


class Search:
    """`leaks` and `across` map each witness to its strength. `expect` hears of passes to come."""

    def __init__(self, probe: Probe, influence: Influence, expect: Callable[[int], None]) -> None:
        self._probe, self._influence, self._expect = probe, influence, expect
        self._batch, self._length = probe.inputs.shape[:2]
        self.leaks: dict[Leak, float] = {}
        self.across: dict[Crossing, float] = {}

    def run(self) -> None:
        cover = Cover(self._influence, self._batch)
        self._expect(len(cover))
        self._screen(cover.across(), self._trace_sequences)
        if not self.across:
            self._screen(cover.within(), lambda: self._trace_keys(np.ones((1, 1), bool)))
            return
        # Where sequences read each other, only a change to one alone says who read what.
        for b in range(self._batch):
            own = self._only(b)
            self._expect(len(cover))
            steps = (Pass(step.keys & own, step.rows & own) for step in cover.within())
            self._screen(steps, functools.partial(self._trace_keys, own))
            if self.leaks:
                return

    def _only(self, sequence: int) -> Array:
        return np.arange(self._batch)[:, None] == sequence

    def _screen(self, steps: Iterable[Pass], trace: Callable[[], bool]) -> None:
        for step in steps:
            if step.rows.any() and (strength := self._probe.change(step)).any():
                variant = self._probe.last
                if not trace():
                    self._bisect(variant, step, strength)
                return

    def _trace_sequences(self) -> bool:
        self._expect(self._batch)
        for source in range(self._batch):
            own = self._only(source)
            strength = self._probe.change(Pass(own, ~own & self._influence.checked)).max(1)
            for b in np.flatnonzero(strength).tolist():
                self.across[Crossing(b, source)] = float(strength[b])
        return bool(self.across)

    def _trace_keys(self, sequences: Array) -> bool:
        self._expect(self._length)
        for key in range(self._length):
            hidden = ~self._influence.allowed[..., key : key + 1].to_dense()[:, 0, :, 0].numpy()
            rows = hidden & self._influence.checked & sequences
            if rows.any():
                keys = (np.arange(self._length) == key) & rows.any(1, keepdims=True)
                strength = self._probe.change(Pass(keys, rows))
                for b, query in np.argwhere(strength).tolist():
                    self.leaks[Leak(b, query, key)] = float(strength[b, query])
            if len(self.leaks) >= MOST_LEAKS:
                break
        return bool(self.leaks)

    def _bisect(self, variant: torch.Tensor, step: Pass, strength: Array) -> None:
        """Find a witness where no key alone moves an output, as with a median or a full expert.

        Put the changed keys in one by one: some key is the one at which a watched row first moves.
        """
        inputs = self._probe.inputs
        places = np.argwhere(np.broadcast_to(step.keys, inputs.shape[:2]))
        still, moving = 0, len(places)
        while moving - still > 1:
            middle = (still + moving) // 2
            mixed, chosen = inputs.clone(), tuple(places[:middle].T.tolist())
            mixed[chosen] = variant[chosen]
            if (found := self._probe.compare(mixed, step.rows)).any():
                moving, strength = middle, found
            else:
                still = middle
        source, key = places[moving - 1].tolist()
        for b, query in np.argwhere(strength).tolist():
            if b == source:
                self.leaks[Leak(b, query, key)] = float(strength[b, query])
            else:
                self.across[Crossing(b, source)] = float(strength[b].max())

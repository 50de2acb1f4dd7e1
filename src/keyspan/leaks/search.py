"""Screening a model for leaks in few passes, and tracing those that it finds to their keys.

The model is first screened as it is. If that finds nothing, it is screened again with the branches
that lay idle brought in: those behind weights that are still zero, and those that a random draw
skipped.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from keyspan.leaks.allowed import Allowed
from keyspan.leaks.cover import Cover, Pass
from keyspan.leaks.probe import LeakProbe, Movement
from keyspan.leaks.report import Crossing, Leak
from keyspan.mask.spans import Array

MAX_LEAKS = 2**16  # tracing ends with the key that brings it to this many

_OTHER_SEEDS = 32  # for a model that may skip branches at random
_PASSES_PER_SEED = 2  # within sequences; one more goes across them


class Search:
    """One leak check.

    Attributes:
        leaks: The strength of each leak within a sequence.
        across: The strength of each leak between sequences.
        filled: The names of the zero weights that were given random values.
    """

    def __init__(self, probe: LeakProbe, allowed: Allowed) -> None:
        self._probe, self._allowed = probe, allowed
        self._batch, self._length = probe.inputs.shape[:2]
        self._cover = Cover(allowed, self._batch)
        self.hides_nothing = self._cover.within_count + self._cover.across_count == 0
        self.leaks: dict[Leak, float] = {}
        self.across: dict[Crossing, float] = {}
        self.filled: list[str] = []

    @property
    def found(self) -> bool:
        return bool(self.leaks or self.across)

    def run(self) -> None:
        if self.hides_nothing:
            return
        self._screen_whole_cover()
        if not self.found and not self._probe.responds():
            raise ValueError(
                "No output of fn moves with any input, so nothing could be checked. If its last "
                "layer is still all zeros, check the layers below it, or give it random weights."
            )
        if not self.found:
            self._screen_with_zero_weights_filled()
        if not self.found and self._probe.sandbox.may_skip_branches:
            self._screen_under_other_seeds()

    def _screen_whole_cover(self) -> None:
        self._screen(range(self._cover.within_count), range(self._cover.across_count))

    def _screen_with_zero_weights_filled(self) -> None:
        sandbox = self._probe.sandbox
        generator = torch.Generator().manual_seed(0)
        for weight, name in sandbox.weights.items():
            if _blocks_a_branch(weight, name):
                sandbox.substitutes[weight] = _random_like(weight, generator)
                self.filled.append(name)
        if self.filled:
            self._probe.restart()
            self._screen_whole_cover()

    def _screen_under_other_seeds(self) -> None:
        """Run a few passes under each seed: a leaky layer shows in most passes, when it runs."""
        for seed in range(_OTHER_SEEDS):
            self._probe.sandbox.seed = seed
            self._probe.restart()
            within = _take_in_turn(self._cover.within_count, _PASSES_PER_SEED, seed)
            across = _take_in_turn(self._cover.across_count, 1, seed)
            self._screen(within, across)
            if self.found:
                return

    def _screen(self, within: Sequence[int], across: Sequence[int]) -> None:
        """Run the cover's passes of these numbers, and trace the first movement of each kind."""
        self._probe.progress.expect(len(within) + len(across))
        if moved := self._first_movement(map(self._cover.across, across)):
            self._trace_sequences()
            if not self.across:
                self._bisect(*moved)
        if not self.across:
            self._screen_keys(within, sequences=np.ones((1, 1), bool))
            return
        # Where sequences read each other, only a change to one alone says who read what.
        for b in range(self._batch):
            self._probe.progress.expect(len(within))
            self._screen_keys(within, sequences=self._only(b))
            if self.leaks:
                return

    def _screen_keys(self, within: Sequence[int], sequences: Array) -> None:
        """Look for leaks within the sequences that `(batch, 1)` `sequences` marks."""
        passes = map(self._cover.within, within)
        narrowed = (
            Pass(screening.keys & sequences, screening.rows & sequences) for screening in passes
        )
        if moved := self._first_movement(narrowed):
            self._trace_keys(sequences)
            if not self.leaks:
                self._bisect(*moved)

    def _first_movement(self, passes: Iterable[Pass]) -> tuple[Pass, Movement] | None:
        for screening in passes:
            if screening.rows.any():
                movement = self._probe.run(screening)
                if movement.strengths.any():
                    return screening, movement
        return None

    def _only(self, sequence: int) -> Array:
        return np.arange(self._batch)[:, None] == sequence

    def _trace_sequences(self) -> None:
        """Change each sequence alone, and record the others that move."""
        self._probe.progress.expect(self._batch)
        for source in range(self._batch):
            own = self._only(source)
            movement = self._probe.run(Pass(keys=own, rows=~own & self._allowed.checked))
            strengths = movement.strengths.max(1)
            for b in np.flatnonzero(strengths).tolist():
                self.across[Crossing(b, source)] = float(strengths[b])

    def _trace_keys(self, sequences: Array) -> None:
        """Change each key alone, and record the rows that move although it is hidden from them."""
        self._probe.progress.expect(self._length)
        for key in range(self._length):
            column = self._allowed.mask[..., key : key + 1].to_dense()
            rows = ~column[:, 0, :, 0].numpy() & self._allowed.checked & sequences
            if rows.any():
                keys = (np.arange(self._length) == key) & rows.any(1, keepdims=True)
                strengths = self._probe.run(Pass(keys, rows)).strengths
                for b, query in np.argwhere(strengths).tolist():
                    self.leaks[Leak(b, query, key)] = float(strengths[b, query])
            if len(self.leaks) >= MAX_LEAKS:
                break

    def _bisect(self, screening: Pass, movement: Movement) -> None:
        """Find a witness where no key alone moves an output, as with a median or a full expert.

        If the changed keys go in one by one, a watched row first moves at one of them.
        """
        inputs, strengths = self._probe.inputs, movement.strengths
        changed = np.argwhere(np.broadcast_to(screening.keys, inputs.shape[:2]))
        too_few, enough = 0, len(changed)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            chosen = tuple(changed[:middle].T.tolist())
            variant = inputs.clone()
            variant[chosen] = movement.variant[chosen]
            found = self._probe.compare(variant, screening.rows).strengths
            if found.any():
                enough, strengths = middle, found
            else:
                too_few = middle
        source, key = changed[enough - 1].tolist()
        for b, query in np.argwhere(strengths).tolist():
            if b == source:
                self.leaks[Leak(b, query, key)] = float(strengths[b, query])
            else:
                self.across[Crossing(b, source)] = float(strengths[b].max())


def _blocks_a_branch(weight: Tensor, name: str) -> bool:
    """Tell whether `weight` is a zero that training will change, and that may multiply a branch."""
    if not weight.requires_grad or weight.is_meta or "bias" in name.rpartition(".")[2]:
        return False
    return weight.numel() > 0 and not weight.any()


def _random_like(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Draw values of a usual size. They are positive, in case the model takes a root or a log."""
    fan_in = weight[0].numel() if weight.ndim else 1
    values = torch.empty(weight.shape, device="cpu").uniform_(0.1, 1, generator=generator)
    return (values * fan_in**-0.5).to(weight.device, weight.dtype)


def _take_in_turn(count: int, take: int, turn: int) -> list[int]:
    """Return `take` of the numbers below `count`, going on from where the turn before stopped."""
    return [(turn * take + i) % count for i in range(min(take, count))]

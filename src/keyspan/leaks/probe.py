"""Asking which outputs move when some inputs change, and telling a leak from noise."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from keyspan.leaks.cover import Pass
from keyspan.leaks.runs import Runner
from keyspan.leaks.steady import Steady
from keyspan.leaks.variants import Variants
from keyspan.leaks.writes import Writes
from keyspan.mask.spans import Array


class Probe:
    """Runs `fn` as it is until an output moves that should not. Then it seeks a second opinion."""

    def __init__(
        self, fn: Callable[[Tensor], Any], inputs: Tensor, checked: Array, tick: Callable[[], Any]
    ) -> None:
        self._fn, self.inputs, self._tick = fn, inputs, tick
        self._variants = Variants(inputs)
        if not (self._variants.floats or self._variants.can_swap):
            raise ValueError(
                f"inputs holds only the id {inputs[0, 0].tolist()}, and the check can use no id "
                "that it has not seen. Pass inputs with at least two different ids."
            )
        self._checked, self._writes = checked, Writes()
        self._native = Runner(fn, inputs, tick, self._writes)
        _require_numbers(self._native.base, checked)
        self._runners, self._doubted = [self._native], False
        self.responds = False  # whether any output has moved at all
        self.unsteady: str | None = None  # why `fn` gave no second opinion
        self.last = inputs  # the variant that last moved a watched row

    def change(self, step: Pass) -> Array:
        """How far each watched row moves, as `(batch, length)`."""
        keys = np.broadcast_to(step.keys, self.inputs.shape[:2])
        variants = self._variants
        if variants.floats:
            # Values outside the domain of `fn` make NaN, which a weight of 0 does not stop.
            strength = self.compare(variants.loud(keys), step.rows, finite=variants.can_swap)
            if strength is not None:
                return strength
        found = [self.compare(variant, step.rows) for variant in variants.swapped(keys)]
        return np.max(found, 0)

    def compare(self, variant: Tensor, rows: Array, finite: bool = False) -> Any:
        """The same for given inputs. With `finite`, it is `None` if they overflow."""
        strength = np.zeros(self.inputs.shape[:2])
        for runner in self._runners:
            out = runner(variant)
            moved = runner.moved(out)
            self.responds |= bool(moved.any())
            strength = np.maximum(strength, np.where(rows, moved, 0))
            if finite and strength.any() and runner.overflows(out):
                return None
        if not strength.any():
            return strength
        if not self._doubted:
            self._doubt()
            return self.compare(variant, rows, finite)
        self._trust_if_exact()
        self.last = variant
        return strength

    def _doubt(self) -> None:
        self._doubted = True
        try:
            runners = [self._steady(drop=False)]
            if runners[0].steady and runners[0].steady.saw_dropout:
                runners.append(self._steady(drop=True))
        except Exception as error:  # as where `fn` calls autograd: the first opinion stands
            self.unsteady = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            self._runners = runners
        if ((self._runners[0].moved(self._runners[0](self.inputs)) > 0) & self._checked).any():
            raise ValueError(
                "fn gives different outputs for the same inputs, so a change proves nothing. "
                "Seed its own generators inside fn, and give it a fresh cache on each call."
            )

    def _trust_if_exact(self) -> None:
        """A proven leak in a model without noise is traced at full speed."""
        steady = self._runners[0].steady
        if steady and not (steady.saw_half or steady.saw_dropout):
            self._runners = [self._native]

    def _steady(self, drop: bool) -> Runner:
        runner = Runner(self._fn, self.inputs, self._tick, self._writes, Steady(drop))
        _require_numbers(runner.base, self._checked)
        return runner


def _require_numbers(out: Tensor, checked: Array) -> None:
    """A row that is NaN, or nothing but Inf, stays so whatever it reads."""
    dead = (out.isnan().any(2) | ~out.isfinite().any(2)).numpy(force=True) & checked
    if dead.any():
        batch, query = np.argwhere(dead)[0].tolist()
        raise ValueError(
            f"fn returned NaN or Inf at batch {batch}, position {query}, which would cover any "
            "leak. Mend that first: a softmax over a row that sees no key is the usual cause."
        )

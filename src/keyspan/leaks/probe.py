"""Changing some of a model's inputs, and measuring how far its outputs move.

The model runs as it is until an output moves that should not. From then on the float64 replay
decides, unless the model turns out to have none of the noise that the replay removes.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyspan.leaks.cover import Pass
from keyspan.leaks.replay import Float64Replay
from keyspan.leaks.sandbox import Sandbox
from keyspan.mask.spans import Array

PROGRESS_DELAY = 2.0  # seconds before the bar appears

# Random floats are this many times the inputs' size: past a ReLU or a maximum, short of overflow.
_NOISE_FACTOR = 8
# A change below this share of a row's size is rounding. A wider margin for 16-bit types would
# swallow leaks, so their rounding is left to the replay.
_ROUNDING = 64 * torch.finfo(torch.float32).eps
_FLOAT64_RESIDUE = 2**-40  # of the outputs' size: what float64 leaves of a row that should be 0


class Progress:
    """Counts the calls of the model, with a bar on standard error once a check takes a while."""

    def __init__(self) -> None:
        from tqdm import tqdm  # not needed until a check runs

        self.passes = 0  # the bar's own count stops when users turn it off
        self._bar = tqdm(
            desc="Checking for leaks", unit="pass", delay=PROGRESS_DELAY, mininterval=1, leave=False
        )

    def expect(self, more: int) -> None:
        self._bar.total = self.passes + more

    def tick(self) -> None:
        self.passes += 1
        self._bar.total = max(self._bar.total or 0, self.passes)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


class Movement(NamedTuple):
    """How the outputs answered a change of the inputs."""

    strengths: Array  # (batch, length): each watched row's largest change over its largest value
    variant: Tensor  # the changed inputs
    overflowed: bool = False  # whether the outputs gained a NaN or an Inf


class _Baseline(NamedTuple):
    """The outputs for the true inputs, and the replay that gave them, if any."""

    out: Tensor
    replay: Float64Replay | None


class LeakProbe:
    """Runs `fn` on variants of `inputs`, and compares the `checked` outputs with the true ones.

    Attributes:
        sandbox: What each call runs in. Call `restart` after changing its seed or substitutes.
        replay_error: Why the float64 replay failed, if it did.
    """

    def __init__(
        self, fn: Callable[[Tensor], Any], inputs: Tensor, checked: Array, progress: Progress
    ) -> None:
        self._fn, self.inputs, self._checked, self.progress = fn, inputs, checked, progress
        self._variants = _Variants(inputs)
        self.sandbox = Sandbox(fn, tokens=inputs.shape[0] * inputs.shape[1])
        self.replay_error: str | None = None
        self._has_responded = False
        self._has_tried_replay = False
        self._native = self._baseline(replay=None)
        self._baselines = [self._native]

    def restart(self) -> None:
        """Compute the true outputs again, under the sandbox's new settings."""
        self._native = self._baseline(replay=None)
        self._baselines = [self._native]
        if self._has_tried_replay:
            self._start_replay()

    def responds(self) -> bool:
        """Tell whether any checked output depends on any input at all."""
        every_key = np.ones(self.inputs.shape[:2], bool)
        if not self._has_responded and self._variants.are_floats:
            self._measure(self._variants.random_floats(every_key), self._checked)
        if not self._has_responded and self._variants.can_swap:
            for variant in self._variants.swapped(every_key):
                self._measure(variant, self._checked)
        return self._has_responded

    def run(self, screening: Pass) -> Movement:
        """Change the keys of `screening`, and return how its rows move."""
        keys = np.broadcast_to(screening.keys, self.inputs.shape[:2])
        if self._variants.are_floats:
            movement = self.compare(self._variants.random_floats(keys), screening.rows)
            # Values outside the domain of `fn` make NaN, which a weight of 0 does not stop.
            is_doubtful = movement.overflowed and movement.strengths.any()
            if not (is_doubtful and self._variants.can_swap):
                return movement
        movements = [
            self.compare(variant, screening.rows) for variant in self._variants.swapped(keys)
        ]
        strongest = max(movements, key=lambda movement: movement.strengths.max())
        strengths = np.max([movement.strengths for movement in movements], 0)
        return Movement(strengths, strongest.variant)

    def compare(self, variant: Tensor, rows: Array) -> Movement:
        """Return how `rows` move under the inputs `variant`, once noise is ruled out."""
        movement = self._measure(variant, rows)
        if movement.strengths.any() and not self._has_tried_replay:
            self._start_replay()
            movement = self._measure(variant, rows)
        if movement.strengths.any() and not movement.overflowed and self._replay_removes_little():
            self._baselines = [self._native]  # the leak is proven, so trace it at full speed
        return movement

    def _measure(self, variant: Tensor, rows: Array) -> Movement:
        strengths = np.zeros(self.inputs.shape[:2])
        overflowed = False
        for baseline in self._baselines:
            out = self._call(variant, baseline.replay)
            changes = _relative_changes(baseline.out, out)
            self._has_responded |= bool(changes.any(where=self._checked))
            strengths = np.maximum(strengths, np.where(rows, changes, 0))
            overflowed |= bool((baseline.out.isfinite() & ~out.isfinite()).any())
        return Movement(strengths, variant, overflowed)

    def _start_replay(self) -> None:
        """Switch to the float64 replay if `fn` runs under it, and require that `fn` repeats."""
        self._has_tried_replay = True
        try:
            replay = Float64Replay(drop_odd_columns=False)
            baselines = [self._baseline(replay)]
            if replay.saw_dropout:
                baselines.append(self._baseline(Float64Replay(drop_odd_columns=True)))
        except Exception as error:  # as where `fn` calls autograd; the model's own outputs stand
            self.replay_error = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            self._baselines = baselines
        first = self._baselines[0]
        again = self._call(self.inputs, first.replay)
        if _relative_changes(first.out, again).any(where=self._checked):
            raise ValueError(
                "fn gives different outputs for the same inputs, so a change proves nothing. "
                "Seed its own generators inside fn, and give it a fresh cache on each call."
            )

    def _replay_removes_little(self) -> bool:
        """Tell whether the replay is in use although the model has only float32's rounding."""
        replay = self._baselines[0].replay
        if replay is None:
            return False
        return not (replay.saw_16_bit or replay.saw_dropout or replay.saw_other_noise)

    def _baseline(self, replay: Float64Replay | None) -> _Baseline:
        out = self._call(self.inputs, replay)
        _require_numbers(out, self._checked)
        return _Baseline(out, replay)

    def _call(self, inputs: Tensor, replay: Float64Replay | None) -> Tensor:
        """Run `fn` once, and return its outputs as `(batch, length, values)`."""
        with self.sandbox.call():
            own = inputs.clone()  # `fn` may write to it
            out = self._fn(own) if replay is None else replay.run(self._fn, own)
            _check_output(out, inputs)
            out = out.detach().reshape(*inputs.shape[:2], -1).clone()  # `fn` may reuse its memory
        self.progress.tick()
        return out


class _Variants:
    """Makes inputs that differ from the true ones at `keys`, which is `(batch, length)` bools."""

    def __init__(self, inputs: Tensor) -> None:
        self._inputs = inputs
        self._random = np.random.default_rng(0)
        self.are_floats = inputs.is_floating_point()
        self._values = (inputs.cpu().double() if self.are_floats else inputs).numpy(force=True)

        # Whole tokens are compared, as bytes: a token may be several ids, or hold a NaN.
        tokens = np.ascontiguousarray(self._values.reshape(-1, *inputs.shape[2:]))
        as_bytes = tokens.reshape(len(tokens), -1).view(f"V{tokens[:1].nbytes}").ravel()
        _, first, indices = np.unique(as_bytes, return_index=True, return_inverse=True)
        self._vocabulary = tokens[first]
        self._indices = indices.reshape(inputs.shape[:2])  # of each token, in the vocabulary
        self.can_swap = len(self._vocabulary) > 1
        if not (self.are_floats or self.can_swap):
            raise ValueError(
                f"inputs holds only the id {inputs[0, 0].tolist()}, and the check can use no id "
                "that it has not seen. Pass inputs with at least two different ids."
            )

        sizes = np.abs(self._values[np.isfinite(self._values)], dtype=float)
        self._noise_size = _NOISE_FACTOR * (sizes.mean() if sizes.any() else 1)

    def random_floats(self, keys: Array) -> Tensor:
        """Put large random values at `keys`."""
        noise = self._random.normal(0, self._noise_size, (keys.sum(), *self._inputs.shape[2:]))
        largest = torch.finfo(self._inputs.dtype).max
        return self._replaced(keys, noise.clip(-largest, largest))

    def swapped(self, keys: Array) -> Iterator[Tensor]:
        """Put other tokens of the inputs at `keys`. This yields one variant, or rarely two."""
        count = len(self._vocabulary)
        shifts = keys * self._random.integers(1, count, keys.shape)
        indices: Array = (self._indices + shifts) % count
        yield self._replaced(keys, self._vocabulary[indices[keys]])
        # A mere reordering hides from a mean, and from attention without positions.
        reordered = (np.sort(indices) == np.sort(self._indices)).all(1, keepdims=True)
        first_key = keys & reordered & (keys.cumsum(1) == 1)
        if first_key.any():
            yield self._replaced(first_key, self._vocabulary[indices[first_key]])

    def _replaced(self, keys: Array, tokens: Array) -> Tensor:
        values = self._values.copy()
        values[keys] = tokens
        return torch.from_numpy(values).to(self._inputs.dtype).to(self._inputs.device)


def _relative_changes(true: Tensor, out: Tensor) -> Array:
    """Return each row's largest change over its largest value, or 0 where that is rounding."""
    if out.shape != true.shape:
        raise ValueError(
            f"fn returned {true.shape[2]} values a token, and for other inputs "
            f"{out.shape[2]}. Pass a function whose output's shape is fixed."
        )
    rounds = out.is_floating_point() or out.is_complex()
    if rounds:
        dtype = torch.promote_types(out.dtype, torch.float32)
        true, out = true.to(dtype), out.to(dtype)
    else:
        true, out = true.cpu().double(), out.cpu().double()
    same = out == true
    change = _largest_in_rows((out - true).abs().masked_fill(same, 0))
    # Values that stay, such as a fill of -1e9 among logits, say nothing about rounding.
    size = _largest_in_rows(true.abs().masked_fill(same | ~true.isfinite(), 0))
    rounding = _ROUNDING * size if rounds else 0
    margin = np.maximum(rounding, _FLOAT64_RESIDUE * min(size.max(), 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        relative = np.where(np.isnan(change), np.inf, change / size)
    return np.where(change <= margin, 0, relative)


def _largest_in_rows(values: Tensor) -> Array:
    return values.amax(2).numpy(force=True).astype(float)


def _check_output(out: object, inputs: Tensor) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(
            f"fn returned a {type(out).__name__}. Pass a function that returns one tensor, "
            "such as `lambda x: model(x).logits` or `lambda x: model(x)[0]`."
        )
    if out.shape[:2] != inputs.shape[:2] or not out.numel():
        raise ValueError(
            f"fn returned shape {tuple(out.shape)} for inputs of {tuple(inputs.shape)}. "
            "Pass a function that returns (batch, length, ...), with the batch first."
        )


def _require_numbers(out: Tensor, checked: Array) -> None:
    """Refuse a checked row that holds a NaN or only Inf, as it stays so whatever it reads."""
    stuck = out.isnan().any(2) | ~out.isfinite().any(2)
    found = np.argwhere(stuck.numpy(force=True) & checked)
    if len(found):
        batch, query = found[0].tolist()
        raise ValueError(
            f"fn returned NaN or Inf at batch {batch}, position {query}, which would cover any "
            "leak. Fix that first: a softmax over a row that sees no key is the usual cause."
        )

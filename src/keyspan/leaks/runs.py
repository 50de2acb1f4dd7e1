"""Calling the function under test, and measuring how far its outputs move."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan.leaks.state import traceless
from keyspan.leaks.steady import Steady
from keyspan.leaks.writes import Writes
from keyspan.mask.spans import Array

# Of a row's size. Half precision gets no more, which would swallow leaks: `Steady` clears it.
_ROUNDING = 64 * torch.finfo(torch.float32).eps
_DUST = 2**-40  # of the outputs' size: what float64 leaves of a row that should be 0


class Runner:
    """One way to run `fn`, with its outputs for the true inputs."""

    def __init__(
        self,
        fn: Callable[[Tensor], Any],
        inputs: Tensor,
        tick: Callable[[], Any],
        writes: Writes,
        steady: Steady | None = None,
    ) -> None:
        self._fn, self._tick, self._writes, self.steady = fn, tick, writes, steady
        self.base = self(inputs)
        self._finite = self.base.isfinite()

    def __call__(self, inputs: Tensor) -> Tensor:
        """The outputs, as `(batch, length, values)`."""
        with traceless(self._fn, self._writes):
            own = inputs.clone()  # `fn` may write to it
            out = self.steady.run(self._fn, own) if self.steady else self._fn(own)
            _check(out, inputs)
            out = out.detach().reshape(*inputs.shape[:2], -1).clone()  # `fn` may reuse its memory
        self._tick()
        return out

    def overflows(self, out: Tensor) -> bool:
        """Whether `out` has a NaN or an Inf that the true outputs lack."""
        return bool((self._finite & ~out.isfinite()).any())

    def moved(self, out: Tensor) -> Array:
        """Each row's largest change over its largest value, or 0 where that is mere rounding."""
        if out.shape != self.base.shape:
            raise ValueError(
                f"fn returned {self.base.shape[2]} values a token, and for other inputs "
                f"{out.shape[2]}. Pass a function whose output's shape is fixed."
            )
        base, values = _real(self.base), _real(out)
        same = values == base
        change = _largest((values - base).abs().masked_fill(same, 0))
        # Values that stay, such as a fill of -1e9 among logits, say nothing about rounding.
        size = _largest(base.abs().masked_fill(same | ~base.isfinite(), 0))
        rounds = out.is_floating_point() or out.is_complex()
        noise = np.maximum(rounds * _ROUNDING * size, _DUST * min(size.max(), 1))
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(change <= noise, 0, np.where(np.isnan(change), np.inf, change / size))


def _real(values: Tensor) -> Tensor:
    """In a type that can hold the difference of two values."""
    if values.is_floating_point() or values.is_complex():
        return values.to(torch.promote_types(values.dtype, torch.float32))
    return values.cpu().double()


def _largest(values: Tensor) -> Array:
    return values.amax(2).numpy(force=True).astype(float)


def _check(out: object, inputs: Tensor) -> None:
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

"""Other inputs that differ from the given ones at chosen positions."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from keyspan.mask.spans import Array

_LOUDNESS = 8  # times the inputs' size: past a ReLU or a maximum, and short of an overflow


class Variants:
    """Draws replacements from a generator of its own. `keys` is always `(batch, length)` bools."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs, self.floats = inputs, inputs.is_floating_point()
        self._random = np.random.default_rng(0)
        self._values = (inputs.cpu().double() if self.floats else inputs).numpy(force=True)
        # Whole tokens are compared, as bytes: a token may be several ids, or hold a NaN.
        tokens = np.ascontiguousarray(self._values.reshape(-1, *inputs.shape[2:]))
        raw = tokens.reshape(len(tokens), -1).view(f"V{tokens[:1].nbytes}").ravel()
        _, first, kinds = np.unique(raw, return_index=True, return_inverse=True)
        self._tokens, self._kinds = tokens[first], kinds.reshape(inputs.shape[:2])
        self.can_swap = len(first) > 1
        finite = np.abs(self._values[np.isfinite(self._values)], dtype=float)
        self._scale = _LOUDNESS * (finite.mean() if finite.any() else 1)

    def loud(self, keys: Array) -> Tensor:
        """Large random values at `keys`."""
        noise = self._random.normal(0, self._scale, (keys.sum(), *self.inputs.shape[2:]))
        largest = torch.finfo(self.inputs.dtype).max
        return self._with(keys, noise.clip(-largest, largest))

    def swapped(self, keys: Array) -> Iterator[Tensor]:
        """Other tokens of the inputs at `keys`, as a rule in one variant."""
        count = len(self._tokens)
        kinds: Array = (self._kinds + keys * self._random.integers(1, count, keys.shape)) % count
        yield self._with(keys, self._tokens[kinds[keys]])
        # A mere reordering hides from a mean, and from attention without positions.
        reordered = (np.sort(kinds) == np.sort(self._kinds)).all(1, keepdims=True)
        first = keys & reordered & (keys.cumsum(1) == 1)
        if first.any():
            yield self._with(first, self._tokens[kinds[first]])

    def _with(self, keys: Array, tokens: Array) -> Tensor:
        values = self._values.copy()
        values[keys] = tokens
        return torch.from_numpy(values).to(self.inputs.dtype).to(self.inputs.device)

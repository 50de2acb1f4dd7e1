"""Plots of attention weights. This module needs the `plot` extra."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan.functional import checks
from keyspan.mask.arguments import as_tensor
from keyspan.mask.pictures import figures
from keyspan.mask.pictures.grid import HIDDEN, LEAK

__all__ = ["attention_weights"]

_NOT_FINITE = (255, 0, 255)


def attention_weights(
    weights: Any, mask: Any, *, labels: Any = None, query_labels: Any = None, ax: Any = None
) -> Any:
    """Draw weights so that a hidden cell cannot be taken for a small one, and return the figure.

    Hidden cells are grey, and visible ones run from dark (zero) to yellow. A hidden cell that has
    weight is red. A cell that stands for several shows their largest weight.

    Args:
        weights: `(q_len, kv_len)`, `(batch, q_len, kv_len)` or `(batch, heads, q_len, kv_len)`.
        mask: A `Mask`, a bool tensor with as many dimensions as `weights`, or `None`.
        labels: Names for the keys, or a list of names for each sequence.
        query_labels: Names for the queries. By default they are the last keys.
        ax: Where to draw the weights of one sequence and one head.
    """
    given = _read_weights(weights)
    weights = checks.four_axes(given)
    shape, heads = weights.shape, weights.shape[1]
    checks.read_mask(mask, shape, given.ndim)
    visible = checks.four_axes(checks.dense(mask, weights)).expand(shape)
    figure, axes = figures.frame(shape, labels, query_labels, ax)
    grids = [
        _grids(weights[i // heads, i % heads], visible[i // heads, i % heads])
        for i in range(len(axes))
    ]
    top = max(grid[np.isfinite(grid)].max(initial=0) for grid, _ in grids) or 1
    meanings = {}
    for target, (grid, leaked) in zip(axes, grids, strict=True):
        image = figures.paint(target, grid, shape, cmap="viridis", vmin=0, vmax=top)
        for name, colour, where in [
            ("hidden", HIDDEN, grid == -np.inf),
            ("NaN or Inf", _NOT_FINITE, ~(grid < np.inf)),
            ("weight on a hidden key", LEAK, leaked),
        ]:
            if where.any():
                figures.mark(target, where, colour, shape)
                meanings[name] = colour
    figure.colorbar(image, ax=axes, label="weight", shrink=0.8)
    if ax is None:
        figures.legend(figure, {"hidden": HIDDEN, **meanings}, shape)
    return figure


def _grids(weights: Tensor, mask: Tensor) -> tuple[Any, Any]:
    """The largest visible weight in each cell of the grid, and whether a hidden one is not 0."""
    values, visible = weights.float().numpy(force=True), mask.numpy(force=True)
    shape = (1, 1, *values.shape)
    queries, keys = np.ogrid[: len(values), : values.shape[1]]
    seen = figures.peaks(queries, keys, np.where(visible, np.abs(values), -np.inf), shape)
    places = np.nonzero(~visible & (values != 0))
    return seen, figures.peaks(places[0], places[1], np.ones(len(places[0])), shape) > 0


def _read_weights(value: Any) -> Tensor:
    weights = as_tensor("weights", value).detach()
    if weights.dtype == torch.bool or weights.is_complex():
        raise TypeError(
            f"weights is {weights.dtype}. Pass floats, or draw a mask with mask.plot()."
        )
    if not 2 <= weights.ndim <= 4:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}. Pass (q_len, kv_len), "
            "(batch, q_len, kv_len) or (batch, heads, q_len, kv_len)."
        )
    return weights

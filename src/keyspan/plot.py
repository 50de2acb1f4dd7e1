"""Plots of attention weights. This module needs the `plot` extra."""

import math
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyspan.functional import checks
from keyspan.mask.arguments import as_tensor
from keyspan.mask.pictures import figures
from keyspan.mask.pictures.grid import HIDDEN, LEAK
from keyspan.mask.spans import Array

__all__ = ["attention_weights"]

_NOT_FINITE = (255, 0, 255)  # as RGB
_LOG_DECADES = 6  # the most that a logarithmic scale spans


def attention_weights(
    weights: Any,
    mask: Any,
    *,
    scale: Literal["linear", "log"] | float = "linear",
    labels: Any = None,
    query_labels: Any = None,
    ax: Any = None,
) -> Any:
    """Draw weights so that a hidden cell cannot be taken for a small one, and return the figure.

    Hidden cells are grey, and visible ones run from dark (zero) to yellow. A hidden cell that has
    weight is red. A cell that stands for several shows their largest weight.

    Args:
        weights: `(q_len, kv_len)`, `(batch, q_len, kv_len)` or `(batch, heads, q_len, kv_len)`.
        mask: A `Mask`, a bool tensor with as many dimensions as `weights`, or `None`.
        scale: How weights become colours. `"linear"` and `"log"` end at the largest weight. A
            number is a linear scale that ends there, and larger weights get its colour.
        labels: Names for the keys, or a list of names for each sequence.
        query_labels: Names for the queries. By default they are the last keys.
        ax: Where to draw the weights of one sequence and one head.
    """
    given = _read_weights(weights)
    colour_scale = _read_colour_scale(scale)
    weights = checks.four_axes(given)
    shape = weights.shape
    checks.read_mask(mask, shape, given.ndim)
    visible = checks.four_axes(checks.dense_mask(mask, weights)).expand(shape)
    figure, axes = figures.frame(shape, labels, query_labels, ax)
    indices = [divmod(panel, shape[1]) for panel in range(len(axes))]
    grids = [_scaled_down(weights[index], visible[index]) for index in indices]

    finite = np.concatenate([grid.largest[np.isfinite(grid.largest)] for grid in grids])
    norm = _colour_norm(colour_scale, finite)
    meanings = {"hidden": HIDDEN}
    for target, grid in zip(axes, grids, strict=True):
        # A logarithmic scale would leave a weight of 0 blank.
        cells = np.maximum(grid.largest, norm.vmin)
        image = figures.paint(target, cells, shape, cmap="viridis", norm=norm)
        for meaning, colour, where in [
            ("hidden", HIDDEN, grid.largest == -np.inf),
            ("NaN or Inf", _NOT_FINITE, ~(grid.largest < np.inf)),
            ("weight on a hidden key", LEAK, grid.leaked),
        ]:
            if where.any():
                figures.mark(target, where, colour, shape)
                meanings[meaning] = colour
    extend = "max" if finite.max(initial=0) > norm.vmax else "neither"
    figure.colorbar(image, ax=axes, label="weight", shrink=0.8, extend=extend)
    if ax is None:
        figures.legend(figure, meanings, shape)
    return figure


class _WeightGrid(NamedTuple):
    """One panel's weights, scaled down to the cells that are drawn."""

    largest: Array  # the largest visible weight in each cell, or `-inf` if all are hidden
    leaked: Array  # whether a hidden weight in the cell is not 0


def _scaled_down(weights: Tensor, mask: Tensor) -> _WeightGrid:
    dtype = torch.promote_types(weights.dtype, torch.float32)
    values = weights.to(dtype).numpy(force=True)
    visible = mask.numpy(force=True)
    q_len, kv_len = values.shape
    shape = (1, 1, q_len, kv_len)
    queries, keys = np.ogrid[:q_len, :kv_len]
    sizes = np.where(visible, np.abs(values), -np.inf)
    leaky_queries, leaky_keys = np.nonzero(~visible & (values != 0))
    return _WeightGrid(
        largest=figures.cell_maxima(queries, keys, sizes, shape),
        leaked=figures.cells_holding(leaky_queries, leaky_keys, shape),
    )


def _colour_norm(scale: str | float, weights: Array) -> Any:
    """Return Matplotlib's map from weights to colours, for the finite `weights` that are drawn."""
    from matplotlib.colors import LogNorm, Normalize  # `figures` has checked for the extra

    largest = weights.max(initial=0) or 1
    if scale == "log":
        smallest = weights.min(where=weights > 0, initial=largest / 10)
        return LogNorm(max(smallest, largest / 10**_LOG_DECADES), largest)
    return Normalize(0, largest if scale == "linear" else float(scale))


def _read_colour_scale(scale: Any) -> str | float:
    advice = 'Pass "linear", "log", or the positive weight that gets the brightest colour.'
    if isinstance(scale, Tensor | np.ndarray) and scale.ndim == 0:
        scale = scale.item()
    if isinstance(scale, bool) or not isinstance(scale, str | Real):
        raise TypeError(f"scale is a {type(scale).__name__}. {advice}")
    if scale in ("linear", "log"):
        return str(scale)
    if isinstance(scale, str) or not 0 < float(scale) < math.inf:
        raise ValueError(f"scale is {scale!r}. {advice}")
    return float(scale)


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

"""What the places of leaks suggest about their cause."""

import numpy as np

from keyspan.leaks.influence import Influence
from keyspan.mask.spans import Array

ADVICE = {
    "padding": "The padding mask may be missing, inverted or shifted, or a norm, a pool or a "
    "convolution may run over the padding.",
    "another document": "Attention may ignore the boundaries, or a convolution or a recurrent "
    "state may run across them.",
    "one step ahead": "Look for a causal mask that is off by one, or a centred convolution.",
    "the future": "The causal mask may be missing or inverted, or a norm, a pool or a router may "
    "run over the whole sequence.",
    "hidden keys": "If layers with a window are stacked, pass their number as depth.",
    "another sequence": "Look for a batch norm, an expert with a capacity, or a reshape or a "
    "batch_first that mixes the batch with the length.",
}


def patterns(leaks: Array, influence: Influence) -> Array:
    """A name from `ADVICE` for each row of `(batch, query, key)`."""
    batch, query, key = leaks.T
    batch = batch % len(influence.checked)  # the mask may serve every sequence
    starts, ends = (bounds[:, 0].numpy() for bounds in influence.allowed.to_spans())
    first, end = starts[..., 0], ends.max(2)
    document = _documents(first, end)
    padding = influence.padding[batch, key]
    foreign = document[batch, query] != document[batch, key]
    one_way = (first[batch, key] <= query) | (end[batch, query] == query + 1)
    ahead = (key > query) & one_way
    one_step = (key == query + 1)[ahead & ~padding & ~foreign].all()
    names = ["padding", "another document", "one step ahead" if one_step else "the future"]
    return np.select([padding, foreign, ahead], names, "hidden keys")


def _documents(first: Array, end: Array) -> Array:
    """Number the stretches of positions that no row looks into or out of."""
    places = np.arange(1, first.shape[1])
    none_ahead = np.maximum.accumulate(end, 1)[:, :-1] <= places
    none_back = np.minimum.accumulate(first[:, ::-1], 1)[:, ::-1][:, 1:] >= places
    return np.pad(none_ahead & none_back, [(0, 0), (1, 0)]).cumsum(1)

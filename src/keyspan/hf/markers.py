"""Finding where documents start in a row, from the four arguments that can mark them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from keyspan.hf.arguments import Arguments
from keyspan.mask.convert import ids_from_cu_seqlens
from keyspan.mask.spans import Array

MARKERS = ("attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx")


class Documents(NamedTuple):
    """The documents in a batch. Arrays are `(batch, slots)`."""

    ids: Array  # from 1 in each row, and 0 for padding
    numbers: Array | None  # the attention mask, if it numbers the documents
    has_positions: bool  # whether the caller's position_ids know of the documents

    def ranks(self) -> Array:
        """Return how many real tokens of its document come before each real token."""
        real = self.ids > 0
        counts = real.cumsum(1)
        opens = real & (self.ids != _previous(self.ids, real, 0))
        return (counts - np.maximum.accumulate(counts * opens, 1)) * real

    def starts(self) -> Array:
        """Return flags on the first token of each document that follows another."""
        return _changes(self.ids, self.ids > 0)


def holds_numbers(mask: object) -> bool:
    """Return whether an `attention_mask` numbers documents, as 1, 1, 2, 2, 0 does."""
    return isinstance(mask, Tensor) and mask.ndim == 2 and bool((mask > 1).any())


def read_documents(
    markers: Arguments,
    shape: Sequence[int],
    first_position: int = 0,
    past: int = 0,
    refuse_falls: bool = True,
) -> Documents | None:
    """Return the documents that `markers`, on the host, mark, or `None` if they mark none.

    `shape` is that of the call's tokens, which follow `past` cached slots. Each kind of marker adds
    its own boundaries.
    """
    mask, position_ids, cu_seq_lens, seq_idx = map(markers.get, MARKERS)
    numbered = holds_numbers(mask)
    if not numbered and position_ids is None and cu_seq_lens is None and seq_idx is None:
        return None
    batch, length = shape
    numbers = _numbers(mask, batch, past + length)
    real = numbers != 0
    starts = _numbered_starts(numbers) if numbered else np.zeros_like(real)
    if cu_seq_lens is not None:
        starts[:, past:] |= _changes(_cu_ids(cu_seq_lens, real[:, past:]), real[:, past:])
    if seq_idx is not None:
        starts[:, past:] |= _seq_starts(seq_idx, real[:, past:], past)

    positions = _positions(position_ids, batch, past + length)
    has_positions = positions is not None and not _are_default(positions, real, first_position)
    if positions is not None and has_positions:
        returns, falls = _returns_and_falls(positions, real, first_position)
        new = np.s_[:, -positions.shape[2] :]
        unexplained = falls & ~starts[new]
        too_low = (positions[0] < first_position) & real[new] & starts.any()
        if refuse_falls and unexplained.any():
            _refuse_positions(positions[0], unexplained, first_position, "fall to")
        if first_position and too_low.any():
            _refuse_positions(positions[0], too_low, first_position, "start a document at")
        starts[new] |= returns
    if not numbered and not starts.any():
        return None
    ids = (starts.cumsum(1) + 1) * real
    return Documents(ids, numbers if numbered else None, has_positions)


def _numbers(mask: Tensor | None, batch: int, slots: int) -> Array:
    """Return each slot's document number by the `attention_mask`, which is 0 for padding."""
    numbers = np.ones((batch, slots), np.int64)
    if mask is not None and len(mask) in (1, batch):
        numbers[:, mask.shape[1] :] = 0  # as transformers reads a short mask
        given = mask[:, :slots].double().numpy()
        numbers[:, : mask.shape[1]] = np.where(given > 1, np.ceil(given), given != 0)
    return numbers


def _positions(position_ids: Tensor | None, batch: int, slots: int) -> Array | None:
    """Return the last slots' positions as `(axes, batch, length)`. Images have several axes."""
    if not isinstance(position_ids, Tensor) or not 1 <= position_ids.ndim <= 3:
        return None
    positions = position_ids[(None,) * (3 - position_ids.ndim)].double().numpy()
    axes, rows, length = positions.shape
    if rows not in (1, batch) or not 0 < length <= slots:
        return None
    if axes == 4:  # the first of four counts the tokens, and the others place images
        positions = positions[:1]
    return np.broadcast_to(positions, (len(positions), batch, length))


def _are_default(positions: Array, real: Array, first_position: int) -> bool:
    """Return whether the positions count slots or real tokens, and so know of no documents."""
    new = np.s_[:, -positions.shape[2] :]
    counts = np.arange(real.shape[1])[None], real.cumsum(1) - 1
    return any(
        ((positions == count[new] + first) | ~real[new]).all()
        for count in counts
        for first in {0, first_position}
    )


def _returns_and_falls(positions: Array, real: Array, first_position: int) -> tuple[Array, Array]:
    """Flag the real tokens whose position returns to the first one, and those that fall elsewhere.

    `real` also covers the slots before those of `positions`.
    """
    past = real.shape[1] - positions.shape[2]
    cached_tokens = real[:, :past].sum(1, keepdims=True)
    real = real[:, past:]
    at_first = real & (positions == first_position).all(0)
    follows_a_token = real.cumsum(1) > 1
    # `generate` counts from 0 whatever the model's first position is, and so reaches it by rising.
    leaves_cache = ~follows_a_token & (cached_tokens > 0) & (cached_tokens != first_position)

    previous = np.stack([_previous(axis, real, -np.inf) for axis in positions])
    varies = (real & follows_a_token & (positions != previous).any(0)).any(1, keepdims=True)
    not_rising = varies & real & (positions <= previous).all(0)
    returns = at_first & (not_rising | leaves_cache)
    if len(positions) > 1:  # an image's axes go back and forth
        return returns, np.zeros_like(returns)
    falls = not_rising & ((positions[0] < previous[0]) | (positions[0] < first_position))
    return returns, falls & ~at_first


def _refuse_positions(positions: Array, flags: Array, first_position: int, verb: str) -> NoReturn:
    row, slot = np.argwhere(flags)[0]
    collator = f" (DataCollatorWithFlattening takes position_ids_start={first_position})"
    raise ValueError(
        f"position_ids {verb} {positions[row, slot]:g} at slot {slot} of row {row}, but this "
        f"model's documents start at {first_position}. For a new document, start its positions "
        f"there{collator if first_position else ''}. For one document with these positions, pass "
        "attention_mask as a keyspan Mask or a 4-D tensor."
    )


def _previous(values: Array, real: Array, default: float) -> Array:
    """Return, for each slot, the value at the last real token before it."""
    last = np.maximum.accumulate(np.where(real, np.arange(1, real.shape[1] + 1), 0), 1)
    padded = np.concatenate([np.full((len(values), 1), default), values], 1)
    at_or_before = np.take_along_axis(padded, last, 1)
    return np.concatenate([padded[:, :1], at_or_before], 1)[:, :-1]


def _changes(ids: Array, real: Array) -> Array:
    """Flag the real tokens whose id is not that of the real token before."""
    return real & (real.cumsum(1) > 1) & (ids != _previous(ids, real, 0))


def _numbered_starts(numbers: Array) -> Array:
    """Flag the tokens at which the document number changes. A number may not come back."""
    starts = _changes(numbers, numbers != 0)
    for row, boundaries in zip(numbers, starts, strict=True):
        if boundaries.any() and boundaries.sum() >= len(np.unique(row[row != 0])):
            raise ValueError(
                f"attention_mask holds a document number in separate places: {row}. "
                "Give each document its own number, and keep its tokens together."
            )
    return starts


def _cu_ids(cu_seq_lens: Tensor, real: Array) -> Array:
    """Return each slot's document. `cu_seq_lens_q` counts all slots of the batch, or real ones."""
    ids = ids_from_cu_seqlens(cu_seq_lens).numpy().ravel()
    if len(ids) == real.size:
        return ids.reshape(real.shape)
    if len(ids) != real.sum():
        raise ValueError(
            f"cu_seq_lens_q ends at {len(ids)}, but the input has {real.sum()} real tokens in "
            f"{real.size} slots. End it at one of those."
        )
    spread = np.zeros(real.shape, np.int64)
    spread[real] = ids
    return spread


def _seq_starts(seq_idx: Any, real: Array, past: int) -> Array:
    """Flag the tokens at which `seq_idx` starts a document."""
    ids = np.asarray(seq_idx)
    if ids.shape != real.shape:
        raise ValueError(f"seq_idx is {ids.shape}. Pass one id a token, as {real.shape}.")
    # Cached tokens have no ids, so after them any id but the first one starts a document.
    return real & (ids != 0) if past else _changes(ids, real)

"""Which tokens of a row belong to one document."""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from transformers import Cache

from keyspan.hf.records import Array, Record, is_plain, read_record
from keyspan.mask.convert import ids_from_cu_seqlens

_UNKNOWN = -np.inf  # a position that every other is above


class Documents(NamedTuple):
    """The tokens of a call, after those in its cache. Arrays are `(batch, slots)`."""

    ids: Array  # from 1 in each row, and 0 for padding
    positions: Array
    numbers: Array | None  # as in the attention mask, if that held any
    packed: bool
    positioned: bool  # whether the caller's position_ids can stay

    def ranks(self) -> Array:
        """How many real tokens of its document come before each real token."""
        real = self.ids > 0
        counts = real.cumsum(1)
        opens = real & (self.ids != _previous(self.ids, real, 0))
        return (counts - np.maximum.accumulate(counts * opens, 1)) * real


_PLAIN = Documents(np.empty((0, 0)), np.empty((0, 0)), None, packed=False, positioned=False)


def holds_numbers(mask: object) -> bool:
    """Whether an `attention_mask` numbers documents, as 1, 1, 2, 2, 0 does."""
    return isinstance(mask, Tensor) and mask.ndim == 2 and bool((mask > 1).any())


def read_documents(
    shape: tuple[int, int],
    mask: Tensor | None,
    position_ids: Tensor | None,
    cu_seq_lens: Tensor | None,
    seq_idx: Tensor | None,
    cache: Cache | None,
) -> Documents:
    """The documents that a call's arguments mark. Each kind of marker adds its boundaries."""
    batch, length = shape
    past = 0 if cache is None else int(cache.get_seq_length())
    plain = not past or is_plain(cache)
    if plain and cu_seq_lens is None and seq_idx is None and _counts_on(mask, position_ids, past):
        return _PLAIN
    numbers, given = _numbers(mask, batch, past + length), _positions(position_ids, batch, length)
    real = numbers != 0
    starts, positions = _so_far(read_record(cache, batch, past), real, past, given, plain)
    # The positions that `generate` makes up, and a model's default ones, know of no documents.
    generated = _agree(given, numbers.cumsum(1) - 1, real)
    positioned = not (given is None or generated or _agree(given, np.arange(past + length), real))
    if given is not None and positioned:
        starts[:, past:] = _restarts(given, positions[:, :past], real)
    if numbered := bool(numbers.max(initial=0) > 1):
        numbers = _continue_last(numbers, 0 if generated else past or past + length)
        starts |= _numbered_starts(numbers)
    for ids in (_cu_ids(cu_seq_lens, real[:, past:], past), _seq_ids(seq_idx, shape, past)):
        if ids is not None:
            starts[:, past:] |= _changes(ids, real[:, past:])
    packed = numbered or bool(starts.any())
    if plain and generated and not packed:
        return _PLAIN
    ids = (starts.cumsum(1) + 1) * real
    return Documents(ids, positions, numbers if numbered else None, packed, positioned)


def _so_far(
    record: Record | None, real: Array, past: int, given: Array | None, plain: bool
) -> tuple[Array, Array]:
    """Where the cached documents start, and the position of each slot where that is known."""
    starts, positions = np.zeros_like(real), np.full(real.shape, _UNKNOWN)
    if record is not None:
        starts[:, :past] = _changes(record.ids, real[:, :past])
        positions[:, :past] = record.positions
    if given is None or len(given) == 1:
        counted = (real.cumsum(1) - 1) * real
        positions[:, past:] = counted[:, past:] if given is None else given[0]
        if plain:
            positions[:, :past] = counted[:, :past]
    return starts, positions


def _counts_on(mask: Tensor | None, position_ids: Tensor | None, past: int) -> bool:
    """A quick test for the usual call, which each step of generation has to pay for."""
    if position_ids is None:
        return not holds_numbers(mask)
    if position_ids.shape[1:] != (1,):
        return False
    if mask is None:
        return all(row == [past] for row in position_ids.tolist())
    return not holds_numbers(mask) and position_ids.tolist() == (mask.sum(1, True) - 1).tolist()


def _numbers(mask: Tensor | None, batch: int, slots: int) -> Array:
    numbers = np.ones((batch, slots), np.int64)
    if mask is None:
        return numbers
    if len(mask) in (1, batch):
        numbers[:, mask.shape[1] :] = 0  # as transformers reads a short mask
        given = mask[:, :slots].detach().cpu().double().numpy()
        numbers[:, : mask.shape[1]] = np.where(given > 1, np.ceil(given), given != 0)
    return numbers


def _positions(position_ids: Tensor | None, batch: int, length: int) -> Array | None:
    """As `(axes, batch, length)`. Models for images and video have several axes."""
    if not isinstance(position_ids, Tensor) or position_ids.shape[-1:] != (length,):
        return None
    positions = position_ids.detach().cpu().double().numpy()
    positions = positions.reshape((1,) * (3 - positions.ndim) + positions.shape)
    if positions.ndim != 3 or positions.shape[1] not in (1, batch):
        return None
    return np.broadcast_to(positions, (len(positions), batch, length))


def _agree(given: Array | None, positions: Array, real: Array) -> bool:
    """Whether the new real tokens have these positions, which are of all slots."""
    if given is None:
        return False
    past = real.shape[1] - given.shape[2]
    return bool(((given == positions[..., past:]) | ~real[:, past:]).all())


def _previous(values: Array, real: Array, default: float) -> Array:
    """For each slot, the value at the last real token before it."""
    last = np.maximum.accumulate(np.where(real, np.arange(1, real.shape[1] + 1), 0), 1)
    padded = np.concatenate([np.full((len(values), 1), default), values], 1)
    return np.concatenate([padded[:, :1], np.take_along_axis(padded, last, 1)], 1)[:, :-1]


def _changes(ids: Array, real: Array) -> Array:
    """The real tokens whose id is not that of the real token before."""
    return real & (real.cumsum(1) > 1) & (ids != _previous(ids, real, 0))


def _restarts(given: Array, cached: Array, real: Array) -> Array:
    """The new real tokens whose position is not above the previous real token's, on any axis."""
    past = cached.shape[1]
    given = given[:1] if len(given) == 4 else given  # the first of four counts the tokens
    restarts = real[:, past:] & (given == given[0]).all(0)  # patches of an image start nothing
    for axis in given:
        positions = np.concatenate([cached, axis], 1)
        restarts &= axis <= _previous(positions, real, _UNKNOWN)[:, past:]
    if past:
        # `generate` counts on from the last slot even if that is padding. And a row that counts
        # on from its real tokens is no restart, wherever the cache's rows have been moved.
        first = given[0, :, :1]
        restarts[:, :1] &= (first != cached[:, -1:] + 1) & (first != real[:, :past].sum(1)[:, None])
    return restarts


def _continue_last(numbers: Array, start: int) -> Array:
    """`generate` appends ones to the mask. From slot `start` on, those continue a document."""
    later = np.flip(np.maximum.accumulate(np.flip(numbers, 1), 1), 1)
    appended = (numbers == 1) & (later == 1) & (numbers.cumsum(1) > (numbers != 0).cumsum(1))
    appended &= appended[:, start:].any(1, keepdims=True)
    return np.where(appended, _previous(numbers, numbers > 1, 1), numbers)


def _numbered_starts(numbers: Array) -> Array:
    starts = _changes(numbers, numbers != 0)
    for row, boundaries in zip(numbers, starts, strict=True):
        if boundaries.any() and boundaries.sum() >= len(np.unique(row[row != 0])):
            raise ValueError(
                f"attention_mask holds a document number in separate places: {row}. "
                "Give each document its own number, and keep its tokens together."
            )
    return starts


def _cu_ids(cu_seq_lens: Tensor | None, real: Array, past: int) -> Array | None:
    """`cu_seq_lens_q` counts through the whole batch: all of its slots, or its real tokens."""
    if cu_seq_lens is None:
        return None
    ids = ids_from_cu_seqlens(cu_seq_lens).cpu().numpy().ravel()
    if len(ids) == real.size:
        return ids.reshape(real.shape)
    if len(ids) == real.sum():
        spread = np.zeros(real.shape, np.int64)
        spread[real] = ids
        return spread
    if past:  # `generate` passes the prompt's again at each step
        return None
    raise ValueError(
        f"cu_seq_lens_q ends at {len(ids)}, but the input has {real.sum()} real tokens in "
        f"{real.size} slots. End it at one of those."
    )


def _seq_ids(seq_idx: Tensor | None, shape: tuple[int, int], past: int) -> Array | None:
    if seq_idx is None or (past and seq_idx.shape != shape):
        return None
    if seq_idx.shape != shape:
        raise ValueError(f"seq_idx is {tuple(seq_idx.shape)}. Pass one id a token, as {shape}.")
    return seq_idx.cpu().numpy()

"""Rows into which the caller has packed several documents.

`read_documents` finds them from a call's *markers*, the four arguments that can say where one
starts. `keep_apart` then changes the call so that each document runs as if it were alone.
"""

import functools
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

import keyspan as ks
from keyspan import Mask
from keyspan.hf.arguments import Arguments, cache_in, takes, tokens_in
from keyspan.hf.predicates import Cells, Predicate, to_mask
from keyspan.hf.state import Call, configs, findings_of, parts
from keyspan.mask.convert import ids_from_cu_seqlens
from keyspan.mask.spans import Array

MARKERS = ("attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx")
NO_LABEL = -100  # the label that transformers' losses skip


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


# Reading the markers


def holds_numbers(mask: object) -> bool:
    """Return whether an `attention_mask` numbers documents, as 1, 1, 2, 2, 0 does."""
    return isinstance(mask, Tensor) and mask.ndim == 2 and bool((mask > 1).any())


def read_documents(
    markers: Arguments,
    shape: tuple[int, int],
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
    starts = _changes(numbers, numbers != 0)
    for row, boundaries in zip(numbers, starts, strict=True):
        if boundaries.any() and boundaries.sum() >= len(np.unique(row[row != 0])):
            raise ValueError(
                f"attention_mask holds a document number in separate places: {row}. "
                "Give each document its own number, and keep its tokens together."
            )
    return starts


def _cu_ids(cu_seq_lens: Tensor, real: Array) -> Array:
    """`cu_seq_lens_q` counts through the whole batch: all of its slots, or its real tokens."""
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
    ids = np.asarray(seq_idx)
    if ids.shape != real.shape:
        raise ValueError(f"seq_idx is {ids.shape}. Pass one id a token, as {real.shape}.")
    # Cached tokens have no ids, so after them any id but the first one starts a document.
    return real & (ids != 0) if past else _changes(ids, real)


def documents_of(call: Call, side: str = "") -> Documents | None:
    """Return the documents of a call, or of its decoder if `side` is `"decoder_"`."""
    tokens = tokens_in(call.arguments, side)
    names = {name: side + name if name in MARKERS[:2] else name for name in MARKERS}
    markers = {name: call.on_host.get(own, call.arguments.get(own)) for name, own in names.items()}
    mask = markers["attention_mask"]
    if tokens is None or (tokens.ndim > 2 and not tokens.is_floating_point()):
        return None  # multiple choice flattens its rows for the model inside it
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        return None  # the caller's own mask has the last word
    if call.outer is not None and getattr(markers["position_ids"], "ndim", 2) > 2:
        # A model's own positions for audio and video go back and forth within a document.
        made_by_model = call.arguments["position_ids"] is not call.outer.read.get("position_ids")
        if made_by_model and call.outer.read:
            markers["position_ids"] = None
    cache = cache_in(call.arguments)
    is_encoder = not side and takes(call.model, "decoder_input_ids")
    past = 0 if cache is None or is_encoder else int(cache.get_seq_length())
    first_position = findings_of(call.model).first_position
    # After right padding, the positions that `generate` makes up fall.
    return read_documents(markers, tokens.shape[:2], first_position, past, not call.generating)


# Refusing


def _cannot_take(model: nn.Module, reason: str) -> ValueError:
    return ValueError(
        f"The input to {type(model).__name__} holds packed documents (by its position_ids, "
        f"cu_seq_lens_q, seq_idx or attention_mask), but {reason}. Pass one document a row. With "
        "keyspan.hf.enable(model, pack=True), their padding then costs nothing."
    )


def _cannot_cache(model: nn.Module) -> ValueError:
    return ValueError(
        f"The input to {type(model).__name__} marks documents (by its position_ids, cu_seq_lens_q, "
        "seq_idx or attention_mask), which a cache or `generate` cannot keep apart. Pass the last "
        "document alone, which gives the same tokens."
    )


def row_limit(model: nn.Module) -> tuple[str, float]:
    """Return the setting that its layers count along a whole row, and the longest row it allows.

    Such a count shows only in rows that are longer than the probe's.
    """
    limits = [("", np.inf)]
    for config in configs(model):
        if (capacity := getattr(config, "expert_capacity", None)) is not None:
            limits.append(("expert_capacity", capacity))
        if getattr(config, "attn_temperature_tuning", False):
            limits.append(("floor_scale", config.floor_scale - 1))
    return min(limits, key=lambda limit: limit[1])


def check_takes_documents(call: Call, length: int) -> None:
    """Refuse rows of `length` slots, unless each of their documents would run as if alone."""
    model = call.model
    if call.cached or call.generating:
        raise _cannot_cache(model)
    findings = findings_of(model)
    if findings.documents_fault:
        raise _cannot_take(model, findings.documents_fault)
    if findings.pools or call.arguments.get("start_positions") is not None:
        raise _cannot_take(model, "its head gives one result for a whole row")
    name, limit = row_limit(model)
    if length > limit:
        reason = f"its {name} is counted along the row, whose {length} tokens pass {limit}"
        raise _cannot_take(model, reason)


def check_unmarked(call: Call) -> None:
    """Refuse documents in a model for images or sound. Its position_ids mark nothing."""
    marked = holds_numbers(call.on_host.get("attention_mask"))
    marked |= call.arguments.get("cu_seq_lens_q") is not None
    if marked and not any(takes(part, "input_ids") for part in parts(call.model)):
        raise _cannot_take(call.model, "it takes no token ids, with which to check it")


def check_pair(call: Call) -> None:
    """Refuse documents in an encoder-decoder, unless numbers pair those of its two sides."""
    sides = ("", "decoder_")
    numbered = [holds_numbers(call.on_host.get(f"{side}attention_mask")) for side in sides]
    if not any(numbered) and all(documents_of(call, side) is None for side in sides):
        return
    check_takes_documents(call, 0)  # each side checks its own length
    if not all(numbered) or tokens_in(call.arguments, "decoder_") is None:
        raise ValueError(
            f"The input to {type(call.model).__name__} is packed, but does not pair its documents. "
            "Pass document numbers in both attention_mask and decoder_attention_mask, and pass "
            "decoder_input_ids, since labels would be shifted from one document into the next."
        )


def check_prompt(call: Call) -> None:
    """Refuse a call of `generate` that marks documents. Its tokens may include the cached ones."""
    first_position = findings_of(call.model).first_position
    for side in ("", "decoder_"):
        markers = {name: call.on_host.get(side + name) for name in MARKERS}
        tokens, mask = tokens_in(call.arguments, side), markers["attention_mask"]
        if holds_numbers(mask):
            raise _cannot_cache(call.model)
        if tokens is None or (mask is not None and mask.ndim != 2):
            continue
        past = 0 if mask is None else max(mask.shape[1] - tokens.shape[1], 0)
        later_id = markers["seq_idx"] is not None and markers["seq_idx"].any()
        if later_id or read_documents(markers, tokens.shape[:2], first_position, past):
            raise _cannot_cache(call.model)


class UnusableCache(DynamicCache):
    """What a call with several documents in a row returns as its cache."""

    def __repr__(self) -> str:
        return "UnusableCache()"

    @property
    def layers(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            "This cache comes from input that marked documents, which a later call could not keep "
            "apart. Fill a cache from the last document alone, which gives the same tokens."
        )


def spoil(cache: Cache) -> None:
    """Turn `cache` into an `UnusableCache`, wherever it is held, and free its memory."""
    vars(cache).clear()
    vars(cache).update(layer_class_to_replicate=None, offloading=False)
    cache.__class__ = UnusableCache


# Running each document as if alone


class _Memory(NamedTuple):
    """The encoder's documents, as a decoder with documents sees them."""

    keep: Tensor  # the cross-attention mask is known by this object
    numbers: Tensor


def keep_apart(call: Call) -> None:
    """If the call marks documents, change its arguments and masks to keep them apart."""
    documents = documents_of(call)
    memory = _memory(call, documents)
    if documents is None:
        return
    check_takes_documents(call, documents.ids.shape[1])
    model, tokens = call.model, tokens_in(call.arguments)
    assert tokens is not None
    # Models compute with the mask, so it holds only 0 and 1.
    changes = {"attention_mask": torch.tensor(documents.ids > 0, device=tokens.device).long()}
    takes_positions = takes(model, "position_ids") or takes(model.base_model, "position_ids")
    if takes_positions and not documents.has_positions:
        if any(k.endswith("grid_thw") and x is not None for k, x in call.arguments.items()):
            raise _cannot_take(model, "no position_ids that place its images on their own axes")
        positions = documents.ranks() + findings_of(model).first_position
        changes["position_ids"] = torch.from_numpy(positions).to(tokens.device)
    if memory is not None:
        changes["encoder_attention_mask"] = memory.keep
    if model.can_generate():
        changes |= _labels_within(documents, call.arguments)
    call.arguments = call.arguments | changes
    call.build_mask = functools.partial(_documents_mask, documents, memory)
    call.has_documents = True


def _labels_within(documents: Documents, arguments: Arguments) -> Arguments:
    """Drop the labels for which a language model would predict one document from the last."""
    starts = torch.from_numpy(documents.starts())
    dropped = {"labels": starts, "shift_labels": starts.roll(-1, 1)}
    return {
        name: labels.masked_fill(flags.to(labels.device), NO_LABEL)
        for name, flags in dropped.items()
        if (labels := arguments.get(name)) is not None and labels.shape == flags.shape
    }


def _memory(call: Call, documents: Documents | None) -> _Memory | None:
    states = call.arguments.get("encoder_hidden_states")
    numbers = call.on_host.get("encoder_attention_mask")
    if states is None or (documents is None and not holds_numbers(numbers)):
        return None
    if numbers is None or not holds_numbers(numbers) or not documents or documents.numbers is None:
        raise ValueError(
            f"{type(call.model).__name__} cannot tell which of the encoder's documents each of its "
            "own reads. Pass document numbers in the attention masks of both sides."
        )
    return _Memory((numbers != 0).to(states.device), numbers)


def _documents_mask(
    documents: Documents,
    memory: _Memory | None,
    predicate: Predicate,
    cells: Cells,
    keep: Tensor | None,
) -> Mask:
    """Return the mask in which `predicate` holds within each document."""
    if memory is not None and keep is memory.keep:
        asking = torch.from_numpy(documents.numbers)
        pairs = ks.documents(memory.numbers, query_ids=asking)
        return to_mask(predicate, cells, keep) & pairs
    if documents.ids.shape != (cells.batch, cells.q_offset + cells.q_len):
        raise ValueError(
            f"The input holds packed documents as {documents.ids.shape}, but the model attends "
            f"over {(cells.batch, cells.q_offset + cells.q_len)} tokens. Pass one document a row."
        )
    cells = cells._replace(ranks=torch.from_numpy(documents.ranks()))
    return to_mask(predicate, cells, keep) & cells.same(torch.from_numpy(documents.ids))

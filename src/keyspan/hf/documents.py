"""Rows into which the caller has packed several documents.

`keep_apart` changes such a call so that each document runs as if it were alone. A call in which
they could not is refused.
"""

import functools
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

import keyspan as ks
from keyspan import Mask
from keyspan.hf.arguments import Arguments, accepts, cache_in, takes, tokens_in
from keyspan.hf.markers import MARKERS, Documents, holds_numbers, read_documents
from keyspan.hf.predicates import Cells, Predicate, to_mask
from keyspan.hf.state import Call, configs, findings_of, parts

NO_LABEL = -100  # the label that transformers' losses skip


def _markers(call: Call, side: str) -> Arguments:
    """Return the call's markers, on the host. A decoder has its own mask and positions."""
    given = call.arguments | call.on_host
    markers = {name: given.get(name) for name in MARKERS}
    return markers | {name: given.get(side + name) for name in ("attention_mask", "position_ids")}


def documents_of(call: Call, side: str = "") -> Documents | None:
    """Return the documents of a call, or of its decoder if `side` is `"decoder_"`."""
    tokens = tokens_in(call.arguments, side)
    markers = _markers(call, side)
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
        markers = _markers(call, side)
        tokens, mask = tokens_in(call.arguments, side), markers["attention_mask"]
        if holds_numbers(mask):
            raise _cannot_cache(call.model)
        if tokens is None or (mask is not None and mask.ndim != 2):
            continue
        past = 0 if mask is None else max(mask.shape[1] - tokens.shape[1], 0)
        later_id = markers["seq_idx"] is not None and np.asarray(markers["seq_idx"]).any()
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


class _EncoderDocuments(NamedTuple):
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
    if takes_positions and documents.has_positions:
        call.positions = call.arguments["position_ids"]
    elif takes_positions:
        if any(k.endswith("grid_thw") and x is not None for k, x in call.arguments.items()):
            raise _cannot_take(model, "no position_ids that place its images on their own axes")
        positions = documents.ranks() + findings_of(model).first_position
        call.positions = torch.from_numpy(positions).to(tokens.device)
        if accepts(model, "position_ids"):
            changes["position_ids"] = call.positions
    if memory is not None:
        changes["encoder_attention_mask"] = memory.keep
    if model.can_generate():
        changes |= _labels_within(documents, call.arguments)
    call.arguments = call.arguments | changes
    call.build_mask = functools.partial(_documents_mask, documents, memory)
    call.has_documents = True


def pass_positions(outer: Call, call: Call) -> None:
    """Give a base model its documents' positions, where the head around it passed it none."""
    model, has_none = call.model, call.arguments.get("position_ids") is None
    if has_none and outer.positions is not None and model is outer.model.base_model:
        call.arguments = call.arguments | {"position_ids": outer.positions}


def _labels_within(documents: Documents, arguments: Arguments) -> Arguments:
    """Drop the labels for which a language model would predict one document from the last."""
    starts = torch.from_numpy(documents.starts())
    dropped = {"labels": starts, "shift_labels": starts.roll(-1, 1)}
    return {
        name: labels.masked_fill(flags.to(labels.device), NO_LABEL)
        for name, flags in dropped.items()
        if (labels := arguments.get(name)) is not None and labels.shape == flags.shape
    }


def _memory(call: Call, documents: Documents | None) -> _EncoderDocuments | None:
    """Return the encoder's documents if this is a decoder that reads some."""
    states = call.arguments.get("encoder_hidden_states")
    numbers = call.on_host.get("encoder_attention_mask")
    if states is None or (documents is None and not holds_numbers(numbers)):
        return None
    if numbers is None or not holds_numbers(numbers) or not documents or documents.numbers is None:
        raise ValueError(
            f"{type(call.model).__name__} cannot tell which of the encoder's documents each of its "
            "own reads. Pass document numbers in the attention masks of both sides."
        )
    return _EncoderDocuments((numbers != 0).to(states.device), numbers)


def _documents_mask(
    documents: Documents,
    memory: _EncoderDocuments | None,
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

"""Reading the arguments of a model's `forward`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache, PreTrainedModel

from keyspan.hf.carrier import LayerMask
from keyspan.hf.documents import Documents, holds_numbers, read_documents
from keyspan.hf.limits import cannot_pack, check_empty_rows, check_packing
from keyspan.hf.state import Findings, findings_of, parts

Arguments = dict[str, Any]

_MARKERS = ("attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx")
_PLAIN_MASK = "_keyspan_plain_mask"  # on a cache, from `generate` until the pass that follows


class Memory(NamedTuple):
    """Packed encoder states, as a packed decoder sees them."""

    keep: Tensor  # the mask function knows the cross-attention mask by this object
    numbers: Tensor


class Call(NamedTuple):
    """What the mask function needs to know of the call that it serves."""

    weights: bool = False
    findings: Findings = Findings()
    documents: Documents | None = None
    memory: Memory | None = None
    markers: Arguments | None = None  # the arguments from which the documents were read

    @property
    def packed(self) -> bool:
        return self.documents is not None and self.documents.packed

    @property
    def positioned(self) -> bool:
        return self.markers is not None and self.markers["position_ids"] is not None


@functools.cache
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(forward).parameters.values()
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))[1:]


def takes(model: nn.Module, name: str) -> bool:
    return name in _parameters(type(model).forward)


def by_name(model: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """All arguments by name, the positional ones first."""
    names = (*_parameters(type(model).forward), *map(str, range(len(args))))
    return dict(zip(names, args, strict=False)) | kwargs


def masks_for_generate(build: Callable[..., Any], **arguments: Any) -> Any:
    """With a static cache `generate` builds the masks before the pass, where no hook sees them."""
    setattr(cache_in(arguments), _PLAIN_MASK, arguments["attention_mask"])
    return build(**arguments)


def read_call(
    model: PreTrainedModel, arguments: Arguments, outer: Call | None
) -> tuple[Call, Arguments]:
    """The call, and the arguments that must be replaced for its documents to run as if alone."""
    call = Call(_wants_weights(model, arguments, outer), findings_of(model))
    if call.findings.reads_padding:
        for made in tree_leaves(arguments):  # by `generate`, for a static cache
            if isinstance(made, LayerMask):
                check_empty_rows(made.mask, call.findings)
    if takes(model, "decoder_input_ids"):
        _check_pair(model, _with_plain_mask(arguments, "decoder_attention_mask"))
        return call, {}  # the encoder and the decoder each read their own
    if not takes(model, "input_ids") and not (outer is None and takes(model, "inputs_embeds")):
        if outer is None:
            _check_unmarked(model, arguments)
        return call, {}
    markers = {name: arguments.get(name) for name in _MARKERS}
    if outer is not None and outer.markers is not None:
        if outer.packed or all(x is None or x is outer.markers[k] for k, x in markers.items()):
            return outer._replace(weights=call.weights, findings=call.findings), {}
        if getattr(markers["position_ids"], "ndim", 2) > 2:
            # A model's own positions for audio and video go back and forth within a document.
            markers["position_ids"] = None
    documents = _documents(_with_plain_mask(arguments | markers, "attention_mask"))
    memory = _memory(model, arguments, documents)
    call = call._replace(documents=documents, memory=memory, markers=markers)
    return call, _as_if_alone(model, arguments, call) if call.packed else {}


def _wants_weights(model: PreTrainedModel, arguments: Arguments, outer: Call | None) -> bool:
    if (wanted := arguments.get("output_attentions")) is not None:
        return wanted
    return model.config.output_attentions or (outer is not None and outer.weights)


def _check_unmarked(model: PreTrainedModel, arguments: Arguments) -> None:
    """The position_ids of a model for images or sound mark nothing, but these two do."""
    marked = holds_numbers(arguments.get("attention_mask"))
    marked |= arguments.get("cu_seq_lens_q") is not None
    if marked and not any(takes(part, "input_ids") for part in parts(model)):
        raise cannot_pack(model, "it takes no token ids, with which to check it")


def cache_in(arguments: dict[Any, Any]) -> Cache | None:
    return next((value for value in arguments.values() if isinstance(value, Cache)), None)


def _with_plain_mask(arguments: Arguments, name: str) -> Arguments:
    notes = getattr(cache_in(arguments), "__dict__", {})
    return arguments | {name: notes.pop(_PLAIN_MASK)} if _PLAIN_MASK in notes else arguments


def _tokens(arguments: Arguments, side: str = "") -> Tensor | None:
    tokens = arguments.get(f"{side}input_ids")
    return arguments.get(f"{side}inputs_embeds") if tokens is None else tokens


def _documents(arguments: Arguments, side: str = "", paired: bool = False) -> Documents | None:
    tokens, mask = _tokens(arguments, side), arguments.get(f"{side}attention_mask")
    own_mask = mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or own_mask:
        return None
    return read_documents(
        (tokens.shape[0], tokens.shape[1]),
        mask,
        arguments.get(f"{side}position_ids"),
        arguments.get("cu_seq_lens_q"),
        arguments.get("seq_idx"),
        cache_in(arguments) if side or not paired else None,
    )


def _check_pair(model: PreTrainedModel, arguments: Arguments) -> None:
    """An encoder-decoder needs the documents of both sides, to pair them."""
    sides = ("", "decoder_")
    numbered = [holds_numbers(arguments.get(f"{side}attention_mask")) for side in sides]
    others = (*_MARKERS[1:], "decoder_position_ids")
    if not any(numbered) and all(arguments.get(name) is None for name in others):
        return
    found = [_documents(arguments, side, paired=True) for side in sides]
    if not any(numbered) and not any(documents and documents.packed for documents in found):
        return
    check_packing(model, 0)  # each side checks its own length
    if not all(numbered) or _tokens(arguments, "decoder_") is None:
        raise ValueError(
            f"The input to {type(model).__name__} is packed, but does not pair its documents. "
            "Pass document numbers in both attention_mask and decoder_attention_mask, and pass "
            "decoder_input_ids, since labels would be shifted from one document into the next."
        )


def check_labels(model: PreTrainedModel, arguments: Arguments) -> None:
    """For a packed call whose hook did not run. It may have shifted its labels already."""
    labels, given = arguments.get("labels"), arguments.get("decoder_input_ids")
    if labels is None or not takes(model, "decoder_input_ids"):
        return
    if given is not None and given.shape == labels.shape:
        shifted = (given[:, 1:] == labels[:, :-1]) | (labels[:, :-1] < 0)
        arguments = arguments | {"decoder_input_ids": None if shifted.all() else given}
    _check_pair(model, arguments)


def _memory(model: nn.Module, arguments: Arguments, documents: Documents | None) -> Memory | None:
    numbers, states = (arguments.get(f"encoder_{x}") for x in ("attention_mask", "hidden_states"))
    if states is None or documents is None:
        return None
    if not holds_numbers(numbers) and not documents.packed:
        return None
    if not holds_numbers(numbers) or documents.numbers is None:
        raise ValueError(
            f"{type(model).__name__} cannot tell which of the encoder's documents each of its own "
            "reads. Pass document numbers in the attention masks of both the encoder and decoder."
        )
    assert numbers is not None
    return Memory((numbers != 0).to(states.device), numbers)


def _as_if_alone(model: PreTrainedModel, arguments: Arguments, call: Call) -> Arguments:
    documents, tokens = call.documents, _tokens(arguments)
    assert documents is not None
    assert tokens is not None
    check_packing(model, documents.ids.shape[1])
    # Models compute with the mask, so it holds only 0 and 1. Without one, transformers would
    # look for documents itself.
    changes = {"attention_mask": torch.tensor(documents.ids > 0, device=tokens.device).long()}
    if not documents.positioned and any(
        takes(m, "position_ids") for m in (model, model.base_model)
    ):
        if any(name.endswith("grid_thw") and x is not None for name, x in arguments.items()):
            raise cannot_pack(model, "no position_ids that place its images on their own axes")
        positions = documents.ranks()[:, -tokens.shape[1] :] + call.findings.first_position
        changes["position_ids"] = torch.from_numpy(positions).to(tokens.device)
    if call.memory is not None:
        changes["encoder_attention_mask"] = call.memory.keep
    return changes

"""What keyspan keeps on a model, and what it knows about the call that is running."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from keyspan.hf.arguments import Arguments
from keyspan.mask.packing import Packing

NAME = "keyspan"  # in transformers' registries
# `enable` writes this equal but distinct string into configs. Libraries pass it on, as TRL does to
# its reference model, and its identity tells such a model from one whose user asked for keyspan.
ENABLED_NAME = NAME.upper().lower()
ATTRIBUTE = "_keyspan"  # under which a model keeps its `State`

HOST_WORK = "keyspan.hf reads the batch and builds masks on the host. Compile with fullgraph=False."
outside_graph = torch.compiler.disable(reason=HOST_WORK)


class Findings(NamedTuple):
    """What the probe found out about a model."""

    documents_fault: str | None = None  # why it refuses several documents in a row
    first_position: int = 0  # of a document that runs alone
    reads_padding: tuple[str, ...] = ()  # "left", "right": the padding that real tokens depend on
    pools: bool = False  # whether its head gives a result for each whole row
    tolerance: float = 0.0  # the relative error that its rounding explains

    @property
    def was_tried(self) -> bool:
        """Whether the model ran on token ids. Only such a trial sets a tolerance."""
        return self.tolerance > 0


class Trunk(NamedTuple):
    """How to pack the part of a model that turns tokens into hidden states."""

    positions: str  # what it counts to make its own position_ids: "slots", "mask" or "ids"
    is_causal: bool  # whether no token depends on a later one, so that prefixes can be shared
    has_cache: bool  # whether it returns a cache under `use_cache=True`
    reads_last_position: bool  # whether its rotary frequencies depend on the batch's last position
    longest_row: float  # past which a layer that counts along the row would notice the packing
    takes_embeddings: bool = False  # whether inputs_embeds give what the ids give
    fills_cache: bool = False  # whether its cache holds only keys and values, slot by slot


class CannotPackError(Exception):
    """Raised inside a packed call that must start again, unpacked."""


class CannotMergeError(Exception):
    """Raised inside a packed call that must start again, with no tokens shared."""


@dataclass
class State:
    """Each `PreTrainedModel` inside a switched model has one of these."""

    replica_hook: Any  # the handle of the hook that serves `DataParallel`
    findings: Findings | None = None  # None until the probe starts
    is_verified: bool = False  # whether `findings` are final
    is_probing: bool = False
    is_ready: bool = False  # whether all probes have ended, so that a call need not wait for them
    implementation_before: str | None = None  # the attention that `disable` goes back to
    packs: bool = False  # whether `pack=True` was asked for
    trunk: Trunk | None = None  # set on a trunk that packs
    head_reads: str | None = None  # set on a model around such a trunk: one of `heads.READS`
    tried_head: frozenset[str] = frozenset()  # its `heads.custom_classes` when that was found


class TrunkOutput(NamedTuple):
    """The last hidden states of a packed trunk."""

    packing: Packing
    packed: Tensor  # `(1, tokens, width)`
    scattered: Tensor  # in the batch's layout, as the head gets them


@dataclass
class Projection:
    """A linear layer of a head that is running, or has last run, on packed rows."""

    slot_rows: Tensor  # for each slot, its packed row, or -1
    packed: Tensor | None = None  # its output
    scattered: Tensor | None = None  # that output in the batch's layout
    version: int = 0  # of `scattered`, to notice a change in place


@dataclass
class Call:
    """One running call of a model's `forward` or `generate`. Nothing in it outlives the call."""

    model: PreTrainedModel
    arguments: Arguments
    outer: "Call | None"  # the running call of a model that holds this one
    wants_weights: bool = False  # whether `output_attentions` is on
    is_generate: bool = False  # whether this is the call of `generate` itself
    generating: bool = False  # whether `generate` is running, here or further out
    cached: bool = False  # whether the outermost caller passed a cache
    read: Arguments = field(default_factory=dict)  # the arguments that were searched for documents
    on_host: Arguments = field(default_factory=dict)  # copies of its integer tensors
    # Where rows hold several sequences, this builds the masks in place of the usual rule.
    build_mask: Callable[..., Any] | None = None
    has_documents: bool = False  # whether this call, and no outer one, found documents marked
    positions: Tensor | None = None  # of those documents' tokens, for the base model
    may_pack: bool = False  # whether the model is a trunk under `pack=True`
    packing: Packing | None = None  # in a trunk that runs on the packed row
    trunk_output: TrunkOutput | None = None  # in a head, once its trunk has run packed
    projection: Projection | None = None  # in such a head

    def outer_calls(self) -> Iterator["Call"]:
        """Yield the calls of `forward` that are running around this one, innermost first."""
        call = self.outer
        while call is not None:
            yield call
            call = call.outer


class _Running(threading.local):
    call: Call | None = None


running = _Running()  # this thread's innermost call


def is_attached(model: nn.Module) -> bool:
    """Return whether the model has a `State`, and keyspan's wrappers on its methods."""
    return ATTRIBUTE in vars(model)


def is_switched(model: nn.Module) -> bool:
    """Return whether the model's config names keyspan as its attention."""
    return getattr(vars(model).get("config"), "_attn_implementation", None) == NAME


def state_of(model: nn.Module) -> State:
    return vars(model)[ATTRIBUTE]


def findings_of(model: nn.Module) -> Findings:
    findings = state_of(model).findings
    assert findings is not None  # a model is probed before its first call
    return findings


def parts(model: nn.Module) -> list[PreTrainedModel]:
    """Return the model and the models inside it, outermost first."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def outermost(module: nn.Module) -> list[PreTrainedModel]:
    """Return the models below `module` that are inside no other model below it."""
    found = []
    for child in module.children():
        found += [child] if isinstance(child, PreTrainedModel) else outermost(child)
    return found


def configs(model: nn.Module) -> list[PreTrainedConfig]:
    """Return each config that a layer of the model could read."""
    found = {}
    waiting: list[Any] = [config for _, _, config in _config_attributes(model)]
    for config in waiting:
        if isinstance(config, PreTrainedConfig) and id(config) not in found:
            found[id(config)] = config
            waiting.extend(getattr(config, key, None) for key in config.sub_configs)
    return list(found.values())


def _config_attributes(model: nn.Module) -> list[tuple[nn.Module, str, PreTrainedConfig]]:
    return [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, PreTrainedConfig)
    ]


def set_implementation(config: PreTrainedConfig, name: str | None) -> None:
    # `set_attn_implementation` only warns where it cannot switch, and misses copies of a config.
    config._attn_implementation = {"": name}  # this form leaves the sub-configs alone


def switch_configs(model: nn.Module, implementation: str) -> Callable[[], None]:
    """Give the model copies of its configs that name `implementation`, and return the undo.

    Other models may share the configs, and may be running.
    """
    attributes = _config_attributes(model)

    def assign(values: list[PreTrainedConfig]) -> None:
        for (module, name, _), value in zip(attributes, values, strict=True):
            vars(module)[name] = value

    originals = [config for _, _, config in attributes]
    every_config = configs(model)
    own_copies, every_copy = copy.deepcopy((originals, every_config))
    for config in every_copy:
        set_implementation(config, implementation)
    assign(own_copies)
    return lambda: assign(originals)


@contextmanager
def eager_attention(model: nn.Module) -> Iterator[None]:
    """Run this model, and no other, on transformers' eager attention."""
    undo = switch_configs(model, "eager")
    try:
        yield
    finally:
        undo()

"""What keyspan keeps on a model, and what it knows about the call that is running."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from keyspan.hf.arguments import Arguments

NAME = "keyspan"  # in transformers' registries
ATTRIBUTE = "_keyspan"  # under which a model keeps its `State`

HOST_WORK = "keyspan.hf reads the batch and builds masks on the host. Compile with fullgraph=False."
outside_graph = torch.compiler.disable(reason=HOST_WORK)


class Findings(NamedTuple):
    """What the probe found out about a model."""

    documents_fault: str | None = None  # why it refuses several documents in a row
    first_position: int = 0  # of a document that runs alone
    reads_padding: tuple[str, ...] = ()  # "left", "right": the padding that real tokens depend on
    pools: bool = False  # whether its head gives one result for each row
    tolerance: float = 0.0  # the relative error that its rounding explains


@dataclass
class State:
    """Each `PreTrainedModel` inside a switched model has one of these."""

    replica_hook: Any
    findings: Findings | None = None  # None until the probe starts
    is_verified: bool = False  # whether the probe has ended, so that a call need not wait for it
    implementation_before: str | None = None


@dataclass
class Call:
    """One running call of a model's `forward` or `generate`. Nothing in it outlives the call."""

    model: PreTrainedModel
    arguments: Arguments
    outer: "Call | None"  # the running call of a model that holds this one
    wants_weights: bool = False
    generating: bool = False
    cached: bool = False  # whether the outermost caller passed a cache
    read: Arguments = field(default_factory=dict)  # the arguments that were searched for documents
    on_host: Arguments = field(default_factory=dict)  # copies of its integer tensors
    # Where rows hold several sequences, this builds the masks in place of the usual rule.
    build_mask: Callable[..., Any] | None = None
    has_documents: bool = False


class _Running(threading.local):
    call: Call | None = None


running = _Running()  # this thread's innermost call


def is_attached(model: nn.Module) -> bool:
    return ATTRIBUTE in vars(model)


def is_switched(model: nn.Module) -> bool:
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
    waiting = [config for _, _, config in _config_attributes(model)]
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
    undo = switch_configs(model, "eager")
    try:
        yield
    finally:
        undo()

"""What keyspan keeps on a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel

NAME = "keyspan"
ATTRIBUTE = "_keyspan"

outside_graph = torch.compiler.disable(
    reason="keyspan.hf reads documents and builds masks on the host. Compile with fullgraph=False."
)


class Findings(NamedTuple):
    """What the probe found out about a model."""

    packing_fault: str | None = None  # why packed input is refused
    first_position: int = 0  # of a document that runs alone
    reads_padding: tuple[str, ...] = ()  # "left", "right": the padding that real tokens depend on


@dataclass
class State:
    """One for each `PreTrainedModel` inside a switched model."""

    hooks: list[RemovableHandle]
    findings: Findings | None = None  # until the model has been probed
    before: list[tuple[PreTrainedConfig, str | None]] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from keyspan.hf.switch import register

        register()  # a model may be unpickled in a process that has not done so
        self.__dict__.update(state)


def state_of(model: nn.Module) -> State:
    return vars(model)[ATTRIBUTE]


def findings_of(model: nn.Module) -> Findings:
    findings = state_of(model).findings
    assert findings is not None  # its hook has probed it
    return findings


def parts(model: nn.Module) -> list[PreTrainedModel]:
    """The model and its sub-models, outermost first."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def outermost(module: nn.Module) -> list[PreTrainedModel]:
    """The models below `module` that are inside no other one below it."""
    found = (
        [child] if isinstance(child, PreTrainedModel) else outermost(child)
        for child in module.children()
    )
    return [model for models in found for model in models]


def implementations(model: nn.Module) -> list[tuple[PreTrainedConfig, str | None]]:
    """Each config that a layer of the model could read, with its attention implementation."""
    found = {}
    waiting = [vars(module).get("config") for module in model.modules()]
    for config in waiting:
        if isinstance(config, PreTrainedConfig) and id(config) not in found:
            found[id(config)] = config, config._attn_implementation
            waiting.extend(getattr(config, key, None) for key in config.sub_configs)
    return list(found.values())


def set_implementations(choices: list[tuple[PreTrainedConfig, str | None]]) -> None:
    # `set_attn_implementation` only warns where it cannot switch, and misses copies of a config.
    for config, name in choices:
        config._attn_implementation = {"": name}  # this form leaves the sub-configs alone


@contextmanager
def using(model: nn.Module, name: str) -> Iterator[None]:
    before = implementations(model)
    try:
        set_implementations([(config, name) for config, _ in before])
        yield
    finally:
        set_implementations(before)

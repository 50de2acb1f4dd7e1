"""Switching a model to keyspan and back."""

import functools
from typing import TypeVar

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from keyspan.hf import calls, predicates, probe
from keyspan.hf.attention import attention_function
from keyspan.hf.masks import mask_function
from keyspan.hf.state import (
    NAME,
    implementations,
    outermost,
    parts,
    set_implementations,
    state_of,
)

Model = TypeVar("Model", bound=nn.Module)


@functools.cache
def register() -> None:
    """Make `attn_implementation="keyspan"` known to transformers.

    A model that is loaded so is checked at its first call, which raises if it is refused.
    """
    predicates.learn()
    AttentionInterface.register(NAME, attention_function)
    AttentionMaskInterface.register(NAME, mask_function)
    register_module_module_registration_hook(_attach_while_built)


def _attach_while_built(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # The registries are not told of a new model, and do not see its arguments.
    if isinstance(parent, PreTrainedModel) and calls.is_switched(parent):
        calls.attach(parent)


def enable(model: Model) -> Model:
    """Switch a transformers model, or each one inside a wrapper, to keyspan. Returns `model`.

    A few short passes check it against its eager attention first.

    Raises:
        ValueError: If keyspan cannot make it right. The model is left as it was.
    """
    roots = _roots(model)
    register()
    before, fresh = implementations(model), [p for p in parts(model) if not calls.is_attached(p)]
    try:
        for part in fresh:
            calls.attach(part)
            state_of(part).before = implementations(part)
        set_implementations([(config, NAME) for config, _ in before])
        for root in roots:
            probe.check_structure(root)
            if not any(weight.is_meta for weight in root.parameters()):  # else at its first call
                calls.verify(root)
    except BaseException:
        set_implementations(before)
        for part in fresh:
            calls.detach(part)
        raise
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, and return `model`. One that was loaded with keyspan gets its default."""
    _roots(model)
    for part in reversed(parts(model)):
        before = state_of(part).before if calls.is_attached(part) else []
        set_implementations([(config, name) for config, name in before if name != NAME])
        calls.detach(part)
    for part in reversed(parts(model)):
        default = part.get_correct_attn_implementation(None)
        set_implementations([(c, default) for c, name in implementations(part) if name == NAME])
    return model


def _roots(model: object) -> list[PreTrainedModel]:
    if isinstance(model, PreTrainedModel):
        return [model]
    if isinstance(model, nn.Module) and (roots := outermost(model)):
        return roots
    raise TypeError(
        f"model is a {type(model).__name__}. "
        "Pass a transformers PreTrainedModel, or a module that holds one."
    )

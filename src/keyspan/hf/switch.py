"""Switching a model to keyspan and back."""

import contextlib
import functools
from typing import TypeVar

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from keyspan.hf import calls, heads, packing_probe, probe
from keyspan.hf.state import (
    ENABLED_NAME,
    NAME,
    configs,
    is_attached,
    is_switched,
    outermost,
    parts,
    set_implementation,
    state_of,
    switch_configs,
)

Model = TypeVar("Model", bound=nn.Module)


@functools.cache
def register() -> None:
    """Make `attn_implementation="keyspan"` work in this process.

    A model that is loaded so is checked at its first call, which raises if it is refused.
    """
    calls.register_functions()
    register_module_module_registration_hook(_attach_while_built)


def _attach_while_built(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # transformers' registries are not told of a new model.
    if isinstance(parent, PreTrainedModel) and is_switched(parent):
        calls.attach(parent)


def enable(model: Model, *, pack: bool = False) -> Model:
    """Switch a transformers model, or each one inside a wrapper, to keyspan. Returns `model`.

    A few short passes check it against its eager attention first. The model gets its own copy of
    its config, so that models that shared the config stay as they are.

    Args:
        model: A `PreTrainedModel`, or a module that holds some.
        pack: Run each padded batch as one row, so that no layer computes padding or a prefix that
            another sequence shares. Hidden states at padding are then zeros.

    Raises:
        ValueError: If keyspan cannot make it right, or cannot pack it. It is left as it was.
    """
    if not isinstance(pack, bool):
        raise TypeError(f"pack is {pack!r}. Pass True or False.")
    roots = _roots(model)
    for root in roots:
        probe.check_structure(root)
    calls.register_functions()
    fresh = [part for part in parts(model) if not is_attached(part)]
    with contextlib.ExitStack() as undo:
        for part in fresh:
            calls.attach(part)
            undo.callback(calls.detach, part)
            state_of(part).implementation_before = part.config._attn_implementation
        if not all(map(is_switched, parts(model))):
            undo.callback(switch_configs(model, ENABLED_NAME))
        for root in roots:
            packed_before = state_of(root).packs
            if packed_before != pack or any(map(heads.is_untried, parts(root))):
                undo.callback(_set_packing, root, packed_before)
                _set_packing(root, pack)
            if not any(weight.is_meta for weight in root.parameters()):  # else at its first call
                calls.verify(root)
        undo.pop_all()
    return model


def _set_packing(model: PreTrainedModel, pack: bool) -> None:
    """Turn packing on or off. The next call, or `verify`, then probes the model for it."""
    for state in map(state_of, parts(model)):
        state.is_ready = False
        state.packs = pack
    packing_probe.forget(model)


def disable(model: Model) -> Model:
    """Undo `enable`, and return `model`. One that was loaded with keyspan gets its default."""
    _roots(model)
    for part in reversed(parts(model)):  # an inner model first, as it knows its own configs best
        before = state_of(part).implementation_before if is_attached(part) else None
        if before in (None, NAME):
            before = part.get_correct_attn_implementation(None)
        for config in configs(part):
            if config._attn_implementation == NAME:
                set_implementation(config, before)
        calls.detach(part)
    return model


def _roots(model: object) -> list[PreTrainedModel]:
    """Return the outermost transformers models that `model` is or holds."""
    if isinstance(model, PreTrainedModel):
        return [model]
    if isinstance(model, nn.Module) and (roots := outermost(model)):
        return roots
    if isinstance(getattr(model, "model", None), nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass its `model` attribute.")
    raise TypeError(
        f"model is a {type(model).__name__}. "
        "Pass a transformers PreTrainedModel, or a module that holds one."
    )

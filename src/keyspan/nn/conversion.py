"""Taking over the parts of `torch.nn` modules."""

import copy
from typing import Any, TypeVar

from torch import nn

from keyspan.nn.dropout import Dropout

M = TypeVar("M", bound=nn.Module)

# The copies made so far, by the id of their original, so that tied weights stay tied.
Copies = dict[int, Any]

_COMPUTING = ("forward", "_sa_block", "_mha_block", "_ff_block")


def check_kind(module: object, *kinds: type[nn.Module]) -> None:
    """Refuse a `module` that is not one of `kinds`, or that computes something of its own."""
    kind = next((kind for kind in kinds if isinstance(module, kind)), None)
    if kind is None:
        names = " or ".join(f"torch.nn.{kind.__name__}" for kind in kinds)
        raise TypeError(f"module is a {type(module).__name__}. Pass a {names}.")
    for name in _COMPUTING:
        if getattr(type(module), name, None) is not getattr(kind, name, None):
            raise TypeError(
                f"module is a {type(module).__name__} with its own {name}, which from_torch cannot "
                f"follow. Pass a plain torch.nn.{kind.__name__}, or load its state dict."
            )


def copy_part(part: Any, copies: Copies) -> Any:
    """A copy of a submodule, a parameter or an activation function."""
    if type(part) is nn.Dropout:
        return Dropout(part.p).train(part.training)
    return copy.deepcopy(part, copies)


def copy_parameters(source: nn.Module, target: nn.Module, copies: Copies) -> None:
    found = dict(source.named_parameters(remove_duplicate=False))
    if odd := found.keys() ^ dict(target.named_parameters()).keys():
        raise ValueError(
            f"module differs from a plain one in the parameters {sorted(odd)}. "
            "Remove its parametrizations, pruning or adapters, and add them after from_torch."
        )
    for name, parameter in found.items():
        holder, _, leaf = name.rpartition(".")
        setattr(target.get_submodule(holder), leaf, copy_part(parameter, copies))


def in_mode_of(source: nn.Module, target: M) -> M:
    """Not `target.train(...)`, which would override the modes of the copied parts."""
    target.training = source.training
    return target

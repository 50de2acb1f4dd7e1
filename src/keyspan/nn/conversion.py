"""Taking over the parts of `torch.nn` modules."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from keyspan.nn.dropout import Dropout

M = TypeVar("M", bound=nn.Module)

# The copies made so far, by the id of their original, so that tied weights stay tied.
Copies = dict[int, Any]

_COMPUTING = ("forward", "_sa_block", "_mha_block", "_ff_block")


def check_kind(module: object, *kinds: type[nn.Module]) -> None:
    """Refuse a `module` that is not one of `kinds`, or that computes something of its own."""
    kind = next((kind for kind in kinds if isinstance(module, kind)), None)
    if kind is None or not isinstance(module, nn.Module):
        names = " or ".join(f"torch.nn.{kind.__name__}" for kind in kinds)
        raise TypeError(f"module is a {type(module).__name__}. Pass a {names}.")
    for name in _COMPUTING:
        if name in vars(module) or getattr(type(module), name, None) is not getattr(
            kind, name, None
        ):
            raise TypeError(
                f"module is a {type(module).__name__} with its own {name}, which from_torch cannot "
                f"follow. Pass a plain torch.nn.{kind.__name__}, or load its state dict."
            )
    if _is_hooked(module):
        raise ValueError(
            f"module has a {type(module).__name__} with hooks, which from_torch cannot follow. "
            "Remove them, or the pruning that added them, and add them after from_torch."
        )


def _is_hooked(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def copy_part(part: Any, copies: Copies) -> Any:
    """A copy of a submodule, a parameter or an activation function."""
    if type(part) is nn.Dropout and not _is_hooked(part) and "forward" not in vars(part):
        return Dropout(part.p).train(part.training)
    for module in part.modules() if isinstance(part, nn.Module) else ():
        for value in vars(module).values():
            # Pruning keeps its last result, which `deepcopy` refuses and each call replaces.
            if isinstance(value, Tensor) and not value.is_leaf:
                copies.setdefault(id(value), value.detach().clone())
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

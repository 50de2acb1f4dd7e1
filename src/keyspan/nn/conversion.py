"""Taking over the parts of `torch.nn` modules."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from keyspan.nn.dropout import Dropout
from keyspan.torch_internals import has_hooks

M = TypeVar("M", bound=nn.Module)

# The copies made so far, by the id of their original, so that tied weights stay tied.
Copies = dict[int, Any]

# The methods through which torch.nn's modules compute. A subclass may have replaced them.
_COMPUTING = ("forward", "_sa_block", "_mha_block", "_ff_block")


def check_kind(module: object, *kinds: type[nn.Module]) -> None:
    """Refuse a `module` that is not one of `kinds`, or that computes something of its own."""
    kind = next((kind for kind in kinds if isinstance(module, kind)), None)
    if kind is None or not isinstance(module, nn.Module):
        names = " or ".join(f"torch.nn.{kind.__name__}" for kind in kinds)
        raise TypeError(f"module is a {type(module).__name__}. Pass a {names}.")
    for name in _COMPUTING:
        overridden = getattr(type(module), name, None) is not getattr(kind, name, None)
        if overridden or name in vars(module):
            raise TypeError(
                f"module is a {type(module).__name__} with its own {name}, which from_torch cannot "
                f"follow. Pass a plain torch.nn.{kind.__name__}, or load its state dict."
            )
    if has_hooks(module):
        raise ValueError(
            f"module has a {type(module).__name__} with hooks, which from_torch cannot follow. "
            "Remove them, or the pruning that added them, and add them after from_torch."
        )


def check_layout(module: object, batch_first: object) -> None:
    """Refuse a length-first `module`, unless the caller has said that its input is batch first."""
    if not isinstance(batch_first, bool):
        raise TypeError(f"batch_first is {batch_first!r}. Pass True, or leave it out.")
    parts = module.modules() if isinstance(module, nn.Module) else ()
    attentions = [part for part in parts if isinstance(part, nn.MultiheadAttention)]
    if not batch_first and not all(attention.batch_first for attention in attentions):
        raise ValueError(
            "module takes (length, batch, dim), but its copy would take (batch, length, dim). "
            "Pass batch_first=True to from_torch, and transpose the inputs and the output."
        )


def copy_part(part: Any, copies: Copies) -> Any:
    """Return a copy of a submodule, a parameter or an activation function."""
    if type(part) is nn.Dropout and not has_hooks(part) and "forward" not in vars(part):
        return Dropout(part.p).train(part.training)
    for module in part.modules() if isinstance(part, nn.Module) else ():
        for value in vars(module).values():
            # Pruning keeps its last result, which `deepcopy` refuses and each call replaces.
            if isinstance(value, Tensor) and not value.is_leaf:
                copies.setdefault(id(value), value.detach().clone())
    return copy.deepcopy(part, copies)


def copy_parameters(source: nn.Module, target: nn.Module, copies: Copies) -> None:
    """Give `target` copies of the parameters of `source`, which must have the same names."""
    found = dict(source.named_parameters(remove_duplicate=False))
    if unmatched := found.keys() ^ dict(target.named_parameters()).keys():
        raise ValueError(
            f"module differs from a plain one in the parameters {sorted(unmatched)}. "
            "Remove its parametrizations, pruning or adapters, and add them after from_torch."
        )
    for name, parameter in found.items():
        holder, _, leaf = name.rpartition(".")
        setattr(target.get_submodule(holder), leaf, copy_part(parameter, copies))


def in_mode_of(source: nn.Module, target: M) -> M:
    """Copy the training mode alone. `train` would also override the modes of the copied parts."""
    target.training = source.training
    return target

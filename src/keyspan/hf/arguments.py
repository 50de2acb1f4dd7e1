"""Reading the arguments of a model's `forward` by name."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

Arguments = dict[str, Any]


def _parameter_names(model: nn.Module) -> tuple[str, ...]:
    model_class: Any = type(model)
    return _parameters(model_class)


@functools.cache
def _parameters(model_class: Any) -> tuple[str, ...]:
    """Return the names in `forward`. One that takes `*args` is passing them to its base class."""
    for owner in model_class.__mro__:
        if "forward" not in vars(owner):
            continue
        _, *parameters = inspect.signature(vars(owner)["forward"]).parameters.values()
        if all(p.kind != p.VAR_POSITIONAL for p in parameters):
            return tuple(p.name for p in parameters if p.kind != p.VAR_KEYWORD)
    return ()


def takes(model: nn.Module, name: str) -> bool:
    """Return whether the model's `forward` has a parameter of this name."""
    return name in _parameter_names(model)


def accepts(model: nn.Module, name: str) -> bool:
    """Return whether the model's `forward` can be passed this keyword, even if it ignores it."""
    parameters = inspect.signature(type(model).forward).parameters
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def by_name(model: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """Return all arguments by name, the positional ones first. A nameless one gets a number."""
    if not args:
        return kwargs
    names = (*_parameter_names(model), *map(str, range(len(args))))
    return dict(zip(names, args, strict=False)) | kwargs


def as_passed(arguments: Arguments, positional: int) -> tuple[tuple[Any, ...], Arguments]:
    """Undo `by_name`, for a call that had `positional` arguments without a name."""
    if not positional:
        return (), arguments
    items = list(arguments.items())
    return tuple(value for _, value in items[:positional]), dict(items[positional:])


def cache_keyword(model: nn.Module) -> str:
    """Return the name of the model's cache argument, which transformers has changed."""
    return "cache" if takes(model, "cache") else "past_key_values"


def cache_in(values: Any) -> Cache | None:
    """Return the cache among a call's arguments or outputs."""
    values = values.values() if isinstance(values, dict) else values
    return next((value for value in values if isinstance(value, Cache)), None)


def tokens_in(arguments: Arguments, side: str = "") -> Tensor | None:
    """Return the ids, or else the embeddings. `side` may be `"decoder_"`."""
    ids = arguments.get(f"{side}input_ids")
    tokens = arguments.get(f"{side}inputs_embeds") if ids is None else ids
    return tokens if isinstance(tokens, Tensor) and tokens.ndim >= 2 else None


def to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy small tensors to the host. All integer ones cost one wait for the device together."""
    remote = {k: x for k, x in tensors.items() if not x.is_cpu and not x.is_floating_point()}
    copies = {name: x.detach().cpu() for name, x in tensors.items() if name not in remote}
    if remote:
        device = next(iter(remote.values())).device
        joined = torch.cat([x.flatten().to(device, torch.int64) for x in remote.values()])
        pieces = joined.cpu().split([x.numel() for x in remote.values()])
        for (name, x), piece in zip(remote.items(), pieces, strict=True):
            copies[name] = piece.view(x.shape)
    return copies

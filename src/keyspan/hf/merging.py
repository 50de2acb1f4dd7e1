"""Deciding which slots of a packed batch may share a token: those that must come out equal."""

import torch
from torch import Tensor, nn

from keyspan.hf.arguments import to_host
from keyspan.hf.state import Call, Trunk
from keyspan.torch_internals import forward_hooks

_NOISE_WORDS = ("drop", "jitter", "noise")  # in the names of attributes that hold a rate
# Their hooks on the embeddings shard them, add noise or turn gradients on, and read no gradient.
_TRAINING_PACKAGES = ("torch", "transformers", "peft", "trl", "accelerate", "deepspeed")


def rows_may_merge(call: Call, trunk: Trunk) -> bool:
    """Return whether slots with equal ids must come out equal, and need no gradient apart."""
    is_causal = call.arguments.get("is_causal", getattr(call.model.config, "is_causal", True))
    if not trunk.is_causal or is_causal is False or call.arguments.get("input_ids") is None:
        return False
    if torch.is_grad_enabled() and _is_watched(call.model.get_input_embeddings()):
        return False
    return not call.wants_weights and not (call.model.training and is_noisy(call.model))


def _is_watched(embeddings: nn.Module) -> bool:
    """Return whether a hook could ask for each slot's own gradient, as a saliency map does."""
    functions = [getattr(hook, "func", hook) for hook in forward_hooks(embeddings)]
    return any(f.__module__.partition(".")[0] not in _TRAINING_PACKAGES for f in functions)


def is_noisy(model: nn.Module) -> bool:
    """Return whether a module in training mode has a rate of dropout or noise above zero.

    This spares most noisy models a second pass. `PackedCall.unpack` catches the others.
    """
    for module in model.modules():
        if not module.training:
            continue
        if isinstance(module, nn.Dropout) and module.p > 0:
            return True
        for name, value in vars(module).items():
            is_rate = type(value) in (int, float) and value > 0
            if is_rate and any(word in name for word in _NOISE_WORDS):
                return True
    return False


def slot_ids(per_slot: dict[str, Tensor], real: Tensor, embeddings: Tensor | None = None) -> Tensor:
    """Return `(batch, length, n)` integers that say all that decides a slot's result."""
    columns = [*per_slot.values(), real, ranks(real)]
    if embeddings is not None:
        columns.append(_embedding_ids(per_slot["input_ids"], embeddings))
    return torch.stack([column.long().expand_as(real) for column in columns], -1)


def ranks(real: Tensor) -> Tensor:
    """Return each slot's distance from its row's first real token. Windows and chunks count so."""
    left_padding = (real.cumsum(1) == 0).sum(1, keepdim=True)
    return torch.arange(real.shape[1], device="cpu") - left_padding


def _embedding_ids(ids: Tensor, embeddings: Tensor) -> Tensor:
    """Return -1 where a slot's embedding is that of its token's first slot, and else the slot."""
    slots = torch.arange(ids.numel(), device="cpu")
    _, groups = ids.flatten().unique(return_inverse=True)
    firsts = torch.empty_like(slots).scatter_reduce_(0, groups, slots, "amin", include_self=False)
    flat = embeddings.detach().flatten(0, 1)
    is_usual = (flat == flat[firsts[groups].to(flat.device)]).all(-1)
    return slots.masked_fill(to_host({"flags": is_usual})["flags"].bool(), -1).view(ids.shape)


def random_state(device: torch.device) -> Tensor:
    """Return the state of the device's generator, which changes when a model draws noise."""
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)

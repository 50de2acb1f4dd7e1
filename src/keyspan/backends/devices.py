"""What keyspan needs to know about a device, and how it keeps out of CUDA graphs."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from keyspan.torch_internals import assume_constant_result


def platform(device: torch.device) -> str:
    """Return the type of `device`, but `"rocm"` for an AMD GPU, which PyTorch calls `"cuda"`."""
    return "rocm" if device.type == "cuda" and torch.version.hip else device.type


def has_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Return whether NVIDIA's FlashAttention kernel is built, enabled and fit for these tensors.

    AMD's is left out: its windows and its causal alignment depend on the build.
    """
    if platform(q.device) != "cuda":
        return False
    no_mask, no_dropout, not_causal, grouped = None, 0.0, False, True
    call = torch.backends.cuda.SDPAParams(q, k, v, no_mask, no_dropout, not_causal, grouped)
    return torch.backends.cuda.can_use_flash_attention(call)


def refuse_capture(device: torch.device) -> None:
    """Refuse work that was planned on the host while a CUDA graph is being captured."""
    if platform(device) in ("cuda", "rocm") and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "A CUDA graph is being captured, and its replays would keep this call's mask. Make the "
            'call outside the capture, or use torch.compile(mode="reduce-overhead"), which does.'
        )


@assume_constant_result  # the compiler of PyTorch 2.11 cannot trace the question
def has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which products on `device` keep their type."""
    if not (has_autocast(device.type) and torch.is_autocast_enabled(device.type)):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)

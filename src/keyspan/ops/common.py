"""What the operators share."""

import contextlib
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan.mask import spans
from keyspan.mask.core import fits
from keyspan.mask.encoding import decode
from keyspan.mask.spans import Spans


@functools.cache
def backend_module(name: str) -> Any:
    return importlib.import_module(f"keyspan.backends.{'cpu.calls' if name == 'cpu' else name}")


@functools.lru_cache(maxsize=8)
def _everything(q_len: int, kv_len: int) -> Spans:
    return spans.between(np.zeros((1, 1, q_len, 1), np.int32), np.array([kv_len]), kv_len)


def read_mask(mask: Tensor | None, shape: Sequence[int]) -> Spans | Tensor:
    """An operator's `mask` (none, packed spans or bool) as a back end takes it."""
    if mask is None:
        return _everything(shape[2], shape[3])
    if mask.dtype == torch.bool:
        mask = mask.expand(shape)
        return mask[: None if mask.stride(0) else 1, : None if mask.stride(1) else 1]
    found = decode(mask)
    if not fits(found.shape, shape):
        raise ValueError(f"mask holds spans for {found.shape}, which do not fit {tuple(shape)}.")
    return found


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A context in which products on the device of `like` keep their type."""
    device = like.device.type
    if not torch.amp.is_autocast_available(device):
        return contextlib.nullcontext()
    return torch.autocast(device, enabled=False)


def autocast(x: Tensor) -> Tensor:
    """`x` in the type that autocast gives the inputs of PyTorch's attention."""
    device = x.device.type
    if (
        x.is_floating_point()
        and x.dtype != torch.float64
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
    ):
        return x.to(torch.get_autocast_dtype(device))
    return x

"""What the operators share."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from keyspan import spans
from keyspan.mask import fits
from keyspan.packing import unpack
from keyspan.spans import Spans

# Not torch.library.custom_op: its first call imports the compiler, and each costs 10 µs more.
_library = torch.library.Library("keyspan", "FRAGMENT")


def _no_gradient(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise RuntimeError(
        "keyspan's fused kernels have no second derivative. "
        'ks.attention(..., backend="reference") has one.'
    )


def register(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = _no_gradient,
    save: Callable[..., None] | None = None,
) -> Any:
    """Define an operator for all devices, and return it."""
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.keyspan, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)
    return operator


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
    found = unpack(mask)
    if not fits(found.shape, shape):
        raise ValueError(f"mask holds spans for {found.shape}, which do not fit {tuple(shape)}.")
    return found


def autocast(x: Tensor) -> Tensor:
    """`x` in the type that autocast gives the inputs of PyTorch's attention."""
    device = x.device.type
    if x.is_floating_point() and x.dtype != torch.float64 and autocasts(device):
        return x.to(torch.get_autocast_dtype(device))
    return x


def autocasts(device: str) -> bool:
    return device != "meta" and torch.is_autocast_enabled(device)

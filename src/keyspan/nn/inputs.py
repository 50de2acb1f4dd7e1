"""Checking what a module is called with."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyspan.mask.arguments import Ints, as_tensor, by_sequence, integers
from keyspan.mask.core import Mask, fits


class Needs(NamedTuple):
    """What a module expects of its inputs. With no cross-attention, `memory_dim` is `None`."""

    dim: int
    heads: int
    memory_dim: int | None
    rotary: bool
    causal: bool = False


def check_tokens(name: str, x: object, dim: int) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_nested:
        kind = type(x).__name__
        if isinstance(x, Tensor):
            kind = "nested tensor" if x.is_nested else f"tensor of {x.dtype}"
        raise TypeError(f"{name} is a {kind}. Pass embedded tokens as one padded float tensor.")
    if x.ndim != 3 or x.shape[2] != dim:
        raise ValueError(
            f"{name} is {tuple(x.shape)}. Pass (batch, length, {dim}): "
            f"{name}[None] makes a batch of one sequence."
        )


def check_memory(memory: Tensor, x: Tensor, dim: int | None) -> None:
    if dim is None:
        raise ValueError(
            "memory is given, but there is no cross-attention to read it. "
            "Pass memory=None, or build the layers with cross_attention=True."
        )
    check_tokens("memory", memory, dim)
    if memory.shape[0] != x.shape[0]:
        raise ValueError(
            f"memory has {memory.shape[0]} sequences but x has {x.shape[0]}. "
            "Pass both batch first. After cache.reorder(indices), pass memory[indices]."
        )


def read_mask(name: str, mask: Any, shape: tuple[int, int, int, int]) -> Mask | None:
    """`mask` as a `Mask` on the host that fits `(batch, heads, q_len, kv_len)`."""
    if mask is None:
        return None
    if not isinstance(mask, Mask):
        mask = _from_cells(name, mask, shape)
    if not fits(mask.shape, shape):
        raise ValueError(
            f"{name} is {mask.shape} but must fit {shape}, as (batch, heads, q_len, kv_len). "
            "Build it with that q_len and kv_len, which counts cached tokens too."
        )
    return mask.to("cpu")


def _from_cells(name: str, mask: Any, shape: tuple[int, int, int, int]) -> Mask:
    mend = (
        "Pass a Mask: ks.padding(keep) for a tokenizer's mask, ks.padding(~m) for torch.nn's "
        "key_padding_mask, or Mask.from_blocked(m) for its attn_mask."
    )
    if not isinstance(mask, Tensor | np.ndarray | list | tuple):
        raise TypeError(f"{name} is a {type(mask).__name__}. {mend}")
    cells = as_tensor(name, mask)
    if cells.dtype != torch.bool:
        raise TypeError(f"{name} is {cells.dtype}, which could be flags or a bias. {mend}")
    if cells.ndim != 4:
        raise ValueError(f"{name} is {tuple(cells.shape)}, whose axes could be misread. {mend}")
    q_len, kv_len = (shape[axis] if cells.shape[axis] == 1 else -1 for axis in (2, 3))
    return Mask.from_dense(cells.expand(-1, -1, q_len, kv_len))


def read_positions(positions: Ints | None, x: Tensor, start: int, rotary: bool) -> Tensor | None:
    """The `(batch, length)` positions for a rotary encoding: by default, the slot numbers."""
    batch, length = x.shape[:2]
    if positions is None:
        slots = torch.arange(start, start + length, device=x.device) if rotary else None
        return None if slots is None else slots.expand(batch, length)
    if not rotary:
        raise ValueError(
            "positions is given, but nothing would use it. "
            "Build the module with rotary=ks.nn.Rotary(), or leave positions out."
        )
    numbers = by_sequence("positions", integers("positions", positions))
    if numbers.shape[0] not in (1, batch) or numbers.shape[1] != length:
        raise ValueError(
            f"positions has shape {tuple(numbers.shape)}. "
            f"Pass one for each token of x, as {(batch, length)} or {(length,)}."
        )
    return numbers.to(x.device).expand(batch, length)

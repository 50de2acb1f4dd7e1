"""Reads the arguments of the public operations, and refuses what could be misread."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan import torch_internals
from keyspan.backends import devices, upload
from keyspan.backends.contract import sum_dtype
from keyspan.backends.devices import has_autocast
from keyspan.mask.arguments import as_tensor, bool_mask, distinct
from keyspan.mask.core import Mask, operand_of
from keyspan.mask.encoding import decode, untraced
from keyspan.mask.limits import check_cells, check_shape, check_storage
from keyspan.mask.spans import Shape, fits

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_SOFTCAP = 1e30  # a cap and its reciprocal then fit in float32 with a wide margin


def check_floats(name: str, x: object) -> None:
    """Refuse all but an ordinary tensor of a type that the back ends compute in."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")
    if x.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} is {x.dtype}. Cast it to float32, bfloat16, float16 or float64.")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} is nested or sparse. Pass a padded tensor and a mask.")
    if not torch_internals.is_traced():
        check_storage(name, x)


def autocast(x: Tensor) -> Tensor:
    """Return `x` in the type that autocast gives the inputs of PyTorch's attention."""
    device = x.device.type
    if (
        x.is_floating_point()
        and x.dtype != torch.float64
        and has_autocast(device)
        and torch.is_autocast_enabled(device)
    ):
        return x.to(torch.get_autocast_dtype(device))
    return x


def _check_like_q(name: str, x: Tensor, q: Tensor, other_dtype: torch.dtype | None = None) -> None:
    if x.dtype != q.dtype and x.dtype != other_dtype:
        raise TypeError(f"{name} is {x.dtype} but q is {q.dtype}. Cast them to one dtype.")
    if x.device != q.device:
        raise ValueError(
            f"{name} is on {x.device} but q is on {q.device}. Move them to one device."
        )


def read_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Shape]:
    """Return the inputs after autocast, and the shape of their scores."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_floats(name, x)
        if x.ndim != 4:
            raise ValueError(
                f"{name} is {tuple(x.shape)}. Pass (batch, heads, length, dim): "
                f"{name}[:, None] adds an axis for one head."
            )
    if torch_internals.is_any_autocast_enabled() or not q.is_cpu:
        q, k, v = autocast(q), autocast(k), autocast(v)
    _check_like_q("k", k, q)
    _check_like_q("v", v, q)
    return q, k, v, _scores_shape(q, k, v)


def _scores_shape(q: Tensor, k: Tensor, v: Tensor) -> Shape:
    batch, heads, q_len, dim = q.shape
    k_batch, kv_heads, kv_len, k_dim = k.shape
    v_batch, v_heads, v_len, v_dim = v.shape
    alike = k_batch == v_batch and kv_heads == v_heads and kv_len == v_len
    batch_fits = k_batch == batch or k_batch == 1
    if not (alike and batch_fits and dim == k_dim and dim > 0 and v_dim > 0):
        raise ValueError(
            f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}. Give q and k "
            "one dim, and k and v the same heads and length. Give both q's batch, or 1. "
            "No dim may be 0."
        )
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(
            f"q has {heads} heads, k and v {kv_heads}. Give k and v a divisor of q's heads, "
            "with every tensor as (batch, heads, length, dim)."
        )
    check_shape((1, 1, q_len, kv_len))
    return batch, heads, q_len, kv_len


def four_axes(x: Tensor) -> Tensor:
    """View `(rows, keys)` or `(batch, q, keys)` as `(batch, heads, q, keys)`."""
    if x.ndim == 4:
        return x
    return x[:, None] if x.ndim == 3 else x[None, None]


def broadcasts(x: Tensor, shape: Sequence[int]) -> bool:
    """Return whether each axis of `x` has size 1 or the size in `shape`."""
    return all(size == 1 or size == full for size, full in zip(x.shape, shape, strict=True))


def read_mask(
    mask: Any,
    shape: Sequence[int],
    ndim: int = 4,
    like: Tensor | None = None,
    name: str = "mask",
    advice: str = "",
) -> Mask | Tensor | None:
    """Return `mask` as `None`, a `Mask` or a 4-D bool tensor that broadcasts to the scores.

    Args:
        mask: What the user passed.
        shape: That of the scores, as `(batch, heads, q_len, kv_len)`.
        ndim: How many axes the user's scores have. A bool mask must have as many.
        like: A tensor that the mask will be applied to.
        name: The argument's name, for errors.
        advice: A sentence for a user who passed something other than bools.
    """
    if mask is None:
        return None
    if isinstance(mask, Mask):
        torch_internals.assume_equal(mask.shape[2:], shape[2:])
        if not fits(mask.shape, shape):
            raise ValueError(
                f"{name} is {mask.shape} but the scores are {tuple(shape)}, as (batch, heads, "
                "q_len, kv_len). Build it with their q_len and kv_len, which counts cached tokens "
                "too; only batch and heads may be 1."
            )
        return mask
    cells = four_axes(bool_mask(name, mask, (ndim,), advice))
    if cells.is_meta and like is not None and not like.is_meta:
        raise ValueError(
            f"{name} is on the meta device, so it has no values. Build it again on {like.device}."
        )
    if not broadcasts(cells, shape):
        raise ValueError(
            f"{name} is {tuple(cells.shape)} but the scores are {tuple(shape)}, as (batch, heads, "
            "q_len, kv_len). Make each of its axes equal to theirs, or 1."
        )
    return _savable(cells)


def _savable(x: Tensor) -> Tensor:
    """Return `x`, or a copy if it was made under `inference_mode`, which autograd cannot save."""
    if torch_internals.is_compiling() or not (x.is_inference() and torch.is_grad_enabled()):
        return x
    return distinct(x).clone().expand(x.shape)


def dense_mask(mask: Any, like: Tensor) -> Tensor:
    """Return a mask that `read_mask` accepts as a bool tensor on the device of `like`."""
    if mask is None:
        return like.new_ones((1, 1, 1, 1), dtype=torch.bool)
    if not isinstance(mask, Mask):
        return as_tensor("mask", mask).to(like.device)
    if devices.platform(like.device) == "cpu" or torch_internals.is_exporting_onnx():
        return mask.to(like.device).to_dense()
    check_cells("The dense mask", mask.shape)
    return _dense_on_device(operand_of(mask), mask.shape, like.device)


@untraced(lambda encoded, shape, device: torch.empty(shape, dtype=torch.bool, device=device))
def _dense_on_device(encoded: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    devices.refuse_capture(device)
    return upload.dense_on_device(decode(encoded), device)


def read_bias(bias: Any, q: Tensor, shape: Shape) -> Tensor | None:
    """Return the bias after autocast, having checked that it broadcasts to the scores."""
    if bias is None:
        return None
    if isinstance(bias, Mask) or (isinstance(bias, Tensor) and bias.dtype == torch.bool):
        raise TypeError("bias is bool, but a bias is added to the scores. Pass it as mask=.")
    bias = read_addend("bias", bias, q)
    if bias.ndim != 4 or not broadcasts(bias, shape):
        raise ValueError(
            f"bias is {tuple(bias.shape)} but the scores are {shape}. "
            "Give it four axes, each equal to theirs or 1."
        )
    return bias


def read_sinks(sinks: Any, q: Tensor) -> Tensor | None:
    """Return the sinks as a contiguous `(heads,)` tensor of the type that scores are summed in."""
    if sinks is None:
        return None
    if isinstance(sinks, list | tuple | np.ndarray):
        # The cast comes first, since some devices have no float64.
        sinks = as_tensor("sinks", sinks).to(sum_dtype(q.dtype)).to(q.device)
    sinks = read_addend("sinks", sinks, q)
    if sinks.shape != (q.shape[1],):
        raise ValueError(
            f"sinks is {tuple(sinks.shape)}. Pass one logit per query head, as ({q.shape[1]},)."
        )
    return sinks.to(sum_dtype(q.dtype)).contiguous()


def read_addend(name: str, x: Tensor, q: Tensor) -> Tensor:
    """Return a tensor that joins the scores, after autocast.

    Scores are summed in float32, so it may be float32 where `q` has 16 bits.
    """
    check_floats(name, x)
    if x.dtype != torch.float32:
        x = autocast(x)
    _check_like_q(name, x, q, other_dtype=sum_dtype(q.dtype))
    return _savable(x)


def read_captured(x: Tensor) -> Tensor:
    """Return a tensor that a score function reads, fit for a kernel and for autograd."""
    if not torch_internals.is_traced():
        check_storage("A tensor that score_mod reads", x)
    return _savable(x)


def _finite_number(name: str, value: Any) -> float:
    if type(value) is float and -math.inf < value < math.inf:
        return value
    if isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad:
        value = as_tensor(name, value).item()
    if isinstance(value, bool) or not isinstance(value, float | int | torch.SymFloat | Real):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a number: it gets no gradient.")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {value}. Pass a finite number.")
    return number


def read_scale(scale: Any, q: Tensor) -> float:
    """Return the factor on `q·k`, which is `dim ** -0.5` by default."""
    return 1 / math.sqrt(q.shape[3]) if scale is None else _finite_number("scale", scale)


def read_softcap(softcap: Any) -> float:
    """Return the cap on the scores, or 0 for none."""
    if softcap is None:
        return 0.0
    softcap = _finite_number("softcap", softcap)
    if not 1 / MAX_SOFTCAP < softcap < MAX_SOFTCAP:
        raise ValueError(
            f"softcap is {softcap}. Pass a positive number below 1e30, or None for no cap."
        )
    return softcap


def read_dropout(dropout: Any) -> float:
    """Return the share of weights to drop."""
    dropout = _finite_number("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}. Pass a probability from 0 to 1.")
    return dropout

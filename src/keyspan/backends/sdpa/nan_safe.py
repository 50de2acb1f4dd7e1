"""Keeping hidden NaN and Inf from crossing a fused kernel, with no wait for the device.

A kernel gives a hidden key the weight 0, but 0 times NaN is NaN. So it only ever gets finite
numbers, and NaN is put back where it would rightly have gone:

    forward     zero the queries, keys and values that are not finite, or that take no part
                run the kernel
                write NaN into each row that is not finite or sees a key that is not
    backward    zero the gradients of those rows, and any that are not finite
                run the kernel's backward pass
                write NaN into the gradients of all these rows, and of the keys that they see

A CPU can look at its numbers without waiting, and skips the steps that would change nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from keyspan import torch_internals
from keyspan.backends import devices
from keyspan.backends.contract import sum_dtype


class Visibility(NamedTuple):
    """Which rows see which keys. Flags broadcast to `(batch, heads, rows or keys)`."""

    # Each is a bool matrix that broadcasts, or the (2, n) starts and ends of one range a line.
    keys_of_rows: Tensor
    rows_of_keys: Tensor
    empty_rows: Tensor | None = None  # they see nothing


def attend(
    kernel: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    addend: Tensor | None,
    visibility: Visibility,
    nan_rows: Tensor | None = None,
    flat_rows: Tensor | None = None,
) -> Tensor:
    """Return `kernel(q, k, v, addend)`, such that nothing passes where `visibility` hides.

    Args:
        addend: What the kernel adds to the scores. It holds no NaN. A CPU also takes bools.
        nan_rows: Rows that give NaN whatever they see.
        flat_rows: Rows whose query is to count as zeros.
    """
    empty_rows = visibility.empty_rows
    zeroed_rows = zeroed_keys = None
    if nan_rows is not None or not _known_harmless(q, k, v):
        bad_keys = _not_finite(k, v)
        by_query_head = bad_keys[:, :, None].expand(-1, -1, q.shape[1] // k.shape[1], -1)
        sees_bad_key = _reaches(by_query_head.flatten(1, 2), visibility.keys_of_rows)
        nan_rows = _either(_not_finite(q) | sees_bad_key, nan_rows)
        zeroed_rows = _either(_either(nan_rows, empty_rows), flat_rows)
        zeroed_keys = bad_keys
        if visibility.rows_of_keys.dtype == torch.bool:  # ranges leave no key unseen
            seen_keys = _in_any_head(visibility.rows_of_keys.amax(3), k.shape[1])
            zeroed_keys = bad_keys | ~seen_keys

    trained = addend is not None and addend.requires_grad
    if not (torch.is_grad_enabled() and (trained or any(x.requires_grad for x in (q, k, v)))):
        out = kernel(*_zeroed(q, k, v, zeroed_rows, zeroed_keys), addend)
        return _restored(out, nan_rows, empty_rows)
    channel, q, k, v, *tracked = _BeforeKernel.apply(
        q, k, v, addend if trained else None, zeroed_rows, zeroed_keys, visibility.rows_of_keys
    )
    out = kernel(q, k, v, tracked[0] if trained else addend)
    return _AfterKernel.apply(out, channel, nan_rows, empty_rows)


class _BeforeKernel(torch.autograd.Function):
    """Zeroes the kernel's inputs, and later writes NaN into their gradients.

    Its first output, `channel`, has one number a row, and only its gradient means something:
    `_AfterKernel` sets that to 1 in the rows whose gradients are to be NaN.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        addend: Tensor | None,
        zeroed_rows: Tensor | None,
        zeroed_keys: Tensor | None,
        rows_of_keys: Tensor,
    ) -> tuple[Tensor, ...]:
        inputs = *_zeroed(q, k, v, zeroed_rows, zeroed_keys), addend
        channel = q.new_empty(q.shape[:3])
        return channel, *[x.view_as(x) for x in inputs if x is not None]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *_, rows_of_keys = inputs
        ctx.save_for_backward(rows_of_keys)

    @staticmethod
    def backward(
        ctx: Any,
        d_channel: Tensor,
        d_q: Tensor,
        d_k: Tensor,
        d_v: Tensor,
        d_addend: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        (rows_of_keys,) = ctx.saved_tensors
        if not _host_can_read(d_channel) or d_channel.any():
            nan_rows = d_channel != 0
            nan_keys = _in_any_head(_reaches(nan_rows, rows_of_keys), d_k.shape[1])
            d_q = _fill(d_q, nan_rows, math.nan)
            d_k = _fill(d_k, nan_keys, math.nan)
            d_v = _fill(d_v, nan_keys, math.nan)
            if d_addend is not None:
                nan_lines = d_channel.sum_to_size(d_addend.shape[:3]) != 0
                d_addend = _fill(d_addend, nan_lines, math.nan)
        return d_q, d_k, d_v, d_addend, None, None, None


class _AfterKernel(torch.autograd.Function):
    """Writes NaN into the kernel's output, and later zeroes its gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        out: Tensor, channel: Tensor, nan_rows: Tensor | None, empty_rows: Tensor | None
    ) -> Tensor:
        return _restored(out, nan_rows, empty_rows).view_as(out)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, _, nan_rows, empty_rows = inputs
        ctx.save_for_backward(nan_rows, empty_rows)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        nan_rows, empty_rows = ctx.saved_tensors
        if nan_rows is None and _known_harmless(d_out):
            return d_out, None, None, None
        nan_rows = _either(_not_finite(d_out), nan_rows)
        d_out = _fill(d_out, _either(nan_rows, empty_rows), 0)
        if empty_rows is not None:
            nan_rows = nan_rows & ~empty_rows
        return d_out, nan_rows.to(d_out.dtype), None, None


def _zeroed(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor | None, keys: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if rows is None or keys is None:
        return q, k, v
    return _fill(q, rows, 0), _fill(k, keys, 0), _fill(v, keys, 0)


def _restored(out: Tensor, nan_rows: Tensor | None, empty_rows: Tensor | None) -> Tensor:
    """Write zeros into the rows that see nothing, and NaN into the others of `nan_rows`."""
    if nan_rows is None:  # all is harmless, and a CPU's kernel has written the zeros
        return out
    if empty_rows is None:
        return _fill(out, nan_rows, math.nan)
    values = torch.where(empty_rows, 0, math.nan).to(out.dtype)
    return _fill(out, empty_rows | nan_rows, values[..., None])


def _fill(x: Tensor, flags: Tensor, value: Tensor | float) -> Tensor:
    """Return a copy of `x`, in its layout, with `value` in the flagged rows."""
    flags = flags.expand(x.shape[:3])
    if x.stride(1) < x.stride(2):  # `where` takes its layout from the flags
        flags = flags.mT.contiguous().mT
    return torch.where(flags[..., None], value, x)


def _reaches(flags: Tensor, relation: Tensor) -> Tensor:
    """For each line of `relation`, whether any of the rows or keys in it is flagged."""
    if relation.dtype == torch.bool:
        if relation.shape[2] == 1:
            return (relation[:, :, 0] & flags).any(2, keepdim=True)
        if relation.shape[3] == 1:
            return relation[..., 0] & flags.any(2, keepdim=True)
        # Unlike `@`, einsum does not repeat a matrix for the sequences and heads that share it.
        dtype = torch.float32 if flags.is_cpu else torch.float16
        with devices.without_autocast(flags.device):
            return torch.einsum("bhij,bhj->bhi", relation.to(dtype), flags.to(dtype)) > 0
    flagged_before = pad(flags.cumsum(2, dtype=torch.int32), (1, 0))
    at_starts, at_ends = flagged_before[:, :, relation].unbind(2)
    return at_ends > at_starts


def _in_any_head(flags: Tensor, kv_heads: int) -> Tensor:
    """From flags for each query head, to flags for the key heads that they share."""
    if flags.shape[1] <= kv_heads:
        return flags
    return flags.unflatten(1, (kv_heads, -1)).any(2)


def _either(flags: Tensor, others: Tensor | None) -> Tensor:
    return flags if others is None else flags | others


def _not_finite(*tensors: Tensor) -> Tensor:
    """Flag the rows that hold NaN or Inf in any of `tensors`, reading each once."""
    norms = [torch.linalg.vector_norm(x.detach(), math.inf, dim=-1) for x in tensors]
    largest = functools.reduce(torch.maximum, norms)
    return ~(largest < math.inf)


def _host_can_read(x: Tensor) -> bool:
    """Whether the host can read `x` without waiting for a device, and may branch on it."""
    return devices.platform(x.device) == "cpu" and not torch_internals.is_traced()


def _known_harmless(*tensors: Tensor) -> bool:
    """Whether the host can see that all numbers are finite, and too small to overflow a score."""
    if not _host_can_read(tensors[0]):
        return False
    limit = torch.finfo(sum_dtype(tensors[0].dtype)).max ** (1 / 3)
    return all(_norm(x.detach()) < limit for x in tensors)


def _norm(x: Tensor) -> float:
    """The Euclidean norm of all of `x`. BLAS, where it applies, takes half of PyTorch's time."""
    if x.stride(1) < x.stride(2):
        x = x.transpose(1, 2)
    if x.itemsize > 2 and x.is_contiguous():
        return math.sqrt(torch.dot(x.view(-1), x.view(-1)).item())
    return torch.linalg.vector_norm(x).item()

"""One call of a fused kernel of PyTorch, through which nothing hidden passes.

SDPA picks its own kernel, and falls back to a dense one in silence. The functions here hand it
what a fused one takes. On NVIDIA and AMD GPUs, in PyTorch 2.11 and later:

    FlashAttention      16 bits, one head dim of up to 256, no mask, grouped heads
    memory-efficient    also float32 and a mask of the inputs' type, but no grouped heads
    both                head dims, strides and addresses in multiples of 16 bytes; a positive
                        scale; dropout below 1; at most 65,535 sequences
"""

import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from keyspan import torch_internals
from keyspan.backends import devices
from keyspan.backends.contract import Problem
from keyspan.backends.sdpa import nan_safe
from keyspan.backends.sdpa.nan_safe import Visibility
from keyspan.backends.sdpa.pieces import FULL_WINDOW, Pieces
from keyspan.backends.upload import upload_once
from keyspan.mask.spans import Array, Spans

_ALIGNMENT = 8  # in elements, which is 16 bytes or a multiple of it
_WIDEST_VECTOR = 64  # of any CPU, in float32s
_LARGE_BIAS = 2.0**8  # past this, a log-sum-exp in float32 starts to round the sum away
_HUGE_BIAS = 2.0**60  # past this, adding the bias rounds any score away, even in float64


def fitted(problem: Problem) -> Problem:
    """Return an equivalent problem that the fused kernels take. Its `v` may have more columns."""
    q, k, v, bias, scale = problem.q, problem.k, problem.v, problem.bias, problem.scale
    if bias is not None and bias.dtype != q.dtype:
        q, k, v = q.to(bias.dtype), k.to(bias.dtype), v.to(bias.dtype)
    if scale <= 0:  # kernels scale after they have masked, and after they have found the maximum
        q = -q if scale else q * 0
        scale = -scale or 1.0
    if devices.platform(q.device) in ("cuda", "rocm"):
        q, k, v = _aligned(q), _aligned(k), _aligned(v)
    else:
        q, k, v = [x if x.stride(3) == 1 else _copy(x) for x in (q, k, v)]
    return problem._replace(q=q, k=k, v=v, scale=scale)


def _aligned(x: Tensor) -> Tensor:
    """Return `x` with each row in one aligned piece of memory, padded with zeros if need be."""
    if x.shape[3] % _ALIGNMENT:
        x = pad(x, (0, -x.shape[3] % _ALIGNMENT))
    # A compiler aligns the tensors that it hands to a kernel.
    offset = 0 if torch_internals.is_compiling() else x.storage_offset()
    is_aligned = all(step % _ALIGNMENT == 0 for step in (offset, *x.stride()[:3]))
    return x if is_aligned and x.stride(3) == 1 else _copy(x)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def full(problem: Problem) -> Tensor:
    """Attend to all keys. Nothing is hidden, so NaN needs no care, but for one fault of PyTorch."""
    # With fewer keys than fill a vector, the CPU's kernel gives zeros for a row of NaN scores.
    if devices.platform(problem.q.device) == "cpu" and problem.k.shape[2] < _WIDEST_VECTOR:
        return masked(problem, problem.q.new_ones(1, 1, 1, 1, dtype=torch.bool))
    return _sdpa(problem, problem.q, problem.k, problem.v, None)


def causal(problem: Problem, mask: Spans) -> Tensor:
    """Attend under a square causal `mask`."""

    def bounds() -> Array:
        ends = np.arange(1, problem.q.shape[2] + 1)
        return np.stack([np.zeros_like(ends), ends])

    kernel = functools.partial(_sdpa, problem, is_causal=True)
    visibility = _ranges(mask, "causal", bounds, problem.q.device)
    return nan_safe.attend(kernel, problem.q, problem.k, problem.v, None, visibility)


def masked(problem: Problem, visible: Tensor | None) -> Tensor:
    """Attend under the problem's bias, and a 4-D bool tensor that broadcasts to the scores."""
    q, k, v, bias = problem.q, problem.k, problem.v, problem.bias
    if bias is not None:
        allowed = bias != -math.inf
        visible = allowed if visible is None else visible & allowed
    if visible is None:
        return full(problem)

    # A CPU's kernels give zeros for a row that sees nothing. Others may give NaN, so there the
    # row is left to see all keys, and is zeroed afterwards.
    empty_rows = ~visible.amax(3)  # `any` takes several times as long on a CPU
    if bias is None and devices.platform(q.device) == "cpu":
        addend = visible
    else:
        hidden_score = torch.where(empty_rows, 0, -math.inf).to(q.dtype)
        addend = torch.where(visible, 0 if bias is None else bias, hidden_score[..., None])

    nan_rows = flat_rows = None
    if bias is not None:
        largest = addend.detach().amax(3)
        nan_rows = ~(largest < math.inf)
        flat_rows = largest.abs() > _HUGE_BIAS
        # Shifting a row's scores leaves its softmax as it is.
        shift = torch.where(largest.abs() > _LARGE_BIAS, largest, 0)
        addend = (addend - shift[..., None]).nan_to_num(nan=0, posinf=0, neginf=-math.inf)

    visibility = Visibility(visible, visible.mT, empty_rows)
    kernel = functools.partial(_sdpa, problem)
    return nan_safe.attend(kernel, q, k, v, addend, visibility, nan_rows, flat_rows)


def _sdpa(
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    addend: Tensor | None,
    is_causal: bool = False,
) -> Tensor:
    """Call SDPA, with the query heads that share a key head in a form that it has a kernel for."""
    batch, heads, q_len, _ = q.shape
    kv_heads, kv_len = k.shape[1:3]
    if addend is not None and (addend.shape[3] != kv_len or addend.stride(3) != 1):
        addend = _copy(addend.expand(-1, -1, -1, kv_len))
    if heads != kv_heads and not _takes_groups(q, k, v, addend):
        rows_alike = not is_causal and (addend is None or addend.shape[1:3] == (1, 1))
        if rows_alike:  # the group's heads can pass for more rows of one head
            q = q.reshape(batch, kv_heads, -1, q.shape[3])
        else:
            k = k.repeat_interleave(heads // kv_heads, 1)
            v = v.repeat_interleave(heads // kv_heads, 1)

    # Not through torch.nn.functional, which `ks.replace_sdpa` would send back here.
    out = torch.ops.aten.scaled_dot_product_attention.default(
        q,
        k,
        v,
        addend,
        dropout_p=problem.dropout if problem.dropout < 1 else 0.0,
        is_causal=is_causal,
        scale=problem.scale,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    if q.shape[1] != heads:
        out = out.reshape(batch, heads, q_len, -1)
    return out if problem.dropout < 1 else out * 0


def _takes_groups(q: Tensor, k: Tensor, v: Tensor, addend: Tensor | None) -> bool:
    """Whether SDPA has a fused kernel that takes fewer key heads than query heads."""
    if devices.platform(q.device) == "cpu":
        return True
    return addend is None and devices.has_flash(q, k, v)


def varlen(problem: Problem, mask: Spans, name: Hashable, pieces: Pieces) -> Tensor:
    """Attend within `pieces`, whose tensors are kept with `mask` under `name`.

    The problem holds their queries and keys alone, gathered into one sequence.
    """
    from torch.nn.attention.varlen import varlen_attn  # it imports the compiler, which is slow

    device = problem.q.device
    cu_queries = upload_once(mask, (name, "cu_queries"), device, lambda: pieces.cu_queries)
    cu_keys = upload_once(mask, (name, "cu_keys"), device, lambda: pieces.cu_keys)

    def kernel(q: Tensor, k: Tensor, v: Tensor, addend: Tensor | None = None) -> Tensor:
        """`addend` is always `None`: the varlen call takes none."""
        options: dict[str, Any] = {"scale": problem.scale, "window_size": pieces.window}
        group = q.shape[1] // k.shape[1]
        q, k, v = [x.squeeze(0).transpose(0, 1) for x in (q, k, v)]  # (tokens, heads, dim)
        if group > 1 and _has_parameter(varlen_attn, "enable_gqa"):
            options["enable_gqa"] = True
        elif group > 1:  # PyTorch 2.11
            k = k.repeat_interleave(group, 1)
            v = v.repeat_interleave(group, 1)
        sizes = pieces.most_queries, pieces.most_keys
        out = cast(Tensor, varlen_attn(q, k, v, cu_queries, cu_keys, *sizes, **options))
        return out.transpose(0, 1).unsqueeze(0)

    if pieces.window == FULL_WINDOW:
        return kernel(problem.q, problem.k, problem.v)
    visibility = _ranges(mask, name, lambda: pieces.bounds, device)
    return nan_safe.attend(kernel, problem.q, problem.k, problem.v, None, visibility)


@functools.cache
def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def _ranges(
    mask: Spans, name: Hashable, bounds: Callable[[], Array], device: torch.device
) -> Visibility:
    """The visibility of rows that each see one range, whose `(2, rows)` bounds never fall."""

    def transposed() -> Array:
        starts, ends = bounds()
        keys = np.arange(ends[-1])
        return np.stack([ends.searchsorted(keys, "right"), starts.searchsorted(keys, "right")])

    return Visibility(
        keys_of_rows=upload_once(mask, (name, "keys of rows"), device, bounds),
        rows_of_keys=upload_once(mask, (name, "rows of keys"), device, transposed),
    )

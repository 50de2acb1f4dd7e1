"""Attention, its weights, and the merging of its results."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from keyspan.backends import devices, reference
from keyspan.backends.contract import Problem, Result, sum_dtype
from keyspan.functional import checks, dense, repeats, sharded
from keyspan.functional.attention_op import attention_forward
from keyspan.functional.choice import choose_backend
from keyspan.functional.on_sdpa import attention_on_sdpa
from keyspan.functional.softmax import masked_softmax
from keyspan.mask.core import Mask, operand_of
from keyspan.mask.limits import check_cells
from keyspan.mask.spans import Shape
from keyspan.score.biases import PositionBias
from keyspan.score.evaluation import widest_float
from keyspan.score.tracing import ScoreFunction, trace
from keyspan.torch_internals import is_jit_tracing, is_traced

_USE_BIAS = "For numbers to add to the scores, use bias=."


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | Tensor | None = ..., *,
    scale: float | None = ..., bias: Tensor | None = ..., softcap: float | None = ...,
    score_mod: ScoreFunction | None = ..., sinks: Tensor | None = ..., dropout: float = ...,
    return_lse: Literal[False] = ..., backend: str | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | Tensor | None = ..., *,
    scale: float | None = ..., bias: Tensor | None = ..., softcap: float | None = ...,
    score_mod: ScoreFunction | None = ..., sinks: Tensor | None = ..., dropout: float = ...,
    return_lse: Literal[True], backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    score_mod: ScoreFunction | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over the visible keys. A row that sees nothing gives zeros.

    Args:
        q: `(batch, heads, q_len, dim)`, with any strides.
        k: `(batch, kv_heads, kv_len, dim)`, where `kv_heads` divides `heads`.
        v: `(batch, kv_heads, kv_len, v_dim)`. All sequences share a `k` and `v` with a batch of 1.
        mask: A `Mask`, or a 4-D bool tensor in which `True` means *may attend*.
        scale: The factor on `q·k`, by default `dim ** -0.5`.
        bias: 4-D, broadcast and added to the scores after `softcap`. `-inf` hides a key.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        score_mod: `(score, batch, head, q_idx, kv_idx) -> score`, as in FlexAttention. It applies
            after `softcap` and `bias`, and `-inf` from it hides a key.
        sinks: `(heads,)` logits that join the softmax and carry no value.
        dropout: The share of weights to drop. It applies whenever it is above 0.
        return_lse: Also return the log of the softmax's denominator, `(batch, heads, q_len)`.
        backend: `"cpu"`, `"sdpa"`, `"triton"`, `"portable"` or `"reference"`. By default it is
            that of `ks.backend`, or else the default for the inputs' device and type.

    >>> import keyspan as ks
    >>> q = k = torch.zeros(1, 1, 3, 1)
    >>> v = torch.tensor([1.0, 2.0, 6.0]).view(1, 1, 3, 1)
    >>> attention(q, k, v, ks.causal(3)).flatten()
    tensor([1.0000, 1.5000, 3.0000])
    """
    plain = bias is softcap is score_mod is sinks is None and not return_lse
    if plain and type(dropout) is float and dropout == 0:
        repeat = repeats.find(q, k, v, scale, backend)
        if repeat is not None:
            out = repeat(q, k, v, checks.read_mask(mask, repeat.shape, like=q, advice=_USE_BIAS))
            if out is not None:
                return out
    q, k, v, shape = checks.read_qkv(q, k, v)
    mask = checks.read_mask(mask, shape, like=q, advice=_USE_BIAS)
    backend = choose_backend(backend, q, v, _beyond_sdpa(softcap, score_mod, sinks, return_lse))
    problem = _read_problem(q, k, v, shape, mask, scale, bias, softcap, sinks, dropout)
    sharding = sharded.Sharding(q, k.shape[1]) if sharded.is_sharded(q) else None
    if score_mod is not None:
        dtype = widest_float(q.device) if backend == "reference" else sum_dtype(q.dtype)
        problem = _with_score_mod(problem, score_mod, dtype, sharding)
    if sharding is None:
        return _solve(problem, mask, backend, return_lse)
    problem, mask = sharding.local_problem(problem, mask)
    local = _solve(problem, mask, backend, return_lse, sharding.seed_offset())
    if return_lse:
        return sharding.whole(local[0]), sharding.whole(local[1])
    return sharding.whole(local)


def _solve(
    problem: Problem,
    mask: Mask | Tensor | None,
    backend: str,
    return_lse: bool,
    seed_offset: int = 0,
) -> Any:
    """Run a checked `problem`, whose mask the caller gave as `mask`."""
    q = problem.q
    if backend == "sdpa" and not dense.is_needed(problem):
        return attention_on_sdpa(problem, mask)
    if backend == "reference":
        check_cells("The reference back end's scores", (*q.shape[:3], problem.k.shape[2]))
        problem = problem._replace(mask=checks.dense_mask(mask, q))
    if problem.dropout:  # the seed is drawn last, so that a refused call leaves the generator alone
        seed = torch.randint(2**62, (), device=q.device)
        problem = problem._replace(seed=seed + seed_offset if seed_offset else seed)
    if backend == "reference":
        out, lse = reference.attention(problem)
        return (out.to(q.dtype), lse.to(sum_dtype(q.dtype))) if return_lse else out.to(q.dtype)
    result = attention_forward(problem, backend)
    out = result.out if result.out.dtype == q.dtype else result.out.to(q.dtype)
    return (out, _lse(result, problem.sinks)) if return_lse else out


def _beyond_sdpa(softcap: Any, score_mod: Any, sinks: Any, return_lse: bool) -> str | None:
    """Name an argument of the call that PyTorch's kernels lack, if there is one."""
    if softcap is not None:
        return "softcap"
    if score_mod is not None:
        return "score_mod"
    if sinks is not None:
        return "sinks"
    return "return_lse" if return_lse else None


def _read_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shape: Shape,
    mask: Mask | Tensor | None,
    scale: Any,
    bias: Any,
    softcap: Any,
    sinks: Any,
    dropout: Any = 0.0,
) -> Problem:
    """Check the options of a call whose `q`, `k`, `v` and `mask` have been read."""
    return Problem(
        q=q,
        k=k,
        v=v,
        mask=operand_of(mask),
        bias=checks.read_bias(bias, q, shape),
        sinks=checks.read_sinks(sinks, q),
        scale=checks.read_scale(scale, q),
        softcap=checks.read_softcap(softcap),
        dropout=checks.read_dropout(dropout),
        seed=None,
    )


def _with_score_mod(
    problem: Problem,
    function: ScoreFunction,
    dtype: torch.dtype,
    sharding: sharded.Sharding | None = None,
) -> Problem:
    """Return `problem` with `function`, traced for scores of `dtype`."""
    if is_jit_tracing():
        raise ValueError("torch.jit.trace cannot record a score_mod. Use torch.export.export.")
    if isinstance(function, PositionBias):
        function.check_fits((*problem.q.shape[:3], problem.k.shape[2]))
    bias = problem.bias
    # Under torch.vmap a tensor does not say whether it needs a gradient.
    if bias is not None and bias.shape[3] == 1 and (bias.requires_grad or is_traced()):
        function = _carrying_gradient(function, bias)
        bias = bias.detach()
    if sharding is not None:
        function = sharding.local_function(function)
    traced = trace(function, dtype, problem.q.device)
    return problem._replace(
        bias=bias,
        score_record=traced.record,
        score_tensors=[checks.read_captured(x) for x in traced.tensors],
        score_floats=traced.floats,
        score_ints=traced.ints,
    )


def _carrying_gradient(function: ScoreFunction, bias: Tensor) -> ScoreFunction:
    """Return `function` of the score plus a zero that takes the gradient of a bias with one key.

    The kernels have no gradient for such a bias: without a function it follows from the softmax's.
    """
    zeros = torch.where(bias.isfinite(), bias - bias.detach(), 0)

    def score_mod(score: Tensor, *cell: Tensor) -> Tensor:
        index = [0 if size == 1 else at for size, at in zip(zeros.shape, cell, strict=True)]
        return function(score + zeros[tuple(index)], *cell)

    return score_mod


def _lse(result: Result, sinks: Tensor | None) -> Tensor:
    """Return the log of each row's denominator. An empty row's has a gradient of 0, not NaN."""
    empty = result.row_sum == 0
    log_sum = torch.where(empty, -math.inf, torch.where(empty, 1, result.row_sum).log())
    lse = log_sum + result.row_max
    if sinks is None:
        return lse
    _, lse = reference.softmax(lse[..., None], ~empty[..., None], sinks)
    return lse


def attention_weights(
    q: Tensor,
    k: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    score_mod: ScoreFunction | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The `(batch, heads, q_len, kv_len)` weights that `attention` gives the values.

    >>> import keyspan as ks
    >>> attention_weights(torch.zeros(1, 1, 2, 4), torch.zeros(1, 1, 2, 4), ks.causal(2))[0, 0]
    tensor([[1.0000, 0.0000],
            [0.5000, 0.5000]])
    """
    q, k, _, shape = checks.read_qkv(q, k, k)
    check_cells("attention_weights", shape)
    mask = checks.dense_mask(checks.read_mask(mask, shape, like=q, advice=_USE_BIAS), q)
    problem = _read_problem(q, k, k, shape, mask, scale, bias, softcap, sinks)
    if score_mod is not None:
        problem = _with_score_mod(problem, score_mod, sum_dtype(q.dtype))
    with devices.without_autocast(q.device):
        scores, visible = reference.scores(problem, sum_dtype(q.dtype))
        if problem.sinks is None:
            return masked_softmax(scores, visible).to(q.dtype)
        weights, _ = reference.softmax(scores, visible, problem.sinks)
        return weights.to(q.dtype)


def merge_attention(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """The `(output, lse)` over all keys, from the results of `attention` over disjoint parts.

    Give `sinks` to one of the parts only.

    >>> one = torch.ones(1, 1, 1)
    >>> merge_attention([one[..., None], 4 * one[..., None]], [one.log(), (2 * one).log()])[0]
    tensor([[[[3.]]]])
    """
    for name, parts in (("outputs", outputs), ("lses", lses)):
        if not isinstance(parts, Sequence | Tensor):
            raise TypeError(f"{name} is a {type(parts).__name__}. Pass a list of tensors.")
    if len(outputs) != len(lses) or not len(outputs):
        raise ValueError(
            f"There are {len(outputs)} outputs and {len(lses)} lses. Pass one of each per part."
        )
    for out, lse in zip(outputs, lses, strict=True):
        checks.check_floats("Each of outputs", out)
        checks.check_floats("Each of lses", lse)
        if out.dtype != outputs[0].dtype:
            raise TypeError(f"outputs mix {outputs[0].dtype} and {out.dtype}. Cast them to one.")
        if out.ndim != 4 or out.shape != outputs[0].shape or lse.shape != out.shape[:-1]:
            raise ValueError(
                f"outputs holds {tuple(out.shape)} beside {tuple(lse.shape)} in lses. Pass a list "
                "of equal (batch, heads, q_len, dim) outputs, and one of (batch, heads, q_len)."
            )
    stacked = torch.stack(list(lses), -1).to(sum_dtype(outputs[0].dtype))
    shares, lse = reference.softmax(stacked, stacked != -math.inf)
    merged = stacked.new_zeros(())
    for part, out in enumerate(outputs):
        share = shares[..., part, None]
        seen = stacked[..., part, None] != -math.inf
        # A row that has only a sink is zeros, and takes nothing from a gradient that is NaN.
        share = torch.where(out.any(-1, keepdim=True), share, share.detach())
        merged = merged + torch.where(seen, share * torch.where(seen, out, 0), 0)
    return merged.to(outputs[0].dtype), lse

"""Attention on shards: check, fetch the visible keys, and run the kernels of one process."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan.backends.contract import sum_dtype
from keyspan.distributed.agreement import agreement
from keyspan.distributed.exchange import FetchKeys, Replicated, at_least_float32
from keyspan.distributed.layout import Layout, outside_graph, summarize
from keyspan.functional.attention import attention as local_attention
from keyspan.score.biases import PositionBias
from keyspan.score.tracing import ScoreFunction, trace


@outside_graph
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    score_mod: ScoreFunction | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return this rank's shard of `ks.attention(q, k, v, layout.mask)` on the whole sequence.

    Every rank of the layout's group makes this call, and runs its backward pass.

    Args:
        q: `(batch, heads, shard, dim)`, from `layout.shard`.
        k: `(batch, kv_heads, shard, dim)`, where `kv_heads` divides `heads`. The batch may be 1.
        v: `(batch, kv_heads, shard, v_dim)`.
        layout: The mask, and which rank owns which positions.
        scale: The factor on `q·k`, by default `dim ** -0.5`.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        score_mod: As in `ks.attention`, with the positions of the whole sequence. The tensors that
            it reads are the same on every rank, and each rank gets their whole gradient.
        sinks: `(heads,)` logits, the same on every rank. Each rank gets their whole gradient.
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"layout is a {type(layout).__name__}. Pass Layout(mask).")
    with agreement(layout.group, "attention") as facts:
        _check_shards(layout, q=q, k=k, v=v)
        dtype = _dry_run(q, k, v, scale=scale, softcap=softcap, sinks=sinks)
        facts.update({"the mask": layout._mask_summary, "the dtype after autocast": dtype})
        facts.update(q=summarize(q, 2), k=summarize(k, 2), v=summarize(v, 2))
        facts.update(
            scale=_comparable(scale), softcap=_comparable(softcap), sinks=_comparable(sinks)
        )
        if isinstance(score_mod, PositionBias):
            score_mod.check_fits((*q.shape[:2], *layout.mask.shape[2:]))
        facts.update(score_mod=_summarize_function(score_mod, q))
    transfers = layout._shared_transfers if len(k) == 1 else layout._transfers
    k = FetchKeys.apply(k.to(dtype), transfers)
    v = FetchKeys.apply(v.to(dtype), transfers)
    if isinstance(sinks, Tensor):
        sinks = Replicated.apply(at_least_float32(sinks), layout.group)
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks}
    if score_mod is None:
        return local_attention(q, k, v, layout._local_mask, **options)
    with agreement(layout.group, "score_mod"):  # an index may be out of range on one rank only
        traced = _trace_on_shard(score_mod, layout, q)
        return local_attention(q, k, v, layout._local_mask, score_mod=traced, **options)


def _summarize_function(score_mod: ScoreFunction | None, q: Tensor) -> str | None:
    """Describe all that the ranks' score functions must have in common."""
    if score_mod is None:
        return None
    traced = trace(score_mod, sum_dtype(q.dtype), q.device)
    tensors = [summarize(x) for x in traced.tensors]
    steps = zlib.crc32(traced.record.encode())
    return f"steps with checksum {steps:x} on {[*traced.floats, *traced.ints]} and {tensors}"


def _trace_on_shard(score_mod: ScoreFunction, layout: Layout, q: Tensor) -> Any:
    """Trace `score_mod` for this rank's rows and local keys, with gradients summed over ranks."""
    rows = layout._positions.to(q.device)
    keys = layout._transfers.local_positions.to(q.device)

    def on_shard(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return score_mod(score, batch, head, rows[row], keys[key])

    traced = trace(on_shard, sum_dtype(q.dtype), q.device)
    tensors = [
        Replicated.apply(at_least_float32(x), layout.group).to(x.dtype) if x.requires_grad else x
        for x in traced.tensors
    ]
    return traced._replace(tensors=tensors)


def _check_shards(layout: Layout, **shards: Tensor) -> None:
    for name, x in shards.items():
        if isinstance(x, Tensor) and x.ndim != 4:
            raise ValueError(f"{name} has {x.ndim} axes. Pass (batch, heads, shard, dim).")
        layout._check_shard(name, x, 2)
    shape, mask = tuple(shards["q"].shape), layout.mask.shape
    if mask[0] not in (1, shape[0]) or mask[1] not in (1, shape[1]):
        raise ValueError(
            f"q is {shape} but the layout's mask is {mask}. "
            "Build the mask with q's batch and heads, or with 1 for either."
        )


def _dry_run(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> torch.dtype:
    """Run attention on no positions, so that it raises before any key is sent. Return its dtype."""
    with torch.no_grad():
        try:
            return local_attention(q[:, :, :0], k[:, :, :0], v[:, :, :0], **options).dtype
        except ValueError as error:
            error.add_note(f"Lengths show as 0 here. Each shard has {q.shape[2]} positions.")
            raise


def _comparable(option: Any) -> object:
    """Convert a number, a list or a tensor to plain Python, whose `repr` ranks can compare."""
    if isinstance(option, Tensor):
        return f"{option.tolist()} as {summarize(option)}" if option.ndim else float(option)
    return None if option is None else np.asarray(option, float).tolist()

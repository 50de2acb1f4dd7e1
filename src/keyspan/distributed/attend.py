"""Attention on shards: check, fetch the visible keys, and run the kernels of one process."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan.distributed.agreement import agreement
from keyspan.distributed.exchange import FetchKeys, Replicated, at_least_float32
from keyspan.distributed.layout import Layout, outside_graph, summarize
from keyspan.functional.attention import attention as local_attention


@outside_graph
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return this rank's shard of `ks.attention(q, k, v, layout.mask)` on the whole sequence.

    Every rank of the layout's group makes this call, and runs its backward pass.

    Args:
        q: `(batch, heads, shard, dim)`, from `layout.shard`.
        k: `(batch, kv_heads, shard, dim)`, where `kv_heads` divides `heads`.
        v: `(batch, kv_heads, shard, v_dim)`.
        layout: The mask, and which rank owns which positions.
        scale: The factor on `q·k`, by default `dim ** -0.5`.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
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
    k = FetchKeys.apply(k.to(dtype), layout._transfers)
    v = FetchKeys.apply(v.to(dtype), layout._transfers)
    if isinstance(sinks, Tensor):
        sinks = Replicated.apply(at_least_float32(sinks), layout.group)
    return local_attention(q, k, v, layout._local_mask, scale=scale, softcap=softcap, sinks=sinks)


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

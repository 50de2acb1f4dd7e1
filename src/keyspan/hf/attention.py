"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import keyspan as ks
from keyspan import Mask
from keyspan.hf.carrier import LayerMask

_TINY = 2**20  # multiply-adds for the scores


def attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    output_attentions: bool | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output as `(batch, q_len, heads, dim)`, and the weights if they are wanted."""
    if sinks is not None:
        raise ValueError(
            f"sinks is {tuple(sinks.shape)}: {type(module).__name__} has a sink for each token, "
            "and keyspan takes one for each head"
        )
    mask: Mask | Tensor | None
    bias = position_bias
    if isinstance(attention_mask, LayerMask):
        mask, output_attentions = attention_mask.mask, attention_mask.weights or output_attentions
    else:
        mask = _implied(module, is_causal, query, key) if attention_mask is None else attention_mask
        if isinstance(mask, Tensor) and mask.is_floating_point():
            mask, bias = _split(mask, bias)
        if output_attentions is None:
            output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries are shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    if bias is not None:
        bias = _like_scores(bias[(None,) * (4 - bias.ndim)], query)
    if s_aux is not None:
        s_aux = _like_scores(s_aux, query)
    dropout = dropout if dropout and module.training else 0.0
    if mask is None and softcap is None and s_aux is None and _is_tiny_step(query, key, bias):
        out = scaled_dot_product_attention(
            query, key, value, bias, dropout, scale=scaling, enable_gqa=True
        )
    else:
        out = ks.attention(
            query, key, value, mask,
            scale=scaling, bias=bias, softcap=softcap, sinks=s_aux, dropout=dropout,
        )  # fmt: skip
    weights = None
    if output_attentions:
        weights = ks.attention_weights(
            query, key, mask, scale=scaling, bias=bias, softcap=softcap, sinks=s_aux
        )
    return out.transpose(1, 2).contiguous(), weights


def _is_tiny_step(query: Tensor, key: Tensor, bias: Tensor | None) -> bool:
    """With one query and few keys, a call's fixed cost is all of it, and PyTorch's is in C++."""
    small = query.shape[2] == 1 and query.numel() * key.shape[2] < _TINY
    return small and query.is_cpu and (bias is None or bias.dtype == query.dtype)


def _implied(module: nn.Module, is_causal: bool | None, query: Tensor, key: Tensor) -> Mask | None:
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    return ks.causal(query.shape[2], key.shape[2]) if causal and query.shape[2] > 1 else None


def _split(additive: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """An additive mask as a mask and a bias. transformers hides with the lowest finite number."""
    additive = additive[(None,) * (4 - additive.ndim)]
    hidden = additive <= torch.finfo(additive.dtype).min / 2
    return ~hidden, additive if bias is None else additive + bias


def _like_scores(x: Tensor, query: Tensor) -> Tensor:
    if x.dtype == query.dtype:
        return x
    return x.to(torch.promote_types(query.dtype, torch.float32))

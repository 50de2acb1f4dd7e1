"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor, nn

import keyspan as ks
from keyspan import Mask
from keyspan.hf.carrier import LayerMask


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
    mask, bias = attention_mask, position_bias
    if isinstance(mask, LayerMask):
        mask, output_attentions = mask.mask, mask.weights or output_attentions
    else:
        if output_attentions is None:
            output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
        if mask is None:
            mask = _implied(module, is_causal, query, key)
        elif isinstance(mask, Tensor) and mask.is_floating_point():
            mask, bias = _split(mask, bias)
    if len(query) != len(key):  # learned queries are shared by the batch
        query = query.expand(len(key), -1, -1, -1)
    if bias is not None:
        bias = _like_scores(bias[(None,) * (4 - bias.ndim)], query)
    if s_aux is not None:
        s_aux = _like_scores(s_aux, query)
    out = ks.attention(
        query, key, value, mask, scale=scaling, bias=bias, softcap=softcap, sinks=s_aux,
        dropout=dropout if dropout and module.training else 0.0,
    )  # fmt: skip
    weights = None
    if output_attentions:
        weights = ks.attention_weights(
            query, key, mask, scale=scaling, bias=bias, softcap=softcap, sinks=s_aux
        )
    return out.transpose(1, 2).contiguous(), weights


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

"""The attention function that transformers calls in each layer."""

import functools
import inspect
import math
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import keyspan as ks
from keyspan import Mask
from keyspan.functional.choice import current_backend
from keyspan.hf.masks import LayerMask
from keyspan.hf.state import CannotPackError
from keyspan.mask.packing import Packing
from keyspan.torch_internals import assume_constant_result, is_forward_ad_active, is_traced

_TINY = 2**20  # multiply-adds for the scores

# Keywords that layers pass for the sake of other kernels, and that change no score.
_HINTS = frozenset({"position_ids", "deterministic", "use_cache", "output_hidden_states"})
# Keywords that repeat what the mask says, if there is a mask.
_MASK_HINTS = _HINTS | {"sliding_window", "seq_idx", "cache_position"}
_MASK_HINTS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
# A layer that selects keys may pass their indices beside a dense mask that it has built from them.
_DENSE_MASK_HINTS = _MASK_HINTS | {"indices"}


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
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Return the output as `(batch, q_len, heads, dim)`, and the weights if they are wanted."""
    if sinks is not None:
        raise ValueError(
            f"sinks is {tuple(sinks.shape)}: {type(module).__name__} has a sink for each token, "
            "and keyspan takes one for each head"
        )
    hints = _DENSE_MASK_HINTS if isinstance(attention_mask, Tensor) else _MASK_HINTS
    hints = _HINTS if attention_mask is None else hints
    for name, given in others.items():
        if given is not None and name not in hints and _is_meant_for(type(module), name):
            raise ValueError(
                f"{type(module).__name__} passes {name} to its attention, and keyspan does not "
                'know what it means. Use attn_implementation="sdpa" or "eager" for this model.'
            )

    mask: Mask | Tensor | None
    bias = position_bias
    if isinstance(attention_mask, LayerMask):
        mask = attention_mask.mask
        output_attentions = attention_mask.wants_weights or output_attentions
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
    options: dict[str, Any] = {"scale": scaling, "bias": bias, "softcap": softcap, "sinks": s_aux}

    weights = None
    if output_attentions:
        if isinstance(attention_mask, LayerMask) and attention_mask.in_batch is not None:
            return _attend_in_batch(*attention_mask.in_batch, query, key, value, dropout, options)
        out, weights = _attend_densely(query, key, value, mask, dropout, options)
    elif mask is None and softcap is None and s_aux is None and _is_tiny(query, key, value, bias):
        out = scaled_dot_product_attention(
            query, key, value, bias, dropout, scale=scaling, enable_gqa=True
        )
    else:
        out = ks.attention(query, key, value, mask, dropout=dropout, **options)
    return out.transpose(1, 2).contiguous(), weights


def _attend_in_batch(
    packing: Packing,
    mask: Mask,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Attend from a packed row in the batch's layout, which is the one that its weights need."""
    if options["bias"] is not None:
        raise CannotPackError
    query, key, value = (
        packing.scatter(x.transpose(1, 2)).transpose(1, 2) for x in (query, key, value)
    )
    mask &= ks.padding(packing.slot_tokens >= 0, rows=True)
    out, weights = _attend_densely(query, key, value, mask, dropout, options)
    return packing.gather(out.transpose(1, 2)), weights


def _attend_densely(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | Tensor | None,
    dropout: float,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Return `weights @ value` and the weights, which are then on the gradient's path.

    A value that is not finite spoils only the rows that give it weight.
    """
    weights = nn.functional.dropout(ks.attention_weights(query, key, mask, **options), dropout)
    value = value.repeat_interleave(weights.shape[1] // value.shape[1], 1)
    finite = value.isfinite()
    out = weights @ value.where(finite, 0).to(weights.dtype)
    spoiled = (weights != 0).to(weights.dtype) @ (~finite).to(weights.dtype)
    return out.masked_fill(spoiled > 0, math.nan), weights


@assume_constant_result
def _is_meant_for(layer_class: type, keyword: str) -> bool:
    """Return whether the layer or its eager attention names `keyword`.

    Any other keyword is one of the model's own arguments, which transformers hands to every layer.
    """
    return keyword in _keywords_named(layer_class)


@functools.cache
def _keywords_named(layer_class: Any) -> frozenset[str]:
    forward = inspect.unwrap(layer_class.forward)
    names = set(_strings(forward.__code__.co_consts))
    for global_name in forward.__code__.co_names:
        function = inspect.unwrap(forward.__globals__.get(global_name, int))
        code = getattr(function, "__code__", None)
        if isinstance(code, CodeType) and {"attention_mask", "dropout"} <= set(code.co_varnames):
            names.update(inspect.signature(function).parameters, _strings(code.co_consts))
    return frozenset(names)


def _strings(constants: tuple[Any, ...]) -> Iterator[str]:
    """Yield the strings among a function's constants, which include the keywords of its calls."""
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple):
            yield from _strings(constant)


def _is_tiny(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> bool:
    """Return whether this is inference so small that PyTorch's lower fixed cost decides."""
    if not query.is_cpu or is_traced() or is_forward_ad_active() or current_backend() is not None:
        return False
    if any(x is not None and x.requires_grad for x in (query, key, value, bias)):
        return False
    return query.numel() * key.shape[2] < _TINY and (bias is None or bias.dtype == query.dtype)


def _implied(module: nn.Module, is_causal: bool | None, query: Tensor, key: Tensor) -> Mask | None:
    """Return the mask of a layer that was given none."""
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    return ks.causal(query.shape[2], key.shape[2]) if causal and query.shape[2] > 1 else None


def _split(additive: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Split an additive mask into a mask and a bias. transformers hides with the lowest number."""
    additive = additive[(None,) * (4 - additive.ndim)]
    hidden = additive <= torch.finfo(additive.dtype).min / 2
    return ~hidden, additive if bias is None else additive + bias


def _like_scores(x: Tensor, query: Tensor) -> Tensor:
    if x.dtype == query.dtype:
        return x
    return x.to(torch.promote_types(query.dtype, torch.float32))

"""`EncoderLayer` and `DecoderLayer`."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from keyspan.mask.arguments import Ints, integer
from keyspan.nn.attention import AnyMask, MultiheadAttention, PositionEncoding
from keyspan.nn.cache import KVCache
from keyspan.nn.conversion import Copies, check_kind, check_layout, copy_part, in_mode_of
from keyspan.nn.driver import LOST_ROUTE, Traits, drive, eager_with
from keyspan.nn.dropout import Dropout
from keyspan.nn.linear import call_linear
from keyspan.nn.route import Route
from keyspan.score.tracing import ScoreFunction

TokenWise: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, TokenWise] = {
    "relu": nn.functional.relu,
    "gelu": nn.functional.gelu,
    "silu": nn.functional.silu,
}


class Layer(nn.Module):
    """Self-attention, perhaps cross-attention, and a feed-forward block, under torch's names."""

    def __init__(
        self,
        dim: int,
        heads: int,
        hidden: int,
        *,
        causal: bool,
        cross_attention: bool,
        kv_heads: int | None,
        dropout: float,
        activation: str | TokenWise,
        norm_first: bool,
        eps: float,
        bias: bool,
        rotary: PositionEncoding | None,
    ) -> None:
        super().__init__()
        if not eps >= 0:
            raise ValueError(f"eps is {eps}. Pass a small positive number, such as 1e-5.")
        self.causal, self.cross_attention, self.norm_first = causal, cross_attention, norm_first
        shared: dict[str, Any] = {"kv_heads": kv_heads, "dropout": dropout, "bias": bias}
        self.self_attn = MultiheadAttention(dim, heads, rotary=rotary, **shared)
        if cross_attention:
            self.multihead_attn = MultiheadAttention(dim, heads, **shared)
        dim, rate = self.self_attn.dim, self.self_attn.dropout  # as checked there
        hidden = integer("hidden", hidden, 1)
        self.linear1 = nn.Linear(dim, hidden, bias)
        self.dropout = Dropout(rate)
        self.linear2 = nn.Linear(hidden, dim, bias)
        self.norm1, self.dropout1 = nn.LayerNorm(dim, eps, bias=bias), Dropout(rate)
        self.norm2, self.dropout2 = nn.LayerNorm(dim, eps, bias=bias), Dropout(rate)
        if cross_attention:
            self.norm3, self.dropout3 = nn.LayerNorm(dim, eps, bias=bias), Dropout(rate)
        self.activation = _read_activation(activation)

    @classmethod
    def _from_torch(cls, module: Any, copies: Copies, **options: Any) -> Self:
        with torch.device("meta"):  # every part is replaced
            new = cls(1, 1, 1, norm_first=module.norm_first, **options)
        for name, part in list(new.named_children()):
            attends = isinstance(part, MultiheadAttention)
            convert = MultiheadAttention._from_torch if attends else copy_part
            setattr(new, name, convert(getattr(module, name), copies))
        new.activation = copy_part(module.activation, copies)
        return in_mode_of(module, new)

    def _traits(self) -> Traits:
        own = self.self_attn
        memory_dim = self.multihead_attn.memory_dim if self.cross_attention else None
        return Traits(own.dim, own.heads, memory_dim, own.rotary is not None, self.causal)

    def _body(self, x: Tensor, memory: Tensor | None, route: Route, memory_route: Any) -> Tensor:
        cached = route.store is not None
        x = self._residual(x, self.norm1, self.dropout1, self.self_attn, mask=route)
        if not self.cross_attention:
            return self._residual(x, self.norm2, self.dropout2, self._feed_forward, cached)
        if memory is not None:
            attend = self.multihead_attn
            x = self._residual(x, self.norm2, self.dropout2, attend, memory, mask=memory_route)
        return self._residual(x, self.norm3, self.dropout3, self._feed_forward, cached)

    def _residual(
        self, x: Tensor, norm: TokenWise, dropout: TokenWise, block: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self.norm_first:
            return x + dropout(block(norm(x), *args, **kwargs))
        return norm(x + dropout(block(x, *args, **kwargs)))

    def _feed_forward(self, x: Tensor, cached: bool) -> Tensor:
        hidden = self.activation(call_linear(self.linear1, x, cached))
        return call_linear(self.linear2, self.dropout(hidden), cached)


class EncoderLayer(Layer):
    """Self-attention and a feed-forward block, on real tokens only.

    Args:
        dim, heads, kv_heads, rotary: As in `MultiheadAttention`.
        hidden: The features inside the feed-forward block.
        dropout: The share to drop of attention weights, hidden features and each block's output.
        activation: `"relu"`, `"gelu"`, `"silu"`, or any function or module that acts on a token.
        norm_first: Normalise each block's input, in place of the sum after it.
        eps: That of the layer norms.
        bias: Whether the projections and the norms have one.

    >>> import keyspan as ks
    >>> out = EncoderLayer(8, 2, 16)(torch.randn(1, 3, 8), mask=ks.valid_lengths([2], 3, rows=True))
    >>> out.any(2)
    tensor([[ True,  True, False]])
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        hidden: int,
        *,
        kv_heads: int | None = None,
        dropout: float = 0.0,
        activation: str | TokenWise = "relu",
        norm_first: bool = False,
        eps: float = 1e-5,
        bias: bool = True,
        rotary: PositionEncoding | None = None,
    ) -> None:
        super().__init__(
            dim,
            heads,
            hidden,
            causal=False,
            cross_attention=False,
            kv_heads=kv_heads,
            dropout=dropout,
            activation=activation,
            norm_first=norm_first,
            eps=eps,
            bias=bias,
            rotary=rotary,
        )

    @classmethod
    def from_torch(cls, module: nn.TransformerEncoderLayer, *, batch_first: bool = False) -> Self:
        """Return a copy of torch's layer. `batch_first` is as in `MultiheadAttention`."""
        check_layout(module, batch_first)
        return cls._convert(module, {})

    @classmethod
    def _convert(cls, module: nn.Module, copies: Copies) -> Self:
        check_kind(module, nn.TransformerEncoderLayer)
        return cls._from_torch(module, copies)

    def forward(
        self,
        x: Tensor,
        *,
        mask: AnyMask = None,
        positions: Ints | None = None,
        score_mod: ScoreFunction | None = None,
    ) -> Tensor:
        """From `(batch, length, dim)` to the same, with zeros at padding."""
        if not isinstance(mask, Route):
            return drive(
                self,
                self._body,
                self._traits(),
                x,
                mask=mask,
                positions=positions,
                score_mod=score_mod,
            )
        if positions is not None:
            raise ValueError(LOST_ROUTE)
        return self._body(x, None, mask.scored_by(score_mod), None)


class DecoderLayer(Layer):
    """Causal self-attention, cross-attention and a feed-forward block, on real tokens only.

    Args:
        causal: Add the causal mask to the one that is given.
        cross_attention: Have the weights to read a memory. A decoder-only model needs none.

    The other arguments are those of `EncoderLayer`.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        hidden: int,
        *,
        causal: bool = True,
        cross_attention: bool = True,
        kv_heads: int | None = None,
        dropout: float = 0.0,
        activation: str | TokenWise = "relu",
        norm_first: bool = False,
        eps: float = 1e-5,
        bias: bool = True,
        rotary: PositionEncoding | None = None,
    ) -> None:
        super().__init__(
            dim,
            heads,
            hidden,
            causal=causal,
            cross_attention=cross_attention,
            kv_heads=kv_heads,
            dropout=dropout,
            activation=activation,
            norm_first=norm_first,
            eps=eps,
            bias=bias,
            rotary=rotary,
        )

    @classmethod
    def from_torch(
        cls,
        module: nn.TransformerDecoderLayer | nn.TransformerEncoderLayer,
        *,
        causal: bool = True,
        batch_first: bool = False,
    ) -> Self:
        """Return a copy of torch's decoder layer, or of its encoder layer as a GPT block."""
        check_layout(module, batch_first)
        return cls._convert(module, {}, causal)

    @classmethod
    def _convert(cls, module: nn.Module, copies: Copies, causal: bool) -> Self:
        check_kind(module, nn.TransformerDecoderLayer, nn.TransformerEncoderLayer)
        crosses = isinstance(module, nn.TransformerDecoderLayer)
        return cls._from_torch(module, copies, causal=causal, cross_attention=crosses)

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        *,
        mask: AnyMask = None,
        memory_mask: AnyMask = None,
        cache: KVCache | None = None,
        positions: Ints | None = None,
        score_mod: ScoreFunction | None = None,
    ) -> Tensor:
        """From `(batch, length, dim)` to the same, with zeros at padding."""
        if not isinstance(mask, Route):
            return eager_with(cache, drive)(
                self,
                self._body,
                self._traits(),
                x,
                memory=memory,
                mask=mask,
                memory_mask=memory_mask,
                cache=cache,
                positions=positions,
                score_mod=score_mod,
            )
        plain_memory = memory is not None and not isinstance(memory_mask, Route)
        if cache is not None or positions is not None or (plain_memory and mask.is_needed):
            raise ValueError(LOST_ROUTE)
        return eager_with(mask.store, self._body)(x, memory, mask.scored_by(score_mod), memory_mask)


def _read_activation(activation: Any) -> TokenWise:
    advice = f"Pass one of {list(_ACTIVATIONS)}, a function, or a module such as nn.GELU()."
    if isinstance(activation, str):
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}. {advice}")
        return _ACTIVATIONS[activation]
    if isinstance(activation, type) or not callable(activation):
        raise TypeError(f"activation is {activation!r}. {advice}")
    return activation

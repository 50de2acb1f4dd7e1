"""`Encoder` and `Decoder`."""

from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor, nn

from keyspan.mask.arguments import Ints
from keyspan.mask.core import Mask
from keyspan.nn.cache import KVCache
from keyspan.nn.conversion import Copies, check_kind, check_layout, copy_part, in_mode_of
from keyspan.nn.driver import Traits, drive, eager_with
from keyspan.nn.layers import DecoderLayer, EncoderLayer, Layer
from keyspan.nn.route import Route
from keyspan.score.tracing import ScoreFunction


class Stack(nn.Module):
    """Layers and a final norm, which get the real tokens after one gather."""

    _kind: type[Layer]

    def __init__(self, layers: Iterable[nn.Module], norm: nn.Module | None = None) -> None:
        super().__init__()
        if not isinstance(layers, Iterable):
            raise TypeError(
                f"layers is a {type(layers).__name__}. "
                f"Pass a list: [{self._kind.__name__}(...) for _ in range(depth)]."
            )
        if norm is not None and not isinstance(norm, nn.Module):
            raise TypeError(f"norm is {norm!r}. Pass a module such as nn.LayerNorm(dim), or None.")
        self.layers, self.norm = nn.ModuleList(layers), norm
        self._traits()

    @classmethod
    def _from_torch(cls, module: Any, batch_first: bool, **options: bool) -> Self:
        check_layout(module, batch_first)
        copies: Copies = {}
        kind: Any = cls._kind
        layers = [kind._convert(layer, copies, **options) for layer in module.layers]
        new = cls(layers, copy_part(module.norm, copies))
        in_mode_of(module.layers, new.layers)
        return in_mode_of(module, new)

    def _traits(self) -> Traits:
        """Read the layers' traits on every call: they may be wrapped or swapped at any time."""
        each = [self._unwrap(layer)._traits() for layer in self.layers]
        if not each:
            raise ValueError("layers is empty. Pass at least one.")
        first = each[0]
        memory_dim, rotary = None, False
        for traits in each:
            if traits.dim != first.dim or traits.causal != first.causal:
                raise ValueError(
                    f"layers differ in (dim, causal): {[(t.dim, t.causal) for t in each]}. "
                    "Put each kind in a stack of its own."
                )
            memory_dim = memory_dim or traits.memory_dim
            rotary = rotary or traits.rotary
        return Traits(first.dim, first.heads, memory_dim, rotary, first.causal, is_stack=True)

    def _unwrap(self, layer: nn.Module) -> Layer:
        if isinstance(layer, self._kind):
            return layer
        inside = [module for module in layer.modules() if isinstance(module, Layer)]
        if len({module.causal for module in inside}) > 1:
            raise ValueError(
                f"layers holds a {type(layer).__name__} with both causal and other layers in it. "
                "Put each kind in a stack of its own."
            )
        for module in inside:
            if isinstance(module, self._kind):
                return module
        name = f"ks.nn.{self._kind.__name__}"
        raise TypeError(
            f"layers holds a {type(layer).__name__}. Pass {name}s, or wrappers around them. "
            f"{name}.from_torch converts a layer of torch.nn."
        )

    def _finish(self, x: Tensor) -> Tensor:
        return x if self.norm is None else self.norm(x)


class Encoder(Stack):
    """A stack of `EncoderLayer`s, with the same `forward`, and an optional `norm` after them."""

    _kind = EncoderLayer

    @classmethod
    def from_torch(cls, module: nn.TransformerEncoder, *, batch_first: bool = False) -> Self:
        """Return a copy of torch's encoder. `batch_first` is as in `MultiheadAttention`."""
        check_kind(module, nn.TransformerEncoder)
        return cls._from_torch(module, batch_first)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Mask | Tensor | None = None,
        positions: Ints | None = None,
        score_mod: ScoreFunction | None = None,
    ) -> Tensor:
        """From `(batch, length, dim)` to the same, with zeros at padding."""
        return drive(
            self, self._body, self._traits(), x, mask=mask, positions=positions, score_mod=score_mod
        )

    def _body(self, x: Tensor, _: Tensor | None, route: Route, __: Route | None) -> Tensor:
        for layer in self.layers:
            x = layer(x, mask=route)
        return self._finish(x)


class Decoder(Stack):
    """A stack of `DecoderLayer`s, with the same `forward`, and an optional `norm` after them."""

    _kind = DecoderLayer

    @classmethod
    def from_torch(
        cls,
        module: nn.TransformerDecoder | nn.TransformerEncoder,
        *,
        causal: bool = True,
        batch_first: bool = False,
    ) -> Self:
        """Return a copy of torch's decoder, or of its encoder as a decoder-only model."""
        check_kind(module, nn.TransformerDecoder, nn.TransformerEncoder)
        return cls._from_torch(module, batch_first, causal=causal)

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Mask | Tensor | None = None,
        memory_mask: Mask | Tensor | None = None,
        cache: KVCache | None = None,
        positions: Ints | None = None,
        score_mod: ScoreFunction | None = None,
    ) -> Tensor:
        """From `(batch, length, dim)` to the same, with zeros at padding."""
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

    def _body(
        self, x: Tensor, memory: Tensor | None, route: Route, memory_route: Route | None
    ) -> Tensor:
        for depth, layer in enumerate(self.layers):
            memory_mask = None if memory_route is None else memory_route.at(depth)
            x = layer(x, memory, mask=route.at(depth), memory_mask=memory_mask)
        return self._finish(x)

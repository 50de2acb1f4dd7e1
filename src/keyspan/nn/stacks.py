"""`Encoder` and `Decoder`."""

from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor, nn

from keyspan.mask.arguments import Ints
from keyspan.mask.core import Mask
from keyspan.nn.cache import KVCache
from keyspan.nn.conversion import Copies, check_kind, copy_part, in_mode_of
from keyspan.nn.driver import drive, eager_with
from keyspan.nn.inputs import Needs
from keyspan.nn.layers import DecoderLayer, EncoderLayer, Layer
from keyspan.nn.route import Route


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
        self._needs()

    @classmethod
    def _from_torch(cls, module: Any, **options: bool) -> Self:
        copies: Copies = {}
        kind: Any = cls._kind
        layers = [kind._convert(layer, copies, **options) for layer in module.layers]
        new = cls(layers, copy_part(module.norm, copies))
        in_mode_of(module.layers, new.layers)
        return in_mode_of(module, new)

    def _needs(self) -> Needs:
        """Read on every call, as layers may be wrapped or swapped at any time."""
        each = [self._unwrap(layer)._needs() for layer in self.layers]
        if not each:
            raise ValueError("layers is empty. Pass at least one.")
        first = each[0]
        if any((needs.dim, needs.causal) != (first.dim, first.causal) for needs in each):
            raise ValueError(
                f"layers differ in (dim, causal): {[(n.dim, n.causal) for n in each]}. "
                "Put each kind in a stack of its own."
            )
        memory_dims = [needs.memory_dim for needs in each if needs.memory_dim is not None]
        memory_dim, rotary = memory_dims[0] if memory_dims else None, any(n.rotary for n in each)
        return Needs(first.dim, first.heads, memory_dim, rotary, first.causal)

    def _unwrap(self, layer: nn.Module) -> Layer:
        for module in layer.modules():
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
    def from_torch(cls, module: nn.TransformerEncoder) -> Self:
        """A copy of a `torch.nn.TransformerEncoder`. It is batch first."""
        check_kind(module, nn.TransformerEncoder)
        return cls._from_torch(module)

    def forward(
        self, x: Tensor, *, mask: Mask | Tensor | None = None, positions: Ints | None = None
    ) -> Tensor:
        """From `(batch, length, dim)` to the same, with zeros at padding."""
        return drive(self, self._body, self._needs(), x, None, mask, None, positions, None)

    def _body(self, x: Tensor, _: Tensor | None, route: Route, __: Route | None) -> Tensor:
        for layer in self.layers:
            x = layer(x, mask=route)
        return self._finish(x)


class Decoder(Stack):
    """A stack of `DecoderLayer`s, with the same `forward`, and an optional `norm` after them."""

    _kind = DecoderLayer

    @classmethod
    def from_torch(
        cls, module: nn.TransformerDecoder | nn.TransformerEncoder, *, causal: bool = True
    ) -> Self:
        """A copy of torch's decoder, or of its encoder as a decoder-only model."""
        check_kind(module, nn.TransformerDecoder, nn.TransformerEncoder)
        return cls._from_torch(module, causal=causal)

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Mask | Tensor | None = None,
        memory_mask: Mask | Tensor | None = None,
        cache: KVCache | None = None,
        positions: Ints | None = None,
    ) -> Tensor:
        """From `(batch, length, dim)` to the same, with zeros at padding."""
        inputs = x, memory, mask, memory_mask, positions, cache
        return eager_with(cache, drive)(self, self._body, self._needs(), *inputs)

    def _body(self, x: Tensor, memory: Tensor | None, route: Route, cross: Route | None) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = layer(x, memory, mask=route.at(depth), memory_mask=cross and cross.at(depth))
        return self._finish(x)

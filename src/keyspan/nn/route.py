"""How a call's real tokens are gathered, and how they reach their keys in each layer."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from keyspan import torch_internals
from keyspan.functional.attention import attention, attention_weights
from keyspan.mask import builders
from keyspan.mask.arguments import CPU
from keyspan.mask.core import Mask, operand_of, spans_of
from keyspan.mask.encoding import encode, untraced
from keyspan.mask.packing import end_to_end, gather_tokens, scatter_tokens
from keyspan.score.tracing import ScoreFunction


class Tokens:
    """The slots of a `(batch, length, ...)` tensor at which `flags`, on the host, is set.

    `flags` and `index` are `None` if that is all of them. Gathering and scattering then do nothing.
    Under `vmap` and in ONNX, where no shape may depend on values, only `index` is `None`: both then
    leave the tokens in their slots, and set the others to zero.
    """

    def __init__(self, like: Tensor, flags: Tensor | None = None) -> None:
        self.batch, self.length, _ = like.shape
        self.flags = self.index = None
        if flags is None:
            return
        in_place = torch_internals.is_under("Vmap") or torch_internals.is_exporting_onnx()
        # A compiled graph has to serve any flags, so it always gathers.
        if in_place or torch_internals.is_compiling() or not flags.all():
            self.flags = flags.expand(self.batch, self.length)
            self.index = None if in_place else _flagged_slots(self.flags).to(like.device)

    def gather(self, x: Tensor) -> Tensor:
        """From `(batch, length, ...)` to `(1, tokens, ...)`."""
        return self._zero_others(x) if self.index is None else gather_tokens(x, self.index)

    def scatter(self, y: Tensor) -> Tensor:
        """Undo `gather`, with zeros in the other slots."""
        if self.index is None:
            return self._zero_others(y)
        return scatter_tokens(y, self.index, self.batch, self.length)

    def _zero_others(self, x: Tensor) -> Tensor:
        if self.flags is None:
            return x
        flags = self.flags.to(x.device)
        return torch.where(flags[(..., *[None] * (x.ndim - 2))], x, 0)

    def all_flags(self) -> Tensor:
        """Return `flags`, as a tensor even where all are set."""
        if self.flags is None:
            return torch.ones(self.batch, self.length, dtype=torch.bool, device=CPU)
        return self.flags


@untraced(lambda flags: flags.new_empty(torch_internals.dynamic_size(0), dtype=torch.int64))
def _flagged_slots(flags: Tensor) -> Tensor:
    """Return the flagged slots. It is an operator, since `nonzero` would break a graph."""
    return flags.flatten().nonzero().flatten()


class Store(Protocol):
    """Where a cached call keeps its keys and values. `cache.Writer` implements it."""

    def write(
        self, module: nn.Module, route: "Route", q: Tensor, k: Tensor | None, v: Tensor | None
    ) -> tuple[Tensor, Tensor]: ...


class Route(Mask):
    """The mask that the outermost module hands to its parts, beside the gathered tokens.

    As a `Mask` it is in the caller's layout, `(batch, heads, q_len, kv_len)`. It also carries all
    else that attention needs, because wrappers and checkpoints pass on a layer's arguments and
    nothing more. `route & other` carries the same, so a wrapper can narrow one layer's mask.

    Attributes:
        mask: The visible cells, or `None` for all.
        queries, keys: The `Tokens` that the gathered queries and the new keys come from. `keys` is
            `None` where the cache holds them all.
        store: With a cache, where the new keys go and the earlier ones are.
        positions: The gathered positions for a rotary encoding.
        score_mod: The score function, whose indices are those of the caller's layout.
        depth: With a cache, the layer's place in its stack.
        packed_mask: `mask` for the gathered tokens, if attention can run on them as they are.
    """

    def __init__(
        self,
        mask: Mask | None,
        queries: Tokens,
        keys: Any,
        kv_len: int,
        store: Store | None = None,
        positions: Tensor | None = None,
        score_mod: ScoreFunction | None = None,
        depth: int = 0,
    ) -> None:
        self._shape = (1, 1, queries.length, kv_len) if mask is None else mask.shape
        self._device = CPU
        self.mask, self.queries, self.keys = mask, queries, keys
        self.store, self.positions, self.depth = store, positions, depth
        self.score_mod, self.packed_mask = score_mod, None
        can_pack = store is None and score_mod is None and self.is_needed
        if can_pack and mask is not None and _has_one_span_a_row(mask):
            rows = end_to_end(spans_of(mask), _array(queries), _array(keys))
            self.packed_mask = Mask(encode(rows), rows.shape)

    @property
    def _encoded(self) -> Tensor:  # type: ignore[override]
        """The spans that `Mask` reads. Those of a full mask are built only if someone asks."""
        return operand_of(builders.full(*self._shape[2:]) if self.mask is None else self.mask)

    @property
    def is_needed(self) -> bool:
        """Whether tokens are cached or left out, or scores changed: a plain mask would not do."""
        if self.store is not None or self.score_mod is not None:
            return True
        return self.queries.index is not None or self.keys.index is not None

    def __and__(self, other: Mask) -> "Route":
        narrowed = Mask.__and__(self, other).to(CPU)
        if narrowed.shape[0] not in (1, self.queries.batch):
            raise ValueError(
                f"A mask of shape {other.shape} cannot narrow that of a call with "
                f"{self.queries.batch} sequences. Give it that batch, or a batch of 1."
            )
        return self._with(narrowed, self.depth)

    def __rand__(self, other: Mask) -> "Route":
        return self & other

    def to(self, *args: Any, **kwargs: Any) -> "Route":
        """Do nothing: a wrapper that moves a layer's arguments must not lose the route."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Save the plain mask, since the rest has no meaning outside this call."""
        return Mask, (self._encoded, self.shape)

    def at(self, depth: int) -> "Route":
        """Return the route for a stack's layer. Each depth has its own keys in a cache."""
        return self if self.store is None or depth == self.depth else self._with(self.mask, depth)

    def scored_by(self, score_mod: ScoreFunction | None) -> "Route":
        """Return the route for a part to which a wrapper gives a score function of its own."""
        if score_mod is None:
            return self
        if self.score_mod is not None:
            raise ValueError("score_mod is given both to a module and to a part of it. Pass one.")
        return self._with(self.mask, self.depth, score_mod)

    def _with(self, mask: Mask | None, depth: int, score_mod: Any = None) -> "Route":
        carried = self.store, self.positions, self.score_mod if score_mod is None else score_mod
        return Route(mask, self.queries, self.keys, self._shape[3], *carried, depth)

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Any,
        v: Any,
        dropout: float,
        weights: list[Tensor] | None = None,
    ) -> Tensor:
        """Attend from and to gathered tokens, all as `(batch, length, heads, dim)`.

        `k` and `v` are `None` where the cache holds them all. The attention weights are appended
        to `weights`, if it is given.
        """
        if self.packed_mask is not None:
            if weights is not None:
                weights.append(self._weights(q, self.keys.scatter(k.detach()).transpose(1, 2)))
            # Where only one side is gathered, the other still has its batch axis.
            row_q, row_k, row_v = (x.flatten(0, 1)[None].transpose(1, 2) for x in (q, k, v))
            out = attention(row_q, row_k, row_v, self.packed_mask, dropout=dropout)
            return out.transpose(1, 2).view_as(q)
        if self.store is None:
            k = self.keys.scatter(k).transpose(1, 2)
            v = self.keys.scatter(v).transpose(1, 2)
        else:
            k, v = self.store.write(module, self, q, k, v)
        if weights is not None:
            weights.append(self._weights(q, k))
        q = self.queries.scatter(q).transpose(1, 2)
        out = attention(q, k, v, self.mask, score_mod=self.score_mod, dropout=dropout)
        return self.queries.gather(out.transpose(1, 2))

    def _weights(self, q: Tensor, k: Tensor) -> Tensor:
        if torch_internals.is_under("Vmap"):
            raise ValueError("record_weights cannot take weights out of vmap. Pass a batch.")
        # Autograd must save nothing here, since a checkpoint's recomputation does not record.
        with torch.no_grad():
            q = self.queries.scatter(q.detach()).transpose(1, 2)
            return attention_weights(q, k.detach(), self.mask, score_mod=self.score_mod).detach()


def _array(tokens: Tokens) -> np.ndarray:
    return tokens.all_flags().numpy()


def _has_one_span_a_row(mask: Mask) -> bool:
    """Return whether `mask` is known to be so simple that packing it costs next to nothing.

    A compiled graph cannot tell, and under `torch.func` the spans cannot be read.
    """
    if torch_internals.is_compiling() or torch_internals.are_func_transforms_active():
        return False
    return spans_of(mask).single

"""How gathered queries reach their keys."""

import torch
from torch import Tensor

from keyspan.functional.attention import attention
from keyspan.mask.core import Mask, spans_of
from keyspan.nn.history import Window
from keyspan.nn.tokens import Tokens, gathered_mask


class Route:
    """What the outermost module hands down in place of a mask, beside the gathered tokens.

    It is built once a call, so all layers of a stack share one mask and its plan. It is a plain
    class, as wrappers such as FSDP take dataclasses and tuples apart.
    """

    def __init__(
        self,
        mask: Mask | None,
        queries: Tokens,
        keys: Tokens,
        window: Window | None,
        positions: Tensor | None = None,
    ) -> None:
        self.mask, self.queries, self.keys, self.window = mask, queries, keys, window
        self.positions, self.depth, self.end_to_end = positions, 0, False
        skips = queries.index is not None or keys.index is not None
        if skips and window is None and mask is not None and _cheap_to_gather(mask):
            self.mask, self.end_to_end = gathered_mask(mask, queries, keys), True

    def at(self, depth: int) -> "Route":
        """The route of a stack's layer. A layer that is used twice needs two places in a cache."""
        route = Route(None, self.queries, self.keys, self.window, self.positions)
        route.mask, route.end_to_end, route.depth = self.mask, self.end_to_end, depth
        return route

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, module: object) -> Tensor:
        """Attention from and to gathered tokens, all as `(batch, length, heads, dim)`."""
        if self.end_to_end:
            joined, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
            return self._attend(joined, k, v, dropout).view_as(q)
        if self.window is None:
            k, v = self.keys.scatter(k), self.keys.scatter(v)
        else:
            k, v = self.window.write((self.depth, id(module)), self.keys, q, k, v)
        return self.queries.gather(self._attend(self.queries.scatter(q), k, v, dropout))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return attention(q, k, v, self.mask, dropout=dropout).transpose(1, 2)


def _cheap_to_gather(mask: Mask) -> bool:
    """Whether rows have one span each: `to_spans` pads every row to the longest.

    A compiled graph cannot tell, and needs the shape of a mask before it runs. Under `torch.func`
    the spans cannot be read.
    """
    traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return not traced and spans_of(mask).single

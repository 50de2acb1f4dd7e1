"""What travels from the mask function to the attention function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import keyspan as ks
from keyspan import Mask


class LayerMask:
    """A `Mask`, with all else that a layer needs of the call: a checkpointed one finds it here.

    To a model that computes with its mask, it is the additive tensor that eager attention gets.
    That tensor is made only then.
    """

    ndim = 4

    def __init__(
        self,
        mask: Mask | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: Any,
        weights: bool,
    ) -> None:
        self.mask = mask  # None where nothing is hidden
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, torch.device(device)
        self.weights = weights
        self._additive: Tensor | None = None

    def _spans(self) -> Mask:
        return ks.full(*self.shape[2:]) if self.mask is None else self.mask

    def additive(self) -> Tensor:
        if self._additive is None:
            cells = self._spans().to(self.device).to_additive(self.dtype)
            self._additive = cells.clamp_(min=torch.finfo(self.dtype).min).expand(self.shape)
        return self._additive

    def to(self, *args: Any, **kwargs: Any) -> "LayerMask | Tensor":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            return self.additive().to(*args, **kwargs)
        return LayerMask(self.mask, self.shape, like.dtype, like.device, self.weights)

    def __getitem__(self, key: Any) -> "LayerMask | Tensor":
        items = key if isinstance(key, tuple) else (key,)
        only_slices = all(isinstance(item, slice) or item is ... for item in items)
        if only_slices and items[0] in (..., slice(None)):
            part = self._spans()[key]
            shape = (self.shape[0], *part.shape[1:])
            return LayerMask(part, shape, self.dtype, self.device, self.weights)
        return self.additive()[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"keyspan's attention mask is read-only, and has no {name}.")
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_additive(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.additive(), name)(*others)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg", *_COMPARISONS):
    setattr(LayerMask, f"__{_name}__", _on_additive(f"__{_name}__"))

"""What travels from the mask function to the attention function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from keyspan import Mask


class LayerMask:
    """A `Mask`, with all else that a layer needs of the call: a checkpointed one finds it here.

    To a model that computes with its mask, it is the additive tensor that eager attention gets.
    That tensor is made only then.
    """

    ndim = 4

    def __init__(self, mask: Mask, batch: int, dtype: torch.dtype, weights: bool) -> None:
        self.mask, self.dtype, self.weights = mask, dtype, weights
        self.shape, self.device = torch.Size((batch, *mask.shape[1:])), mask.device
        self._additive: Tensor | None = None

    def additive(self) -> Tensor:
        if self._additive is None:
            lowest = torch.finfo(self.dtype).min
            self._additive = self.mask.to_additive(self.dtype).clamp_(min=lowest).expand(self.shape)
        return self._additive

    def to(self, *args: Any, **kwargs: Any) -> "LayerMask | Tensor":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            return self.additive().to(*args, **kwargs)
        return LayerMask(self.mask.to(like.device), self.shape[0], like.dtype, self.weights)

    def __getitem__(self, key: Any) -> "LayerMask | Tensor":
        items = key if isinstance(key, tuple) else (key,)
        only_slices = all(isinstance(item, slice) or item is ... for item in items)
        if only_slices and items[0] in (..., slice(None)):
            return LayerMask(self.mask[key], self.shape[0], self.dtype, self.weights)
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

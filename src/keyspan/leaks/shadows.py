"""A float64 shadow for each narrower tensor, so that a model keeps the dtypes that it expects."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

NARROW = (torch.bfloat16, torch.float16, torch.float32)


def is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return dense and type(tensor) in (Tensor, nn.Parameter)


class Shadows:
    """They are kept by storage, so that a view of a tensor finds the same view of its shadow."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def read(self, tensor: Tensor) -> Tensor:
        """A copy of `tensor`, with all the digits that are known."""
        if tensor.dtype not in NARROW:
            return tensor.clone()
        shadow = self._view(tensor)
        if shadow is None:
            return tensor.double()
        # Code that is no PyTorch operator may have written to the tensor since.
        return shadow.where(shadow.to(tensor.dtype) == tensor, tensor.double())

    def write(self, tensor: Tensor, exact: Tensor) -> None:
        """Round `exact` into `tensor`, and remember the rest."""
        tensor.copy_(exact)
        if tensor.dtype in NARROW:
            if (shadow := self._view(tensor)) is None:
                storage = tensor.untyped_storage()
                size = storage.nbytes() // tensor.element_size()
                self._kept[storage] = whole = tensor.new_zeros(size, dtype=torch.float64)
                shadow = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            shadow.copy_(exact)

    def _view(self, tensor: Tensor) -> Tensor | None:
        storage = tensor.untyped_storage()
        whole = self._kept.get(storage)
        if whole is None or len(whole) * tensor.element_size() != storage.nbytes():
            return None
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

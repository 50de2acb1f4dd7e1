"""Undoing what a forward pass writes into weights, as a codebook or `max_norm` does."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, UntypedStorage
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from keyspan.leaks.shadows import is_plain


class Writes(TorchDispatchMode):
    """Keeps a copy of each weight that the first pass writes to.

    Copying every weight would double a model's memory, and watching every pass would be slow.
    Weights are known by storage, since a write through `.data` leaves no other sign.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._weights: set[UntypedStorage] = set()
        self._originals: dict[UntypedStorage, UntypedStorage] = {}
        self._watching = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled model must round in the first pass as it does in the others

    def watch(self, weight: Tensor) -> None:
        if self._watching and is_plain(weight):
            self._weights.add(weight.untyped_storage())

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """One pass."""
        try:
            with self if self._watching else contextlib.nullcontext():
                yield
        finally:
            self._watching = False
            for storage, original in self._originals.items():
                storage.copy_(original)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in _targets(func, args, kwargs):
            storage = target.untyped_storage()
            if storage in self._weights and storage not in self._originals:
                self._originals[storage] = storage.clone()
        return func(*args, **kwargs)


def _targets(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that an operator writes to."""
    schema = getattr(func, "_schema", None)  # a higher-order operator has none
    if schema is None or not schema.is_mutable:
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [
        given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write
    ]
    return [x for x in pytree.tree_leaves(written) if isinstance(x, Tensor) and is_plain(x)]

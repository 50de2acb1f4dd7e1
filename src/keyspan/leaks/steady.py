"""Running a function without the noise that passes for a leak.

A hidden token can move the outputs of a sound model in two ways. It changes rounding, where it
changes an expert's batch or a maximum that later cancels; in bfloat16 that is as strong as a real
leak. And it moves other tokens within an expert's batch, and so changes what dropout does to them.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from keyspan.leaks.shadows import NARROW, Shadows, is_plain

_ATTENTION = "aten::scaled_dot_product_attention"
_DROPOUTS = {
    f"aten::{kind}dropout{suffix}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for suffix in ("", "_")
}


class Steady(TorchDispatchMode):
    """Operators compute in float64, and dropout drops nothing or, with `drop`, every odd column.

    Dropping keeps the leak of a model whose dropout falls on its mask.
    """

    supports_higher_order_operators = True

    def __init__(self, drop: bool) -> None:
        super().__init__()
        self._drop, self._shadows = drop, Shadows()
        self.saw_half = self.saw_dropout = False

    def run(self, fn: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
        self._shadows = Shadows()
        # Under inference mode, dropout and attention arrive whole, and not as their parts.
        with torch.compiler.set_stance("force_eager"), torch.inference_mode():
            with self:
                out = fn(inputs)
            return self._shadows.read(out)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.name()
        if name in _DROPOUTS and is_plain(args[0]):
            return self._dropout(*args, in_place=name.endswith("_"))
        if name == _ATTENTION and len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])  # its dropout
        given = _tensors((args, kwargs))
        self.saw_half |= any(x.dtype in (torch.bfloat16, torch.float16) for x in given)
        if not _has_exact_form(func, given):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            exact, result = self._exact(func, args, kwargs), func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
            exact = [] if _is_view(result, given) else self._exact(func, args, kwargs)
        for tensor, value in zip(_tensors(result), exact, strict=False):
            if is_plain(tensor) and tensor.shape == value.shape:
                self._shadows.write(tensor, value)
        return result

    def _exact(self, func: Any, args: Any, kwargs: Any) -> list[Tensor]:
        """The results in float64, and none where the operator or the device lacks that."""

        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._shadows.read(value)
            return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value

        exact = _grouped_mm if func.name() == "aten::_grouped_mm" else func
        with contextlib.suppress(RuntimeError, TypeError):
            args, kwargs = pytree.tree_map(widen, (args, kwargs))
            return _tensors(exact(*args, **kwargs))
        return []

    def _dropout(self, x: Tensor, p: float, train: bool, *, in_place: bool) -> Tensor:
        self.saw_dropout |= train and p > 0
        out, exact = x if in_place else x.clone(), self._shadows.read(x)
        if self._drop and train and p > 0 and x.ndim:
            exact[..., 1::2] = 0
        self._shadows.write(out, exact)
        return out


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _has_exact_form(func: Any, given: list[Tensor]) -> bool:
    """Whether `func` may run twice, and has floats to widen."""
    return (
        func.namespace == "aten"
        and "empty" not in func.name()  # what memory held before must not become a shadow
        and torch.Tag.inplace_view not in func.tags
        and (torch.Tag.nondeterministic_seeded not in func.tags or func.name() == _ATTENTION)
        and all(map(is_plain, given))
        and any(x.dtype in NARROW or x.is_complex() for x in given)
    )


def _is_view(result: Any, given: list[Tensor]) -> bool:
    storages = [x.untyped_storage() for x in given]
    return any(is_plain(out) and out.untyped_storage() in storages for out in _tensors(result))


def _grouped_mm(tokens: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """The product with which most experts run. PyTorch has none in float64."""
    parts = tokens.tensor_split(offs[:-1].tolist())
    return torch.cat([part @ weight for part, weight in zip(parts, weights, strict=False)])

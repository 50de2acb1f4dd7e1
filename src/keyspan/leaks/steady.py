"""Running a function without the noise that passes for a leak.

A hidden token can move the outputs of a sound model in two ways. It changes rounding, where it
changes an expert's batch or a maximum that later cancels; in bfloat16 that is as strong as a real
leak. And it moves other tokens within an expert's batch, and so changes what dropout does to them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

HALF = (torch.bfloat16, torch.float16)
_DROPOUTS = {
    f"aten::{kind}dropout{suffix}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for suffix in ("", "_")
}


class Steady(TorchDispatchMode):
    """Operators compute in float64, and dropout drops nothing or, with `drop`, every odd column.

    Dropping keeps the leak of a model whose dropout falls on its mask.
    """

    def __init__(self, drop: bool) -> None:
        super().__init__()
        self.drop = drop
        self.saw_half = self.saw_dropout = False

    def run(self, fn: Callable[[Tensor], Any], inputs: Tensor) -> Any:
        # Under inference mode, dropout and attention arrive whole, and not as their parts.
        with torch.compiler.set_stance("force_eager"), torch.inference_mode(), self:
            return fn(inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.name() in _DROPOUTS:
            return self._dropout(*args, in_place=func.name().endswith("_"))
        if func.namespace != "aten" or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        wide_args, wide_kwargs = pytree.tree_map_only(Tensor, self._widen, (args, kwargs))
        result = func(*wide_args, **wide_kwargs)
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                own = args[place] if place < len(args) else kwargs[argument.name]
                wide = wide_args[place] if place < len(args) else wide_kwargs[argument.name]
                result = own if result is wide else result
                for target, source in zip(*map(pytree.tree_leaves, (own, wide)), strict=True):
                    if target is not source:
                        target.copy_(source)
        return result

    def _widen(self, tensor: Tensor) -> Tensor:
        self.saw_half |= tensor.dtype in HALF
        return tensor.double() if tensor.dtype in (*HALF, torch.float32) else tensor

    def _dropout(self, x: Tensor, p: float, train: bool, *, in_place: bool) -> Tensor:
        self.saw_dropout |= train and p > 0
        x = x if in_place else x.clone()
        if self.drop and train and p > 0 and x.ndim:
            x[..., 1::2] = 0
        return x

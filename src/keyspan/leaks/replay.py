"""The float64 replay: running a model without the noise that looks like a leak.

A hidden token can move the outputs of a sound model in two ways. It changes rounding, where it
changes an expert's batch or a maximum that later cancels; in bfloat16 that is as strong as a real
leak. And it shifts the other tokens within an expert's batch, so that they meet other random draws.

The replay runs each operator twice: as the model asked, and on float64 copies of its inputs. The
model keeps the dtypes that it expects, and the check reads the float64 copy of its output.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keyspan.leaks.sandbox import is_plain, restored_torch_generators, tensors_in
from keyspan.torch_internals import GROUPED_MM, TorchDispatchMode, tree_map, written_arguments

_16_BIT = (torch.bfloat16, torch.float16)
_BELOW_FLOAT64 = (*_16_BIT, torch.float32)

_SDPA = "aten::scaled_dot_product_attention"
_SDPA_DROPOUT = 4  # the place of `dropout_p` among its arguments
_DROPOUTS = {
    f"aten::{kind}dropout{suffix}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for suffix in ("", "_")
}
# Operators that draw noise in the shape of their first argument, which is a size or a tensor.
_NOISE = {
    *(f"aten::{kind}" for kind in ("rand", "randn", "rand_like", "randn_like")),
    *(f"aten::{kind}.generator" for kind in ("rand", "randn", "rand_like", "randn_like")),
    *(f"aten::{kind}" for kind in ("uniform_", "normal_", "exponential_", "bernoulli_.float")),
}


class Float64Replay(TorchDispatchMode):
    """Computes in float64, and gives every token the same noise.

    Dropout drops nothing or, with `drop_odd_columns`, every second value of the last axis. The
    latter keeps the leak of a model whose dropout falls on its mask.
    """

    supports_higher_order_operators = True

    def __init__(self, *, drop_odd_columns: bool) -> None:
        super().__init__()
        self._drop_odd_columns = drop_odd_columns
        self._copies = _Float64Copies()
        self.saw_16_bit = False
        self.saw_dropout = False
        self.saw_other_noise = False

    def run(self, fn: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
        """Return `fn(inputs)` in float64."""
        # Under inference mode, dropout and attention arrive whole, and not as their parts.
        with torch.compiler.set_stance("force_eager"), torch.inference_mode():
            try:
                with self:
                    out = fn(inputs)
                return self._copies.read(out)
            finally:
                self._copies.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.name()
        if name in _DROPOUTS and is_plain(args[0]):
            return self._fixed_dropout(*args, in_place=name.endswith("_"))
        if name in _NOISE and len(getattr(args[0], "shape", args[0])) > 1:
            return self._same_noise_in_each_row(func, args, kwargs)
        if name == _SDPA and len(args) > _SDPA_DROPOUT:
            self.saw_other_noise |= args[_SDPA_DROPOUT] > 0
            args = (*args[:_SDPA_DROPOUT], 0.0, *args[_SDPA_DROPOUT + 1 :])

        inputs = tensors_in((args, kwargs))
        self.saw_16_bit |= any(x.dtype in _16_BIT for x in inputs)
        if not _can_repeat_in_float64(func, inputs):
            return func(*args, **kwargs)
        if written_arguments(func, args, kwargs):
            exact = self._in_float64(func, args, kwargs)  # first, while the inputs are unchanged
            result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
            exact = [] if _is_view(result, inputs) else self._in_float64(func, args, kwargs)
        for tensor, value in zip(tensors_in(result), exact, strict=False):
            if is_plain(tensor) and tensor.shape == value.shape:
                self._copies.write(tensor, value)
        return result

    def _in_float64(self, func: Any, args: Any, kwargs: Any) -> list[Tensor]:
        """Return the results in float64, or none if the operator or the device lacks that."""

        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._copies.read(value)
            if isinstance(value, torch.dtype) and value in _BELOW_FLOAT64:
                return torch.float64
            return value

        if func.name() == GROUPED_MM:
            func = _grouped_mm
        with contextlib.suppress(RuntimeError, TypeError):
            args, kwargs = tree_map(widen, (args, kwargs))
            return tensors_in(func(*args, **kwargs))
        return []

    def _fixed_dropout(self, x: Tensor, p: float, train: bool, *, in_place: bool) -> Tensor:
        is_active = train and p > 0
        self.saw_dropout |= is_active
        exact = self._copies.read(x)
        if is_active and self._drop_odd_columns and x.ndim:
            exact[..., 1::2] = 0
        out = x if in_place else x.clone()
        self._copies.write(out, exact)
        return out

    def _same_noise_in_each_row(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Draw one row and repeat it. No generator advances, so later draws do not shift."""
        self.saw_other_noise = True
        shape_or_tensor, *parameters = args
        if isinstance(shape_or_tensor, Tensor):
            one_row = shape_or_tensor.new_empty(shape_or_tensor.shape[-1])
        else:
            one_row = shape_or_tensor[-1:]
        if "generator" in kwargs:
            kwargs = kwargs | {"generator": None}
        with restored_torch_generators():
            row = func(one_row, *parameters, **kwargs)
            return func(*args, **kwargs).copy_(row)


class _Float64Copies:
    """A float64 copy of each narrower tensor's storage, in which a view finds the same view."""

    def __init__(self) -> None:
        self._by_storage: dict[weakref.ref[Any], Tensor] = {}

    def read(self, tensor: Tensor) -> Tensor:
        """Return a new tensor with the values of `tensor`, to all the digits that are known."""
        if tensor.dtype not in _BELOW_FLOAT64:
            return tensor.clone()
        exact = self._view(tensor)
        if exact is None:
            return tensor.double()
        # Code that is no PyTorch operator may have written to the tensor since.
        is_current = exact.to(tensor.dtype) == tensor
        return exact.where(is_current, tensor.double())

    def write(self, tensor: Tensor, exact: Tensor) -> None:
        """Round `exact` into `tensor`, and keep all its digits in the copy."""
        tensor.copy_(exact)
        if tensor.dtype not in _BELOW_FLOAT64:
            return
        view = self._view(tensor)
        if view is None:
            storage = tensor.untyped_storage()
            size = storage.nbytes() // tensor.element_size()
            whole = tensor.new_zeros(size, dtype=torch.float64)
            # A WeakKeyDictionary's callback is Python code, in which a Ctrl-C would be lost.
            self._by_storage[weakref.ref(storage, self._by_storage.pop)] = whole
            view = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view.copy_(exact)

    def clear(self) -> None:
        self._by_storage.clear()

    def _view(self, tensor: Tensor) -> Tensor | None:
        storage = tensor.untyped_storage()
        whole = self._by_storage.get(weakref.ref(storage))
        if whole is None or len(whole) * tensor.element_size() != storage.nbytes():
            return None
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _can_repeat_in_float64(func: Any, inputs: list[Tensor]) -> bool:
    """Tell whether `func` may run twice, and has floats to widen."""
    return (
        func.namespace == "aten"
        and "empty" not in func.name()  # what memory held before must not pass for a result
        and torch.Tag.inplace_view not in func.tags
        and (torch.Tag.nondeterministic_seeded not in func.tags or func.name() == _SDPA)
        and all(map(is_plain, inputs))
        and any(x.dtype in _BELOW_FLOAT64 or x.is_complex() for x in inputs)
    )


def _is_view(result: Any, inputs: list[Tensor]) -> bool:
    storages = [x.untyped_storage() for x in inputs]
    return any(is_plain(out) and out.untyped_storage() in storages for out in tensors_in(result))


def _grouped_mm(tokens: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """Multiply each group of tokens by its expert's weights, which PyTorch cannot in float64."""
    groups = tokens.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ weight for group, weight in zip(groups, weights, strict=False)])

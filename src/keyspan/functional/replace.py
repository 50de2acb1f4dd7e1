"""Running other people's models on keyspan, by intercepting PyTorch's attention function."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from keyspan import torch_internals
from keyspan.functional.drop_in import scaled_dot_product_attention
from keyspan.functional.recompute import carried_into_checkpoints

_TORCH_SDPA = F.scaled_dot_product_attention
_TORCH_MULTI_HEAD = F.multi_head_attention_forward


@contextlib.contextmanager
def replace_sdpa() -> Iterator[None]:
    """Run `torch.nn.functional.scaled_dot_product_attention` on keyspan, in this thread.

    It reaches code that imported the function earlier, `torch.nn.MultiheadAttention`, and the
    recomputation of a checkpoint that was started in the block.

    >>> q = k = torch.zeros(1, 1, 2, 1)
    >>> v = torch.tensor([1.0, torch.nan]).view(1, 1, 2, 1)
    >>> with replace_sdpa():  # the first row does not see the NaN
    ...     F.scaled_dot_product_attention(q, k, v, is_causal=True).flatten()
    tensor([1., nan])
    """
    with carried_into_checkpoints(replace_sdpa), _ReplaceSdpa():
        yield


class _ReplaceSdpa(TorchFunctionMode):
    """Sees each PyTorch function that this thread calls, and is switched off while it runs one."""

    def __init__(self) -> None:
        super().__init__()
        if not torch.compiler.is_dynamo_compiling():
            self._backward_pass = torch_internals.backward_pass_id()
            self._opened_in_function = torch_internals.is_in_function_forward()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _TORCH_SDPA and self._applies(_dropout_of_sdpa(*args, **kwargs)):
            func = scaled_dot_product_attention
        elif func is _TORCH_MULTI_HEAD and self._applies(_dropout_of_multi_head(args, kwargs)):
            func = _multi_head_attention
        return func(*args, **kwargs)

    def _applies(self, dropout: float) -> bool:
        """Tell whether a call may run on keyspan and still match its recomputation, if any."""
        if torch.compiler.is_dynamo_compiling():
            return True
        if torch_internals.backward_pass_id() != self._backward_pass:
            return False  # this recomputes a forward pass that ran outside the block
        # Another library's checkpoint is an `autograd.Function` whose backward pass runs PyTorch's
        # attention. That differs from keyspan's by more than rounding only in what dropout drops.
        in_other_function = (
            torch_internals.is_in_function_forward() and not self._opened_in_function
        )
        return not (dropout and in_other_function)


def _dropout_of_sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> float:
    return dropout_p


def _dropout_of_multi_head(args: Any, kwargs: dict[str, Any]) -> float:
    """PyTorch hands a mode the required arguments by position, and the others by name."""
    *_, dropout_p, _out_weight, _out_bias = args
    return dropout_p if kwargs["training"] else 0.0


def _with_keyspan_attention(function: Any) -> Any:
    """Copy a function of `torch.nn.functional`, so that it calls keyspan's attention.

    A mode cannot see the calls inside a function that it has intercepted. The copy also does not
    offer itself to other modes, which would run the original.
    """
    names = vars(F) | {
        "scaled_dot_product_attention": scaled_dot_product_attention,
        "has_torch_function": lambda tensors: False,
    }
    del names["__name__"]  # or `torch.compile` would look the names up in the module
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


_multi_head_attention = _with_keyspan_attention(_TORCH_MULTI_HEAD)

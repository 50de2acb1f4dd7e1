"""How spans travel through PyTorch: as one int32 tensor, past operators that are not traced."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size

from keyspan.spans import Spans, parse

F = TypeVar("F", bound=Callable[..., Tensor])

# By storage, so that the spans and their plans are found again behind `detach` and the dispatcher.
_known: weakref.WeakKeyDictionary[Any, tuple[Spans, int]] = weakref.WeakKeyDictionary()


def pack(spans: Spans) -> Tensor:
    """The tensor that stands for `spans`. It shares their memory."""
    if torch.is_inference_mode_enabled():  # autograd could not save an inference tensor later
        with torch.inference_mode(False):
            return pack(spans)
    packed = torch.from_numpy(spans.packed)
    # What torch._dynamo.maybe_mark_dynamic(packed, 0) sets, without the second that it takes to
    # import: the number of spans must not be a reason to recompile.
    packed.__dict__.update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)
    _known[packed.untyped_storage()] = spans, 0
    return packed


def unpack(packed: Tensor) -> Spans:
    """The spans that a tensor stands for. One that `pack` did not make is checked, once."""
    storage, version = packed.untyped_storage(), 0 if packed.is_inference() else packed._version
    spans, known_version = _known.get(storage, (None, None))
    if spans is None or known_version != version or packed.shape != spans.packed.shape:
        spans = read(packed)
        _known[storage] = spans, version
    return spans


def read(packed: Tensor) -> Spans:
    """A checked copy of the spans in a tensor of unknown origin."""
    if packed.dtype != torch.int32 or packed.layout != torch.strided or packed.is_meta:
        raise ValueError(
            f"This mask's data is damaged: it became {packed.dtype} on {packed.device}. "
            "Move a mask with mask.to(device), and cast only floating-point tensors."
        )
    return parse(packed.numpy(force=True))


def dynamic_size(least: int = 0) -> int:
    """For a fake tensor, a size that depends on values."""
    # Not `ctx.new_dynamic_size`, which breaks the graph unless `fullgraph=True`.
    return allocate_size(torch.library.get_ctx()._shape_env, least)


def _any_spans(*_: Any) -> Tensor:
    return torch.empty(dynamic_size(5), dtype=torch.int32, device="cpu")


def untraced(fake: Callable[..., Tensor] = _any_spans) -> Callable[[F], F]:
    """Make a function that reads values one operator to `torch.compile`, and a plain call else.

    `fake` gives an empty tensor like the result, which by default is packed spans.
    """

    def decorate(function: F) -> F:
        name = f"keyspan::{function.__name__.strip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(fake)

        @functools.wraps(function)
        def call(*args: Any) -> Tensor:
            return operator(*args) if torch.compiler.is_compiling() else function(*args)

        return cast(F, call)

    return decorate

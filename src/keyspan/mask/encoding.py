"""How spans travel through PyTorch: as one int32 tensor, past operators that are not traced."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size

from keyspan.mask.spans import Array, Spans, parse

F = TypeVar("F", bound=Callable[..., Tensor])

# Spans are noted on their storage, so that they and their plans are found again behind `detach` and
# the dispatcher. Not in a weak dictionary, whose callback would swallow a Ctrl-C.
_NOTE = "_keyspan"


def encode(spans: Spans) -> Tensor:
    """The tensor that stands for `spans`. It shares their memory."""
    if torch.is_inference_mode_enabled():  # autograd could not save an inference tensor later
        with torch.inference_mode(False):
            return encode(spans)
    packed = torch.from_numpy(spans.packed)
    # What torch._dynamo.maybe_mark_dynamic(packed, 0) sets, without the second that it takes to
    # import: the number of spans must not be a reason to recompile.
    packed.__dict__.update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)
    vars(packed.untyped_storage())[_NOTE] = spans, (0, 0, (1,), len(spans.packed))  # its `_stamp`
    return packed


def decode(packed: Tensor) -> Spans:
    """The spans that a tensor stands for. One that `encode` did not make is checked, once."""
    notes, stamp = vars(packed.untyped_storage()), _stamp(packed)
    spans, known = notes.get(_NOTE, (None, None))
    if spans is None or known != stamp:
        spans = read(packed)
        notes[_NOTE] = spans, stamp
    return spans


def _stamp(packed: Tensor) -> Hashable:
    """What tells a tensor from other views of its storage, and from itself before a write."""
    # An inference tensor does not count its writes, so its contents must speak.
    version = _contents(packed).tobytes() if packed.is_inference() else packed._version
    return version, packed.storage_offset(), packed.stride(), packed.numel()


def read(packed: Tensor) -> Spans:
    """A checked copy of the spans in a tensor of unknown origin."""
    return parse(_contents(packed))


def _contents(packed: Tensor) -> Array:
    if packed.dtype != torch.int32 or packed.layout != torch.strided or packed.is_meta:
        raise ValueError(
            f"This mask's data is damaged: it became {packed.dtype} on {packed.device}. "
            "Move a mask with mask.to(device), and cast only floating-point tensors."
        )
    return packed.numpy(force=True)


def dynamic_size(least: int = 0) -> int:
    """For a fake tensor, a size that depends on values."""
    # Not `ctx.new_dynamic_size`, which breaks the graph unless `fullgraph=True`.
    return allocate_size(torch.library.get_ctx()._shape_env, least)


def _any_spans(*_: Any) -> Tensor:
    symbolic = torch.library.get_ctx()._shape_env is not None  # else the size is of no interest
    return torch.empty(dynamic_size(5) if symbolic else 5, dtype=torch.int32, device="cpu")


def is_traced() -> bool:
    """Whether tensors may be stand-ins, as under `torch.compile`, `torch.func` or `make_fx`."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def untraced(fake: Callable[..., Tensor] = _any_spans) -> Callable[[F], F]:
    """Make a function that reads values one operator to whatever traces, and a plain call else.

    `fake` gives an empty tensor like the result, which by default is packed spans.
    """

    def decorate(function: F) -> F:
        name = f"keyspan::{function.__name__.strip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(fake)

        @functools.wraps(function)
        def call(*args: Any) -> Tensor:
            return operator(*args) if is_traced() else function(*args)

        return cast(F, call)

    return decorate

"""How spans travel through PyTorch: encoded as one int32 tensor, between opaque operators.

A tracer such as `torch.compile` sees only that tensor, whose length is dynamic, and operators whose
insides it does not follow. So one graph serves every mask.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from keyspan import torch_internals
from keyspan.mask import spans
from keyspan.mask.limits import check_storage
from keyspan.mask.spans import Array, Spans
from keyspan.torch_internals import dynamic_size, is_traced

F = TypeVar("F", bound=Callable[..., Tensor])

_SHORTEST_ENCODING = 5  # the encoding of a mask with no rows: its shape, and one 0
_FILLER = -1  # follows the shorter encodings of a `vmap` batch. No encoding ends with it

# A tensor's storage keeps its decoded spans under this attribute, so that they and their plans are
# found again behind `detach` and the dispatcher. A weak dictionary's callback would swallow Ctrl-C.
_DECODED = "_keyspan"


def encode(source: Spans) -> Tensor:
    """Return the tensor that stands for `source`. It shares their memory."""
    if torch.is_inference_mode_enabled():  # autograd could not save an inference tensor later
        with torch.inference_mode(False):
            return encode(source)
    encoded = torch.from_numpy(source.encoded)
    torch_internals.mark_length_dynamic(encoded)  # more spans are no reason to compile again
    stamp = 0, 0, (1,), len(source.encoded)  # what `_stamp` gives for a new vector
    vars(encoded.untyped_storage())[_DECODED] = source, stamp
    return encoded


def decode(encoded: Tensor) -> Spans:
    """Return the spans that a tensor stands for. One that `encode` did not make is checked once."""
    attributes = vars(encoded.untyped_storage())
    decoded, old_stamp = attributes.get(_DECODED, (None, None))
    stamp = _stamp(encoded)
    if decoded is None or old_stamp != stamp:
        contents = _contents(encoded)
        if contents.ndim == 1:
            contents = contents[: len(np.trim_zeros(contents != _FILLER, "b"))]
        decoded = spans.parse(contents)
        attributes[_DECODED] = decoded, stamp
    return decoded


def _stamp(encoded: Tensor) -> Hashable:
    """Return what tells a tensor from other views of its storage, and changes on each write."""
    if encoded.is_inference():  # it does not count its writes, so compare its contents
        version: Hashable = _contents(encoded).tobytes()
    else:
        version = torch_internals.version_of(encoded)
    return version, encoded.storage_offset(), encoded.stride(), encoded.numel()


def decode_copy(encoded: Tensor) -> Spans:
    """Return a checked copy of the spans in a tensor of unknown origin."""
    return spans.parse(_contents(encoded))


def _contents(encoded: Tensor) -> Array:
    if encoded.dtype != torch.int32 or encoded.layout != torch.strided or encoded.is_meta:
        raise ValueError(
            f"This mask's data is damaged: it became {encoded.dtype} on {encoded.device}. "
            "Move a mask with mask.to(device), and cast only floating-point tensors."
        )
    check_storage("mask", encoded)
    return encoded.numpy(force=True)


def decode_operand(operand: Any, shape: Sequence[int]) -> Spans | Tensor:
    """Turn an operator's `mask` (`None`, encoded spans or bools) into what a back end takes."""
    if operand is None:
        return _all_visible(shape[2], shape[3])
    if operand.dtype == torch.bool:
        if operand.ndim == 4 and spans.fits(operand.shape, shape) and 0 not in operand.stride():
            return operand
        cells = operand.expand(shape)
        return cells[: None if cells.stride(0) else 1, : None if cells.stride(1) else 1]
    decoded = decode(operand)
    if not spans.fits(decoded.shape, shape):
        raise ValueError(f"mask holds spans for {decoded.shape}, which do not fit {tuple(shape)}.")
    return decoded


@functools.lru_cache(maxsize=8)
def _all_visible(q_len: int, kv_len: int) -> Spans:
    return spans.one_a_row((1, 1, q_len, kv_len), None, np.array(kv_len))


def refuse_jit_trace() -> None:
    """Refuse to read a tensor's values where `torch.jit.trace` would keep what comes of them."""
    if torch_internals.is_jit_tracing():
        raise ValueError(
            "This mask is built from the values of a tensor, and torch.jit.trace would keep it for "
            "every later input. Use torch.export.export, or give attention a 4-D bool tensor."
        )


def _is_encoded(x: Tensor) -> bool:
    return _DECODED in vars(x.untyped_storage())


def _fake_spans(*_: Any) -> Tensor:
    return torch.empty(dynamic_size(_SHORTEST_ENCODING), dtype=torch.int32, device="cpu")


def untraced(
    fake: Callable[..., Tensor] = _fake_spans, onnx: Callable[..., Tensor] | None = None
) -> Callable[[F], F]:
    """Make a function that reads values one opaque operator to a tracer, and a plain call else.

    Args:
        fake: Returns an empty tensor like the result, which by default is encoded spans.
        onnx: The same function in standard operators. Without one, ONNX export is refused.
    """

    def decorate(function: F) -> F:
        name = function.__name__.strip("_")
        tags = (torch.Tag.cudagraph_unsafe,)  # a CUDA graph would replay an old mask
        operator = torch.library.custom_op(f"keyspan::{name}", function, mutates_args=(), tags=tags)
        operator.register_fake(fake)
        operator.register_vmap(functools.partial(_each_sample, operator, fake is _fake_spans))

        @functools.wraps(function)
        def call(*args: Any) -> Tensor:
            if not is_traced():
                return function(*args)
            if torch_internals.is_jit_tracing() and not all(
                _is_encoded(x) for x in args if isinstance(x, Tensor)
            ):
                refuse_jit_trace()
            if not torch_internals.is_exporting_onnx():
                return operator(*args)
            if onnx is None:
                raise ValueError(
                    f"keyspan::{name} has no form in ONNX. Build this mask outside the model, and "
                    "pass mask.to_dense() in as a bool tensor."
                )
            return onnx(*args)

        return cast(F, call)

    return decorate


def _each_sample(
    operator: Callable[..., Tensor], is_spans: bool, info: Any, axes: Sequence[Any], *args: Any
) -> tuple[Tensor, int]:
    """The rule for `torch.vmap`. Encoded spans differ in length, so they are filled up."""
    results = []
    for sample in range(info.batch_size):
        own = [
            x.select(axis, sample) if isinstance(axis, int) else x
            for x, axis in zip(args, axes, strict=True)
        ]
        results.append(operator(*own))
    if is_spans:
        longest = max(x.shape[0] for x in results)
        results = [pad(x, (0, longest - x.shape[0]), value=_FILLER) for x in results]
    return torch.stack(results), 0


def as_cells(operand: Tensor) -> Tensor:
    """Return a mask's tensor as bool cells, while exporting to ONNX. Spans become a constant."""
    if operand.dtype == torch.bool:
        return operand
    if not torch_internals.has_values(operand):
        raise ValueError(
            "A Mask cannot be an input of an ONNX model. Pass mask.to_dense(), or build the mask "
            "inside the model from a tensor such as the tokenizer's attention_mask."
        )
    return torch.from_numpy(spans.to_dense(decode(operand)))

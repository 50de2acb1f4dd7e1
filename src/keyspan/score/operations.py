"""The operations that a score function may use, under all their names in PyTorch."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keyspan.score.values import (
    INTEGER,
    IndexedTensor,
    StandIn,
    Trace,
    common_type,
    kind_of,
    refuse,
)

_LONGEST_DOT = 256  # each term becomes steps of its own


def _index(trace: Trace, source: Any, key: Any) -> StandIn:
    if isinstance(source, Tensor):
        source = IndexedTensor(trace, source, [None] * source.ndim)
    if not isinstance(source, IndexedTensor):
        refuse("an index into a single value", "Index only the tensors that it reads.")
    tensor, indices = source.tensor, list(source.indices)
    axes = [axis for axis, line in enumerate(indices) if line is None]
    entries: list[Any] = []
    key = key if isinstance(key, tuple) else (key,)
    for entry in key:
        entries += [slice(None)] * (len(axes) - len(key) + 1) if entry is Ellipsis else [entry]
    if len(entries) > len(axes):
        raise ValueError(
            f"score_mod has {len(entries)} indices for a tensor of shape {tuple(source.shape)}. "
            "Give one for each axis."
        )
    for axis, entry in zip(axes, entries, strict=False):
        if isinstance(entry, slice):
            if entry.start is not None or entry.stop is not None or entry.step is not None:
                tensor = tensor[(slice(None),) * axis + (entry,)]
        elif entry is None or isinstance(entry, list):
            refuse(f"{entry} as an index", "Index with integers and slices.")
        elif kind_of(dtype := common_type(entry)) != INTEGER or dtype == torch.uint8:
            raise TypeError(f"score_mod indexes with {dtype}. Cast the index with .long().")
        else:
            indices[axis] = trace.line(entry, torch.int64)
    part = IndexedTensor(trace, tensor, indices)
    return part if part.shape else trace.scalar(part)


def _dot(trace: Trace, input: Any, tensor: Any) -> StandIn:
    parts = [
        IndexedTensor(trace, x, [None] * x.ndim) if isinstance(x, Tensor) else x
        for x in (input, tensor)
    ]
    shapes = [tuple(x.shape) if isinstance(x, StandIn) else () for x in parts]
    if len(shapes[0]) != 1 or shapes[0] != shapes[1] or not 0 < shapes[0][0] <= _LONGEST_DOT:
        refuse(
            f"dot on shapes {shapes[0]} and {shapes[1]}",
            f"Pass two rows of tensors, of one length up to {_LONGEST_DOT}.",
        )
    if input.dtype != tensor.dtype:
        raise TypeError(f"score_mod takes a dot of {input.dtype} and {tensor.dtype}. Cast one.")
    lines = []
    for part in parts:
        given = [line for line in part.indices if line is not None]
        axis = part.indices.index(None)
        lines.append(trace.record("vector", part.dtype, *trace.place(part.tensor), axis, *given))
    length = operator.index(shapes[0][0])  # under the compiler, `int` would leave it dynamic
    return trace.record("dot", input.dtype, lines[0].line, lines[1].line, length)


def _where(trace: Trace, condition: Any, input: Any, other: Any) -> StandIn:
    if (given := common_type(condition)) != torch.bool:
        raise TypeError(f"score_mod gives where a condition of {given}. Pass a comparison.")
    dtype = common_type(input, other)
    lines = trace.line(condition, torch.bool), trace.line(input, dtype), trace.line(other, dtype)
    return trace.record("where", dtype, *lines)


def _clamp(trace: Trace, input: Any, min: Any = None, max: Any = None) -> StandIn:
    if min is None and max is None:
        raise ValueError("score_mod calls clamp with no bound. Pass min or max.")
    if min is not None:
        input = trace.apply("clamp_min", input, min)
    return input if max is None else trace.apply("clamp_max", input, max)


def _divide(trace: Trace, input: Any, other: Any, *, rounding_mode: str | None = None) -> StandIn:
    if rounding_mode not in (None, "floor", "trunc"):
        refuse(f"rounding_mode={rounding_mode!r}", "Pass None, 'floor' or 'trunc'.")
    return trace.apply("div" if rounding_mode is None else f"{rounding_mode}_divide", input, other)


def _power(trace: Trace, input: Any, exponent: Any) -> StandIn:
    if isinstance(exponent, int) and exponent < 0 and not common_type(input).is_floating_point:
        raise ValueError("score_mod raises an integer to a negative power. Cast it to a float.")
    return trace.apply("pow", input, exponent)


def _cast(trace: Trace, input: Any, dtype: torch.dtype) -> StandIn:
    if isinstance(input, IndexedTensor):
        return IndexedTensor(trace, input.tensor.to(dtype), input.indices)
    if isinstance(input, Tensor):
        input = trace.scalar(input)
    return input if input.dtype == dtype else trace.record("cast", dtype, trace.scalar(input).line)


def _to(trace: Trace, input: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Any:
    """`Tensor.to`. All of a function runs on one device."""
    for target in targets:
        if isinstance(target, StandIn | Tensor | torch.dtype):
            dtype = target if isinstance(target, torch.dtype) else target.dtype
    if isinstance(input, Tensor):
        return input.to(trace.device, dtype)
    return input if dtype is None else _cast(trace, input, dtype)


def _full_like(
    trace: Trace, input: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> StandIn:
    dtype = dtype or input.dtype
    return trace.record("cast", dtype, trace.line(fill_value, dtype))


def _logical(op: str) -> Callable[..., StandIn]:
    return lambda trace, *operands: trace.apply(
        op, *[_cast(trace, x, torch.bool) for x in operands]
    )


def _unary(op: str) -> Callable[..., StandIn]:
    return lambda trace, input: trace.apply(op, input)


def _binary(op: str) -> Callable[..., StandIn]:
    return lambda trace, input, other: trace.apply(op, input, other)


def _scaled(op: str) -> Callable[..., StandIn]:
    def operation(trace: Trace, input: Any, other: Any, *, alpha: Any = None) -> StandIn:
        return trace.apply(op, input, other if alpha is None else other * alpha)

    return operation


def _extreme(op: str) -> Callable[..., StandIn]:
    def operation(trace: Trace, input: Any, other: Any) -> StandIn:
        if not isinstance(other, StandIn | Tensor):  # to `min` and `max`, a number is an axis
            refuse(f"{op} with a number", "Use clamp.")
        return trace.apply(op, input, other)

    return operation


def _swapped(operation: Callable[..., StandIn]) -> Callable[..., StandIn]:
    return lambda trace, input, other: operation(trace, other, input)


def _in_place(operation: Callable[..., StandIn]) -> Callable[..., StandIn]:
    def changed(trace: Trace, input: Any, other: Any) -> StandIn:
        if isinstance(input, Tensor | IndexedTensor):
            refuse("an in-place change of a tensor", "Write x = x + y.")
        result = operation(trace, input, other)
        if kind_of(result.dtype) > kind_of(input.dtype):
            raise TypeError(f"score_mod writes {result.dtype} into {input.dtype}. Write x = x + y.")
        input.line = trace.line(result, input.dtype)
        return input

    return changed


def _cast_to(dtype: torch.dtype) -> Callable[..., StandIn]:
    return lambda trace, input: _cast(trace, input, dtype)


# Each operation, under the names that it has as a function of `torch` or a method of a tensor.
_NAMED: dict[str, Callable[..., StandIn]] = {
    "add __add__": _scaled("add"),
    "sub subtract __sub__": _scaled("sub"),
    "mul multiply __mul__": _binary("mul"),
    "div divide true_divide __truediv__": _divide,
    "floor_divide __floordiv__": _binary("floor_divide"),
    "remainder __mod__": _binary("remainder"),
    "pow __pow__": _power,
    "neg negative __neg__": _unary("neg"),
    "positive __pos__ contiguous": lambda trace, input: input,
    "clone": _unary("promote"),
    "abs absolute __abs__": _unary("abs"),
    "square": lambda trace, input: trace.apply("mul", input, input),
    "reciprocal": lambda trace, input: trace.apply("div", 1, input),
    "rsqrt": lambda trace, input: trace.apply("div", 1, trace.apply("sqrt", input)),
    **{op: _unary(op) for op in ("exp", "exp2", "log", "sin", "cos", "tanh", "sigmoid", "sqrt")},
    "lt less __lt__": _binary("lt"),
    "le less_equal __le__": _binary("le"),
    "gt greater __gt__": _swapped(_binary("lt")),
    "ge greater_equal __ge__": _swapped(_binary("le")),
    "eq __eq__": _binary("eq"),
    "ne not_equal __ne__": _binary("ne"),
    **{f"bitwise_{op} __{op}__": _binary(op) for op in ("and", "or", "xor")},
    "bitwise_not __invert__": _unary("not"),
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
    "minimum min": _extreme("minimum"),
    "maximum max": _extreme("maximum"),
    "clamp clip": _clamp,
    "clamp_min": lambda trace, input, min: _clamp(trace, input, min=min),
    "clamp_max": lambda trace, input, max: _clamp(trace, input, max=max),
    "torch.where": _where,
    "where": lambda trace, input, condition, other: _where(trace, condition, input, other),
    "masked_fill": lambda trace, input, mask, value: _where(
        trace, mask, _full_like(trace, input, value), input
    ),
    "to type_as": _to,
    "type": _cast,
    "float": _cast_to(torch.float32),
    "double": _cast_to(torch.float64),
    "half": _cast_to(torch.float16),
    "bfloat16": _cast_to(torch.bfloat16),
    "long": _cast_to(torch.int64),
    "int": _cast_to(torch.int32),
    "short": _cast_to(torch.int16),
    "char": _cast_to(torch.int8),
    "byte": _cast_to(torch.uint8),
    "bool": _cast_to(torch.bool),
    "detach": _unary("detach"),
    "full_like": _full_like,
    "zeros_like": lambda trace, input, **options: _full_like(trace, input, 0, **options),
    "ones_like": lambda trace, input, **options: _full_like(trace, input, 1, **options),
    "dot matmul __matmul__": _dot,
    "__getitem__": _index,
}
OPERATIONS = {name: operation for names, operation in _NAMED.items() for name in names.split()}
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    OPERATIONS[f"__r{_name}__"] = _swapped(OPERATIONS[f"__{_name}__"])
    OPERATIONS[f"__i{_name}__"] = _in_place(OPERATIONS[f"__{_name}__"])
for _name in ("add", "sub", "mul", "div"):
    OPERATIONS[f"{_name}_"] = _in_place(OPERATIONS[_name])
OPERATIONS["__rmatmul__"] = _swapped(_dot)
OPERATIONS["__rdiv__"] = OPERATIONS["__rtruediv__"]

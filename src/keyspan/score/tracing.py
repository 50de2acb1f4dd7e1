"""Calling a score function on stand-ins, to record what it does.

This runs on every call, so that a call sees the function's current tensors and numbers. It is plain
Python that takes a few microseconds an operation, and that `torch.compile` can follow. Types are
promoted here, as PyTorch promotes tensors without axes.
"""

from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from keyspan.score.form import ScoreMod
from keyspan.score.steps import COMPARISONS, POSITIONS

ScoreFunction: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

_TYPES = {
    getattr(torch, name): name
    for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
}
_LONGEST_DOT = 256  # each term becomes steps of its own


def _refuse(what: str, advice: str = "") -> NoReturn:
    advice = advice or (
        "Use arithmetic, comparisons, where, abs, clamp, minimum, maximum, exp, exp2, log, tanh, "
        "sigmoid, sqrt, sin, cos, powers, //, %, & | ^ ~, casts, indexing and dot."
    )
    raise ValueError(f"score_mod uses {what}, which keyspan cannot fuse. {advice}")


class Value:
    """Stands for a tensor without axes that has a value in each cell."""

    __array_ufunc__ = None  # NumPy's numbers then leave their operators to this class

    def __init__(self, trace: "_Trace", line: int, dtype: torch.dtype) -> None:
        self._trace = trace
        self._line = line
        self.dtype = dtype
        self.device = trace.device
        self.shape: tuple[int, ...] = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> "Value":
        kwargs = kwargs or {}
        # Another library's operator may have the name of one of PyTorch's, and another meaning.
        is_foreign = getattr(function, "__module__", None) not in _TORCH_MODULES
        name = str(function) if is_foreign else function.__name__
        if name not in _OPERATIONS:
            _refuse(name)
        if name == "where" and function is not torch.where:
            name = "where_method"
        return _call(_find_trace([*args, *kwargs.values()]), name, args, kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(name)

    def __bool__(self) -> NoReturn:
        _refuse(
            "a cell's value as a Python bool (if, and, or, not, min, max)",
            "Use torch.where, & | ~, torch.minimum and torch.maximum.",
        )

    def __index__(self) -> NoReturn:
        _refuse(
            "a cell's value as a Python number (int, float, math, an index into a list)",
            "Use PyTorch's functions and casts, and index tensors only.",
        )

    def __iter__(self) -> NoReturn:
        _refuse("iteration")


class _Part(Value):
    """Stands for a tensor that is indexed along some of its axes, as in `table[head]`."""

    def __init__(self, trace: "_Trace", tensor: Tensor, indices: list[int | None]) -> None:
        super().__init__(trace, -1, tensor.dtype)
        self._tensor = tensor
        self._indices = indices  # for each axis, the line of its index if it has one yet
        self.shape = tuple(tensor.shape[axis] for axis, x in enumerate(indices) if x is None)


def _find_trace(arguments: Any) -> Any:
    for x in arguments:
        if isinstance(x, Value):
            return x._trace
        if isinstance(x, tuple | list) and (trace := _find_trace(x)) is not None:
            return trace
    return None


def _number_type(x: Any) -> torch.dtype:
    """The type that a Python or NumPy number has by itself."""
    if isinstance(x, bool | np.bool_):
        return torch.bool
    if isinstance(x, int | np.integer | torch.SymInt):
        return torch.int64
    if isinstance(x, float | np.floating | torch.SymFloat):
        return torch.get_default_dtype()
    raise TypeError(f"score_mod computes with a {type(x).__name__}. Use tensors and real numbers.")


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def _common_type(*operands: Any) -> torch.dtype:
    """The operands' promoted type. A number counts only if it is of a higher kind."""
    tensors = numbers = torch.bool
    for x in operands:
        if isinstance(x, Value | Tensor):
            tensors = torch.promote_types(tensors, x.dtype)
        else:
            numbers = torch.promote_types(numbers, _number_type(x))
    return numbers if _kind(numbers) > _kind(tensors) else tensors


class _Trace:
    """The record of one call so far, and the values that it refers to."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_gradients = torch.is_grad_enabled()
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self.floats: list[float] = []
        self.ints: list[int] = []
        self._places: list[tuple[Tensor, int, int]] = []

    def record(self, op: str, dtype: torch.dtype, *numbers: int) -> Value:
        if dtype not in _TYPES:
            raise TypeError(f"score_mod computes in {dtype}. Cast that tensor to a common type.")
        self.lines.append(f"{op} {_TYPES[dtype]} {' '.join([str(x) for x in numbers])}")
        return Value(self, len(self.lines) - 1, dtype)

    def line(self, x: Any, dtype: torch.dtype) -> int:
        """The line that holds any operand in `dtype`."""
        if not isinstance(x, Value | Tensor):
            return self._number(x, dtype)._line
        value = self.scalar(x)
        if value.dtype != dtype:
            value = self.record("promote", dtype, value._line)
        return value._line

    def _number(self, x: Any, dtype: torch.dtype) -> Value:
        if _number_type(x).is_floating_point:
            self.floats.append(float(x))
            return self.record("float", dtype, len(self.floats) - 1)
        if not isinstance(x, torch.SymInt):
            x = int(x)
            if not -(2**63) <= x < 2**63:
                raise ValueError(f"score_mod uses {x}, which is past 64 bits. Write it as a float.")
        self.ints.append(x)
        return self.record("int", dtype, len(self.ints) - 1)

    def scalar(self, x: Value | Tensor) -> Value:
        """`x` as one value for each cell. A tensor must have one entry left."""
        if isinstance(x, Tensor):
            x = _Part(self, x, [None] * x.ndim)
        if x._trace is not self:
            raise ValueError("score_mod kept a value from an earlier call. Compute it anew.")
        if not isinstance(x, _Part):
            return x
        if any(size != 1 for size in x.shape):
            raise ValueError(
                f"score_mod computes with a tensor of shape {tuple(x.shape)}, but it gives one "
                "score at a time. Index every axis of that tensor."
            )
        indices = [self.line(0, torch.int64) if line is None else line for line in x._indices]
        return self.record("read", x.dtype, *self.place(x._tensor), *indices)

    def place(self, tensor: Tensor) -> tuple[int, int]:
        """A tensor's number among `tensors`, and where its sizes start in `ints`."""
        for known, number, sizes in self._places:
            if known is tensor:
                return number, sizes
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError("score_mod reads a sparse or nested tensor. Use an ordinary one.")
        if tensor.device != self.device and tensor.ndim:
            raise ValueError(
                f"score_mod reads a tensor on {tensor.device}, but q is on {self.device}. Move it."
            )
        number, sizes = len(self.tensors), len(self.ints)
        self._places.append((tensor, number, sizes))
        self.ints.extend(tensor.shape)
        if tensor.numel() == 0:  # a hidden cell reads entry 0, so there has to be one
            tensor = tensor.sum().expand([max(size, 1) for size in tensor.shape])
        self.tensors.append(tensor if tensor.ndim else tensor.to(self.device))
        return number, sizes

    def apply(self, op: str, *operands: Any) -> Value:
        """An operation on operands that are promoted to one type."""
        dtype = _common_type(*operands)
        if op in _OF_FLOATS and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        is_bitwise = op in ("and", "or", "xor", "not")
        if dtype.is_floating_point if is_bitwise else dtype == torch.bool and op in _NOT_OF_BOOLS:
            raise TypeError(f"score_mod applies '{op}' to {dtype}. Cast the operands first.")
        lines = [self.line(x, dtype) for x in operands]
        return self.record(op, torch.bool if op in COMPARISONS else dtype, *lines)


_OF_FLOATS = ("div", "exp", "exp2", "log", "sin", "cos", "tanh", "sigmoid", "sqrt")
_NOT_OF_BOOLS = ("sub", "neg", "abs", "pow", "floor_divide", "trunc_divide", "remainder")
_TORCH_MODULES = (None, "torch", "torch._tensor", "torch._C", "torch.functional", "torch._C._nn")
_TORCH_MODULES += ("torch.nn.functional",)


def _index(trace: _Trace, source: Any, key: Any) -> Value:
    if isinstance(source, Tensor):
        source = _Part(trace, source, [None] * source.ndim)
    if not isinstance(source, _Part):
        _refuse("an index into a single value", "Index only the tensors that it reads.")
    tensor, indices = source._tensor, list(source._indices)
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
            _refuse(f"{entry} as an index", "Index with integers and slices.")
        elif _kind(dtype := _common_type(entry)) != 1 or dtype == torch.uint8:
            raise TypeError(f"score_mod indexes with {dtype}. Cast the index with .long().")
        else:
            indices[axis] = trace.line(entry, torch.int64)
    part = _Part(trace, tensor, indices)
    return part if part.shape else trace.scalar(part)


def _dot(trace: _Trace, input: Any, tensor: Any) -> Value:
    parts = [
        _Part(trace, x, [None] * x.ndim) if isinstance(x, Tensor) else x for x in (input, tensor)
    ]
    shapes = [tuple(x.shape) if isinstance(x, Value) else () for x in parts]
    if len(shapes[0]) != 1 or shapes[0] != shapes[1] or not 0 < shapes[0][0] <= _LONGEST_DOT:
        _refuse(
            f"dot on shapes {shapes[0]} and {shapes[1]}",
            f"Pass two rows of tensors, of one length up to {_LONGEST_DOT}.",
        )
    if input.dtype != tensor.dtype:
        raise TypeError(f"score_mod takes a dot of {input.dtype} and {tensor.dtype}. Cast one.")
    lines = []
    for part in parts:
        given = [line for line in part._indices if line is not None]
        axis = part._indices.index(None)
        lines.append(trace.record("vector", part.dtype, *trace.place(part._tensor), axis, *given))
    return trace.record("dot", input.dtype, lines[0]._line, lines[1]._line, int(shapes[0][0]))


def _where(trace: _Trace, condition: Any, input: Any, other: Any) -> Value:
    if (given := _common_type(condition)) != torch.bool:
        raise TypeError(f"score_mod gives where a condition of {given}. Pass a comparison.")
    dtype = _common_type(input, other)
    lines = trace.line(condition, torch.bool), trace.line(input, dtype), trace.line(other, dtype)
    return trace.record("where", dtype, *lines)


def _clamp(trace: _Trace, input: Any, min: Any = None, max: Any = None) -> Value:
    if min is None and max is None:
        raise ValueError("score_mod calls clamp with no bound. Pass min or max.")
    if min is not None:
        input = trace.apply("clamp_min", input, min)
    return input if max is None else trace.apply("clamp_max", input, max)


def _divide(trace: _Trace, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode not in (None, "floor", "trunc"):
        _refuse(f"rounding_mode={rounding_mode!r}", "Pass None, 'floor' or 'trunc'.")
    return trace.apply("div" if rounding_mode is None else f"{rounding_mode}_divide", input, other)


def _power(trace: _Trace, input: Any, exponent: Any) -> Value:
    if isinstance(exponent, int) and exponent < 0 and not _common_type(input).is_floating_point:
        raise ValueError("score_mod raises an integer to a negative power. Cast it to a float.")
    return trace.apply("pow", input, exponent)


def _cast(trace: _Trace, input: Any, dtype: torch.dtype) -> Value:
    if isinstance(input, _Part):
        return _Part(trace, input._tensor.to(dtype), input._indices)
    if isinstance(input, Tensor):
        input = trace.scalar(input)
    return input if input.dtype == dtype else trace.record("cast", dtype, trace.scalar(input)._line)


def _to(trace: _Trace, input: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Any:
    """`Tensor.to`. All of a function runs on one device."""
    for target in targets:
        if isinstance(target, Value | Tensor | torch.dtype):
            dtype = target if isinstance(target, torch.dtype) else target.dtype
    if isinstance(input, Tensor):
        return input.to(trace.device, dtype)
    return input if dtype is None else _cast(trace, input, dtype)


def _full_like(
    trace: _Trace, input: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Value:
    dtype = dtype or input.dtype
    return trace.record("cast", dtype, trace.line(fill_value, dtype))


def _logical(op: str) -> Callable[..., Value]:
    return lambda trace, *operands: trace.apply(
        op, *[_cast(trace, x, torch.bool) for x in operands]
    )


def _unary(op: str) -> Callable[..., Value]:
    return lambda trace, input: trace.apply(op, input)


def _binary(op: str) -> Callable[..., Value]:
    return lambda trace, input, other: trace.apply(op, input, other)


def _scaled(op: str) -> Callable[..., Value]:
    def operation(trace: _Trace, input: Any, other: Any, *, alpha: Any = None) -> Value:
        return trace.apply(op, input, other if alpha is None else other * alpha)

    return operation


def _extreme(op: str) -> Callable[..., Value]:
    def operation(trace: _Trace, input: Any, other: Any) -> Value:
        if not isinstance(other, Value | Tensor):  # to `min` and `max`, a number is an axis
            _refuse(f"{op} with a number", "Use clamp.")
        return trace.apply(op, input, other)

    return operation


def _swapped(operation: Callable[..., Value]) -> Callable[..., Value]:
    return lambda trace, input, other: operation(trace, other, input)


def _in_place(operation: Callable[..., Value]) -> Callable[..., Value]:
    def changed(trace: _Trace, input: Any, other: Any) -> Value:
        if isinstance(input, Tensor | _Part):
            _refuse("an in-place change of a tensor", "Write x = x + y.")
        result = operation(trace, input, other)
        if _kind(result.dtype) > _kind(input.dtype):
            raise TypeError(f"score_mod writes {result.dtype} into {input.dtype}. Write x = x + y.")
        input._line = trace.line(result, input.dtype)
        return input

    return changed


def _cast_to(dtype: torch.dtype) -> Callable[..., Value]:
    return lambda trace, input: _cast(trace, input, dtype)


# Each operation, under the names that it has as a function of `torch` or a method of a tensor.
_NAMED: dict[str, Callable[..., Value]] = {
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
    "where": _where,
    "where_method": lambda trace, input, condition, other: _where(trace, condition, input, other),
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
_OPERATIONS = {name: operation for names, operation in _NAMED.items() for name in names.split()}
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _OPERATIONS[f"__r{_name}__"] = _swapped(_OPERATIONS[f"__{_name}__"])
    _OPERATIONS[f"__i{_name}__"] = _in_place(_OPERATIONS[f"__{_name}__"])
for _name in ("add", "sub", "mul", "div"):
    _OPERATIONS[f"{_name}_"] = _in_place(_OPERATIONS[_name])
_OPERATIONS["__rdiv__"] = _OPERATIONS["__rtruediv__"]


def _call(trace: _Trace, name: str, args: Any, kwargs: Any) -> Value:
    if name not in _OPERATIONS:
        _refuse(name)
    if trace.has_gradients and not torch.is_grad_enabled():
        _refuse(
            f"{name} inside an autograd.Function or under no_grad",
            "Write it with PyTorch's own functions, and stop a gradient with .detach().",
        )
    try:
        return _OPERATIONS[name](trace, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # not from binding the arguments
            raise
        _refuse(f"{name} with {len(args)} operands and the options {sorted(kwargs)}")


def _method(name: str) -> Callable[..., Value]:
    return lambda self, *args, **kwargs: _call(self._trace, name, (self, *args), kwargs)


for _name in (*_OPERATIONS, "__lshift__", "__rshift__", "__rlshift__", "__rrshift__", "__round__"):
    setattr(Value, _name, _method("where_method" if _name == "where" else _name))


class _Tokens(TorchFunctionMode):
    """Lets an empty tensor stand for each `Value`, while `torch.compile` follows a function.

    The compiler cannot follow `table[value, value]` or `~value`, but hands both to a mode.
    """

    def __init__(self) -> None:
        self.values: dict[Tensor, Value] = {}

    def token(self, value: Value) -> Tensor:
        token = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        self.values[token] = value
        return token

    def value(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(self.value(item) for item in x)
        if isinstance(x, np.ndarray):  # as which the compiler holds NumPy's numbers
            return torch.as_tensor(x)
        return self.values.get(x, x) if isinstance(x, Tensor) else x

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands, options = self.value(args), {name: self.value(x) for name, x in kwargs.items()}
        if function.__name__ == "__get__" or _find_trace([operands, *options.values()]) is None:
            return function(*args, **kwargs)
        result = Value.__torch_function__(function, types, operands, options)
        return self.token(result) if isinstance(result, Value) else result


def _call_on_tokens(function: ScoreFunction, inputs: list[Value]) -> Any:
    mode = _Tokens()
    tokens = [mode.token(value) for value in inputs]
    with mode:
        result = function(*tokens)
    return mode.value(result)


def trace(function: ScoreFunction, dtype: torch.dtype, device: torch.device) -> ScoreMod:
    """What `function` does to scores of `dtype`, with the tensors and numbers that it has now."""
    if isinstance(function, ScoreMod):  # `keyspan.distributed` traces first, to wrap the tensors
        return function
    if not callable(function):
        raise TypeError(
            f"score_mod is a {type(function).__name__}. Pass a function of "
            "(score, batch, head, q_idx, kv_idx), or pass a tensor as bias."
        )
    recorder = _Trace(device)
    inputs: list[Any] = [recorder.record("score", dtype)]
    inputs += [recorder.record(name, torch.int64) for name in POSITIONS]
    is_followed = torch.compiler.is_dynamo_compiling()
    result = _call_on_tokens(function, inputs) if is_followed else function(*inputs)
    if not isinstance(result, Value | Tensor | int | float):
        raise TypeError(f"score_mod returned a {type(result).__name__}. Return the new score.")
    if _common_type(result) == torch.bool:
        raise TypeError(
            "score_mod returned a bool, as a mask_mod does. Return the new score, such as "
            "torch.where(visible, score, -torch.inf)."
        )
    recorder.record("promote", dtype, recorder.line(result, dtype))
    return ScoreMod(";".join(recorder.lines), recorder.tensors, recorder.floats, recorder.ints)

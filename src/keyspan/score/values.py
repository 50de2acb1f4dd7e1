"""The stand-ins that a score function is called with, and the record that they write.

Types are promoted here, as PyTorch promotes tensors without axes.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from keyspan.score.evaluation import widest_float
from keyspan.score.steps import COMPARISONS
from keyspan.torch_internals import FUNCTION_MODULES

_TYPES = {
    getattr(torch, name): name
    for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
}
_OF_FLOATS = ("div", "exp", "exp2", "log", "sin", "cos", "tanh", "sigmoid", "sqrt")
_NOT_OF_BOOLS = ("sub", "neg", "abs", "pow", "floor_divide", "trunc_divide", "remainder")
_BINARY_OPERATORS = "add sub mul truediv floordiv mod pow and or xor matmul lshift rshift"
_OTHER_OPERATORS = "neg pos abs invert round lt le gt ge eq ne getitem"


def refuse(what: str, advice: str = "") -> NoReturn:
    advice = advice or (
        "Use arithmetic, comparisons, where, abs, clamp, minimum, maximum, exp, exp2, log, tanh, "
        "sigmoid, sqrt, sin, cos, powers, //, %, & | ^ ~, casts, indexing and dot."
    )
    raise ValueError(f"score_mod uses {what}, which keyspan cannot fuse. {advice}")


class StandIn:
    """Stands for a tensor without axes that has a value in each cell."""

    __array_ufunc__ = None  # NumPy's numbers then leave their operators to this class

    def __init__(self, trace: "Trace", line: int, dtype: torch.dtype) -> None:
        self.trace = trace
        self.line = line
        self.dtype = dtype
        self.device = trace.device
        self.shape: tuple[int, ...] = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> "StandIn":
        kwargs = kwargs or {}
        # Another library's operator may have the name of one of PyTorch's, and another meaning.
        module = getattr(function, "__module__", None)
        name = function.__name__ if module in FUNCTION_MODULES else str(function)
        if module == operator.add.__module__:  # a strict export hands over Python's operators
            name = f"__{function.__name__.rstrip('_')}__"
        trace = find_trace([*args, *kwargs.values()])
        return trace.call("torch.where" if function is torch.where else name, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., "StandIn"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self.trace.operations:
            refuse(name)
        return lambda *args, **kwargs: self.trace.call(name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        refuse(
            "a cell's value as a Python bool (if, and, or, not, min, max)",
            "Use torch.where, & | ~, torch.minimum and torch.maximum.",
        )

    def __index__(self) -> NoReturn:
        refuse(
            "a cell's value as a Python number (int, float, math, an index into a list)",
            "Use PyTorch's functions and casts, and index tensors only.",
        )

    def __iter__(self) -> NoReturn:
        refuse("iteration")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        refuse("a cell's value in NumPy", "Make the array a tensor with torch.as_tensor.")


def _define_operator(name: str) -> None:
    setattr(StandIn, name, lambda *operands: operands[0].trace.call(name, operands, {}))


for _name in _BINARY_OPERATORS.split():
    for _side in ("", "r", "i"):
        _define_operator(f"__{_side}{_name}__")
for _name in _OTHER_OPERATORS.split():
    _define_operator(f"__{_name}__")


class IndexedTensor(StandIn):
    """Stands for a tensor that is indexed along some of its axes, as in `table[head]`."""

    def __init__(self, trace: "Trace", tensor: Tensor, indices: list[int | None]) -> None:
        super().__init__(trace, -1, tensor.dtype)
        self.tensor = tensor
        self.indices = indices  # for each axis, the line of its index if it has one yet
        self.shape = tuple(tensor.shape[axis] for axis, x in enumerate(indices) if x is None)


def find_trace(arguments: Any) -> Any:
    for x in arguments:
        if isinstance(x, StandIn):
            return x.trace
        if isinstance(x, tuple | list) and (trace := find_trace(x)) is not None:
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


BOOLEAN, INTEGER, FLOATING = range(3)  # the kinds of types, in the order of promotion


def kind_of(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return FLOATING
    return BOOLEAN if dtype == torch.bool else INTEGER


def common_type(*operands: Any) -> torch.dtype:
    """The operands' promoted type. A number counts only if it is of a higher kind."""
    tensors = numbers = torch.bool
    for x in operands:
        if isinstance(x, StandIn | Tensor):
            tensors = torch.promote_types(tensors, x.dtype)
        else:
            numbers = torch.promote_types(numbers, _number_type(x))
    return numbers if kind_of(numbers) > kind_of(tensors) else tensors


class Trace:
    """The record of one call so far, and the values that it refers to."""

    def __init__(
        self, device: torch.device, operations: Mapping[str, Callable[..., StandIn]]
    ) -> None:
        self.operations = operations
        self.device = device
        self.has_gradients = torch.is_grad_enabled()
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self.floats: list[float] = []
        self.ints: list[int] = []
        self._places: list[tuple[Tensor, int, int]] = []

    def call(self, name: str, args: Any, kwargs: Any) -> StandIn:
        """Record the operation that PyTorch calls `name`, or refuse it."""
        if name not in self.operations:
            refuse(name)
        if self.has_gradients and not torch.is_grad_enabled():
            refuse(
                f"{name} inside an autograd.Function or under no_grad",
                "Write it with PyTorch's own functions, and stop a gradient with .detach().",
            )
        try:
            return self.operations[name](self, *args, **kwargs)
        except TypeError as error:
            # An error from inside the operation is its own. Any other came from its arguments.
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            refuse(f"{name} with {len(args)} operands and the options {sorted(kwargs)}")

    def record(self, op: str, dtype: torch.dtype, *numbers: int) -> StandIn:
        if dtype not in _TYPES:
            raise TypeError(f"score_mod computes in {dtype}. Cast that tensor to a common type.")
        self.lines.append(f"{op} {_TYPES[dtype]} {' '.join([str(x) for x in numbers])}")
        return StandIn(self, len(self.lines) - 1, dtype)

    def line(self, x: Any, dtype: torch.dtype) -> int:
        """The line that holds any operand in `dtype`."""
        if not isinstance(x, StandIn | Tensor):
            return self._number(x, dtype).line
        value = self.scalar(x)
        if value.dtype != dtype:
            value = self.record("promote", dtype, value.line)
        return value.line

    def _number(self, x: Any, dtype: torch.dtype) -> StandIn:
        if _number_type(x).is_floating_point and torch.compiler.is_dynamo_compiling():
            # A graph takes a float that changes only as a factor of a tensor.
            factor = self.scalar(
                torch.ones((), dtype=widest_float(self.device), device=self.device) * x
            )
            return self.record("promote", dtype, factor.line)
        if _number_type(x).is_floating_point:
            self.floats.append(float(x))
            return self.record("float", dtype, len(self.floats) - 1)
        if not isinstance(x, torch.SymInt):
            x = int(x)
            # To the compiler a dynamic size is an int too, which the comparison would constrain.
            if not (torch.compiler.is_dynamo_compiling() or -(2**63) <= x < 2**63):
                raise ValueError(f"score_mod uses {x}, which is past 64 bits. Write it as a float.")
        self.ints.append(x)
        return self.record("int", dtype, len(self.ints) - 1)

    def scalar(self, x: StandIn | Tensor) -> StandIn:
        """`x` as one value for each cell. A tensor must have one entry left."""
        if isinstance(x, Tensor):
            x = IndexedTensor(self, x, [None] * x.ndim)
        if x.trace is not self:
            raise ValueError("score_mod kept a value from an earlier call. Compute it anew.")
        if not isinstance(x, IndexedTensor):
            return x
        if any(size != 1 for size in x.shape):
            raise ValueError(
                f"score_mod computes with a tensor of shape {tuple(x.shape)}, but it gives one "
                "score at a time. Index every axis of that tensor."
            )
        indices = [self.line(0, torch.int64) if line is None else line for line in x.indices]
        return self.record("read", x.dtype, *self.place(x.tensor), *indices)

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

    def apply(self, op: str, *operands: Any) -> StandIn:
        """An operation on operands that are promoted to one type."""
        dtype = common_type(*operands)
        if op in _OF_FLOATS and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        bitwise_on_floats = dtype.is_floating_point and op in ("and", "or", "xor", "not")
        arithmetic_on_bools = dtype == torch.bool and op in _NOT_OF_BOOLS
        if bitwise_on_floats or arithmetic_on_bools:
            raise TypeError(f"score_mod applies '{op}' to {dtype}. Cast the operands first.")
        lines = [self.line(x, dtype) for x in operands]
        return self.record(op, torch.bool if op in COMPARISONS else dtype, *lines)

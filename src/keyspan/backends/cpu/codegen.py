"""Two more ways to give Numba code a function, beside those in `jit`.

A `primitive` is written as LLVM instructions, which are emitted at each call. A function whose name
starts with `emit_` writes such instructions, and returns LLVM values. A `shared` function is
compiled once and linked. Both kinds take keyword arguments.
"""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from keyspan.backends.jit import Function, named_intrinsic, native

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()

Builder: TypeAlias = Any  # llvmlite's IRBuilder
Value: TypeAlias = Any  # an LLVM value

_PLAIN_TYPES = {int: types.int64, float: types.float32, bool: types.boolean, None: types.void}

_shared: dict[str, Function] = {}


def numba_type(annotation: Any) -> Any:
    """The Numba type for a plain type, a NamedTuple of integers, or `Annotated[Any, that type]`."""
    if hasattr(annotation, "__metadata__"):
        return annotation.__metadata__[0]
    if hasattr(annotation, "_fields"):
        return types.NamedUniTuple(types.int64, len(annotation._fields), annotation)
    return _PLAIN_TYPES[annotation]


def _signature_of(function: Function) -> Any:
    declared = inspect.signature(function)
    arguments = [numba_type(parameter.annotation) for parameter in declared.parameters.values()]
    return numba_type(declared.return_annotation)(*arguments)


def _intrinsic(signature: Any, names: list[str], emit: Function) -> Any:
    def define(*_: Any) -> Any:
        return signature, lambda context, builder, _, values: emit(builder, *values)

    return named_intrinsic(names, define)


def primitive(signature: Any) -> Callable[[Function], Any]:
    """Make `emit(builder, *values)` callable from Numba code, with this Numba signature."""

    def decorate(emit: Function) -> Any:
        _, *names = inspect.signature(emit).parameters
        return _intrinsic(signature, names[: len(signature.args)], emit)

    return decorate


def shared(function: Function) -> Any:
    """Compile a function once, with the types of its annotations, for all kernels that call it.

    Numba would otherwise copy it into each caller and optimise it again, up every level of calls.
    """
    name = f"keyspan.{function.__name__}"
    signature = _signature_of(function)
    result = I1 if signature.return_type == types.boolean else I8.as_pointer()
    _shared[name] = function

    def emit(builder: Builder, *values: Value) -> Value:
        return call(builder, name, result, *values)

    return _intrinsic(signature, list(inspect.signature(function).parameters), emit)


@functools.cache
def _link(name: str) -> Any:
    compiled = native(_shared[name], _signature_of(_shared[name]))
    binding.add_symbol(name, compiled.address)
    return compiled


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects, and Python would search them for garbage many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def compile_kernel(kernel: Function) -> Any:
    """`kernel` as a C function, linked with the shared functions that it may call."""
    with _collector_paused():
        for name in list(_shared):
            _link(name)
        return native(kernel, _signature_of(kernel))


def record_reader(record: Any) -> Any:
    """A primitive that takes an address, and gives the record of this Numba type that is there."""
    pointer = ir.ArrayType(I8, record.size).as_pointer()
    return primitive(record(types.int64))(lambda builder, at: builder.inttoptr(at, pointer))


def call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    """Emit a call to the function or LLVM intrinsic `name`, which returns the type `result`."""
    function_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


@contextlib.contextmanager
def rolled_loop(builder: Builder, count: Value) -> Iterator[Value]:
    """Emit a loop of one or more turns, which yields its index and which LLVM may not unroll.

    Unrolled, a loop over many rows runs out of registers for their addresses.
    """
    before = builder.block
    body = builder.append_basic_block()
    after = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    yield index
    following = builder.add(index, I64(1))
    index.add_incoming(I64(0), before)
    index.add_incoming(following, builder.block)
    latch = builder.cbranch(builder.icmp_signed("!=", following, count), body, after)
    # LLVM wants a loop's options in a node whose first operand is the node itself.
    module = builder.module
    options = module.add_metadata([module.get_unique_name(body.name)])
    options.operands = (options, module.add_metadata(["llvm.loop.unroll.disable"]))
    latch.set_metadata("llvm.loop", options)
    builder.position_at_end(after)


def opaque(builder: Builder, x: Value) -> Value:
    """The integer `x`, of which the optimiser then knows nothing. No instruction is emitted."""
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [x], side_effect=False)

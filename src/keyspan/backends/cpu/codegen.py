"""Two ways to give Numba code a function: as LLVM instructions, or compiled once and linked."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from keyspan.backends.jit import native

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()

Builder: TypeAlias = Any
Value: TypeAlias = Any
Function = Callable[..., Any]

_shared: dict[str, tuple[Function, Any]] = {}


def primitive(signature: Any) -> Callable[[Function], Any]:
    """Make `emit(builder, *values)` callable from Numba code. It is emitted at each call."""

    def decorate(emit: Function) -> Any:
        def typer(typing_context: Any, *given: Any) -> Any:
            def generate(context: Any, b: Builder, _: Any, packed: Any) -> Value:
                values = zip(cgutils.unpack_tuple(b, packed[0]), given, signature.args, strict=True)
                return emit(b, *(context.cast(b, *value) for value in values))

            return signature.return_type(types.StarArgTuple.from_types(given)), generate

        return intrinsic(typer)

    return decorate


@contextlib.contextmanager
def rolled_loop(b: Builder, count: Value) -> Iterator[Value]:
    """A loop of one or more turns, which yields its index and which LLVM may not unroll.

    Unrolled, a loop over many rows runs out of registers for their addresses.
    """
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    index = b.phi(I64)
    yield index
    following = b.add(index, I64(1))
    index.add_incoming(I64(0), before)
    index.add_incoming(following, b.block)
    latch = b.cbranch(b.icmp_signed("!=", following, count), body, after)
    name = b.module.add_metadata([b.module.get_unique_name(body.name)])
    name.operands = (name, b.module.add_metadata(["llvm.loop.unroll.disable"]))
    latch.set_metadata("llvm.loop", name)
    b.position_at_end(after)


def opaque(b: Builder, x: Value) -> Value:
    """`x`, by a way that LLVM cannot see through. No instruction is emitted."""
    return b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [x], side_effect=False)


def record_reader(record: Any) -> Any:
    """A primitive that takes an address for a record of this Numba type."""
    pointer = ir.ArrayType(I8, record.size).as_pointer()
    return primitive(record(types.int64))(lambda b, at: b.inttoptr(at, pointer))


def call(b: Builder, name: str, result: Any, *values: Value) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def shared(*arguments: Any, returns: Any = types.void) -> Callable[[Function], Any]:
    """Compile a function once, for all the kernels that call it.

    Numba would otherwise copy it into each caller and optimise it again, up every level of calls.
    """

    def decorate(function: Function) -> Any:
        name, signature = f"keyspan.{function.__name__}", returns(*arguments)
        _shared[name] = function, signature

        def emit(b: Builder, *values: Value) -> Value:
            return call(b, name, I1 if returns == types.boolean else I8.as_pointer(), *values)

        return primitive(signature)(emit)

    return decorate


@functools.cache
def _link(name: str) -> Any:
    compiled = native(*_shared[name])
    binding.add_symbol(name, compiled.address)
    return compiled


@functools.cache
def kernel(function: Function, job_type: Any) -> Any:
    """`function(job)` as a C function, with the shared functions that it may call."""
    for name in list(_shared):
        _link(name)
    return native(function, types.void(job_type))

"""Compiling with Numba. A function is one of three kinds, by who calls it.

    entry     Python
    native    C, such as OpenMP
    inner     other compiled code

None uses fastmath, which would remove the handling of NaN and Inf that the promises rest on.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numba
from numba import types
from numba.core import ccallback, codegen, compiler, registry
from numba.extending import intrinsic

from keyspan.backends.cache import DiskCache

Function = Callable[..., Any]

_ERROR_MODEL = "numpy"  # a division has no check for zero


def entry(function: Function) -> Any:
    """A function that Python calls. Its first call compiles it, or loads it from disk.

    It must fill arrays that it is given, and return only numbers. To return an array Numba runs
    Python code, in which a Ctrl-C would turn into a SystemError.
    """
    compiled = numba.njit(function, nogil=True, no_cfunc_wrapper=True, error_model=_ERROR_MODEL)
    compiled._cache = DiskCache(function)
    return compiled


def native(function: Function, signature: Any) -> Any:
    """`function` as a C function, which is compiled or loaded from disk now."""
    both_types = signature.args, signature.return_type
    compiled: Any = ccallback.CFunc(function, both_types, {}, {"error_model": _ERROR_MODEL})
    compiled._cache = DiskCache(function)
    compiled.compile()
    return compiled


def named_intrinsic(names: Iterable[str], define: Function) -> Any:
    """A Numba intrinsic whose arguments may be passed by position, or by these names.

    `define(*argument_types)` returns its signature, and a function that emits a call.
    """
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    declared = inspect.Signature([inspect.Parameter(name, kind) for name in ("_context", *names)])

    def typer(*given: Any, **named: Any) -> Any:
        _, *argument_types = declared.bind(*given, **named).args
        return define(*argument_types)

    typer.__signature__ = declared  # type: ignore[attr-defined]
    return intrinsic(typer)


class _LinkedOnly(codegen.JITCodeLibrary):
    """Code that stays as plain LLVM IR, until it is optimised as part of its outermost caller.

    Numba would optimise it and make machine code of it, and again in each caller at every level.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        """Leave the code as it is."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


def inner(function: Function, always_inline: bool = False) -> Any:
    """A function that only compiled code calls. It is compiled when that code is."""
    flags = compiler.Flags()
    flags.nrt = flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = _ERROR_MODEL
    flags.forceinline = always_inline

    @functools.cache
    def compile_for(*argument_types: Any) -> Any:
        typing, target = registry.cpu_target.typing_context, registry.cpu_target.target_context
        library = _LinkedOnly(target.codegen(), function.__name__)
        return compiler.compile_extra(
            typing, target, function, argument_types, None, flags, {}, library
        )

    def define(*argument_types: Any) -> Any:
        # To Numba, each constant has a type of its own, and would get a copy of the function.
        compiled = compile_for(*map(types.unliteral, argument_types))

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            return context.call_internal(builder, compiled.fndesc, signature, values)

        return compiled.signature, emit

    return named_intrinsic(inspect.signature(function).parameters, define)


inlined = functools.partial(inner, always_inline=True)

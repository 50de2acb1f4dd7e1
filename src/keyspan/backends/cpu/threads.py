"""Running a kernel on PyTorch's threads.

Numba's own `parallel=True` would reset PyTorch's thread count, load a second OpenMP runtime and
kill forked workers. A kernel here is a C function that every thread calls with the same arguments,
and that takes its tasks from a counter in them.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import types

from keyspan.backends import FIRST_PROCESS
from keyspan.backends.cpu.codegen import I64, Builder, Value, primitive
from keyspan.backends.jit import native

TeamRunner = Callable[[int, Any, int], None]  # takes a kernel's address, its arguments, and threads

_WORTH_A_TEAM = 200_000  # multiply-adds; waking the threads takes about as long
_MOST_THREADS = 1024  # of the pool, which starts them only as they are needed

# On Linux and macOS, a library also gives the names of those that it links. On Windows it does not.
_LIBRARIES = "libtorch_cpu.so", "libtorch_cpu.dylib", "libiomp5md.dll", "libomp*.dll"


def _gnu_runner(library: Any) -> TeamRunner:
    parallel = library.GOMP_parallel
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return lambda kernel, arguments, threads: parallel(kernel, arguments, threads, 0)


class _SourceLocation(ctypes.Structure):
    """The `ident_t` that each function of Intel's and LLVM's OpenMP takes first."""

    _fields_ = (("flags", ctypes.c_int32 * 4), ("description", ctypes.c_char_p))


@primitive(types.void(types.int64, types.int64))
def _call_kernel(builder: Builder, kernel: Value, arguments: Value) -> None:
    pointer = ir.FunctionType(ir.VoidType(), [I64]).as_pointer()
    builder.call(builder.inttoptr(kernel, pointer), [arguments])


def _start_kernel(global_thread: int, team_thread: int, kernel: int, arguments: int) -> None:
    """What each thread of Intel's OpenMP calls: it passes two numbers that no kernel takes."""
    _call_kernel(kernel, arguments)


@functools.cache
def _compiled_start() -> Any:
    return native(_start_kernel, types.void(*[types.int64] * 4))


def _intel_runner(library: Any) -> TeamRunner:
    made_by_c_compiler = 2
    location = ctypes.pointer(_SourceLocation((0, made_by_c_compiler), b";keyspan;kernel;0;0;;"))
    this_thread = library.__kmpc_global_thread_num
    set_next_team_size = library.__kmpc_push_num_threads
    fork = library.__kmpc_fork_call
    fork.argtypes = [ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p]  # the others are variadic
    start = _compiled_start().address

    def run_on_team(kernel: int, arguments: Any, threads: int) -> None:
        passed = ctypes.c_void_p(kernel), arguments
        set_next_team_size(location, this_thread(location), threads)
        fork(location, len(passed), start, *passed)

    return run_on_team


@functools.cache
def openmp() -> TeamRunner | None:
    """The function that runs a kernel on PyTorch's OpenMP team, if it has one."""
    folder = Path(torch.__file__).parent / "lib"
    for path in (path for pattern in _LIBRARIES for path in folder.glob(pattern)):
        library = ctypes.CDLL(str(path))
        if hasattr(library, "GOMP_parallel"):
            return _gnu_runner(library)
        if hasattr(library, "__kmpc_fork_call"):
            return _intel_runner(library)
    return None


@functools.cache
def _pool(process: int) -> Any:
    """Python threads, for where there is no OpenMP team. Each process has its own."""
    from concurrent.futures import ThreadPoolExecutor  # it raises once the main thread has returned

    return ThreadPoolExecutor(_MOST_THREADS, "keyspan")


@functools.cache
def _callable(address: int) -> Callable[[Any], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def team_size(multiply_adds: int, thread_count: int) -> int:
    """All threads or one, since OpenMP ends the threads that a smaller team leaves out."""
    return thread_count if multiply_adds >= _WORTH_A_TEAM else 1


def run(kernel: Any, arguments: Any, threads: int, keep_alive: object) -> None:
    """Call `kernel(arguments)` on each of `threads` threads, and wait for them all.

    `keep_alive` owns the memory that the arguments point to.
    """
    on_this_thread = _callable(kernel.address)
    if threads == 1:
        on_this_thread(arguments)
    elif os.getpid() == FIRST_PROCESS and (on_team := openmp()):
        on_team(kernel.address, arguments, threads)
    else:
        others = []
        # A pool takes no work once the main thread has returned. This thread then does all tasks.
        with contextlib.suppress(RuntimeError):
            pool = _pool(os.getpid())
            for _ in range(threads - 1):
                # Each thread holds the memory, since Ctrl-C may unwind this one while they run.
                others.append(pool.submit(lambda _: on_this_thread(arguments), keep_alive))
        on_this_thread(arguments)
        for other in others:
            other.result()

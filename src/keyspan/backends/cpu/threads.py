"""Running a kernel on PyTorch's threads.

Numba's own `parallel=True` would reset PyTorch's thread count, load a second OpenMP runtime and
kill forked workers. A kernel here is a C function that every thread calls with the same arguments,
and that takes its tasks from a counter in them.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from keyspan.backends.process import FIRST_PROCESS

_WORTH_A_TEAM = 200_000  # multiply-adds; waking the threads takes about as long
_MOST_THREADS = 1024  # of the pool, which starts them only as they are needed


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """The function that runs a C function on PyTorch's OpenMP team, where that is GNU's."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return parallel


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Python threads, for where there is no OpenMP team. Each process has its own."""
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
    elif os.getpid() == FIRST_PROCESS and (on_team := _openmp()):
        on_team(kernel.address, arguments, threads, 0)
    else:
        # Each thread holds the memory, since Ctrl-C may unwind this one while they run.
        pool = _pool(os.getpid())
        others = [
            pool.submit(lambda _: on_this_thread(arguments), keep_alive) for _ in range(threads - 1)
        ]
        on_this_thread(arguments)
        for other in others:
            other.result()

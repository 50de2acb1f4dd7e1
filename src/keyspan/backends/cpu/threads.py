"""Running a kernel on PyTorch's threads.

Numba's own `parallel=True` would reset PyTorch's thread count, load a second OpenMP runtime and
kill forked workers. A kernel here is a C function that every thread calls with the same job, and
that takes its share of the work from a counter in it.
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


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """The entry to PyTorch's OpenMP team, where it has GNU's."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return parallel


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1024, "keyspan")  # threads start only as they are needed


@functools.cache
def _callable(address: int) -> Callable[[Any], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def team_size(work: int) -> int:
    """All threads or one: OpenMP ends the threads that a smaller team leaves out."""
    return torch.get_num_threads() if work >= _WORTH_A_TEAM else 1


def run(kernel: Any, job: Any, threads: int, memory: object) -> None:
    """Call `kernel(job)` on `threads` threads. `memory` owns all that the job points to."""
    alone, team = _callable(kernel.address), _openmp()
    if threads == 1:
        alone(job)
    elif team is not None and os.getpid() == FIRST_PROCESS:
        team(kernel.address, job, threads, 0)
    else:
        # Each holds the memory, since Ctrl-C may unwind this thread while they run.
        pool = _pool(os.getpid())
        others = [pool.submit(lambda _: alone(job), memory) for _ in range(threads - 1)]
        alone(job)
        for other in others:
            other.result()

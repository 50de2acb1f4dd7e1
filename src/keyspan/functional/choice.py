"""Which back end runs a call."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from keyspan import torch_internals

BACKENDS = ("cpu", "triton", "portable", "reference")
TRITON_MAX_DIM = 256


@functools.cache
def backend_module(name: str) -> Any:
    """Import a back end at its first use: Numba and Triton are slow to load."""
    return importlib.import_module(f"keyspan.backends.{'cpu.calls' if name == 'cpu' else name}")


def runs_on_cpu_kernels(x: Tensor) -> bool:
    return x.is_cpu and x.dtype != torch.float64


def choose_backend(name: str | None, q: Tensor, v: Tensor) -> str:
    """The fastest back end that is proven for these inputs, or `name` if it can run them."""
    if name is None:
        # Not "triton" for CUDA: its kernels have yet to pass the contract suite on a GPU.
        return "cpu" if runs_on_cpu_kernels(q) else "portable"
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}. Pass None or one of {BACKENDS}.")
    if name == "cpu" and not runs_on_cpu_kernels(q):
        raise ValueError(
            f'backend="cpu" takes float32, bfloat16 and float16 on the CPU, but q is {q.dtype} on '
            f'{q.device}. Pass backend=None or "portable".'
        )
    if name == "triton" and (obstacle := _obstacle_to_triton(q, v)):
        raise ValueError(f'backend="triton" {obstacle}. Pass backend=None or "portable".')
    return name


def _obstacle_to_triton(q: Tensor, v: Tensor) -> str | None:
    if q.dtype == torch.float64:
        return "takes float32, bfloat16 and float16, but q is torch.float64"
    if max(q.shape[3], v.shape[3]) > TRITON_MAX_DIM:
        return (
            f"takes head dims up to {TRITON_MAX_DIM}, but q's is {q.shape[3]} and v's {v.shape[3]}"
        )
    return _obstacle_here(q.device, q.dtype)


@torch_internals.assume_constant_result
def _obstacle_here(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        import triton
    except ImportError:
        return "needs Triton, which `pip install keyspan[gpu]` brings on Linux"
    if triton.knobs.runtime.interpret:
        wrong = "cannot run bfloat16 under TRITON_INTERPRET=1, which multiplies it wrongly"
        return wrong if dtype == torch.bfloat16 else None
    if device.type != "cuda" or torch.version.hip:
        return f"needs an NVIDIA GPU, or TRITON_INTERPRET=1, but q is on {device}"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"needs compute capability 8.0 or more, but {device} has {capability}"
    return None

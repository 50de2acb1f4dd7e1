"""Which back end runs a call: the one that it names, that of `ks.backend`, or the default."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from keyspan import torch_internals
from keyspan.backends import devices
from keyspan.functional.recompute import carried_into_checkpoints

BACKENDS = ("cpu", "sdpa", "triton", "portable", "reference")
TRITON_MAX_DIM = 256
CHECKED_TRITON = "triton.checked"  # Triton where it has matched the reference, and else portable


class _Setting(threading.local):
    """What `backend` has set in this thread."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.backward_pass = -1  # the one in which it was set, if any


_setting = _Setting()


def backend(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Set what `backend=None` means in this thread, for the length of a `with` block.

    It reaches every interface: `attention`, the drop-in, the layers, `keyspan.hf` and
    `keyspan.distributed`. `None` brings back the default. `torch.utils.checkpoint` recomputes on
    the back end of its forward pass, wherever and whenever the backward pass runs.

    >>> import keyspan as ks
    >>> q = torch.ones(1, 1, 2, 4)
    >>> with backend("reference"):
    ...     out = ks.attention(q, q, q, ks.causal(2))
    """
    _check_name(name)
    return _set(name)


@contextlib.contextmanager
def _set(name: str | None) -> Iterator[None]:
    old_name, old_backward_pass = _setting.name, _setting.backward_pass
    _setting.name = name
    if not torch.compiler.is_dynamo_compiling():
        _setting.backward_pass = torch_internals.backward_pass_id()
    try:
        with carried_into_checkpoints(functools.partial(_set, name)):
            yield
    finally:
        _setting.name, _setting.backward_pass = old_name, old_backward_pass


def current_backend() -> str | None:
    """Return the name that `backend` has set for calls made here, if it has set one."""
    name = _setting.name
    if name is None or torch.compiler.is_dynamo_compiling():
        return name
    # A block around `loss.backward()` says nothing of how the forward pass ran.
    return name if _setting.backward_pass == torch_internals.backward_pass_id() else None


@functools.cache
def backend_module(name: str) -> Any:
    """Import a back end at its first use: Numba and Triton are slow to load."""
    return importlib.import_module(f"keyspan.backends.{'cpu.calls' if name == 'cpu' else name}")


def runs_on_cpu_kernels(x: Tensor) -> bool:
    """Return whether the `cpu` back end takes the device and the dtype of `x`."""
    return x.is_cpu and x.dtype != torch.float64


def choose_backend(name: str | None, q: Tensor, v: Tensor, beyond_sdpa: str | None = None) -> str:
    """Return the back end for a call. One that was asked for runs the call or raises.

    Args:
        name: The call's own `backend` argument.
        beyond_sdpa: An argument of the call that PyTorch's kernels lack, if there is one.
    """
    if name is None:
        name = current_backend()
    if name is None:
        return _default(q, v, beyond_sdpa)
    _check_name(name)
    obstacle = None
    if name == "cpu" and not runs_on_cpu_kernels(q):
        obstacle = (
            f"takes float32, bfloat16 and float16 on the CPU, but q is {q.dtype} on {q.device}"
        )
    elif name == "sdpa" and beyond_sdpa:
        obstacle = f"cannot take {beyond_sdpa}, which PyTorch's kernels lack"
    elif name == "triton":
        obstacle = _obstacle_to_triton(q, v)
    if obstacle:
        raise ValueError(f'backend="{name}" {obstacle}. Pass backend=None or "portable".')
    return name


def _check_name(name: Any) -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"backend is {name!r}. Pass None or one of {BACKENDS}.")


def _default(q: Tensor, v: Tensor, beyond_sdpa: str | None) -> str:
    if q.dtype == torch.float64:
        return "portable"
    platform = devices.platform(q.device)
    if platform == "cpu":
        return "cpu"
    if not beyond_sdpa:
        return "sdpa"
    if platform == "cuda" and not _obstacle_to_triton(q, v):
        return CHECKED_TRITON
    return "portable"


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
    if devices.platform(device) != "cuda":
        return f"needs an NVIDIA GPU, or TRITON_INTERPRET=1, but q is on {device}"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"needs compute capability 8.0 or more, but {device} has {capability}"
    return None

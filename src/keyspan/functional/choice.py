"""Which back end runs a call."""

import torch
from torch import Tensor

BACKENDS = ("cpu", "triton", "portable", "reference")


def runs_on_cpu_kernels(x: Tensor) -> bool:
    return x.is_cpu and x.dtype != torch.float64


def choose_backend(name: str | None, q: Tensor, v: Tensor) -> str:
    """The fastest back end that is proven for these inputs, or `name` if it can run them."""
    if name is None:
        return "cpu" if runs_on_cpu_kernels(q) else "portable"
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}. Pass None or one of {BACKENDS}.")
    if name == "cpu" and not runs_on_cpu_kernels(q):
        raise ValueError(
            f'backend="cpu" takes float32, bfloat16 and float16 on the CPU, but q is {q.dtype} on '
            f'{q.device}. Pass backend=None or "portable".'
        )
    return name

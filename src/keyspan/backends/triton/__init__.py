"""Triton kernels for NVIDIA GPUs."""

from keyspan.backends.triton.calls import backward, forward

__all__ = ["backward", "forward"]

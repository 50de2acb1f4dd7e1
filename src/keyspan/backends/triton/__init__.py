"""Triton kernels for NVIDIA GPUs.

`launch` turns a call into launches of `forward_kernels` and `backward_kernels`, cut as `configs`
says. The kernels address tensors through `blocks`, and share the arithmetic of `scores`. They read
the mask from `tables`, which holds a `block_plan` and its `column_tree`.
"""

from keyspan.backends.triton.launch import backward, forward

__all__ = ["backward", "forward"]

"""Triton kernels for NVIDIA GPUs.

`launch` turns a call into launches of `forward_kernels` and `backward_kernels`, cut as `configs`
says. The kernels address tensors through `blocks`, and share the arithmetic of `scores` and
`nan_safe`. They read the mask from `tables`, which hold a `block_plan` and its `column_tree`, or
what `bool_masks` plans on the device. `checked` is this back end as a default: it first checks the
kernels on the user's device.
"""

from keyspan.backends.triton.launch import backward, forward

__all__ = ["backward", "forward"]

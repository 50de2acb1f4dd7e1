"""Triton kernels for NVIDIA GPUs.

launch              turns a call into launches, which `configs` sizes
checked             this back end as a default: it first tries the kernels on the user's device
forward_kernels,    the two passes. They address tensors through `blocks`, and share the
backward_kernels    arithmetic of `scores`, `nan_safe` and `elementwise`
score_mods          generates a Triton function from a score function
tables              the mask as the kernels read it: a `block_plan` and its `column_tree`, or
                    what `bool_masks` plans on the device
"""

from keyspan.backends.triton.launch import backward, forward

__all__ = ["backward", "forward"]

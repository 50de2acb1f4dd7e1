"""Attention in plain batched PyTorch, for any device and dtype."""

from keyspan.backends.portable.passes import backward, forward

__all__ = ["backward", "forward"]

"""The `Mask` type and all that serves it: spans, builders, packing, conversions and pictures."""

from keyspan.mask.core import Mask

__all__ = ["Mask"]

"""Asking Linux for huge pages under large results, as NumPy does for its arrays.

A fresh tensor takes a page fault for each 4 KB that is first written, which for short sequences
costs more than their attention.
"""

import ctypes
import mmap
import sys

from torch import Tensor

_WORTH_ASKING = 4 << 20  # bytes

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def will_be_filled(*tensors: Tensor) -> None:
    """Say that these tensors, which have no gaps, are about to be written whole."""
    for tensor in tensors:
        if sys.platform == "linux" and tensor.nbytes >= _WORTH_ASKING:
            skipped = -tensor.data_ptr() % mmap.PAGESIZE
            _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)

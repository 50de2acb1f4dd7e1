"""What the machine offers: the processor's vectors, and huge pages."""

import ctypes
import mmap
import platform
import sys

from numba import config
from numba.core.codegen import get_host_cpu_features
from torch import Tensor

_listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_features = {name[1:] for name in _listed.split(",") if name.startswith("+")}
_arm = platform.machine().lower() in ("arm64", "aarch64")

LANES = 16 if "avx512f" in _features else 8 if "avx" in _features else 4  # float32s in a vector
REGISTERS = 32 if LANES == 16 or _arm else 16  # vector registers
CONVERTS_FLOAT16 = _arm or "f16c" in _features
# Only on AMD, which `sse4a` marks: the instruction has not been timed on Intel.
HAS_BFLOAT16_DOTS = {"avx512bf16", "sse4a"} <= _features

_HUGE_PAGES_FROM = 4 << 20  # bytes

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def request_huge_pages(*tensors: Tensor) -> None:
    """Ask Linux for huge pages under large tensors that have no gaps and will be written whole.

    NumPy does the same for its arrays. A fresh tensor otherwise takes a page fault for each 4 KB,
    which for short sequences costs more than their attention.
    """
    for tensor in tensors:
        if sys.platform == "linux" and tensor.nbytes >= _HUGE_PAGES_FROM:
            unaligned = -tensor.data_ptr() % mmap.PAGESIZE
            _madvise(tensor.data_ptr() + unaligned, tensor.nbytes - unaligned, mmap.MADV_HUGEPAGE)

"""What the processor that Numba compiles for can do."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

_listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_features = {name[1:] for name in _listed.split(",") if name.startswith("+")}
_arm = platform.machine().lower() in ("arm64", "aarch64")

LANES = 16 if "avx512f" in _features else 8 if "avx" in _features else 4  # float32s in a vector
REGISTERS = 32 if LANES == 16 or _arm else 16
CONVERTS_FLOAT16 = _arm or "f16c" in _features
# Only on AMD, which `sse4a` marks: the instruction has not been timed on Intel.
MULTIPLIES_PAIRS = {"avx512bf16", "sse4a"} <= _features

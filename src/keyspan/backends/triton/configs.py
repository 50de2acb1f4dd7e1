"""How each kernel cuts its work. It depends on the dtype and the head dims, never on a length."""

import functools
from typing import NamedTuple

import triton

# By kernel, then bytes in a number, then padded head dim: rows, keys, warps and pipeline stages.
# Rows and keys divide a tile. All fit the 99 KiB of shared memory of the smallest Ampere GPUs.
_CUTS = {
    "forward": {
        2: {64: (64, 64, 4, 3), 128: (64, 64, 4, 2), 256: (64, 32, 4, 2)},
        4: {64: (64, 32, 4, 2), 128: (32, 32, 4, 2), 256: (16, 16, 4, 2)},
    },
    "decode": {
        2: {64: (16, 64, 4, 3), 128: (16, 64, 4, 2), 256: (16, 32, 4, 2)},
        4: {64: (16, 64, 4, 2), 128: (16, 32, 4, 2), 256: (16, 16, 4, 2)},
    },
    "queries": {
        2: {64: (64, 64, 4, 3), 128: (64, 32, 4, 2), 256: (32, 32, 4, 1)},
        4: {64: (32, 32, 4, 2), 128: (32, 16, 4, 1), 256: (16, 16, 4, 1)},
    },
    "keys": {
        2: {64: (32, 64, 4, 3), 128: (32, 64, 4, 2), 256: (32, 32, 8, 1)},
        4: {64: (32, 32, 4, 2), 128: (16, 32, 4, 1), 256: (16, 16, 8, 1)},
    },
}


class Config(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    dim: int
    v_dim: int
    width: int  # `dim`, padded to what `tl.dot` takes
    v_width: int


@functools.cache
def config_for(kernel: str, itemsize: int, dim: int, v_dim: int) -> Config:
    width, v_width = (max(16, triton.next_power_of_2(size)) for size in (dim, v_dim))
    return Config(*_CUTS[kernel][itemsize][max(64, width, v_width)], dim, v_dim, width, v_width)

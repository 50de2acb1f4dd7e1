"""How each kernel cuts its work. It depends on the dtype and the head dims, never on a length."""

from typing import Any, NamedTuple

from keyspan.backends.contract import Problem, score_mod_of, unfused
from keyspan.backends.triton.blocks import padded
from keyspan.backends.triton.score_mods import function_of, gathers_for_each_cell

_DECODE_ROWS = 16

# By kernel, then bytes in a number, then padded head dim: rows, keys, warps and pipeline stages.
# Rows and keys divide a tile. All fit the 99 KiB of shared memory of the smallest Ampere GPUs.
_BLOCK_SIZES = {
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


class KernelConfig(NamedTuple):
    """The constants that a kernel is compiled for."""

    rows: int  # in one block of scores, as `keys` is
    keys: int
    warps: int
    stages: int
    dim: int
    v_dim: int
    unfused: bool  # whether the contract's rule for rows with few keys applies
    score_mod: Any  # a generated Triton function, or `None`
    nan_safe: bool  # whether this is the second launch


def is_decoding(problem: Problem) -> bool:
    """Return whether a call has so few queries that the "decode" kernel takes it."""
    return problem.q.shape[2] <= _DECODE_ROWS


def config_for(kernel: str, problem: Problem) -> KernelConfig:
    """Return the configuration of the "forward", "decode", "queries" or "keys" kernel."""
    dim, v_dim = problem.q.shape[3], problem.v.shape[3]
    widest = padded(max(64, dim, v_dim))
    rows, keys, warps, stages = _BLOCK_SIZES[kernel][problem.q.itemsize][widest]
    score_mod = score_mod_of(problem)
    if score_mod and gathers_for_each_cell(score_mod.record):
        stages = 1  # Triton would keep each such read in shared memory, once for each stage
    return KernelConfig(
        rows=rows,
        keys=keys,
        warps=warps,
        stages=stages,
        dim=dim,
        v_dim=v_dim,
        unfused=unfused(problem),
        score_mod=function_of(score_mod) if score_mod else None,
        nan_safe=False,
    )


def nan_safe_config(config: KernelConfig) -> KernelConfig:
    """Return the configuration of a second launch. Equal blocks and warps give equal bits."""
    return config._replace(stages=1, nan_safe=True)

"""The back end's entry points: they turn a call into launches."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from keyspan.backends import dropout
from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient
from keyspan.backends.plan.blocks import Blocks, blocks_of
from keyspan.backends.triton.backward import Saved, bias_kernel, keys_kernel, queries_kernel
from keyspan.backends.triton.configs import Config, config_for
from keyspan.backends.triton.forward import Results, decode_kernel, forward_kernel, join_kernel
from keyspan.backends.triton.scores import Call
from keyspan.backends.triton.tables import plan_table, tree_table
from keyspan.backends.triton.views import View

# Decoding splits the keys until there are this many programs, each with at least so many keys.
_PROGRAMS, _SPLIT_KEYS, _MOST_SPLITS = 512, 512, 64


def _view(x: Tensor | None) -> Any:
    if x is None:
        return None
    return View(
        x, *(step if size > 1 else 0 for size, step in zip(x.shape, x.stride(), strict=True))
    )


@functools.lru_cache(maxsize=8)
def _all_blocks(q_len: int, kv_len: int) -> Blocks:
    return blocks_of(torch.ones((), dtype=torch.bool, device="cpu").expand(1, 1, q_len, kv_len))


def _read(problem: Problem) -> tuple[Call, Blocks]:
    """A bool mask on the device stays there: the kernels read it, and skip its empty blocks."""
    q, k, v, mask, bias, sinks, seed, scale, softcap, rate = problem
    cells = mask.view(torch.uint8) if isinstance(mask, Tensor) and mask.device == q.device else None
    q_view, k_view, v_view, cells_view, bias_view = map(_view, (q, k, v, cells, bias))
    call = Call(
        q_view, k_view, v_view, cells_view, bias_view, sinks, seed,
        heads=q.shape[1], group=q.shape[1] // k.shape[1], scale=scale, softcap=softcap or None,
        threshold=dropout.threshold(rate), rescale=dropout.rescale(rate),
    )  # fmt: skip
    return call, blocks_of(mask) if cells is None else _all_blocks(q.shape[2], k.shape[2])


def _config(kernel: str, problem: Problem) -> Config:
    return config_for(kernel, problem.q.element_size(), problem.q.shape[3], problem.v.shape[3])


def launch(kernel: Any, grid: tuple[int, ...], config: Config, call: Call, *arguments: Any) -> None:
    # Fused, `dot * scale - peak` would not be 0 at the peak, and large scores would overflow.
    options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": False}
    with torch.cuda.device_of(call.q.base):
        kernel[grid](call, *arguments, config, **options)


def _programs(x: Tensor, lines: int) -> int:
    return x.shape[0] * x.shape[1] * math.ceil(x.shape[2] / lines)


def forward(problem: Problem, result: Result) -> None:
    (call, blocks), q = _read(problem), problem.q
    table, results = plan_table(blocks, q.device), Results(_view(result.out), *result[1:])
    decode = _config("decode", problem)
    if q.shape[2] > decode.rows:
        config = _config("forward", problem)
        launch(forward_kernel, (_programs(q, config.rows),), config, call, table, results)
        return
    group = call.group if blocks.shape[1] == 1 else 1
    folded = next(n for n in range(min(group, decode.rows // q.shape[2]), 0, -1) if group % n == 0)
    tasks = q.shape[0] * q.shape[1] // folded
    splits = min(
        math.ceil(_PROGRAMS / tasks), math.ceil(blocks.shape[3] / _SPLIT_KEYS), _MOST_SPLITS
    )
    size = splits * tasks * decode.rows * (decode.v_width + 2) if splits > 1 else 1
    arguments = decode, call, table, results, result.row_max.new_empty(size), folded, splits
    launch(decode_kernel, (tasks, splits), *arguments)
    if splits > 1:
        launch(join_kernel, (tasks,), *arguments)


def backward(
    problem: Problem, result: Result, d_result: ResultGradient, gradients: Gradients
) -> None:
    (call, blocks), q, k = _read(problem), problem.q, problem.k
    table, tree = plan_table(blocks, q.device), tree_table(blocks, q.device)
    saved = Saved(
        _view(result.out), _view(d_result.out),
        result.row_max, d_result.inv_sum, d_result.row_sum, gradients.delta,
    )  # fmt: skip
    d_q, d_k, d_v = map(_view, gradients[:3])
    by_rows, by_keys = _config("queries", problem), _config("keys", problem)
    launch(queries_kernel, (_programs(q, by_rows.rows),), by_rows, call, table, saved, d_q)
    d_bias, per_key = gradients.bias, None
    if d_bias is not None and d_bias.shape[2] == 1:
        per_key = d_bias.new_empty((*q.shape[:2], 1, k.shape[2]))
    grid = (_programs(k, by_keys.keys),)
    launch(keys_kernel, grid, by_keys, call, table, tree, saved, d_k, d_v, per_key)
    if d_bias is not None and per_key is not None:
        d_bias += per_key.sum_to_size(d_bias.shape)
    elif d_bias is not None:
        grid = (_programs(d_bias, by_rows.rows) * math.ceil(k.shape[2] / by_rows.keys),)
        sharers = q.shape[0] // d_bias.shape[0], q.shape[1] // d_bias.shape[1]
        launch(bias_kernel, grid, by_rows, call, table, saved, _view(d_bias), *sharers)

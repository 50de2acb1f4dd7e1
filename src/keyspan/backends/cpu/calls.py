"""The back end's entry points: they cut a call into tasks and launch its kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keyspan.backends import dropout
from keyspan.backends.contract import (
    Gradients,
    Problem,
    Result,
    ResultGradient,
    score_mod_of,
    unfused,
)
from keyspan.backends.cpu import threads
from keyspan.backends.cpu.arguments import (
    ATTENTION,
    COUNTER_BYTES,
    Arguments,
    BackwardTasks,
    BiasErrors,
    CallMemory,
    DecodeTasks,
    DropoutNumbers,
    SequenceOrder,
    Sizes,
    Team,
)
from keyspan.backends.cpu.backward_tasks import (
    backward_kernel,
    cut_into_tasks,
    part_bytes,
    task_results_shape,
)
from keyspan.backends.cpu.blocks import GRAIN
from keyspan.backends.cpu.codegen import compile_kernel
from keyspan.backends.cpu.decode import SPLIT_KEYS, decode_kernel, states_bytes
from keyspan.backends.cpu.forward import forward_kernel
from keyspan.backends.cpu.host import HAS_BFLOAT16_DOTS, request_huge_pages
from keyspan.backends.cpu.score_mod.calls import GradientSums, PreparedScoreMod, TaskLimits
from keyspan.backends.cpu.scratch import ScratchLayout, scratch_layout
from keyspan.backends.cpu.sums import CARRY_EVERY
from keyspan.backends.plan import plan_of
from keyspan.backends.plan.layout import TILE, Plan

# Up to this many queries, keys fill the lanes better than queries do.
_DECODE_QUERIES = 8
_GROUPED_DECODE_QUERIES = GRAIN  # where query heads share their keys
_MOST_SPLITS = 16  # of one sequence's keys, in decoding

_DOT_DEPTH = 64
_SHORT_DOT_DEPTH = 32  # for under `GRAIN` queries or keys, where PyTorch's products round less too

_NO_LIMITS = TaskLimits()


class Launch(NamedTuple):
    """All about a kernel's run that follows from a call's shapes, and is kept for the next call."""

    kernel: Any
    decodes: bool  # so that keys lie along the lanes
    threads: int
    scratch_bytes: int  # for all threads
    results_shape: tuple[int, int] | None  # of `CallMemory.task_results`
    arguments: Any  # a record with the fields that follow from the shapes
    layout: ScratchLayout  # which that points to


def forward(problem: Problem, result: Result) -> None:
    q = problem.q
    plan = plan_of(problem.mask, GRAIN)
    mask_has_heads = plan.shape[1] > 1
    has_dropout = problem.seed is not None
    launch = forward_launch(
        q.shape, problem.v.shape, q.dtype, torch.get_num_threads(), mask_has_heads, has_dropout
    )
    request_huge_pages(result.out)
    _run(launch, problem, plan, (result,))


def backward(
    problem: Problem, result: Result, d_result: ResultGradient, gradients: Gradients
) -> None:
    q, v = problem.q, problem.v
    plan = plan_of(problem.mask, GRAIN)
    bias_shape = None if gradients.bias is None else gradients.bias.shape
    score_mod = score_mod_of(problem)
    sums = None if score_mod is None else GradientSums(score_mod, d_result.trained, q)
    limits = _NO_LIMITS if sums is None else sums.limits
    launch = backward_launch(
        q.shape, v.shape, q.dtype, torch.get_num_threads(), bias_shape, limits, unfused(problem)
    )
    request_huge_pages(gradients.q, gradients.k, gradients.v)
    groups: tuple[Any, ...] = result, d_result, gradients
    if launch.threads > 1 and plan.shape[0] > 1:
        groups += (SequenceOrder(plan.heaviest_first.ctypes.data),)
    if gradients.bias is not None and _terms_of_d_bias(q.shape, gradients.bias) > CARRY_EVERY:
        groups += (BiasErrors(torch.zeros_like(gradients.bias)),)
    _run(launch, problem, plan, groups, sums)
    if sums is not None:
        sums.write(gradients.score_tensors)


def _terms_of_d_bias(q_shape: torch.Size, d_bias: Tensor) -> int:
    """How many tiles add to one cell of the bias's gradient."""
    batch, heads, q_len, _ = q_shape
    tiles = batch, heads, math.ceil(q_len / TILE)
    return math.prod(count for count, size in zip(tiles, d_bias.shape, strict=False) if size == 1)


def _run(
    launch: Launch,
    problem: Problem,
    plan: Plan,
    groups: tuple[Any, ...],
    sums: GradientSums | None = None,
) -> None:
    """Run a kernel. `groups` are the other NamedTuples that it reads from its arguments."""
    scratch = torch.empty(launch.scratch_bytes, dtype=torch.uint8, device="cpu")
    results = None
    if launch.results_shape:
        results = torch.empty(launch.results_shape, dtype=torch.uint8, device="cpu")
        results[:, :COUNTER_BYTES] = 0
    groups += problem, plan.addresses, CallMemory(scratch=scratch, task_results=results)
    if problem.seed is not None:
        threshold, rescale = dropout.threshold(problem.dropout), dropout.rescale(problem.dropout)
        groups += (DropoutNumbers(dropout_threshold=threshold, dropout_rescale=rescale),)
    prepared = None
    if (score_mod := score_mod_of(problem)) is not None:
        prepared = PreparedScoreMod(score_mod, "kv_idx" if launch.decodes else "q_idx", sums)
        groups += (prepared.passes,)
    arguments = ATTENTION.pack(groups, launch.arguments)
    threads.run(launch.kernel, arguments, launch.threads, (groups, plan, launch, prepared))
    if prepared is not None:
        prepared.raise_any_fault()


@functools.lru_cache
def forward_launch(
    q_shape: torch.Size,
    v_shape: torch.Size,
    dtype: torch.dtype,
    thread_count: int,
    mask_has_heads: bool,
    has_dropout: bool,
) -> Launch:
    sizes = _sizes(q_shape, v_shape, dtype)
    team_size = _team_size(sizes, thread_count)
    most_queries = _DECODE_QUERIES if sizes.heads == sizes.kv_heads else _GROUPED_DECODE_QUERIES
    if sizes.q_len > most_queries or has_dropout:
        return _launch(forward_kernel, sizes, team_size)
    # Heads are folded only if they share their mask, and as many as fit in a block's lines.
    group = 1 if mask_has_heads else sizes.heads // sizes.kv_heads
    folded_heads = min(group, TILE // sizes.q_len)
    while group % folded_heads:
        folded_heads -= 1
    splits = min(math.ceil(sizes.kv_len / SPLIT_KEYS), _MOST_SPLITS)
    tasks = DecodeTasks(folded_heads=folded_heads, splits=splits)
    size = states_bytes(folded_heads * sizes.q_len, sizes.v_dim, splits)
    if splits == 1:
        return _launch(decode_kernel, sizes, team_size, tasks, extra_bytes=size)
    head_sets = sizes.batch * sizes.heads // folded_heads
    return _launch(decode_kernel, sizes, team_size, tasks, results_shape=(head_sets, size))


@functools.lru_cache
def backward_launch(
    q_shape: torch.Size,
    v_shape: torch.Size,
    dtype: torch.dtype,
    thread_count: int,
    d_bias_shape: torch.Size | None,
    limits: TaskLimits,
    is_unfused: bool,
) -> Launch:
    sizes = _sizes(q_shape, v_shape, dtype)
    team_size = _team_size(sizes, thread_count)
    key_batch = v_shape[0]
    tasks = cut_into_tasks(sizes, key_batch, d_bias_shape, limits, is_unfused, team_size)
    return _launch(
        backward_kernel,
        sizes,
        team_size,
        tasks,
        extra_bytes=part_bytes(sizes, tasks, dtype == torch.float32),
        results_shape=task_results_shape(sizes, tasks),
    )


def _sizes(q_shape: torch.Size, v_shape: torch.Size, dtype: torch.dtype) -> Sizes:
    batch, heads, q_len, dim = q_shape
    _, kv_heads, kv_len, v_dim = v_shape
    # The backward pass must find the bits of decoding's scores, which come from float32 products.
    may_decode = q_len <= _GROUPED_DECODE_QUERIES
    return Sizes(
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        dim=dim,
        v_dim=v_dim,
        dot_depth=_SHORT_DOT_DEPTH if q_len < GRAIN or kv_len < GRAIN else _DOT_DEPTH,
        bfloat16_dots=HAS_BFLOAT16_DOTS and dtype == torch.bfloat16 and not may_decode,
    )


def _team_size(sizes: Sizes, thread_count: int) -> int:
    rows = max(sizes.q_len, _DECODE_QUERIES)  # fewer wait just as long for the keys
    multiply_adds = sizes.batch * sizes.heads * rows * sizes.kv_len * sizes.dim
    return threads.team_size(multiply_adds, thread_count)


def _launch(
    kernel: Callable[[Arguments], None],
    sizes: Sizes,
    team_size: int,
    *tasks: DecodeTasks | BackwardTasks,
    extra_bytes: int = 0,
    results_shape: tuple[int, int] | None = None,
) -> Launch:
    """`extra_bytes` is the size of each thread's `scratch.extra`."""
    layout = scratch_layout(sizes.dim, sizes.v_dim)
    team = Team(
        threads=team_size,
        scratch_bytes=layout.size + extra_bytes,
        scratch_offsets=layout.offsets_address,
        scratch_row_stride=layout.row_stride,
    )
    return Launch(
        kernel=compile_kernel(kernel),
        decodes=kernel is decode_kernel,
        threads=team_size,
        scratch_bytes=team_size * team.scratch_bytes,
        results_shape=results_shape,
        arguments=ATTENTION.pack((sizes, team, *tasks)),
        layout=layout,
    )

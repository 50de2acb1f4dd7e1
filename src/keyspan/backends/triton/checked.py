"""The Triton back end as a default: kernels serve once they have been right on the user's device.

Triton compiles a kernel for the types, head dims and features of a call, and for whether each
address and each integer argument is a multiple of 16. The first call of each such kind is shrunk to
a *trial*: small random tensors that make Triton choose the same compiled kernels. The trial must
match the float64 reference, and hidden NaN must change none of its bits. If it fails, or the
kernels cannot be compiled, calls of that kind run on the portable back end.

A trial takes the call's own score function, with its tensors and numbers, and hides the cells in
which that is not defined.
"""

import math
import threading
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from keyspan.backends import dropout, portable, reference
from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient, score_mod_of
from keyspan.backends.triton import launch
from keyspan.backends.triton.blocks import broadcast_strides
from keyspan.backends.triton.configs import is_decoding
from keyspan.mask import spans
from keyspan.score.evaluation import defined_cells
from keyspan.score.form import ScoreMod

_ALIGNMENT = 16
_OTHER = 2  # stands for every integer that is neither 1 nor a multiple of `_ALIGNMENT`

# A trial has full blocks, masked blocks and ragged ends. In decoding, its keys are split in two.
_Q_LEN, _KV_LEN = 130, 270
_DECODING_Q_LEN, _DECODING_KV_LEN = 3, 600
_HIDDEN_KEY, _EMPTY_ROW = 10, 5

# The largest error, as a share of the largest number in a result.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_SCORE_ULPS = 4


class _TensorKind(NamedTuple):
    """How to make the small tensor that stands in for one of a call's."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride_kinds: tuple[int, ...]
    aligned: bool


class _Trial(NamedTuple):
    """How to make the small case that stands in for one pass of a call."""

    device: torch.device
    tensors: tuple[tuple[str, _TensorKind], ...]
    softcap: float
    dropout: float
    score_record: str
    partly_defined: bool  # whether the function is from a call shorter than the trial


_verdicts: dict[_Trial, bool] = {}
_warned_devices: set[torch.device] = set()


def forward(problem: Problem, result: Result) -> None:
    """Fill in `result`, as `contract` describes."""
    backend = launch if matches_reference(problem, result) else portable
    backend.forward(problem, result)


def backward(
    problem: Problem, result: Result, d_result: ResultGradient, gradients: Gradients
) -> None:
    """Fill in `gradients`, as `contract` describes."""
    on_kernels = not d_result.trained and matches_reference(problem, result, d_result, gradients)
    backend = launch if on_kernels else portable
    backend.backward(problem, result, d_result, gradients)


def matches_reference(
    problem: Problem,
    result: Result,
    d_result: ResultGradient | None = None,
    gradients: Gradients | None = None,
) -> bool:
    """Return whether the kernels of this forward or backward pass are right on its device.

    The answer is found once for each kind of call. The first failure on a device gives a warning.
    """
    trial = _trial_for(problem, result, d_result, gradients)
    if trial not in _verdicts:
        failure = _failure_of(trial, score_mod_of(problem))
        _verdicts[trial] = failure is None
        if failure is not None and trial.device not in _warned_devices:
            _warned_devices.add(trial.device)
            warnings.warn(
                f"keyspan's Triton kernels failed their check on {trial.device}. Calls that need "
                'those kernels run on the "portable" back end, which is right but much slower. '
                f"The cause was {type(failure).__name__}: {failure}",
                RuntimeWarning,
                stacklevel=2,
            )
    return _verdicts[trial]


def _integer_kind(number: int) -> int:
    """Return the least positive integer that Triton treats as it does `number`."""
    if number == 1:
        return 1
    return _ALIGNMENT if number % _ALIGNMENT == 0 else _OTHER


def _tensor_kind(x: Tensor, shape: tuple[int, ...]) -> _TensorKind:
    return _TensorKind(
        dtype=x.dtype,
        shape=shape,
        stride_kinds=tuple(map(_integer_kind, broadcast_strides(x))),
        aligned=x.data_ptr() % _ALIGNMENT == 0,
    )


def _trial_for(
    problem: Problem, result: Result, d_result: ResultGradient | None, gradients: Gradients | None
) -> _Trial:
    batch, heads, q_len, dim = problem.q.shape
    kv_batch, kv_heads, _, v_dim = problem.v.shape
    group = _integer_kind(heads // kv_heads)
    kv_heads = min(kv_heads, 2)
    if heads % _ALIGNMENT == 0 and group != _ALIGNMENT:
        kv_heads = _ALIGNMENT // group
    decoding = is_decoding(problem)
    rows = min(batch, 2), kv_heads * group, min(q_len, _DECODING_Q_LEN) if decoding else _Q_LEN
    keys = min(kv_batch, 2), kv_heads, _DECODING_KV_LEN if decoding else _KV_LEN
    cells = (*rows, keys[2])

    tensors: dict[str, tuple[Tensor, tuple[int, ...]]] = {
        "q": (problem.q, (*rows, dim)),
        "k": (problem.k, (*keys, dim)),
        "v": (problem.v, (*keys, v_dim)),
        "out": (result.out, (*rows, v_dim)),
    }
    if problem.sinks is not None:
        tensors["sinks"] = problem.sinks, rows[1:2]
    if isinstance(problem.mask, Tensor) and problem.mask.device == problem.q.device:
        tensors["mask"] = problem.mask, (*_broadcast_like(problem.mask, cells)[:2], *cells[2:])
    if problem.bias is not None:
        tensors["bias"] = problem.bias, _broadcast_like(problem.bias, cells)
    if d_result is not None and gradients is not None:
        tensors["d_out"] = d_result.out, (*rows, v_dim)
        tensors["d_q"] = gradients.q, (*rows, dim)
        tensors["d_k"] = gradients.k, (*keys, dim)
        tensors["d_v"] = gradients.v, (*keys, v_dim)
        if d_result.row_sum is not None:
            tensors["d_lse"] = d_result.row_sum, rows
        if gradients.bias is not None:
            tensors["d_bias"] = gradients.bias, _broadcast_like(gradients.bias, cells)

    is_shorter = q_len < rows[2] or problem.k.shape[2] < keys[2]
    round_threshold = dropout.threshold(problem.dropout) % _ALIGNMENT == 0
    return _Trial(
        device=problem.q.device,
        tensors=tuple((name, _tensor_kind(x, shape)) for name, (x, shape) in tensors.items()),
        softcap=2.0 if problem.softcap else 0.0,
        dropout=0.0 if problem.seed is None else 0.25 if round_threshold else 0.1,
        score_record=problem.score_record,
        partly_defined=bool(problem.score_record) and is_shorter,
    )


def _broadcast_like(x: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` with 1 on each axis where `x` has 1."""
    return tuple(size if own > 1 else 1 for own, size in zip(x.shape, shape, strict=True))


def _failure_of(trial: _Trial, score_mod: ScoreMod | None) -> Exception | None:
    """Run a trial, and return what went wrong.

    It runs in a new thread, which has none of the caller's autograd mode, autocast or tracers.
    """
    if score_mod is not None:  # only the caller's stream is sure to have written these
        score_mod = score_mod._replace(tensors=[x.detach().cpu() for x in score_mod.tensors])
    failures: list[Exception] = []

    def run() -> None:
        try:
            _run(trial, score_mod)
        except Exception as error:  # a compiler that is missing or broken can raise anything
            failures.append(error)

    thread = threading.Thread(target=run, name="keyspan Triton check")
    thread.start()
    thread.join()
    return failures[0] if failures else None


def _run(trial: _Trial, score_mod: ScoreMod | None) -> None:
    """Raise unless the kernels pass the trial."""
    kinds = dict(trial.tensors)
    generator = torch.Generator().manual_seed(0)
    values = {
        name: torch.randn(kind.shape, generator=generator, dtype=torch.float32).to(kind.dtype)
        for name, kind in kinds.items()
    }
    q_len, kv_len = kinds["q"].shape[2], kinds["k"].shape[2]
    values["mask"] = torch.ones(1, 1, q_len, kv_len, dtype=torch.bool).tril(kv_len - q_len)
    values["mask"][..., _HIDDEN_KEY] = False
    values["mask"][:, :, _EMPTY_ROW : _EMPTY_ROW + 1] = False
    if score_mod is not None:
        given, _ = reference.scores(_problem_of(trial, None, values), torch.float32)
        values["mask"] &= defined_cells(score_mod, given).all((0, 1))

    expected = _by_reference(trial, score_mod, values)
    computed = _by_kernels(trial, score_mod, values)
    # A score function may make scores so large that their rounding to float32 shows.
    score_error = _SCORE_ULPS * torch.finfo(torch.float32).eps * _magnitude(expected["lse"])
    for name, exact in expected.items():
        tolerance = (_TOLERANCE[kinds["q"].dtype] + score_error) * _magnitude(exact)
        if not torch.allclose(computed[name].double(), exact, rtol=0, atol=tolerance):
            raise ArithmeticError(f"{name} differs from the reference.")

    for name in ("k", "v"):
        values[name][:, :, _HIDDEN_KEY] = math.nan
    for name in values.keys() & {"q", "d_out"}:
        values[name][:, :, _EMPTY_ROW : _EMPTY_ROW + 1] = math.nan
    for name, poisoned in _by_kernels(trial, score_mod, values).items():
        if not torch.equal(poisoned, computed[name]):
            raise ArithmeticError(f"a hidden NaN changed {name}.")


def _magnitude(x: Tensor) -> float:
    """Return the largest finite magnitude in `x`, and at least 1."""
    return max(1.0, x.nan_to_num(0, 0, 0).abs().max().item())


def _problem_of(trial: _Trial, score_mod: ScoreMod | None, tensors: dict[str, Tensor]) -> Problem:
    q = tensors["q"]
    problem = Problem(
        q=q,
        k=tensors["k"],
        v=tensors["v"],
        mask=tensors["mask"],
        bias=tensors.get("bias"),
        sinks=tensors.get("sinks"),
        seed=torch.tensor(2**40 + 1, device=q.device) if trial.dropout else None,
        scale=q.shape[3] ** -0.5,
        softcap=trial.softcap,
        dropout=trial.dropout,
    )
    if score_mod is None:
        return problem
    return problem._replace(
        score_record=score_mod.record,
        # Autograd could not save an inference tensor, but it can save a copy of one.
        score_tensors=[x.to(q.device, copy=True) for x in score_mod.tensors],
        score_floats=score_mod.floats,
        score_ints=score_mod.ints,
    )


def _by_reference(
    trial: _Trial, score_mod: ScoreMod | None, values: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Compute a trial's results by name, on the host and in float64."""
    exact = {name: x.double() if x.is_floating_point() else x for name, x in values.items()}
    leaves = {
        f"d_{name}": exact[name].requires_grad_()
        for name in ("q", "k", "v", "bias")
        if f"d_{name}" in values
    }
    out, lse = reference.attention(_problem_of(trial, score_mod, exact))
    results = {"out": out.detach(), "lse": lse.detach()}
    if leaves:
        d_lse = exact.get("d_lse", torch.zeros_like(lse))
        gradients = torch.autograd.grad(
            (out, lse), list(leaves.values()), (exact["d_out"], d_lse), materialize_grads=True
        )
        results |= zip(leaves, gradients, strict=True)
    return results


def _by_kernels(
    trial: _Trial, score_mod: ScoreMod | None, values: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Compute a trial's results by name with the kernels, and bring them to the host."""
    tensors = {name: _empty(kind, trial.device).copy_(values[name]) for name, kind in trial.tensors}
    problem = _problem_of(trial, score_mod, {"mask": values["mask"]} | tensors)
    if "mask" not in tensors:
        problem = problem._replace(mask=spans.from_dense(values["mask"].numpy()))
    row_max = problem.q.new_empty(problem.q.shape[:3], dtype=torch.float32)
    result = Result(out=tensors["out"], row_max=row_max, row_sum=torch.empty_like(row_max))
    launch.forward(problem, result)

    lse = row_max + result.row_sum.log()
    if problem.sinks is not None:
        lse = torch.logaddexp(lse, problem.sinks[:, None])
    results = {"out": result.out, "lse": lse}
    if "d_out" in tensors:
        inv_sum = torch.where(result.row_sum == 0, 0, torch.exp(row_max - lse))
        d_result = ResultGradient(
            out=tensors["d_out"],
            row_sum=(tensors["d_lse"] * inv_sum).contiguous() if "d_lse" in tensors else None,
            inv_sum=inv_sum,
        )
        gradients = Gradients(
            q=tensors["d_q"],
            k=tensors["d_k"],
            v=tensors["d_v"],
            bias=tensors["d_bias"].zero_() if "d_bias" in tensors else None,
            delta=torch.empty_like(row_max),
        )
        launch.backward(problem, result, d_result, gradients)
        results |= {
            name: tensors[name] for name in tensors.keys() & {"d_q", "d_k", "d_v", "d_bias"}
        }
    return {name: x.cpu() for name, x in results.items()}


def _empty(kind: _TensorKind, device: torch.device) -> Tensor:
    """Allocate a tensor whose address and strides are of `kind`."""
    strides = [0] * len(kind.shape)
    extent = 1
    for axis in sorted(range(len(strides)), key=kind.stride_kinds.__getitem__):
        stride, wanted = extent, kind.stride_kinds[axis]
        # A second stride of 1 would make the tensor overlap itself, and is not imitated.
        while wanted != 1 and _integer_kind(stride) != wanted:
            stride += 1
        strides[axis] = stride
        extent = stride * kind.shape[axis]
    offset = 0 if kind.aligned else 1
    memory = torch.empty(offset + extent, dtype=kind.dtype, device=device)
    return memory.as_strided(kind.shape, strides, offset)

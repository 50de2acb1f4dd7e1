"""The fast path for small, plain calls on the `cpu` back end, whose time is mostly spent in Python.

A call whose `q`, `k` and `v` have the layout of an earlier call's need not be checked and laid out
again. It runs the same kernel on the same arguments as the operator would, so it has the same bits.
Its mask may differ, and is read as always.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from keyspan import torch_internals
from keyspan.backends.contract import Problem, Result, ResultGradient
from keyspan.functional import attention_op, checks
from keyspan.functional.choice import backend_module, choose_backend
from keyspan.functional.operator import check_storages, is_in_memory, is_under_tool
from keyspan.mask.core import Mask, operand_of
from keyspan.mask.encoding import decode_operand
from keyspan.mask.spans import Shape

_MOST_QUERY_NUMBERS = 2**17  # past this, the kernel's time dwarfs Python's
_MOST_LAYOUTS = 64

_FORWARD_TENSORS = "q", "k", "v", "out", "row_max", "row_sum"
_BACKWARD_TENSORS = *_FORWARD_TENSORS, "d_out", "inv_sum", "delta", "d_q", "d_k", "d_v"

_known: dict[Hashable, "Repeat"] = {}


def find(q: Any, k: Any, v: Any, scale: Any, backend: Any) -> "Repeat | None":
    """Return the `Repeat` for a call with no other options, or `None` if it needs the operator."""
    if is_under_tool() or torch_internals.is_any_autocast_enabled():
        return None
    q_layout = _layout(q)
    if q_layout is None or not 0 < q.numel() <= _MOST_QUERY_NUMBERS:
        return None
    k_layout, v_layout = _layout(k), _layout(v)
    if k_layout is None or v_layout is None or not (scale is None or type(scale) is float):
        return None
    key = q_layout, k_layout, v_layout, scale, torch.get_num_threads()
    repeat = _known.get(key)
    if repeat is None:
        *_, shape = checks.read_qkv(q, k, v)
    else:
        shape = repeat.shape
    if shape[3] == 0 or choose_backend(backend, q, v) != "cpu":
        return None
    if repeat is None:
        if len(_known) >= _MOST_LAYOUTS:
            _known.clear()
        repeat = _known[key] = Repeat(q, k, v, shape, checks.read_scale(scale, q))
    return repeat if repeat.is_possible else None


def _layout(x: Any) -> Hashable:
    """Return all that the checks and the kernel's record read of an ordinary CPU tensor."""
    if not (is_in_memory(x) and x.is_cpu) or x.is_nested:
        return None
    return x.shape, x.stride(), x.dtype, x.storage_offset(), x.untyped_storage().nbytes()


def _allocator(like: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that allocates a tensor with the layout of `like`, on a tensor's device."""
    return operator.methodcaller("new_empty_strided", like.shape, like.stride(), dtype=like.dtype)


class Repeat:
    """All about a call that follows from the layouts of `q`, `k` and `v`. It keeps no tensor.

    It holds `row_max` and `row_sum` stacked, as `max_and_sum`, which saves an allocation.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, shape: Shape, scale: float) -> None:
        self.shape = shape
        self._scale = scale
        problem = self._problem(q, k, v, None)
        result = attention_op.empty_result(problem, "cpu")
        self._new_out = _allocator(result.out)
        self._new_max_and_sum = _allocator(result.row_max.new_empty(2, *shape[:3]))
        self._row_bytes = result.row_max.nbytes
        self._forward = backend_module("cpu.repeat").forward(_FORWARD_TENSORS, problem, result)
        self._backward: tuple[Any, Any, Any] = None, None, None  # for the last layouts seen
        self.is_possible = self._forward.is_possible and result.out.dtype == q.dtype

    def _problem(self, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Problem:
        return Problem(
            q, k, v, mask, bias=None, sinks=None, seed=None, scale=self._scale, softcap=0, dropout=0
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | Tensor | None) -> Any:
        """Return the output for a `mask` that has been read, or `None` if no kernel can read it."""
        operand = operand_of(mask)
        if operand is not None and not is_in_memory(operand):
            return None
        if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
            return _Differentiable.apply(q, k, v, (operand, self))
        return self.forward(q, k, v, operand)[0]

    def _addresses(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, max_and_sum: Tensor
    ) -> list[int]:
        """Return the addresses of `_FORWARD_TENSORS`."""
        row_max = max_and_sum.data_ptr()
        row_sum = row_max + self._row_bytes
        return [q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), row_max, row_sum]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
        """Return the output, and `row_max` and `row_sum` stacked."""
        out, max_and_sum = self._new_out(q), self._new_max_and_sum(q)
        tensors = q, k, v, out, max_and_sum
        self._forward.run(decode_operand(mask, self.shape), self._addresses(*tensors), tensors)
        return out, max_and_sum

    def backward(self, mask: Any, *tensors: Tensor) -> Sequence[Tensor]:
        """Return the gradients of `q`, `k` and `v`.

        `tensors` are those three, `out`, `max_and_sum` and `d_out`. Hooks on saved tensors may have
        changed their layouts, or freed them.
        """
        if torch.is_grad_enabled() or is_under_tool():
            return self._backward_by_operator(mask, *tensors)
        check_storages(["mask"], [mask])
        q, k, v, out, max_and_sum, d_out = tensors
        layouts = [*map(_layout, tensors), torch.get_num_threads()]
        known_layouts, launch, allocators = self._backward
        if layouts != known_layouts:
            if None in layouts or not max_and_sum.is_contiguous():
                return self._backward_by_operator(mask, *tensors)
            launch, allocators = self._lay_out_backward(*tensors)
            self._backward = layouts, launch, allocators
        if not launch.is_possible:
            return self._backward_by_operator(mask, *tensors)
        # The second half is `inv_sum`. The kernel overwrites the first with `delta`.
        inverses = attention_op.reciprocal_or_zero(max_and_sum)
        delta = inverses.data_ptr()
        gradients = [allocate(q) for allocate in allocators]
        addresses = self._addresses(q, k, v, out, max_and_sum)
        addresses += d_out.data_ptr(), delta + self._row_bytes, delta
        addresses += [x.data_ptr() for x in gradients]
        launch.run(decode_operand(mask, self.shape), addresses, (*tensors, inverses, *gradients))
        return gradients

    def _read_saved(self, mask: Any, *tensors: Tensor) -> tuple[Problem, Result]:
        if not torch_internals.is_traced():
            check_storages(("q", "k", "v", "out", "The saved softmax", "d_out"), tensors)
        q, k, v, out, max_and_sum, _ = tensors
        return self._problem(q, k, v, mask), Result(out, *max_and_sum.unbind())

    def _lay_out_backward(self, *tensors: Tensor) -> tuple[Any, list[Any]]:
        problem, result = self._read_saved(None, *tensors)
        d_result = ResultGradient(out=tensors[-1], row_sum=None, inv_sum=result.row_sum)
        gradients = attention_op.empty_gradients(problem, "cpu", result, d_result, False)
        launch = backend_module("cpu.repeat").backward(
            _BACKWARD_TENSORS, problem, result, d_result, gradients
        )
        return launch, [_allocator(x) for x in (gradients.q, gradients.k, gradients.v)]

    def _backward_by_operator(self, mask: Any, *tensors: Tensor) -> Sequence[Tensor]:
        problem, result = self._read_saved(mask, *tensors)
        d_result = Result._make([tensors[-1], None, None])
        found = attention_op.gradient(problem, "cpu", result, d_result, ())
        return found["q"], found["k"], found["v"]


class _Differentiable(torch.autograd.Function):
    """A `Repeat` under autograd."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[Any, Repeat]) -> Tensor:
        mask, ctx.repeat = rest
        out, max_and_sum = ctx.repeat.forward(q, k, v, mask)
        ctx.save_for_backward(mask, q, k, v, out, max_and_sum)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.repeat.backward(*ctx.saved_tensors, d_out), None

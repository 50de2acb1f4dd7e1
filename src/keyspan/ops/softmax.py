"""`keyspan::masked_softmax`, the fused kernel for 4-D CPU scores, and its gradient."""

from typing import Any

from torch import Tensor

from keyspan.ops.common import backend_module, read_mask
from keyspan.ops.operator import Operator


def _empty(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)


def _run(rows: Tensor, mask: Tensor | None, upstream: Tensor | None = None) -> Tensor:
    """The weights of the scores in `rows`, or with `upstream` the slopes of the weights in it."""
    result = _empty(rows)
    if rows.numel():
        backend_module("cpu.softmax").softmax(rows, read_mask(mask, rows.shape), upstream, result)
    return result


def _save(ctx: Any, inputs: tuple[Tensor, Tensor | None], output: Tensor) -> None:
    ctx.save_for_backward(output, inputs[1])


masked_softmax = Operator(
    "masked_softmax(Tensor scores, Tensor? mask) -> Tensor",
    _run,
    _empty,
    lambda ctx, upstream: (masked_softmax_backward(*ctx.saved_tensors, upstream), None),
    _save,
)
masked_softmax_backward: Operator = Operator(
    "masked_softmax_backward(Tensor weights, Tensor? mask, Tensor upstream) -> Tensor", _run, _empty
)

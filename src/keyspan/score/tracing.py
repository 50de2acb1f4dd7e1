"""Calling a score function on stand-ins, to record what it does.

This runs on every call, so that a call sees the function's current tensors and numbers. It is plain
Python that takes a few microseconds an operation, and that `torch.compile` can follow.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from keyspan.score.form import ScoreMod
from keyspan.score.operations import OPERATIONS
from keyspan.score.steps import POSITIONS
from keyspan.score.values import StandIn, Trace, common_type, find_trace
from keyspan.torch_internals import show_abs_to_modes

ScoreFunction: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class _Placeholders(TorchFunctionMode):
    """Lets an empty tensor stand for each `StandIn`, while `torch.compile` follows a function.

    The compiler cannot follow `table[value, value]` or `~value`, but hands both to a mode.
    """

    def __init__(self) -> None:
        self.values: dict[Tensor, StandIn] = {}

    def placeholder(self, value: StandIn) -> Tensor:
        placeholder = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        self.values[placeholder] = value
        return placeholder

    def value(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(self.value(item) for item in x)
        if isinstance(x, np.ndarray):  # as which the compiler holds NumPy's numbers
            return torch.as_tensor(x)
        return self.values.get(x, x) if isinstance(x, Tensor) else x

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands, options = self.value(args), {name: self.value(x) for name, x in kwargs.items()}
        if function.__name__ == "__get__" or find_trace([operands, *options.values()]) is None:
            return function(*args, **kwargs)
        result = StandIn.__torch_function__(function, types, operands, options)
        return self.placeholder(result) if isinstance(result, StandIn) else result


def _call_on_placeholders(function: ScoreFunction, inputs: list[StandIn]) -> Any:
    show_abs_to_modes()  # or `abs` would read the empty tensor
    mode = _Placeholders()
    placeholders = [mode.placeholder(value) for value in inputs]
    with mode:
        result = function(*placeholders)
    return mode.value(result)


def trace(function: ScoreFunction, dtype: torch.dtype, device: torch.device) -> ScoreMod:
    """What `function` does to scores of `dtype`, with the tensors and numbers that it has now."""
    if isinstance(function, ScoreMod):  # `keyspan.distributed` traces first, to wrap the tensors
        return function
    if not callable(function):
        raise TypeError(
            f"score_mod is a {type(function).__name__}. Pass a function of "
            "(score, batch, head, q_idx, kv_idx), or pass a tensor as bias."
        )
    recorder = Trace(device, OPERATIONS)
    inputs: list[Any] = [recorder.record("score", dtype)]
    inputs += [recorder.record(name, torch.int64) for name in POSITIONS]
    is_followed = torch.compiler.is_dynamo_compiling()
    result = _call_on_placeholders(function, inputs) if is_followed else function(*inputs)
    if not isinstance(result, StandIn | Tensor | int | float):
        raise TypeError(f"score_mod returned a {type(result).__name__}. Return the new score.")
    if common_type(result) == torch.bool:
        raise TypeError(
            "score_mod returned a bool, as a mask_mod does. Return the new score, such as "
            "torch.where(visible, score, -torch.inf)."
        )
    recorder.record("promote", dtype, recorder.line(result, dtype))
    return ScoreMod(";".join(recorder.lines), recorder.tensors, recorder.floats, recorder.ints)

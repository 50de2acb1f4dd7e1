"""Keeping `torch.compile` out of calls whose sizes and messages change with every layout."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, applied late: it imports the compiler, and with it Triton."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **options)

    return call

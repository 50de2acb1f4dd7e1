"""Triton's interpreter, without two costs that take most of its time and change no result."""

import dataclasses
import functools

import pytest


def require_triton():
    """Skip unless Triton is installed."""
    pytest.importorskip("triton")
    _speed_up()


@functools.cache
def _speed_up():
    from triton.runtime import interpreter

    # It checks each integer operation for overflow, and outside debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches `triton.language` again at each call within a kernel. Once a module is enough.
    patching_call, patched_modules = interpreter.InterpretedFunction.__call__, set()

    def call(function, *arguments, **keywords):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*arguments, **keywords)
        patched_modules.add(function.fn.__module__)
        return patching_call(function, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call

"""Running a function so that it leaves no trace in its modules or in a random generator."""

import contextlib
import inspect
import random
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

# What every module has, such as its hooks and its children, and no forward pass changes.
_FIXED = set(vars(nn.Module())) - {"_buffers", "_non_persistent_buffers_set"}


@contextlib.contextmanager
def traceless(fn: Any) -> Iterator[None]:
    """Each call of `fn` in such a block starts from the same state, and leaves that state."""
    with _same_random_numbers(), torch.no_grad(), _lent_modules(fn):
        yield


@contextlib.contextmanager
def _same_random_numbers() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if accelerator else 0)
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cpu"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def _lent_modules(fn: Any) -> Iterator[None]:
    """Modules work on copies of their buffers and attributes.

    Copying back into the originals would spoil a backward pass that is still to come. A hook finds
    the modules that `fn` calls without naming them.
    """
    lent: set[nn.Module] = set()
    copies: dict[int, Any] = {}
    thread = threading.get_ident()

    def lend(root: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != thread or root in lent:
            return
        for module in set(root.modules()) - lent:
            lent.add(module)
            stack.enter_context(_on_copies(module, copies))

    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
        stack.enter_context(register_module_forward_pre_hook(lend))
        for module in _named_by(fn):
            lend(module)
        yield


@contextlib.contextmanager
def _on_copies(module: nn.Module, copies: dict[int, Any]) -> Iterator[None]:
    _require_weights(module)
    attributes, buffers = dict(vars(module)), dict(module._buffers.items())
    try:
        vars(module).update({n: _copy(v, copies) for n, v in attributes.items() if n not in _FIXED})
        for name, buffer in buffers.items():  # a scripted module keeps them out of `vars`
            module._buffers[name] = _copy(buffer, copies)
        yield
    finally:
        vars(module).clear()
        vars(module).update(attributes)
        for name, buffer in buffers.items():
            module._buffers[name] = buffer


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Tensors and plain containers are copied once each, so that what was shared stays shared."""
    if id(value) not in copies:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            copies[id(value)] = value.clone()
        elif type(value) in (list, set, dict):
            copies[id(value)] = value.copy()
    return copies.get(id(value), value)


def _require_weights(module: nn.Module) -> None:
    if any(map(is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
        raise ValueError(
            f"fn holds a {type(module).__name__} that has no weights yet. Call it once first."
        )


def _named_by(fn: Any) -> list[nn.Module]:
    """The modules that `fn` is, belongs to or names: `model.forward(x)` runs no hook."""
    if isinstance(fn, nn.Module):
        return [fn]
    fn = inspect.unwrap(getattr(fn, "func", fn))  # through `functools.partial` and decorators
    values = [fn, getattr(fn, "__self__", None)]
    if inspect.isfunction(fn):
        values += [fn.__globals__.get(name) for name in fn.__code__.co_names]
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that is not yet set
                values.append(cell.cell_contents)
    return [value for value in values if isinstance(value, nn.Module)]

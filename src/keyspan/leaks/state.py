"""Running a function so that it leaves no trace in its modules or in a random generator."""

import contextlib
import copy
import inspect
import random
import threading
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_pre_hooks
from torch.nn.parameter import is_lazy

from keyspan.leaks.shadows import is_plain
from keyspan.leaks.writes import Writes

# What every module has, such as its hooks and its children, and no forward pass changes.
_FIXED = set(vars(nn.Module())) - {"_buffers", "_non_persistent_buffers_set"}
_CONTAINERS = (list, deque, dict, defaultdict, OrderedDict)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@contextlib.contextmanager
def traceless(fn: Any, writes: Writes) -> Iterator[None]:
    """Each call of `fn` in such a block starts from the same state, and leaves that state."""
    with _same_random_numbers(), torch.no_grad(), _lent_modules(fn, writes), writes.undone():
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
def _lent_modules(fn: Any, writes: Writes) -> Iterator[None]:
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
            stack.enter_context(_same_weights(module, writes))

    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
        # A registered hook gets a new key each pass, and a compiled model would compile again.
        key = -1
        while _global_forward_pre_hooks.setdefault(key, lend) is not lend:  # another check's
            key -= 1
        stack.callback(_global_forward_pre_hooks.pop, key)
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


@contextlib.contextmanager
def _same_weights(module: nn.Module, writes: Writes) -> Iterator[None]:
    """A weight that is replaced, or given other `.data`, is put back. Sharded ones are FSDP's."""
    weights = [
        (n, w, w.data) for n, w in module._parameters.items() if w is not None and is_plain(w)
    ]
    for _, weight, _ in weights:
        writes.watch(weight)
    try:
        yield
    finally:
        for name, weight, data in weights:
            module._parameters[name] = weight
            if weight.untyped_storage() is not data.untyped_storage():
                weight.data = data


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Tensors, generators and plain containers are copied once, so that the shared stays shared."""
    if id(value) not in copies:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            copies[id(value)] = value.clone()
        elif type(value) in _GENERATORS:
            copies[id(value)] = copy.deepcopy(value)
        elif type(value) is tuple:
            copies[id(value)] = tuple(_copy(item, copies) for item in value)
        elif type(value) is set:
            copies[id(value)] = value.copy()
        elif type(value) in _CONTAINERS:
            own = copies[id(value)] = value.copy()  # first, as it may hold itself
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                own[key] = _copy(item, copies)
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

"""Calling a model again and again from one state, and leaving it in that state.

During a call, modules work on copies of their buffers and attributes. Weights are too large to
copy, so the first call is watched and only the weights that it writes to are saved. Random
generators are put back afterwards.
"""

import contextlib
import copy
import inspect
import pickle
import random
import threading
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.parameter import is_lazy

from keyspan import torch_internals
from keyspan.torch_internals import TorchDispatchMode, tree_leaves

_CONTAINERS = (list, deque, dict, defaultdict, OrderedDict)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LEAST_KERNEL_SEED = 2**32  # a random integer this large seeds a kernel, and chooses no branch


class Sandbox:
    """The surroundings of each call of `fn`, whose inputs hold `tokens` positions in all.

    Attributes:
        seed: If set, every random generator starts a call from it, and not from its own state.
        substitutes: The values that some weights have during a call, in place of their own.
        weights: The name of each weight that a call has met.
        may_skip_branches: Whether the first call drew random numbers that could choose which
            layers run, as stochastic depth does. Dropout's draws, one for each value, do not count.
    """

    def __init__(self, fn: Callable[[Tensor], Any], tokens: int) -> None:
        self._fn = fn
        self._watcher = _FirstCallWatcher(tokens)
        self._is_first_call = True
        self.seed: int | None = None
        self.substitutes: dict[Tensor, Tensor] = {}
        self.weights: dict[Tensor, str] = {}
        self.may_skip_branches = False

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Surround one call of `fn`."""
        with (
            _restored_generators(self.seed),
            torch.no_grad(),
            self._isolated_modules(),
            self._watched() if self._is_first_call else contextlib.nullcontext(),
        ):
            try:
                yield
            finally:
                self._is_first_call = False
                for storage, original in self._watcher.originals.items():
                    storage.copy_(original)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Learn which weights a call writes to, and whether it may skip branches at random."""
        host_state, torch_state = _python_and_numpy_state(), torch.get_rng_state()
        with self._watcher:
            yield
        # The watcher does not see into compiled code, so any draw there may choose a branch.
        drew_unseen = not self._watcher.saw_draw and not torch_state.equal(torch.get_rng_state())
        drew_on_host = _python_and_numpy_state() != host_state
        self.may_skip_branches |= self._watcher.saw_small_draw or drew_unseen or drew_on_host

    @contextlib.contextmanager
    def _isolated_modules(self) -> Iterator[None]:
        """Isolate the modules that `fn` names, and through a hook any others that it calls."""
        isolated: set[nn.Module] = set()
        copies: dict[int, Any] = {}
        thread = threading.get_ident()

        def isolate(root: nn.Module, *_: Any) -> None:
            if torch_internals.is_compiling() or threading.get_ident() != thread:
                return
            if root in isolated:
                return
            for path, module in root.named_modules():
                if module not in isolated:
                    isolated.add(module)
                    stack.enter_context(self._on_copies(module, copies))
                    stack.enter_context(self._kept_weights(module, path))

        with contextlib.ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
            stack.enter_context(torch_internals.global_forward_pre_hook(isolate))
            for module in _modules_named_by(self._fn):
                isolate(module)
            yield

    @contextlib.contextmanager
    def _on_copies(self, module: nn.Module, copies: dict[int, Any]) -> Iterator[None]:
        """Give `module` copies of its buffers and attributes.

        Writing old values back into the originals would spoil a backward pass that is yet to run.
        """
        _require_weights(module)
        attributes = dict(vars(module))
        buffers = torch_internals.buffer_table(module)  # a scripted module's are not in `vars`
        original_buffers = dict(buffers.items())
        try:
            for name, value in attributes.items():
                if name not in torch_internals.MODULE_STRUCTURE:
                    vars(module)[name] = self._copy(value, copies)
            for name, buffer in original_buffers.items():
                torch_internals.buffer_table(module)[name] = self._copy(buffer, copies)
            yield
        finally:
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in original_buffers.items():
                buffers[name] = buffer

    @contextlib.contextmanager
    def _kept_weights(self, module: nn.Module, path: str) -> Iterator[None]:
        """Apply `substitutes`, and afterwards put back any weight or `.data` that was replaced."""
        table = torch_internals.parameter_table(module)
        # A sharded weight is not plain, and FSDP must be left to replace it.
        weights = {name: w for name, w in table.items() if w is not None and is_plain(w)}
        data = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                self.weights.setdefault(weight, f"{path}.{name}" if path else name)
                self._watcher.weights.add(weight.untyped_storage())
                if weight in self.substitutes:
                    with torch.inference_mode(weight.is_inference()):
                        weight.data = self.substitutes[weight].clone()
            yield
        finally:
            for name, weight in weights.items():
                table[name] = weight
                if weight.untyped_storage() is not data[name].untyped_storage():
                    weight.data = data[name]

    def _copy(self, value: Any, copies: dict[int, Any]) -> Any:
        """Copy tensors, generators and plain containers. What was shared stays shared."""
        key = id(value)
        if key in copies:
            return copies[key]
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            copies[key] = value.clone()
        elif type(value) in _GENERATORS:
            copies[key] = _copy_generator(value, self.seed)
            self.may_skip_branches |= type(value) is not torch.Generator  # its draws go unseen
        elif type(value) is tuple:
            copies[key] = tuple(self._copy(item, copies) for item in value)
        elif type(value) is set:
            copies[key] = value.copy()
        elif type(value) in _CONTAINERS:
            container = copies[key] = value.copy()  # noted first, as it may hold itself
            for index, item in value.items() if isinstance(value, dict) else enumerate(value):
                container[index] = self._copy(item, copies)
        return copies.get(key, value)


class _FirstCallWatcher(TorchDispatchMode):
    """Saves each weight before an operator writes to it, and notes random draws.

    Weights are known by their storage, since a write through `.data` leaves no other sign.
    """

    supports_higher_order_operators = True

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self.weights: set[UntypedStorage] = set()
        self.originals: dict[UntypedStorage, UntypedStorage] = {}
        self.saw_draw = False
        self.saw_small_draw = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled model must round in the first call as it does in the others

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in tensors_in(torch_internals.written_arguments(func, args, kwargs)):
            storage = target.untyped_storage() if is_plain(target) else None
            if storage in self.weights and storage not in self.originals:
                self.originals[storage] = storage.clone()
        result = func(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if is_random and isinstance(result, Tensor) and result.numel():
            self.saw_draw = True
            self.saw_small_draw |= self._could_choose_branch(result)
        return result

    def _could_choose_branch(self, draw: Tensor) -> bool:
        if draw.dtype == torch.int64 and draw.abs().max() >= _LEAST_KERNEL_SEED:
            return False
        return draw.ndim < 2 or draw.numel() <= self._tokens


def is_plain(tensor: Tensor) -> bool:
    """Tell whether `tensor` is dense and of no subclass, so that its storage holds its values."""
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return dense and type(tensor) in (Tensor, nn.Parameter)


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors in any nest of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def restored_torch_generators() -> contextlib.AbstractContextManager[None]:
    """Put PyTorch's default generators, on the host and on every accelerator, back on exit."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.random.fork_rng([], device_type="cpu")
    devices = range(torch.accelerator.device_count())
    return torch.random.fork_rng(devices, device_type=accelerator.type)


@contextlib.contextmanager
def _restored_generators(seed: int | None) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with restored_torch_generators():
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _python_and_numpy_state() -> tuple[Any, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _copy_generator(generator: Any, seed: int | None) -> Any:
    if seed is None:
        return copy.deepcopy(generator)
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    if isinstance(generator, np.random.Generator):
        return np.random.default_rng(seed)
    return type(generator)(seed)


def _require_weights(module: nn.Module) -> None:
    if any(map(is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
        raise ValueError(
            f"fn holds a {type(module).__name__} that has no weights yet. Call it once first."
        )


def _modules_named_by(fn: Any) -> list[nn.Module]:
    """Find the modules that `fn` is, belongs to or names, since `model.forward(x)` runs no hook."""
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

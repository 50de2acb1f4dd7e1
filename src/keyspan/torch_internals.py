"""Every private name of PyTorch that keyspan uses, and what PyTorch is doing to the current call.

PyTorch may drop any of these names. Importing keyspan still works then, and the call that needs the
name raises an error that says which one is gone.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

MISSING: list[str] = []  # the names below that this version of PyTorch lacks


def _find(path: str) -> Any:
    """Return what `"module:name"` names, or a stand-in that raises when it is called.

    The stand-in is a class, so that it can also be a base class.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING.append(path)

    class Missing:
        def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
            raise RuntimeError(
                f"keyspan needs {path.replace(':', '.')}, which PyTorch {torch.__version__} does "
                "not have. Upgrade keyspan, or install an earlier PyTorch."
            )

    return Missing


# The state of this thread.
are_func_transforms_active = _find("torch._C:_are_functorch_transforms_active")
is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled")
_count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
_get_dispatch_mode = _find("torch._C:_get_dispatch_mode")
_FAKE_MODE = _find("torch._C:_TorchDispatchModeKey.FAKE")
_PROXY_MODE = _find("torch._C:_TorchDispatchModeKey.PROXY")
_is_jit_tracing = _find("torch._C:_is_tracing")
_is_profiling = _find("torch._C._autograd:_profiler_enabled")
_current_graph_task_id = _find("torch._C:_current_graph_task_id")
_is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled")
_DispatchKey = _find("torch._C:DispatchKey")
_SetExcludedKey = _find("torch._C:_SetExcludeDispatchKeyGuard")
_has_any_global_hook = _find("torch.nn.modules.module:_has_any_global_hook")
_func_transforms = _find("torch._C._functorch:get_interpreter_stack")
_dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
without_func_transforms = _find("torch._C:_DisableFuncTorch")
set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")

# Tensors.
is_batch_of_gradients = _find("torch._C._functorch:is_legacy_batchedtensor")  # is_grads_batched
_FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor")
has_storage = _find("torch._C:_has_storage")
is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_add_batch_dim = _find("torch:_add_batch_dim")
_remove_batch_dim = _find("torch:_remove_batch_dim")
_allocate_size = _find("torch._library.fake_impl:allocate_size")

# Nested containers of tensors, and modes that see every operator.
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map = _find("torch.utils._pytree:tree_map")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
GetAttrKey = _find("torch.utils._pytree:GetAttrKey")
TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
_register_pytree_node = _find("torch.utils._pytree:register_pytree_node")
_collate_functions = _find("torch.utils.data._utils.collate:default_collate_fn_map")

GROUPED_MM = "aten::_grouped_mm"  # the product of a mixture of experts, as a dispatch mode sees it

# The `__module__` of PyTorch's own functions and methods on tensors.
FUNCTION_MODULES = (
    None,
    "torch",
    "torch._tensor",
    "torch._C",
    "torch.functional",
    "torch._C._nn",
    "torch.nn.functional",
)

# The attributes that every module has and no forward pass changes, such as its hooks and children.
MODULE_STRUCTURE = set(vars(torch.nn.Module())) - {"_buffers", "_non_persistent_buffers_set"}


def is_compiling() -> bool:
    """Return whether `torch.compile` or `torch.export` is tracing this call, in this thread.

    `torch.compiler.is_compiling` does not do: it is true in every thread while any one compiles.
    """
    return torch.compiler.is_dynamo_compiling() or _get_dispatch_mode(_FAKE_MODE) is not None


def is_jit_tracing() -> bool:
    """Return whether `torch.jit.trace` is recording this thread."""
    return not torch.compiler.is_dynamo_compiling() and _is_jit_tracing()


def is_traced() -> bool:
    """Return whether this call must not branch on the values of tensors, nor read their memory.

    That is so under `torch.compile`, `torch.export`, `torch.jit.trace`, `torch.func` and any
    dispatch mode, such as that of `make_fx`. Other threads do not affect the answer.
    """
    return (
        torch.compiler.is_dynamo_compiling()
        or are_func_transforms_active()
        or _count_dispatch_modes() > 0
        or _is_jit_tracing()
    )


def is_recorded() -> bool:
    """Return whether this call is `is_traced` by something that may replay it on other tensors.

    A dispatch mode that only watches real tensors go by, such as a counter, does not.
    """
    return (
        is_compiling()
        or are_func_transforms_active()
        or _get_dispatch_mode(_PROXY_MODE) is not None
        or _is_jit_tracing()
    )


def hides_values() -> bool:
    """Return whether this call `is_recorded` so that not even its integers can be read.

    `torch.func.grad` and `jvp` only wrap them: see `torch.func.debug_unwrap`.
    """
    if is_compiling() or is_under("Vmap"):
        return True
    return _get_dispatch_mode(_PROXY_MODE) is not None or _is_jit_tracing()


def is_profiling() -> bool:
    """Return whether PyTorch's profiler is recording this thread."""
    return _is_profiling()


def is_in_backward() -> bool:
    """Return whether this thread is running a backward pass, as a checkpoint's recomputation is."""
    return _current_graph_task_id() != -1


def backward_pass_id() -> int:
    """Return the number of the backward pass that this thread is running, or -1."""
    return _current_graph_task_id()


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """Let autograd record again inside an operator, for which the dispatcher has turned it off."""
    with (
        torch.inference_mode(False),
        _SetExcludedKey(_DispatchKey.AutogradFunctionality, False),
        _SetExcludedKey(_DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


@contextlib.contextmanager
def wrapping_checkpoints(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Have each checkpoint that starts in the block, in any thread, keep `wrap(function)`.

    `wrap` runs during the forward pass, in its thread. PyTorch has no hook for this, so a method of
    each kind of checkpoint is replaced.
    """
    reentrant = _find("torch.utils.checkpoint:CheckpointFunction")
    frame = _find("torch.utils.checkpoint:_CheckpointFrame")
    forward, initialize = vars(reentrant)["forward"], frame.__init__

    def wrapping_forward(ctx: Any, function: Any, *args: Any) -> Any:
        return forward(ctx, wrap(function), *args)

    def wrapping_initialize(self: Any, function: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, wrap(function), *args, **kwargs)

    reentrant.forward, frame.__init__ = staticmethod(wrapping_forward), wrapping_initialize
    try:
        yield
    finally:
        reentrant.forward, frame.__init__ = forward, initialize


def is_in_function_forward() -> bool:
    """Return whether this thread is in the `forward` of a custom `autograd.Function`."""
    return not _is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def is_forward_ad_active() -> bool:
    """Return whether a `dual_level` is open, so that tensors may carry tangents."""
    return torch.autograd.forward_ad._current_level >= 0


def is_under(transform: str) -> bool:
    """Return whether `torch.func` applies `transform`, `"Vmap"` or `"Jvp"`, to this call."""
    if torch.compiler.is_dynamo_compiling() or not are_func_transforms_active():
        return False
    return any(level.key().name == transform for level in _func_transforms())


def has_tangent(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether any of `tensors` may carry a forward-mode tangent."""
    if not is_forward_ad_active():  # in any thread
        return False
    if torch.compiler.is_dynamo_compiling() or is_under("Jvp"):
        return True
    unpack = torch.autograd.forward_ad.unpack_dual
    with without_func_transforms():
        return any(
            x is not None and unpack(torch.func.debug_unwrap(x)).tangent is not None
            for x in tensors
        )


def is_exporting_onnx() -> bool:
    """Return whether `torch.onnx.export` is tracing this call."""
    return (is_compiling() or is_jit_tracing()) and _any_thread_exports_onnx()


def _any_thread_exports_onnx() -> bool:
    # `torch.onnx` is slow to import, and no export runs before it has been.
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def teach_flop_counters(operator: Any, formula: Callable[..., int]) -> None:
    """Give this thread's `FlopCounterMode`s a `formula` of the operator's arguments.

    `register_flop_formula` would have to run on import, and its module imports Triton.
    """
    for mode in _dispatch_modes():
        if type(mode).__name__ == "_FlopCounterMode":
            mode.counter.flop_registry.setdefault(operator, formula)


def has_values(x: Any) -> bool:
    """Return whether `x` is a tensor whose values exist: neither a fake nor a meta tensor."""
    return isinstance(x, Tensor) and not (x.is_meta or isinstance(x, _FakeTensor))


def samples_of(batch: Tensor) -> Tensor:
    """Return the stacked samples of a gradient that `is_grads_batched=True` has made a batch."""
    return _remove_batch_dim(batch, 1, 0, 0)


def as_batch_of_gradients(samples: Tensor) -> Tensor:
    """Undo `samples_of`."""
    return _add_batch_dim(samples, 0, 1)


def version_of(x: Tensor) -> int:
    """Return the counter that PyTorch raises on each write to `x`."""
    return x._version


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an operator, as a dispatch mode sees it, writes to."""
    schema = getattr(operator, "_schema", None)  # a higher-order operator has none
    if schema is None or not schema.is_mutable:
        return []
    names = [argument.name for argument in schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    return [
        given.get(argument.name)
        for argument in schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """Return the mapping in which `module` keeps its own buffers. Writing to it runs no hook."""
    return module._buffers


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """Return the mapping in which `module` keeps its own parameters. Writing to it runs no hook."""
    return module._parameters


@contextlib.contextmanager
def global_forward_pre_hook(hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook` before the forward pass of every module, in every thread.

    `register_module_forward_pre_hook` files each hook under a new key, for which a compiled model
    would compile again. This takes the first free negative key.
    """
    hooks = torch.nn.modules.module._global_forward_pre_hooks
    key = -1
    while hooks.setdefault(key, hook) is not hook:
        key -= 1
    try:
        yield
    finally:
        del hooks[key]


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether `module` has forward or backward hooks of its own."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after the module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_hooks() -> bool:
    """Return whether a forward or backward hook is registered for all modules."""
    return bool(_has_any_global_hook())


def mark_length_dynamic(vector: Tensor) -> None:
    """Do what `torch._dynamo.maybe_mark_dynamic(vector, 0)` does, without its slow import."""
    vector.__dict__.update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)


def not_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `torch.compile` skip `function`, and still compile what it calls.

    `torch.compiler.disable(recursive=False)` would raise while any thread runs `torch.export`.
    """
    return _find("torch._dynamo.decorators:skip")(function)


def assume_constant_result(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do what `torch.compiler.assume_constant_result` does, without its slow import."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


assume_constant_result(_any_thread_exports_onnx)  # the compiler would answer False for it


def dynamic_size(least: int = 0) -> int:
    """Return a size that depends on values, for the result of an operator's fake implementation.

    `ctx.new_dynamic_size` would break the graph unless `fullgraph=True`. Where shapes are not
    symbolic the size is of no interest, and `least` stands for it.
    """
    shape_env = torch.library.get_ctx()._shape_env
    return least if shape_env is None else _allocate_size(shape_env, least)


def size_from_value(value: Tensor, most: int) -> int:
    """Return a scalar tensor's value, which lies in `0..most`, as a size that can be compiled."""
    size = value.item()
    torch._check(size >= 0)
    torch._check(size <= most)
    return size  # type: ignore[return-value]


def assume_equal(sizes: Sequence[int], others: Sequence[int]) -> None:
    """Let the compiler take a `size_from_value` for its counterpart, and check that at run time."""
    if not is_compiling():
        return
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    for size, other in zip(sizes, others, strict=True):
        if guard_or_true(size == other):
            torch._check(size == other)


def register_pytree_node(*args: Any, **kwargs: Any) -> None:
    """Let PyTorch's tools take a type apart. This runs on import, so it never raises."""
    if not isinstance(_register_pytree_node, type):
        _register_pytree_node(*args, **kwargs)


def register_collate(kind: type, collate: Callable[..., Any]) -> None:
    """Let a `DataLoader` join samples of `kind`. This runs on import, so it never raises."""
    if isinstance(_collate_functions, dict):
        _collate_functions[kind] = collate


@assume_constant_result  # so the compiler runs this, and does not follow it
def show_abs_to_modes() -> None:
    """Make `torch.compile` hand Python's `abs(tensor)` to a function mode, as eager PyTorch does.

    In 2.13 it goes straight into the graph. `tensor.abs()` means the same, and reaches the mode.
    """
    variable = _find("torch._dynamo.variables.tensor:TensorVariable")
    if "nb_absolute_impl" in vars(variable):
        variable.nb_absolute_impl = lambda self, tx: self.call_method(tx, "abs", [], {})

"""Registers a function with PyTorch as an operator, with its fake implementation and its gradient.

PyTorch's dispatcher costs more than a small attention call. So a plain eager call goes straight to
the function, and only a call that something traces, transforms or profiles goes through
`torch.ops.keyspan`.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from keyspan import torch_internals
from keyspan.functional.signature import Signature
from keyspan.mask.limits import check_storage

P = ParamSpec("P")
R = TypeVar("R")

# Not torch.library.custom_op, whose first call imports the compiler: that takes a second.
_library = torch.library.Library("keyspan", "FRAGMENT")
_AUTOGRAD_KEYS = "AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU"
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}


class Operator(Generic[P, R]):
    """`torch.ops.keyspan.<name>`, for all devices. It is called as `run` is.

    Args:
        name: The operator's name.
        run: Computes the result. The schema comes from its annotations: see `Signature`.
        fake: Takes the same arguments, and returns empty tensors like the result.
        dense: Computes the result in standard operators, for forward mode and for ONNX.
        flops: Takes the same arguments, and returns what `FlopCounterMode` should count.
        gradient: `gradient(*arguments, result, d_result, wanted)` returns gradients by the names of
            their fields. `wanted` holds the names that need one, with `field[i]` for an item of a
            list. `d_result` has the form of `result`, with `None` for zeros.
        unsaved: The fields that `gradient` does not read, and is given `None` for.
        constant_results: The fields of the result that have no gradient.
    """

    def __init__(
        self,
        name: str,
        run: Callable[P, R],
        fake: Callable[P, R],
        *,
        dense: Callable[P, R] | None = None,
        flops: Callable[P, int] | None = None,
        gradient: Callable[..., Mapping[str, Any]] | None = None,
        unsaved: Collection[str] = (),
        constant_results: Collection[str] = (),
    ) -> None:
        annotations = get_type_hints(run)
        returns = annotations.pop("return")
        self._record = None if returns is Tensor else returns
        self._outputs = Signature({"result": returns})
        self._inputs = Signature(annotations)
        self._run: Callable[..., R] = run
        self._dense: Callable[..., R] | None = dense
        self._flops: Callable[..., int] | None = flops
        self._gradient = gradient
        self._unsaved = [self._inputs.tensor_names.index(field) for field in unsaved]
        self._constant_results = [self._outputs.tensor_names.index(f) for f in constant_results]
        self.registered = self._register(name, fake)
        self._eager = _function(name, forward=self._run_and_save, backward=self._backward)
        # torch.func takes neither an operator's own gradient nor the faster form above.
        self._transformable = _function(
            name,
            forward=self._dispatch_tensors,
            setup_context=lambda ctx, inputs, outputs: self._save(
                ctx, inputs[0], inputs[1:], outputs
            ),
            backward=self._backward,
            vmap=self._each_sample,
        )

    def __call__(self, *arguments: P.args, **_: P.kwargs) -> R:
        fields = self._inputs.to_fields(arguments)
        if is_under_tool():
            return self._call_under_tool(arguments, fields)
        tensors = self._inputs.tensors(fields)
        needs_gradient = False
        for x in tensors:
            if x is None:
                continue
            if not is_in_memory(x):
                return self._call_indirectly(fields, tensors)
            needs_gradient = needs_gradient or x.requires_grad
        if needs_gradient and torch.is_grad_enabled():
            return self._result(self._eager(arguments, *tensors))
        return self._run(*arguments)

    def _call_under_tool(self, arguments: Sequence[Any], fields: Sequence[Any]) -> R:
        """Run a call that one of PyTorch's tools traces, transforms or profiles."""
        if self._dense is not None and needs_dense_definition(self._inputs, fields):
            return self._dense(*arguments)
        if torch.compiler.is_dynamo_compiling():
            return self._dispatch(fields)
        if self._flops is not None:
            torch_internals.teach_flop_counters(self.registered.overloadpacket, self._count_flops)
        if torch_internals.are_func_transforms_active():
            constants, tensors = self._inputs.constants(fields), self._inputs.tensors(fields)
            return self._result(self._transformable(constants, *tensors))
        return self._dispatch(fields)

    def _call_indirectly(self, fields: Sequence[Any], tensors: Sequence[Any]) -> R:
        """Run a call with a tensor that no kernel can read.

        PyTorch would loop over a batch of gradients itself, but not if an argument is a list.
        """
        batches = {
            place: torch_internals.samples_of(x)
            for place, x in enumerate(tensors)
            if x is not None and torch_internals.is_batch_of_gradients(x)
        }
        if not batches:
            return self._dispatch(fields)
        samples = []
        for sample in zip(*batches.values(), strict=True):
            own = dict(enumerate(tensors)) | dict(zip(batches, sample, strict=True))
            samples.append(self._dispatch_tensors(self._inputs.constants(fields), *own.values()))
        as_batch = torch_internals.as_batch_of_gradients
        return self._result([x if x is None else as_batch(x) for x in _stacked(samples)])

    def _count_flops(self, *fields: Any, out_val: Any) -> int:
        return self._flops(*self._inputs.to_values(fields)) if self._flops else 0

    # Through the dispatcher.

    def _register(self, name: str, fake: Callable[..., R]) -> Any:
        inputs, outputs = self._inputs, self._outputs

        def returned(result: R) -> Any:
            return tuple(result) if isinstance(result, tuple) else result

        def implementation(*fields: Any) -> Any:
            tensors = inputs.tensors(fields)
            check_storages(inputs.names_of(tensors), tensors)
            return returned(self._run(*inputs.to_values(fields)))

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            results = outputs.tensors(output if isinstance(output, tuple) else [output])
            self._save(ctx, self._inputs.constants(inputs), self._inputs.tensors(inputs), results)

        def backward(ctx: Any, *d_fields: Any) -> tuple[Any, ...]:
            needed = inputs.tensors(ctx.needs_input_grad)
            gradients = self._gradients(ctx, needed, outputs.tensors(d_fields))
            gradients = inputs.join(inputs.no_constants, gradients)
            # PyTorch takes any empty list for a list of tensors, and wants one back.
            pairs = zip(gradients, ctx.needs_input_grad, strict=True)
            return tuple([] if need == [] else gradient for gradient, need in pairs)

        schema = f"{name}({inputs.arguments()}) -> ({outputs.returns()})"
        # A CUDA graph would replay the plan of the mask that it was captured with.
        _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe))
        _library.impl(name, implementation, "CompositeExplicitAutograd")
        registered = getattr(torch.ops.keyspan, name).default
        torch.library.register_fake(
            registered, lambda *fields: returned(fake(*inputs.to_values(fields))), lib=_library
        )
        torch.library.register_autograd(
            registered, backward, setup_context=setup_context, lib=_library
        )
        for key in _AUTOGRAD_KEYS:
            kernel = functools.partial(_refuse_tangents, torch.library.get_kernel(registered, key))
            _library.impl(name, kernel, key, with_keyset=True)
        return registered

    def _dispatch(self, fields: Sequence[Any]) -> R:
        returned = self.registered(*fields)
        return returned if self._record is None else self._record(*returned)

    # As an autograd.Function, whose inputs after the first, and whose outputs, are all tensors.

    def _tensors(self, result: Any) -> tuple[Any, ...]:
        return (result,) if isinstance(result, Tensor) else self._outputs.tensors(result)

    def _result(self, tensors: Sequence[Any]) -> R:
        return self._record._make(self._outputs.join((), tensors)) if self._record else tensors[0]

    def _run_and_save(self, ctx: Any, arguments: Sequence[Any], *tensors: Any) -> tuple[Any, ...]:
        results = self._tensors(self._run(*arguments))
        self._save(ctx, self._inputs.constants(self._inputs.to_fields(arguments)), tensors, results)
        return results

    def _dispatch_tensors(self, constants: Sequence[Any], *tensors: Any) -> tuple[Any, ...]:
        return self._tensors(self._dispatch(self._inputs.join(constants, tensors)))

    def _each_sample(
        self, info: Any, axes: Sequence[Any], constants: Sequence[Any], *tensors: Any
    ) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
        """The rule for `torch.vmap`: run one sample at a time, and stack the results."""
        samples = []
        for sample in range(info.batch_size):
            own = [
                x if axis is None else x.select(axis, sample)
                for x, axis in zip(tensors, axes[1:], strict=True)
            ]
            samples.append(self._transformable(constants, *own))
        results = _stacked(samples)
        return tuple(results), tuple(None if x is None else 0 for x in results)

    def _backward(self, ctx: Any, *d_results: Any) -> tuple[Any, ...]:
        return None, *self._gradients(ctx, ctx.needs_input_grad[1:], d_results)

    # What both ways share.

    def _save(
        self, ctx: Any, constants: Sequence[Any], tensors: Sequence[Any], results: Sequence[Any]
    ) -> None:
        if self._gradient is None:
            return
        saved = [*tensors, *results]
        for place in self._unsaved:
            saved[place] = None
        ctx.constants = constants
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*[results[place] for place in self._constant_results])
        ctx.set_materialize_grads(False)

    def _gradients(
        self, ctx: Any, needed: Sequence[bool], d_results: Sequence[Any]
    ) -> Sequence[Any]:
        """Return the gradient of each input tensor, given which of them need one."""
        if self._gradient is None:
            raise RuntimeError(
                f"{self.registered} has no derivative, so this traced graph has no second "
                "derivative. Differentiate the function that it was traced from."
            )
        saved = ctx.saved_tensors
        inputs, results = saved[: len(needed)], saved[len(needed) :]
        names = self._inputs.names_of(inputs)
        if not torch_internals.is_traced():
            check_storages(names, inputs)
            check_storages(itertools.repeat("The result or its gradient"), (*results, *d_results))
        fields = self._inputs.join(ctx.constants, inputs)
        by_name = self._gradient(
            *self._inputs.to_values(fields),
            self._result(results),
            self._result(d_results),
            set(itertools.compress(names, needed)),
        )
        return self._inputs.from_names(by_name, fields)


def is_under_tool() -> bool:
    """Return whether one of PyTorch's tools traces, transforms or profiles this call."""
    return (
        torch_internals.is_traced()
        or torch_internals.is_forward_ad_active()
        or torch_internals.is_profiling()
    )


def needs_dense_definition(signature: Signature, fields: Sequence[Any]) -> bool:
    """Return whether a call carries forward-mode tangents, or is being exported to ONNX."""
    if torch_internals.is_exporting_onnx():
        return True
    return torch_internals.is_forward_ad_active() and torch_internals.has_tangent(
        [] if torch.compiler.is_dynamo_compiling() else signature.tensors(fields)
    )


def _refuse_tangents(kernel: Any, keys: Any, *fields: Any) -> Any:
    """Run an operator's autograd kernel, which would drop forward-mode tangents in silence."""
    if torch_internals.is_forward_ad_active() and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None
        for x in torch_internals.tree_leaves(fields)
    ):
        raise RuntimeError(
            "An exported or traced graph with keyspan's operators has no forward mode. "
            "Differentiate the module or function that it was traced from."
        )
    return kernel.call_boxed(keys, *fields)


def _function(name: str, **methods: Any) -> Callable[..., tuple[Any, ...]]:
    """Return the `apply` of an `autograd.Function` that has these methods."""
    members = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(name, (torch.autograd.Function,), members)
    return function.apply


def _stacked(samples: Sequence[Sequence[Any]]) -> list[Tensor | None]:
    """Stack each of the results that all samples have."""
    return [None if xs[0] is None else torch.stack(xs) for xs in zip(*samples, strict=True)]


def is_in_memory(x: Tensor) -> bool:
    """Return whether a kernel can read `x` from its address.

    It cannot read a subclass, a meta tensor, or autograd's lazy negations, zeros and batches.
    """
    return (
        type(x) in _PLAIN_TYPES
        and torch_internals.has_storage(x)
        and not (x.is_meta or x.is_neg() or torch_internals.is_zero_tensor(x))
    )


def check_storages(names: Any, tensors: Sequence[Tensor | None]) -> None:
    """Refuse any of `tensors` whose storage was freed or shrunk."""
    for name, x in zip(names, tensors, strict=False):
        if x is not None:
            check_storage(name, x)

"""An operator that PyTorch can trace, and that plain eager calls reach without its dispatcher."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

# Not torch.library.custom_op, whose first call imports the compiler: that takes a second.
_library = torch.library.Library("keyspan", "FRAGMENT")
_PLAIN = {Tensor, torch.nn.Parameter}
_NOT_TENSORS = {type(None), float, bool, str}


def _no_gradient(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise RuntimeError(
        "keyspan's fused kernels have no second derivative. "
        'ks.attention(..., backend="reference") has one, as masked_softmax has in float64.'
    )


def _is_watched() -> bool:
    """Whether something must see each operator: a dispatch mode, a tracer or the profiler."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or profiler._is_profiler_enabled
    )


class Operator:
    """`torch.ops.keyspan.<name>`, for all devices. The dispatcher costs more than a small call."""

    def __init__(
        self,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        backward: Callable[..., Any] = _no_gradient,
        save: Callable[..., None] = lambda ctx, inputs, output: None,
    ) -> None:
        name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
        _library.impl(name, run, "CompositeExplicitAutograd")
        registered = getattr(torch.ops.keyspan, name).default
        torch.library.register_fake(registered, fake, lib=_library)
        torch.library.register_autograd(registered, backward, setup_context=save, lib=_library)

        def run_and_save(ctx: Any, *arguments: Any) -> Any:
            output = run(*arguments)
            save(ctx, arguments, output)
            return output

        def function(**methods: Any) -> Any:
            members = {
                key: staticmethod(f) for key, f in (methods | {"backward": backward}).items()
            }
            kind: Any = type(
                name, (torch.autograd.Function,), members | {"generate_vmap_rule": True}
            )
            return kind.apply

        self._run, self._registered = run, registered
        self._is_gradient = backward is _no_gradient
        self._differentiable = function(forward=run_and_save)
        # torch.func takes only this slower form, and not an operator's own gradient.
        self._transformable = function(forward=lambda *x: registered(*x), setup_context=save)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._registered(*arguments)
        if torch._C._are_functorch_transforms_active():
            return self._transformable(*arguments)
        if _is_watched() or arguments[0].is_meta:
            return self._registered(*arguments)
        wanted = False
        for x in arguments:
            kind = type(x)
            if kind in _NOT_TENSORS:
                continue
            # Kernels read memory. Autograd has negations, zeros and batches that are not in it.
            if (
                kind not in _PLAIN
                or x.is_neg()
                or x._is_zerotensor()
                or (self._is_gradient and not torch._C._has_storage(x))
            ):
                return self._registered(*arguments)
            wanted = wanted or x.requires_grad
        # A Function also refuses forward-mode tangents, which a plain call would drop.
        if (wanted and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
            return self._differentiable(*arguments)
        return self._run(*arguments)

"""Wrapping a model's `forward` and `generate`, to read each call before the model runs it.

transformers tells a mask function little of the call that it serves. So the wrapper reads the
arguments into a `Call`, which is `running.call` until the model returns.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.utils import ModelOutput

from keyspan.hf import documents, predicates, probe
from keyspan.hf.arguments import Arguments, as_passed, by_name, cache_in, takes, to_host, tokens_in
from keyspan.hf.attention import attention_function
from keyspan.hf.masks import mask_function
from keyspan.hf.state import (
    ATTRIBUTE,
    HOST_WORK,
    NAME,
    Call,
    State,
    findings_of,
    is_attached,
    is_switched,
    outside_graph,
    parts,
    running,
    state_of,
)
from keyspan.torch_internals import is_jit_tracing

_REPLICA = "keyspan_replica"  # the keyword under which a replica names itself to the wrapper
_SIDES = ("", "encoder_", "decoder_")
_MARKER_NAMES = frozenset(side + name for side in _SIDES for name in documents.MARKERS)

_probing = threading.RLock()


@functools.cache
def register_functions() -> None:
    """Put keyspan's attention and mask functions into transformers' registries."""
    predicates.learn()
    AttentionInterface.register(NAME, attention_function)
    AttentionMaskInterface.register(NAME, mask_function)


def attach(model: PreTrainedModel) -> None:
    """Wrap the model's methods. A wrapper does nothing while the model is not switched."""
    if is_attached(model):
        return
    hook = model.register_forward_pre_hook(
        functools.partial(_name_replica, model), with_kwargs=True
    )
    vars(model)[ATTRIBUTE] = State(hook)
    for name, wrapper in _WRAPPERS.items():
        if (method := getattr(model, name, None)) is not None:
            # A partial, unlike a closure, follows the model into a copy or a pickle.
            wrapped = functools.partial(wrapper, model, method)
            vars(model)[name] = functools.update_wrapper(
                wrapped, method, ("__name__", "__doc__"), ()
            )


def detach(model: PreTrainedModel) -> None:
    """Undo `attach`. A wrapper that another library has wrapped in turn stays, and does nothing."""
    if not is_attached(model):
        return
    vars(model).pop(ATTRIBUTE).replica_hook.remove()
    for name, wrapper in _WRAPPERS.items():
        if getattr(vars(model).get(name), "func", None) is wrapper:
            _, method = vars(model).pop(name).args
            if method != getattr(model, name, None):
                vars(model)[name] = method


def verify(model: PreTrainedModel) -> None:
    """Probe a model that has not been probed yet. Other threads wait for the result."""
    if state_of(model).is_verified:
        return
    with _probing:
        if state_of(model).findings is None and is_switched(model):
            register_functions()
            interrupted, running.call = running.call, None
            try:
                for part in parts(model):
                    attach(part)
                probe.examine(model)
            finally:
                running.call = interrupted


def _name_replica(
    original: nn.Module, model: nn.Module, args: tuple[Any, ...], kwargs: Arguments
) -> tuple[tuple[Any, ...], Arguments] | None:
    """A `DataParallel` replica inherits a wrapper that is bound to the original, and this hook."""
    return None if model is original else (args, kwargs | {_REPLICA: model})


@torch.compiler.disable(recursive=False, reason=HOST_WORK)  # the model itself still compiles
def _forward(model: PreTrainedModel, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _REPLICA in kwargs:
        model = kwargs.pop(_REPLICA)
        forward = type(model).forward.__get__(model)
    call = _open_forward(model, args, kwargs)
    if call is None:
        return forward(*args, **kwargs)
    args, kwargs = as_passed(call.arguments, len(args))
    interrupted = running.call
    try:
        running.call = call
        output = forward(*args, **kwargs)
    finally:
        running.call = interrupted
    return _without_row_results(call, output) if call.has_documents else output


def _generate(model: PreTrainedModel, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_active(model):
        return generate(*args, **kwargs)
    prompt = args[0] if args else kwargs.get("inputs")
    arguments = kwargs if prompt is None else kwargs | {model.main_input_name: prompt}
    call = Call(model, arguments, None, generating=True)
    call.on_host = to_host(_markers(arguments))
    documents.check_prompt(call)
    interrupted = running.call
    try:
        running.call = call
        return generate(*args, **kwargs)
    finally:
        running.call = interrupted


_WRAPPERS: dict[str, Callable[..., Any]] = {"forward": _forward, "generate": _generate}


def _is_active(model: PreTrainedModel) -> bool:
    """Return whether keyspan runs the model, once it has been probed."""
    if not is_attached(model):
        return False
    register_functions()  # the model may have been unpickled in a new process
    verify(model)
    return is_switched(model)


@outside_graph
def _open_forward(model: PreTrainedModel, args: tuple[Any, ...], kwargs: Arguments) -> Call | None:
    """Read a call of `forward`, and change its arguments where they mark documents."""
    if not _is_active(model):
        return None
    if is_jit_tracing():
        raise ValueError(
            f"torch.jit.trace would keep the mask of this one call of {type(model).__name__}. Use "
            "torch.export or torch.compile, or call keyspan.hf.disable(model) first."
        )
    outer = running.call
    if outer is not None and not any(module is model for module in outer.model.modules()):
        outer = None  # a hook or a callback is running another model
    arguments = by_name(model, args, kwargs)
    cache = cache_in(arguments)
    call = Call(model, arguments, outer, _wants_weights(model, arguments, outer))
    call.generating = outer is not None and outer.generating
    call.cached = cache is not None if outer is None else outer.cached
    if call.generating and cache is not None and cache.get_seq_length() > 0:
        return call  # the prompt has been checked, and steps must be quick
    if outer is not None and (outer.build_mask or _has_read(outer, arguments)):
        call.build_mask, call.read = outer.build_mask, outer.read
        return call

    call.on_host = to_host(_markers(arguments))
    if takes(model, "decoder_input_ids"):
        documents.check_pair(call)  # the encoder and the decoder then each read their own
    elif takes(model, "input_ids") or (outer is None and takes(model, "inputs_embeds")):
        documents.keep_apart(call)
        _hide_gaps(call)
        call.read = {name: call.arguments.get(name) for name in _MARKER_NAMES}
    elif outer is None:
        documents.check_unmarked(call)
    return call


def _markers(arguments: Arguments) -> dict[str, Tensor]:
    """Return the arguments that could mark documents. A 4-D mask marks none, and is large."""
    given = {name: arguments[name] for name in _MARKER_NAMES & arguments.keys()}
    return {name: x for name, x in given.items() if isinstance(x, Tensor) and x.ndim < 4}


def _has_read(outer: Call, arguments: Arguments) -> bool:
    """Return whether the outer call has searched the very same markers for documents."""
    given = [(arguments.get(name), read) for name, read in outer.read.items()]
    return bool(given) and all(x is None or x is read for x, read in given)


def _hide_gaps(call: Call) -> None:
    """Pass a mask where there is none, or transformers starts a document at each position gap."""
    arguments, tokens = call.arguments, tokens_in(call.arguments)
    unmasked = arguments.get("attention_mask") is None and cache_in(arguments) is None
    if not unmasked or tokens is None or not takes(call.model, "attention_mask"):
        return
    # The shape of the mask is known for a model that was tried on token ids.
    if findings_of(call.model).tolerance or arguments.get("position_ids") is not None:
        shape = tokens.shape[:-1] if tokens.is_floating_point() else tokens.shape
        ones = torch.ones(shape, dtype=torch.int64, device=tokens.device)
        call.arguments = arguments | {"attention_mask": ones}


def _wants_weights(model: PreTrainedModel, arguments: Arguments, outer: Call | None) -> bool:
    if (wanted := arguments.get("output_attentions")) is not None:
        return wanted
    return model.config.output_attentions or (outer is not None and outer.wants_weights)


@outside_graph
def _without_row_results(call: Call, output: Any) -> Any:
    """Take away the results that stand for a whole row, and so for none of its documents."""
    if not isinstance(output, dict | tuple):
        return output
    if (cache := cache_in(output)) is not None:
        documents.spoil(cache)
    if isinstance(output, ModelOutput) and "pooler_output" in output:
        return type(output)(**{name: x for name, x in output.items() if name != "pooler_output"})
    if isinstance(output, tuple) and getattr(call.model, "pooler", None) is not None:
        return (output[0], None, *output[2:])
    return output

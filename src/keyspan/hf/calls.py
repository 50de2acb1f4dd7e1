"""Wrapping a model's `forward` and `generate`, to read each call before the model runs it.

transformers tells a mask function little of the call that it serves. So the wrapper reads the
arguments into a `Call`, which is `running.call` until the model returns.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.utils import ModelOutput

from keyspan.hf import documents, heads, packing, packing_probe, predicates, probe, tracing
from keyspan.hf.arguments import Arguments, as_passed, by_name, cache_in, takes, to_host, tokens_in
from keyspan.hf.attention import attention_function
from keyspan.hf.markers import MARKERS
from keyspan.hf.masks import mask_function
from keyspan.hf.state import (
    ATTRIBUTE,
    NAME,
    Call,
    CannotMergeError,
    CannotPackError,
    State,
    findings_of,
    is_attached,
    is_switched,
    outside_graph,
    parts,
    running,
    state_of,
)
from keyspan.torch_internals import (
    are_func_transforms_active,
    hides_values,
    is_jit_tracing,
    is_recorded,
    not_compiled,
    without_func_transforms,
)

_REPLICA = "keyspan_replica"  # the keyword under which a replica names itself to the wrapper
_SIDES = ("", "encoder_", "decoder_")
_MARKER_NAMES = frozenset(side + name for side in _SIDES for name in MARKERS)

_probing = threading.RLock()
_as_passed = outside_graph(as_passed)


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
    for name, wrapper in _wrappers(model).items():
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
    heads.detach(model)
    vars(model).pop(ATTRIBUTE).replica_hook.remove()
    for name, wrapper in _wrappers(model).items():
        if getattr(vars(model).get(name), "func", None) is wrapper:
            _, method = vars(model).pop(name).args
            if method != getattr(model, name, None):
                vars(model)[name] = method


def verify(model: PreTrainedModel) -> None:
    """Probe a model that is not ready yet. Other threads that call it wait for the result."""
    state = state_of(model)
    if state.is_ready:
        return
    with _probing:
        if state.is_ready or state.is_probing or not is_switched(model):
            return
        if is_recorded():
            raise ValueError(
                f"keyspan has not checked this {type(model).__name__} yet, and cannot while it is "
                "traced. Call keyspan.hf.enable(model) first."
            )
        for part in parts(model):
            attach(part)
        states = [state_of(part) for part in parts(model)]
        interrupted = running.call
        try:
            running.call = None
            for each in states:
                each.is_probing = True
            probe.examine(model)
            if state.packs:
                packing_probe.examine(model)
            for each in states:
                each.is_ready = True
        finally:
            running.call = interrupted
            for each in states:
                each.is_probing = False


def _name_replica(
    original: nn.Module, model: nn.Module, args: tuple[Any, ...], kwargs: Arguments
) -> tuple[tuple[Any, ...], Arguments] | None:
    """Tell the wrapper which `DataParallel` replica is called, as it is bound to the original."""
    return None if model is original else (args, kwargs | {_REPLICA: model})


@not_compiled
def _forward(model: PreTrainedModel, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the model's own `forward`: packed if it can be, and with its documents kept apart."""
    if _REPLICA in kwargs:
        model = kwargs.pop(_REPLICA)
        forward = type(model).forward.__get__(model)
    call = _open_forward(model, args, kwargs)
    if call is None:
        return forward(*args, **kwargs)
    if call.may_pack:
        for may_merge in (True, False):
            try:
                if (packed := _pack(call, may_merge)) is None:
                    break
                return _unpack(packed, _run(packed.row, forward, len(args)))
            except CannotMergeError:
                continue
            except CannotPackError:
                break
    output = _run(call, forward, len(args))
    return _without_row_results(call, output) if call.has_documents else output


_pack = outside_graph(packing.pack_call)
_unpack = outside_graph(packing.PackedCall.unpack)


@not_compiled
def _run(call: Call, forward: Callable[..., Any], positional: int) -> Any:
    """Call `forward` with the call's arguments, while the call is `running.call`."""
    args, kwargs = _as_passed(call.arguments, positional)
    interrupted = running.call
    try:
        running.call = call
        return forward(*args, **kwargs)
    finally:
        running.call = interrupted


def _generate(model: PreTrainedModel, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the model's own `generate`, unless its prompt marks documents."""
    if not _is_active(model):
        return generate(*args, **kwargs)
    prompt = args[0] if args else kwargs.get("inputs")
    arguments = kwargs if prompt is None else kwargs | {model.main_input_name: prompt}
    call = Call(model, arguments, None, is_generate=True, generating=True)
    call.on_host = to_host(_marker_tensors(arguments))
    documents.check_prompt(call)
    interrupted = running.call
    try:
        running.call = call
        return generate(*args, **kwargs)
    finally:
        running.call = interrupted


def _wrappers(model: PreTrainedModel) -> dict[str, Callable[..., Any]]:
    """Return the wrapper for each attribute that holds one of the model's methods."""
    # When accelerate takes its device hook off, `_old_forward` replaces whatever `forward` is.
    forward = "_old_forward" if "_old_forward" in vars(model) else "forward"
    return {forward: _forward, "generate": _generate}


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
    generating = outer is not None and outer.generating
    outer = None if outer is None or outer.is_generate else outer
    call = Call(model, arguments, outer, _wants_weights(model, arguments, outer))
    call.generating = generating
    call.cached = cache is not None if outer is None else outer.cached
    if hides_values():
        if outer is None:
            tracing.refuse_documents(call)
        if takes(model, "input_ids") and not takes(model, "decoder_input_ids"):
            _hide_gaps(call)
        return call
    if call.generating and cache is not None and cache.get_seq_length() > 0:
        return call  # the prompt has been checked, and steps must be quick
    if outer is not None and outer.build_mask is not None:
        call.build_mask, call.packing = outer.build_mask, outer.packing
        documents.pass_positions(outer, call)
        return call

    state = state_of(model)
    call.may_pack = state.trunk is not None and not are_func_transforms_active()
    if state.head_reads is not None:
        heads.attach(model)
    if not are_func_transforms_active():
        return _read_markers(call)
    call.arguments = {name: tracing.unwrap_integers(x) for name, x in arguments.items()}
    with without_func_transforms():
        return _read_markers(call)


def _read_markers(call: Call) -> Call:
    """Copy the call's markers to the host, and keep the documents that they mark apart."""
    model, arguments, outer = call.model, call.arguments, call.outer
    call.on_host = _host_copies(call, _batch_tensors(arguments) if state_of(model).packs else {})
    if outer is not None and _has_read(outer, arguments):
        call.read = outer.read
    elif takes(model, "decoder_input_ids"):
        documents.check_pair(call)  # the encoder and the decoder then each read their own
    elif takes(model, "input_ids") or (outer is None and takes(model, "inputs_embeds")):
        documents.keep_apart(call)
        _hide_gaps(call)
        call.read = {name: call.arguments.get(name) for name in _MARKER_NAMES}
    elif outer is None:
        documents.check_unmarked(call)
    return call


def _marker_tensors(arguments: Arguments) -> dict[str, Tensor]:
    """Return the arguments that could mark documents. A 4-D mask marks none, and is large."""
    given = {name: arguments[name] for name in _MARKER_NAMES & arguments.keys()}
    return {name: x for name, x in given.items() if isinstance(x, Tensor) and x.ndim < 4}


def _batch_tensors(arguments: Arguments) -> dict[str, Tensor]:
    """Return the arguments that packing reads, such as ids, token types and labels."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    return {name: x for name, x in tensors.items() if x.ndim == 2 and not x.is_floating_point()}


def _host_copies(call: Call, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy the markers and `tensors` to the host, unless the outer call already has."""
    tensors = tensors | _marker_tensors(call.arguments)
    known = {}
    if (outer := call.outer) is not None:
        known = {id(outer.arguments[name]): x for name, x in outer.on_host.items()}
    copies = {name: known[id(x)] for name, x in tensors.items() if id(x) in known}
    return copies | to_host({name: x for name, x in tensors.items() if name not in copies})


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
    if findings_of(call.model).was_tried or arguments.get("position_ids") is not None:
        shape = tokens.shape[:-1] if tokens.is_floating_point() else tokens.shape
        ones = torch.ones(shape, dtype=torch.int64, device=tokens.device)
        call.arguments = arguments | {"attention_mask": ones}
        call.on_host["attention_mask"] = torch.ones_like(ones, device="cpu")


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
        OrderedDict.__delitem__(output, "pooler_output")  # a `ModelOutput` refuses `del`
        output.pooler_output = None
    if isinstance(output, tuple) and [getattr(x, "ndim", None) for x in output[:2]] == [3, 2]:
        return (output[0], None, *output[2:])  # a base model's hidden states, then its pooled ones
    return output

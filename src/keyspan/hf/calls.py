"""The hooks that carry a model's arguments to its mask function."""

import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn
from transformers import Cache, PreTrainedModel
from transformers.masking_utils import create_masks_for_generate

from keyspan.hf import probe
from keyspan.hf.arguments import (
    Arguments,
    Call,
    by_name,
    cache_in,
    check_labels,
    masks_for_generate,
    read_call,
)
from keyspan.hf.records import write_record
from keyspan.hf.state import ATTRIBUTE, NAME, State, outside_graph, parts, state_of


@dataclass
class _Running:
    model: PreTrainedModel
    frame: FrameType  # Ctrl-C skips the closing hook, so a call counts only while this frame runs
    call: Call
    cache: Cache | None
    recorded: bool = False  # whether a model inside it has noted the documents on the cache


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: list[_Running] = []


_thread = _Thread()
_probing = threading.RLock()


def is_switched(model: PreTrainedModel) -> bool:
    return getattr(vars(model).get("config"), "_attn_implementation", None) == NAME


def is_attached(model: nn.Module) -> bool:
    return ATTRIBUTE in vars(model)


def attach(model: PreTrainedModel) -> None:
    if not is_attached(model):
        opening = model.register_forward_pre_hook(_open, with_kwargs=True)
        closing = model.register_forward_hook(_close, always_call=True)
        vars(model)[ATTRIBUTE] = State([opening, closing])
        own = getattr(model, "create_masks_for_generate", create_masks_for_generate)
        vars(model)["create_masks_for_generate"] = functools.partial(masks_for_generate, own)


def detach(model: PreTrainedModel) -> None:
    if is_attached(model):
        for hook in vars(model).pop(ATTRIBUTE).hooks:
            hook.remove()
        del vars(model)["create_masks_for_generate"]


def verify(model: PreTrainedModel) -> None:
    """Probe a model that has not been probed yet."""
    with _probing:  # the probe switches the config, so other threads wait for it
        if state_of(model).findings is None and is_switched(model):
            running, _thread.running = _thread.running, []
            try:
                for part in parts(model):
                    attach(part)
                probe.examine(model)
            finally:
                _thread.running = running


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _innermost() -> Call | None:
    running = _thread.running
    while running and running[-1].frame not in _frames():
        running.pop()
    return running[-1].call if running else None


@outside_graph
def _open(
    model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    verify(model)
    if not is_switched(model):
        return None
    arguments = by_name(model, args, kwargs)
    call, changes = read_call(model, arguments, _innermost())
    outermost = _outermost_forward() if call.packed else None
    if outermost and all(outermost[0] is not hooked.model for hooked in _thread.running):
        check_labels(*outermost)
    frame = next(frame for frame in _frames() if frame.f_code.co_name == "_call_impl")
    _thread.running.append(_Running(model, frame, call, cache_in(arguments)))
    if not changes:
        return None
    positional = list(arguments)[: len(args)]
    return (
        tuple(changes.pop(name, value) for name, value in zip(positional, args, strict=True)),
        kwargs | changes,
    )


@outside_graph
def _close(model: PreTrainedModel, args: tuple[Any, ...], output: Any) -> None:
    if _innermost() is None or _thread.running[-1].model is not model:
        return
    done = _thread.running.pop()
    if not done.recorded and (documents := done.call.documents) is not None:
        results = dict(enumerate(output)) if isinstance(output, tuple) else output
        made = cache_in(results) if isinstance(results, dict) else None
        if (cache := done.cache if made is None else made) is not None:
            write_record(cache, documents.ids, documents.positions)
            done.recorded = True
    if _thread.running:
        _thread.running[-1].recorded |= done.recorded


def current() -> Call:
    """The call for which a mask is being made."""
    return _innermost() or _unhooked()


def _outermost_forward() -> tuple[PreTrainedModel, Arguments] | None:
    """The outermost switched model whose `forward` is running, and its arguments."""
    found = None
    for frame in _frames():
        if frame.f_code.co_name == "forward":
            model = frame.f_locals.get("self")
            if isinstance(model, PreTrainedModel) and is_switched(model):
                found = model, inspect.getargvalues(frame)
    if found is None:
        return None
    model, (names, _, rest, values) = found
    return model, values.get(rest or "", {}) | {name: values.get(name) for name in names}


def _unhooked() -> Call:
    """The call of a model whose hooks did not run.

    Wrappers call `forward` directly, and a model can be switched through a config that it shares.
    Its arguments can still be read, but not changed, so packed input is refused.
    """
    if (found := _outermost_forward()) is None:
        return Call()
    model, arguments = found
    attach(model)
    verify(model)
    call, changes = read_call(model, arguments, None)
    if changes:
        raise ValueError(
            f"The input to {type(model).__name__} is packed, but its hooks did not run. Call "
            "keyspan.hf.enable(model) first, and then model(...) rather than model.forward(...)."
        )
    return call

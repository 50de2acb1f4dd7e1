"""The outermost module's share of a call: check, gather the real tokens, run, and scatter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from keyspan.mask import builders
from keyspan.mask.arguments import Ints
from keyspan.mask.core import Mask
from keyspan.nn.cache import KVCache, close_history, open_history, sharers
from keyspan.nn.history import Call, History, Window
from keyspan.nn.inputs import Needs, check_memory, check_tokens, read_mask, read_positions
from keyspan.nn.route import Route
from keyspan.nn.tokens import Tokens, only_rows, real_tokens, seeing, seen

# A module's own work: from gathered tokens, gathered memory and the route of each.
Body = Callable[[Tensor, Tensor | None, Route, Route | None], Tensor]


def eager_with(cache: object, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, kept out of `torch.compile` unless `cache` is `None`.

    What a cached call does depends on the cache's contents, so it would compile at every step.
    """
    if cache is not None and torch.compiler.is_compiling():
        return torch.compiler.disable(function, reason="calls with a KVCache run eagerly")
    return function


def drive(
    owner: nn.Module,
    body: Body,
    needs: Needs,
    x: Tensor,
    memory: Tensor | None,
    mask: Any,
    memory_mask: Any,
    positions: Ints | None,
    cache: KVCache | None,
) -> Tensor:
    """Run a `body` that has self-attention, and perhaps cross-attention."""
    check_tokens("x", x, needs.dim)
    batch, length = x.shape[:2]
    history = None if cache is None else open_history(cache, owner, batch)
    start = 0 if cache is None or history is None else _start(cache, history, length)
    mask, real = _read_self_mask(mask, needs, (batch, needs.heads, length, start + length))
    memory_mask = _read_memory("memory_mask", memory_mask, needs, x, memory, history)
    numbers = read_positions(positions, x, start, needs.rotary)
    call = Call(start, x, numbers, memory_mask, memory is not None)
    tokens = Tokens(x, real)
    if cache is None or history is None:
        return _run(body, call, tokens, mask, memory, None)
    _catch_up(body, mask, memory, history, cache)
    history.length = start + length
    out = _run(body, call, tokens, mask, memory, history)
    if tokens.flags is not None:
        history.skip(call, ~tokens.flags)
    close_history(cache, owner, history)
    return out


def drive_cross(
    owner: nn.Module,
    body: Callable[[Tensor, Tensor, Route], Tensor],
    needs: Needs,
    x: Tensor,
    memory: Tensor,
    mask: Any,
    cache: KVCache | None,
) -> Tensor:
    """Run a `body` that has cross-attention only, where no query is known to be padding."""
    check_tokens("x", x, needs.dim)
    history = None if cache is None else open_history(cache, owner, x.shape[0])
    mask = _read_memory("mask", mask, needs, x, memory, history)
    # A query that sees nothing has no effect, but a NaN in it would reach the weights' gradient.
    asking = Tokens(x, None if mask is None else seeing(mask))
    route = _cross_route(mask, Tokens(x), memory, history)
    out = body(asking.scatter(asking.gather(x)), route.keys.gather(memory), route)
    if cache is not None and history is not None:
        close_history(cache, owner, history)
    return out


def _start(cache: KVCache, history: History, length: int) -> int:
    """The first free slot. Layers that are stacked by hand join a cache during its first step."""
    if history.length is None and cache.length not in (0, length):
        raise ValueError(
            f"cache holds {cache.length} tokens, but none of this module. "
            "Give each model a KVCache of its own, from its first token on."
        )
    if history.length is not None and history.length != cache.length:
        raise ValueError(
            f"cache holds {history.length} tokens of this module but {cache.length} of another. "
            "Call each module once a step. After a step broke off, cache.crop(cache.length)."
        )
    return history.length or 0


def _read_self_mask(
    mask: Any, needs: Needs, shape: tuple[int, int, int, int]
) -> tuple[Mask | None, Tensor | None]:
    """The mask with causal added, and the flags of its real tokens."""
    given = mask = read_mask("mask", mask, shape)
    if needs.causal and shape[2] > 1:
        past = builders.causal(shape[2], shape[3])
        mask = past if given is None else given & past
    return mask, None if given is None else real_tokens(mask)


def _read_memory(
    name: str, mask: Any, needs: Needs, x: Tensor, memory: Tensor | None, history: History | None
) -> Mask | None:
    """Check `memory`, and return the mask on it."""
    if memory is None:
        if mask is not None:
            raise ValueError(f"{name} is given but memory is None. Pass both, or neither.")
        return None
    check_memory(memory, x, needs.memory_dim)
    (batch, length), size = x.shape[:2], memory.shape[1]
    if history and history.projected is not None and history.projected.shape[1] != size:
        raise ValueError(
            f"memory has {size} tokens but the cache holds {history.projected.shape[1]}. "
            "Pass the same memory on every call, or start a new KVCache."
        )
    return read_mask(name, mask, (batch, needs.heads, length, size))


def _run(
    body: Body,
    call: Call,
    tokens: Tokens,
    mask: Mask | None,
    memory: Tensor | None,
    history: History | None,
) -> Tensor:
    window = Window(history.own, call.start, history.length or 0, grows=True) if history else None
    positions = None if call.positions is None else tokens.gather(call.positions)
    route, x = Route(mask, tokens, tokens, window, positions), tokens.gather(call.x)
    if memory is None or not call.reads_memory:
        return tokens.scatter(body(x, None, route, None))
    cross = _cross_route(call.memory_mask, tokens, memory, history)
    return tokens.scatter(body(x, cross.keys.gather(memory), route, cross))


def _cross_route(
    mask: Mask | None, queries: Tokens, memory: Tensor, history: History | None
) -> Route:
    """The route to the memory. Only what a real token sees, and no cache holds, is projected."""
    mask = only_rows(mask, queries, memory.shape[1])
    keys = Tokens(memory, None if mask is None else seen(mask))
    if history is None:
        return Route(mask, queries, keys, None)
    wanted, held = keys.all_flags(), history.projected
    history.projected = wanted if held is None else wanted | held
    keys = keys if held is None else Tokens(memory, wanted & ~held)
    return Route(mask, queries, keys, Window(history.memory, 0, keys.length, grows=False))


def _catch_up(
    body: Body, mask: Mask | None, memory: Tensor | None, history: History, cache: KVCache
) -> None:
    """Compute the tokens that earlier calls took for padding and `mask` sees after all."""
    waiting = history.waiting
    if waiting is None:
        return
    due = waiting if mask is None else waiting & seen(mask)[:, : waiting.shape[1]]
    if not due.any():
        return
    if sharers(cache) > 1:
        raise ValueError(
            f"mask sees slot {int(due.nonzero()[0, 1])}, which was padding in an earlier call, so "
            "one layer handed zeros to the next there. Put the layers in a ks.nn.Decoder."
        )
    for call in history.skipped:
        flags = due[:, call.start : call.start + call.x.shape[1]]
        if not flags.any():
            continue
        if memory is None and call.reads_memory:
            raise ValueError("memory is None, but a cached token needs it. Pass it on every call.")
        nothing = builders.valid_lengths(0, call.x.shape[1], history.length)
        _run(body, call, Tokens(call.x, flags), nothing, memory, history)
    history.waiting = waiting & ~due

"""What the outermost module does in a call: check it, gather the real tokens, run, and scatter.

The modules inside get the gathered tokens, and a `Route` as their mask.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from keyspan import torch_internals
from keyspan.functional import checks
from keyspan.mask import builders
from keyspan.mask.arguments import Ints, by_sequence, integers
from keyspan.mask.core import Mask, operand_of
from keyspan.mask.packing import real_slots
from keyspan.mask.spans import Shape
from keyspan.nn.cache import CachedCall, KVCache
from keyspan.nn.causal import add_causal
from keyspan.nn.route import Route, Tokens
from keyspan.score.tracing import ScoreFunction

# A module's own work, from the gathered tokens, the gathered memory, and the route to each.
Body: TypeAlias = Callable[[Tensor, Any, Route, Any], Tensor]

# The outermost module that is running in this thread, if its parts cannot do without their route.
_routing: ContextVar[nn.Module | None] = ContextVar("routing", default=None)

LOST_ROUTE = (
    "A part of a ks.nn module was called without the mask that the module handed down, which also "
    "says where its tokens, positions and cache are. In a wrapper or hook, pass on mask and "
    "memory_mask as they are, or narrowed as `mask & other`, and add no cache or positions."
)


class Traits(NamedTuple):
    """What the driver must know of a module. With no cross-attention, `memory_dim` is `None`."""

    dim: int
    heads: int
    memory_dim: int | None
    rotary: bool
    causal: bool = False
    is_stack: bool = False


def eager_with(cache: object, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return `function`, kept out of `torch.compile` unless `cache` is `None`.

    What a cached call does depends on the cache's contents, so it would compile at every step.
    """
    if cache is not None and torch_internals.is_compiling():
        return torch.compiler.disable(function, reason="calls with a KVCache run eagerly")
    return function


def drive(
    module: nn.Module,
    body: Body,
    traits: Traits,
    x: Tensor,
    *,
    memory: Tensor | None = None,
    mask: Any = None,
    memory_mask: Any = None,
    cache: KVCache | None = None,
    positions: Ints | None = None,
    score_mod: ScoreFunction | None = None,
) -> Tensor:
    """Run a `body` that has self-attention, and perhaps cross-attention."""
    compiling = torch_internals.is_compiling()
    outer = None if compiling else _routing.get()
    if outer is not None and any(part is module for part in outer.modules()):
        raise ValueError(LOST_ROUTE)
    _check_tokens("x", x, traits.dim)
    batch, length, _ = x.shape
    call = None
    if cache is not None:
        call = CachedCall(cache, module, x, traits.is_stack, attends_to_self=True)
    start = 0 if call is None else call.start

    shape = batch, traits.heads, length, start + length
    given = _read_host_mask("mask", mask, shape)
    mask = add_causal(given, shape) if traits.causal and length > 1 else given
    tokens = Tokens(x, None if given is None else real_slots(mask))
    if call is not None:
        call.check_skipped(mask)
    numbers = _read_positions(positions, x, start, traits.rotary)
    numbers = None if numbers is None else tokens.gather(numbers)
    store = None if call is None else call.writer
    route = Route(mask, tokens, tokens, shape[3], store, numbers, score_mod)

    memory_route = None
    if memory is not None:
        memory_mask = _read_memory_mask("memory_mask", memory_mask, traits, x, memory)
        memory, memory_route = _route_to_memory(memory_mask, tokens, memory, call)
    elif memory_mask is not None:
        raise ValueError("memory_mask is given but memory is None. Pass both, or neither.")

    needs_route = route.is_needed or positions is not None
    if compiling or not (needs_route or (memory_route is not None and memory_route.is_needed)):
        return tokens.scatter(body(tokens.gather(x), memory, route, memory_route))
    reset = _routing.set(module)
    try:
        out = tokens.scatter(body(tokens.gather(x), memory, route, memory_route))
    finally:
        _routing.reset(reset)
    if call is not None:
        call.commit(tokens, out)
    return out


def drive_cross(
    module: nn.Module,
    body: Callable[[Tensor, Tensor, Route], Tensor],
    traits: Traits,
    x: Tensor,
    *,
    memory: Tensor,
    mask: Any,
    cache: KVCache | None,
    score_mod: ScoreFunction | None,
) -> Tensor:
    """Run a `body` that has cross-attention only, where no query is known to be padding."""
    _check_tokens("x", x, traits.dim)
    call = None
    if cache is not None:
        call = CachedCall(cache, module, x, is_stack=False, attends_to_self=False)
    mask = _read_memory_mask("mask", mask, traits, x, memory)
    if mask is not None:
        # A query that sees nothing has no effect, but its NaN would reach the weights' gradient.
        seeing = Tokens(x, mask.row_counts().any(1))
        x = seeing.scatter(seeing.gather(x))
    queries = Tokens(x)
    memory, route = _route_to_memory(mask, queries, memory, call)
    out = body(x, memory, route.scored_by(score_mod))
    if call is not None:
        call.commit(queries, out)
    return out


def _route_to_memory(
    mask: Mask | None, queries: Tokens, memory: Tensor, call: CachedCall | None
) -> tuple[Tensor, Route]:
    """Gather the memory that a real token sees and no cache holds, and return it with its route."""
    kv_len = memory.shape[1]
    if queries.flags is not None or queries.length == 0:
        lengths = torch.where(queries.all_flags(), kv_len, 0)
        real_rows = builders.valid_lengths(lengths, queries.length, kv_len)
        mask = real_rows if mask is None else mask & real_rows
    seen = None if mask is None else mask.key_counts().any(1)
    keys, store = (Tokens(memory, seen), None) if call is None else call.open_memory(memory, seen)
    gathered = memory[:, :0] if keys is None else keys.gather(memory)
    return gathered, Route(mask, queries, keys, kv_len, store)


# Reading the arguments


def _check_tokens(name: str, x: object, dim: int) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_nested:
        kind = type(x).__name__
        if isinstance(x, Tensor):
            kind = "nested tensor" if x.is_nested else f"tensor of {x.dtype}"
        raise TypeError(f"{name} is a {kind}. Pass embedded tokens as one padded float tensor.")
    if x.ndim != 3 or x.shape[2] != dim:
        raise ValueError(
            f"{name} is {tuple(x.shape)}. Pass (batch, length, {dim}): "
            f"{name}[None] makes a batch of one sequence."
        )


def _read_host_mask(name: str, mask: Any, shape: Shape) -> Mask | None:
    """Return `mask` as a `Mask` on the host that fits `(batch, heads, q_len, kv_len)`."""
    if mask is None:
        return None
    advice = "For torch.nn's masks, use ks.padding(~key_padding_mask) or Mask.from_blocked(mask)."
    checked: Any = checks.read_mask(mask, shape, name=name, advice=advice)
    if isinstance(checked, Tensor):
        checked = Mask.from_dense(checked.expand(-1, -1, *shape[2:]))
    return Mask(operand_of(checked), checked.shape)


def _read_memory_mask(
    name: str, mask: Any, traits: Traits, x: Tensor, memory: Tensor
) -> Mask | None:
    """Check `memory`, and return the mask on it."""
    if traits.memory_dim is None:
        raise ValueError(
            "memory is given, but there is no cross-attention to read it. "
            "Pass memory=None, or build the layers with cross_attention=True."
        )
    _check_tokens("memory", memory, traits.memory_dim)
    batch, length, _ = x.shape
    if memory.shape[0] != batch:
        raise ValueError(
            f"memory has {memory.shape[0]} sequences but x has {batch}. "
            "Pass both batch first. After cache.reorder(indices), pass memory[indices]."
        )
    return _read_host_mask(name, mask, (batch, traits.heads, length, memory.shape[1]))


def _read_positions(positions: Ints | None, x: Tensor, start: int, rotary: bool) -> Tensor | None:
    """Return the `(batch, length)` positions for a rotary encoding: by default, the slots."""
    batch, length, _ = x.shape
    if positions is None and not rotary:
        return None
    if positions is None:
        return torch.arange(start, start + length, device=x.device).expand(batch, length)
    if not rotary:
        raise ValueError(
            "positions is given, but nothing would use it. "
            "Build the module with rotary=ks.nn.Rotary(), or leave positions out."
        )
    numbers = by_sequence("positions", integers("positions", positions))
    if numbers.shape[0] not in (1, batch) or numbers.shape[1] != length:
        raise ValueError(
            f"positions has shape {tuple(numbers.shape)}. "
            f"Pass one for each token of x, as {(batch, length)} or {(length,)}."
        )
    return numbers.to(x.device).expand(batch, length)

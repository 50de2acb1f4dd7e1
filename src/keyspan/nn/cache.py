"""`KVCache`: for each attention call of a decoding step, its keys and values.

A step is one call of a stack, or one call of each module that the user stacks by hand. The cache
keeps an `Entry` for each of those calls, and an entry has a `Buffer` for each attention inside it.
A `CachedCall` collects what one call adds, and changes the cache only once the call has succeeded.
"""

import copy
import itertools
import weakref
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from keyspan import torch_internals
from keyspan.mask.arguments import CPU, Ints, integer, integers
from keyspan.mask.core import Mask
from keyspan.nn.route import Route, Tokens

_LEAST_SPARE = 16  # slots
_MODULE_NUMBERS = itertools.count()  # a cache knows each module by one of these

_OTHER_MEMORY = (
    "memory is not the one that filled the cache. Pass the same memory on every call, or start a "
    "new KVCache. After cache.reorder(indices), pass memory[indices]."
)
_OTHER_LAYERS = (
    "The layers that run in this call are not those that filled the cache, in the same order. "
    "Run the same layers at every step, or start a new KVCache."
)


class Buffer(NamedTuple):
    """The keys and values of one attention call, as `(batch, heads, capacity, dim)`."""

    keys: Tensor
    values: Tensor
    in_graph: bool  # a backward pass may read them, so they must not be written in place

    def select(self, sequences: Tensor) -> "Buffer":
        keys, values = _select(self.keys, sequences), _select(self.values, sequences)
        return Buffer(keys, values, keys.requires_grad or values.requires_grad)


# By the layer's depth in its stack, and the number that the cache gave its attention module.
Buffers: TypeAlias = dict[tuple[int, int], Buffer]


class CachedMemory(NamedTuple):
    """What an entry keeps for cross-attention."""

    contents: Tensor  # a copy, with which later calls' memory is compared
    source: tuple[weakref.ref[Tensor], int] | None  # the last tensor that matched, and its version
    missing: Tensor | None  # flags on the slots that no query has seen, and so no buffer holds
    buffers: Buffers

    def select(self, sequences: Tensor) -> "CachedMemory":
        contents, missing = _select(self.contents, sequences), _select(self.missing, sequences)
        return CachedMemory(contents, None, missing, _select_all(self.buffers, sequences))


class Entry(NamedTuple):
    """What the cache keeps for one outermost module."""

    is_stack: bool
    length: int | None  # `None` for a module that only attends to a memory
    buffers: Buffers
    skipped: Tensor | None  # flags on the first slots: padding, which no buffer holds
    memory: CachedMemory | None

    def select(self, sequences: Tensor) -> "Entry":
        return self._replace(
            buffers=_select_all(self.buffers, sequences),
            skipped=_select(self.skipped, sequences),
            memory=self.memory and self.memory.select(sequences),
        )

    def crop(self, length: int) -> "Entry":
        if self.length is None:
            return self
        skipped = None if self.skipped is None else self.skipped[:, :length]
        return self._replace(length=length, skipped=skipped)


def _select(x: Any, sequences: Tensor) -> Any:
    return None if x is None else x.index_select(0, sequences.to(x.device))


def _select_all(buffers: Buffers, sequences: Tensor) -> Buffers:
    return {place: buffer.select(sequences) for place, buffer in buffers.items()}


class KVCache:
    """The keys and values of all tokens so far, and of the memory, for a whole stack.

    >>> import torch
    >>> from keyspan.nn import DecoderLayer
    >>> layer, cache = DecoderLayer(8, 2, 16), KVCache()
    >>> prompt = layer(torch.randn(1, 5, 8), cache=cache)
    >>> step = layer(torch.randn(1, 1, 8), cache=cache)
    >>> cache.length
    6
    """

    def __init__(self) -> None:
        self._batch = 0
        self._entries: dict[int, Entry] = {}  # by module number, in the order of a step's calls
        self._numbers: dict[int, tuple[weakref.ref[Any], int]] = {}  # see `_number`
        self._last_output: weakref.ref[Tensor] | None = None

    @property
    def length(self) -> int:
        """The slots in use in each sequence, padding included."""
        lengths = [entry.length for entry in self._entries.values() if entry.length is not None]
        return min(lengths, default=0)

    def reorder(self, indices: Ints) -> None:
        """Make sequence `indices[i]` the new sequence `i`. Indices may repeat or be left out."""
        order = integers("indices", indices, 0, (self._batch if self._entries else 2**63) - 1)
        if order.ndim != 1:
            raise ValueError(
                f"indices has shape {tuple(order.shape)}. Pass a vector of sequence numbers."
            )
        entries = {number: entry.select(order) for number, entry in self._entries.items()}
        self._entries, self._batch = entries, len(order)

    def crop(self, length: int) -> None:
        """Keep the first `length` slots. At 0 the cache is as new, and has no memory either."""
        length = integer("length", length)
        if length > self.length:
            raise ValueError(f"length is {length}. Pass at most cache.length, {self.length}.")
        kept = self._entries if length else {}
        self._entries = {number: entry.crop(length) for number, entry in kept.items()}

    def __copy__(self) -> "KVCache":
        """Return a fork for the same modules. Buffers are written in place, so it shares none."""
        fork = KVCache()
        fork._batch, fork._entries = self._batch, self._entries
        fork._numbers = {
            key: known for key, known in self._numbers.items() if known[0]() is not None
        }
        fork.reorder(torch.arange(self._batch, device=CPU))
        return fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        """Return a fork that also serves the copies of modules that this `deepcopy` makes."""
        fork = self.__copy__()
        for tag, number in list(fork._numbers.values()):
            twin = copy.deepcopy(tag(), memo)
            fork._numbers[id(twin)] = weakref.ref(twin), number
        return fork

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A KVCache cannot be saved or pickled: it belongs to the modules that filled it, in "
            "this process. Save the prompt and run it again, or fork the cache with copy.deepcopy."
        )

    def __repr__(self) -> str:
        return f"KVCache(length={self.length})"

    def _number(self, module: nn.Module) -> int:
        """Return the number by which this cache knows `module`.

        The module is recognised by a tag that is put on it, because `deepcopy` gives a copied cache
        and a copied module the same new tag, whichever it reaches first. The tag is an empty set:
        that can be weakly referenced, and adds no class to a pickled module.
        """
        tag = vars(module).setdefault("_cache_tag", set())
        known = self._numbers.get(id(tag))
        if known is None or known[0]() is not tag:
            known = self._numbers[id(tag)] = weakref.ref(tag), next(_MODULE_NUMBERS)
        return known[1]


class CachedCall:
    """One outermost call with a cache. It checks the call, and `commit` adds it to the cache.

    Attributes:
        start: The slot of the call's first token.
        writer: Where self-attention stores its keys.
    """

    def __init__(
        self, cache: KVCache, module: nn.Module, x: Tensor, is_stack: bool, attends_to_self: bool
    ) -> None:
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache is a {type(cache).__name__}. Pass a ks.nn.KVCache or None.")
        if torch_internals.is_in_backward():
            raise ValueError(
                "cache is passed during a backward pass, as by checkpointing, and would take the "
                "same tokens twice. Checkpoint the layers inside a ks.nn.Decoder, not the call "
                "with a cache."
            )
        batch, new, _ = x.shape
        if cache._entries and cache._batch != batch:
            raise ValueError(
                f"x has {batch} sequences but the cache holds {cache._batch}. "
                "Call cache.reorder to repeat or drop sequences, or start a new KVCache."
            )
        self._cache, self._number = cache, cache._number(module)
        self._is_first = self._number not in cache._entries
        empty = Entry(is_stack, 0 if attends_to_self else None, {}, None, None)
        self._entry = cache._entries.get(self._number, empty)
        if attends_to_self != (self._entry.length is not None):
            raise ValueError(
                "This module used the cache both with and without a memory. "
                "Give its self-attention and its cross-attention a KVCache each."
            )
        self.start = self._entry.length or 0
        if attends_to_self:
            self._check_turn(x)
        self.writer = Writer(cache, self._entry.buffers, self.start, self.start + new, grows=True)
        self._memory: CachedMemory | None = None

    def _check_turn(self, x: Tensor) -> None:
        """Refuse a call that is not the next one of a step."""
        cache, new = self._cache, x.shape[1]
        follows = cache._last_output is not None and cache._last_output() is x
        if follows and self.start == new > 0 and self._opens_steps():
            raise ValueError(
                "x is the output for the very tokens that this module has in the cache, so the "
                "module seems to be used twice in a step. List it twice in a ks.nn.Decoder, or "
                "give each use a KVCache. If x does hold the next tokens, pass x.clone()."
            )
        # The modules before this one have taken this step's tokens, and the later ones have not.
        expected = self.start + new
        for number, entry in cache._entries.items():
            if number == self._number:
                expected = self.start
            elif entry.length is None:
                continue
            elif not self._is_first and entry.length != expected:
                raise ValueError(
                    f"cache holds {self.start} tokens of this module but {entry.length} of "
                    "another. Call the modules once a step each, in the order of the first step. "
                    "After a step broke off, call cache.crop(cache.length)."
                )
            # Layers join a cache in its first step. A stack is a whole model, unless it is chained.
            elif self._is_first and (
                entry.length != new or ((entry.is_stack or self._entry.is_stack) and not follows)
            ):
                raise ValueError(
                    f"cache holds {entry.length} tokens, but none of this module. "
                    "Give each model a KVCache of its own, from its first token on."
                )

    def _opens_steps(self) -> bool:
        """Return whether no other module's self-attention comes before this one's in a step."""
        entries = self._cache._entries.items()
        return self._number == next(number for number, entry in entries if entry.length is not None)

    def check_skipped(self, mask: Mask | None) -> None:
        """Refuse a self-attention mask that shows a token which an earlier call left out."""
        skipped = self._entry.skipped
        if skipped is None:
            return
        if mask is not None:
            skipped = skipped & mask.key_counts().any(1)[:, : skipped.shape[1]]
        if skipped.any():
            sequence, slot = skipped.nonzero()[0].tolist()
            raise ValueError(
                f"mask shows slot {slot} of sequence {sequence}, which an earlier call skipped as "
                "padding: it saw nothing, and nothing saw it. Keep it hidden, or have it computed "
                "in its own call, with rows=False and a mask in which it sees a key."
            )

    def open_memory(self, memory: Tensor, seen: Tensor | None) -> tuple[Tokens | None, "Writer"]:
        """Return the memory flagged in `seen` that the cache lacks, and where its keys go."""
        held = self._entry.memory
        version = None if memory.is_inference() else torch_internals.version_of(memory)
        source = None if version is None else (weakref.ref(memory), version)
        new: Tokens | None = None
        if self._is_first:
            new = Tokens(memory, seen)
            missing = None if new.flags is None else ~new.flags
            held = CachedMemory(memory.detach().clone(), None, missing, {})
        elif held is None or not _is_same(held, memory, version):
            raise ValueError(_OTHER_MEMORY)
        elif held.missing is not None:
            due = held.missing if seen is None else held.missing & seen
            if due.any():
                new = Tokens(memory, due)
                held = held._replace(missing=held.missing & ~due)
        self._memory = CachedMemory(held.contents, source, held.missing, held.buffers)
        self._memory_writer = Writer(self._cache, held.buffers, 0, memory.shape[1], grows=False)
        return new, self._memory_writer

    def commit(self, tokens: Tokens, out: Tensor) -> None:
        """Add the call to the cache."""
        entry, memory = self._entry, self._memory
        if memory is not None:
            memory = memory._replace(buffers=self._memory_writer.finish(self._is_first))
        elif entry.memory is not None:
            raise ValueError(_OTHER_MEMORY)
        buffers, skipped = self.writer.finish(self._is_first), entry.skipped
        if tokens.flags is not None:
            earlier = tokens.flags.new_zeros(tokens.batch, self.start)
            if skipped is not None:
                earlier[:, : skipped.shape[1]] = skipped
            skipped = torch.cat([earlier, ~tokens.flags], 1)
        length = None if entry.length is None else self.writer.stop
        entry = Entry(entry.is_stack, length, buffers, skipped, memory)
        cache = self._cache
        cache._batch, cache._last_output = tokens.batch, weakref.ref(out)
        cache._entries = {**cache._entries, self._number: entry}


def _is_same(held: CachedMemory, memory: Tensor, version: int | None) -> bool:
    """Return whether `memory` holds what the cache was filled with. NaN equals NaN."""
    if held.source is not None and held.source[0]() is memory and held.source[1] == version:
        return True
    if held.contents.shape != memory.shape:
        return False
    contents = held.contents.to(memory)
    if memory.is_meta or (
        memory.is_cpu and np.array_equal(_as_integers(contents), _as_integers(memory))
    ):
        return True
    return torch.allclose(contents, memory, rtol=0, atol=0, equal_nan=True)


def _as_integers(x: Tensor) -> np.ndarray:
    """Return the bits of `x`, which NumPy compares several times as fast as PyTorch would."""
    return x.detach().view(getattr(torch, f"int{8 * x.itemsize}")).numpy()


class Writer:
    """Stores one call's keys and values in the slots `start:stop` of a set of buffers."""

    def __init__(self, cache: KVCache, old: Buffers, start: int, stop: int, grows: bool) -> None:
        # `old` is never changed: a checkpoint runs a layer again, which must find the same.
        self._cache, self._old = cache, old
        self._new: Buffers = {}
        self.start, self.stop, self._grows = start, stop, grows

    def write(
        self, module: nn.Module, route: Route, q: Tensor, k: Any, v: Any
    ) -> tuple[Tensor, Tensor]:
        """Store the gathered `k` and `v`, if any. Return all, as `(batch, heads, stop, dim)`."""
        place = route.depth, self._cache._number(module)
        old = self._old.get(place)
        if old is None and (self._old or k is None):
            raise ValueError(_OTHER_LAYERS)
        in_graph = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (q, k, v, *(old[:2] if old else ()))
        )
        if place in self._new:
            lost_gradient = in_graph and old is not None and not self._new[place].in_graph
            self._check_recomputation(lost_gradient)

        # A new buffer is written even with no keys, which gives their weights a zero gradient.
        writes = old is None or (k is not None and k.numel() > 0)
        would_spoil_graph = writes and (in_graph or (old is not None and old.in_graph))
        if old and self._fits(old.keys, q) and not would_spoil_graph:
            keys, values, _ = old
            in_graph = in_graph or old.in_graph
        else:
            # A buffer grows by half, so that steps seldom copy it. One in a graph is never reused.
            spare = self.stop // 2 + _LEAST_SPARE if self._grows and not in_graph else 0
            heads = old.keys.shape[1] if old else k.shape[2]
            shape = route.queries.batch, heads, self.stop + spare, q.shape[3]
            keys, values = q.new_zeros(shape), q.new_zeros(shape)
            if old:
                kept = self.start if self._grows else self.stop
                keys[:, :, :kept] = old.keys[:, :, :kept]
                values[:, :, :kept] = old.values[:, :, :kept]
        self._new[place] = Buffer(keys, values, in_graph)
        if writes:
            self._put(keys, k, route.keys)
            self._put(values, v, route.keys)
        if not self._grows:
            return keys, values
        return keys.narrow(2, 0, self.stop), values.narrow(2, 0, self.stop)

    def finish(self, is_first: bool) -> Buffers:
        """Return the buffers after the call, in which every layer must have taken part."""
        if not is_first and self._new.keys() != self._old.keys():
            raise ValueError(_OTHER_LAYERS)
        return dict(self._new)

    def _check_recomputation(self, lost_gradient: bool) -> None:
        """Refuse an attention call that runs a second time, unless a checkpoint repeats it."""
        if not torch_internals.is_in_backward():
            raise ValueError(
                "An attention module is called twice at one depth of the stack, and the cache has "
                "one place for it. List its layer twice in the ks.nn.Decoder."
            )
        if lost_gradient:
            raise ValueError(
                "cache was filled under a reentrant checkpoint, so no gradient would reach its "
                "earlier tokens. Checkpoint with use_reentrant=False."
            )

    def _fits(self, keys: Tensor, q: Tensor) -> bool:
        """Return whether `keys` is large enough, and of a kind that this call can use."""
        if keys.is_inference() and not torch.is_inference_mode_enabled():
            return False
        return keys.shape[2] >= self.stop and keys.dtype == q.dtype and keys.device == q.device

    def _put(self, buffer: Tensor, new: Any, tokens: Any) -> None:
        slots = buffer.narrow(2, self.start, tokens.length).transpose(1, 2)
        if tokens.index is None:
            slots.copy_(new)
        else:
            slots[tokens.index // tokens.length, tokens.index % tokens.length] = new.squeeze(0)

"""`KVCache`."""

import weakref

import torch
from torch import nn

from keyspan.mask.arguments import Ints, integer, integers
from keyspan.nn.history import History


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
        # Weak references, so that a cache keeps no model alive.
        self._histories: dict[weakref.ref[nn.Module], History] = {}

    @property
    def length(self) -> int:
        """The slots in use in each sequence, padding included."""
        return min(self._lengths(), default=0)

    def reorder(self, indices: Ints) -> None:
        """Make sequence `indices[i]` the new sequence `i`. Indices may repeat or be left out."""
        batch = min((history.batch for history in self._histories.values()), default=2**63)
        order = integers("indices", indices, 0, batch - 1)
        if order.ndim != 1:
            raise ValueError(
                f"indices has shape {tuple(order.shape)}. Pass a vector of sequence numbers."
            )
        self._histories = {owner: old.reorder(order) for owner, old in self._histories.items()}

    def crop(self, length: int) -> None:
        """Keep the first `length` slots. At 0 the cache is as new, and has no memory either."""
        length = integer("length", length)
        if length > self.length:
            raise ValueError(f"length is {length}. Pass at most cache.length, {self.length}.")
        kept = self._histories if length else {}
        self._histories = {owner: old.crop(length) for owner, old in kept.items()}

    def __copy__(self) -> "KVCache":
        """A fork for the same modules. Buffers are written in place, so it shares none."""
        fork = KVCache()
        for owner, old in self._histories.items():
            fork._histories[owner] = old.reorder(torch.arange(old.batch, device="cpu"))
        return fork

    def __deepcopy__(self, _: object) -> "KVCache":
        return self.__copy__()

    def __repr__(self) -> str:
        return f"KVCache(length={self.length})"

    def _lengths(self) -> list[int]:
        return [h.length for h in self._histories.values() if h.length is not None]


def open_history(cache: KVCache, owner: nn.Module, batch: int) -> History:
    """A working copy of what `cache` holds for `owner`."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}. Pass a ks.nn.KVCache or None.")
    if torch._C._current_graph_task_id() != -1:
        raise ValueError(
            "cache is passed during a backward pass, as by checkpointing, and would take the same "
            "tokens twice. Checkpoint the layers inside a ks.nn.Decoder, not the call with a cache."
        )
    history = cache._histories.get(weakref.ref(owner))
    held = history or next(iter(cache._histories.values()), None)
    if held and held.batch != batch:
        raise ValueError(
            f"x has {batch} sequences but the cache holds {held.batch}. "
            "Call cache.reorder to repeat or drop sequences, or start a new KVCache."
        )
    return history.copy() if history else History(batch)


def close_history(cache: KVCache, owner: nn.Module, history: History) -> None:
    cache._histories[weakref.ref(owner)] = history.copy()


def sharers(cache: KVCache) -> int:
    """How many modules keep their own tokens in `cache`."""
    return len(cache._lengths())

"""Finding the real tokens of a padded batch, and moving them into one sequence and back."""

import torch
from torch import Tensor

from keyspan.mask.builders import valid_lengths
from keyspan.mask.core import Mask
from keyspan.mask.encoding import dynamic_size, untraced


class Tokens:
    """The slots of a `(batch, length, ...)` tensor at which `flags`, on the host, is set.

    With no flags it is all of them, and gathering and scattering do nothing.
    """

    def __init__(self, like: Tensor, flags: Tensor | None = None) -> None:
        self.batch, self.length = like.shape[:2]
        self.flags = None if flags is None or _all_set(flags) else flags.expand(like.shape[:2])
        self.index = None if self.flags is None else _token_places(self.flags).to(like.device)

    def gather(self, x: Tensor) -> Tensor:
        """`(batch, length, ...)` to `(1, tokens, ...)`."""
        return x if self.index is None else x.flatten(0, 1).index_select(0, self.index)[None]

    def scatter(self, x: Tensor) -> Tensor:
        """Undo `gather`, with zeros in the other slots."""
        if self.index is None:
            return x
        slots = x.new_zeros(self.batch, self.length, *x.shape[2:])
        self.put(slots, x)
        return slots

    def put(self, slots: Tensor, x: Tensor) -> None:
        """Undo `gather` into `slots`, and leave the others as they are."""
        if self.index is None:
            slots.copy_(x)
        else:
            slots[self.index // self.length, self.index % self.length] = x.squeeze(0)

    def all_flags(self) -> Tensor:
        if self.flags is None:
            return torch.ones(self.batch, self.length, dtype=torch.bool, device="cpu")
        return self.flags


@untraced(lambda flags: flags.new_empty(dynamic_size(), dtype=torch.int64))
def _token_places(flags: Tensor) -> Tensor:
    """As an operator, since `nonzero` breaks a compiled graph."""
    return flags.flatten().nonzero().flatten()


def _all_set(flags: Tensor) -> bool:
    """Whether all flags are known to be set. A compiled graph has to serve any flags."""
    return not torch.compiler.is_compiling() and bool(flags.all())


def seeing(mask: Mask) -> Tensor:
    """The queries that see a key, as `(batch, q_len)` flags."""
    return mask.row_counts().any(1)


def seen(mask: Mask) -> Tensor:
    """The keys that a query sees, as `(batch, kv_len)` flags."""
    return mask.key_counts().any(1)


def real_tokens(mask: Mask | None) -> Tensor | None:
    """The queries of a self-attention mask that see or are seen. `None` is all of them."""
    if mask is None or _all_set(rows := seeing(mask)):
        return None
    return rows | seen(mask)[:, mask.shape[3] - mask.shape[2] :]


def only_rows(mask: Mask | None, queries: Tokens, kv_len: int) -> Mask | None:
    """`mask` with the rows of all but `queries` emptied."""
    if queries.flags is None and queries.length > 0:  # with no queries, `None` shows too much
        return mask
    rows = valid_lengths(queries.all_flags() * kv_len, queries.length, kv_len)
    return rows if mask is None else mask & rows


def gathered_mask(mask: Mask, queries: Tokens, keys: Tokens) -> Mask:
    """`mask` between `queries` and `keys`, each laid end to end as one sequence."""
    keys_before = torch.nn.functional.pad(keys.all_flags().flatten().cumsum(0), (1, 0))
    origins = torch.arange(keys.batch, device="cpu").view(-1, 1, 1, 1) * keys.length
    rows = _token_places(queries.all_flags())
    starts, ends = (
        keys_before.take((bounds + origins).transpose(0, 1).flatten(1, 2).index_select(1, rows))
        for bounds in mask.to_spans()
    )
    return Mask.from_spans(starts[None], ends[None], int(keys_before[-1]))

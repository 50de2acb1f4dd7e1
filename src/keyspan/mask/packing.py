"""Packing a batch into one row that holds no padding and no prefix twice.

A *slot* is a place in the `(batch, length)` layout, and a *token* is a place in the packed row.
Packing has two steps, both in NumPy and with no loop over sequences:

1. `end_to_end` drops the padding, and lays the sequences one after another.
2. `_share_prefixes` finds the slots that repeat a prefix of another sequence, and `_merge_rows`
   rewrites the mask for a row that holds each prefix once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyspan.mask import spans
from keyspan.mask.arguments import Ints, as_tensor, integer_array
from keyspan.mask.core import Mask, fits, operand_of, spans_of
from keyspan.mask.encoding import encode
from keyspan.mask.limits import check_shape, check_spans
from keyspan.mask.spans import Array, Clipped, Shared, Spans
from keyspan.mask.spans.line import concatenated_ranges, from_line, merged
from keyspan.mask.spans.store import from_rows
from keyspan.torch_internals import (
    are_func_transforms_active,
    hides_values,
    is_compiling,
    is_under,
    without_func_transforms,
)


def pack(mask: Mask, ids: Ints | None = None) -> "Packing":
    """Pack a batch into one row, without its padding and with each shared prefix once.

    Args:
        mask: The batch's square self-attention mask. Padding is a slot that sees nothing and that
            nothing sees.
        ids: `(batch, length)` or `(batch, length, n)` integers: all that decides a slot's input,
            such as its token, position and type. If `mask` hides the future, sequences that agree
            up to a slot, in their ids and in what they see, share those tokens.

    >>> import keyspan as ks
    >>> ids = torch.tensor([[7, 8, 1], [7, 8, 2], [9, 0, 0]])
    >>> packing = pack(ks.padding(ids != 0, rows=True) & ks.causal(3), ids)
    >>> packing.gather(ids)
    tensor([[7, 8, 1, 2, 9]])
    >>> print(packing.mask)
    ■ · · · ·
    ■ ■ · · ·
    ■ ■ ■ · ·
    ■ ■ · ■ ·
    · · · · ■
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(pack, reason="ks.pack reads the mask's values")(mask, ids)
    if hides_values():
        raise ValueError(
            "ks.pack reads the values of the mask and the ids, so it cannot run under "
            "torch.export, torch.jit.trace or vmap. Pack outside, and pass the packed row in."
        )
    if not (are_func_transforms_active() and isinstance(mask, Mask)):
        return Packing([mask], ids)
    with without_func_transforms():
        ids = torch.func.debug_unwrap(ids) if isinstance(ids, Tensor) else ids
        return Packing([_unwrapped(mask)], ids)


def _unwrapped(mask: Mask) -> Mask:
    """Return `mask` without the wrapper that `torch.func.grad` and `jvp` put on its spans."""
    return Mask(torch.func.debug_unwrap(operand_of(mask)), mask.shape, mask.device)


class Packing:
    """How a batch becomes one row. `pack` makes one.

    A model whose layers have different masks passes them all as `masks`. The first says what is
    padding, and sequences share only the tokens on which they agree under every mask.

    Attributes:
        mask: The first mask in the packed row, as `(1, heads, tokens, tokens)`.
        token_slots: For each token, the slot of the flattened batch that it is gathered from.
        slot_tokens: For each slot, as `(batch, length)`, its token, or -1 at padding.
    """

    def __init__(self, masks: Sequence[Mask], ids: Ints | None = None) -> None:
        length = _square_length(masks[0])
        id_table = None if ids is None else _read_ids(ids, masks[0])
        batch = masks[0].shape[0] if id_table is None else len(id_table)
        check_shape((batch, masks[0].shape[1], length, length))
        real = real_slots(masks[0])
        self._real = np.ones((batch, length), bool)
        if real is not None:
            self._real &= real.numpy(force=True)
        rows = [self._without_padding(mask) for mask in masks]

        token_slots = np.flatnonzero(self._real)
        slot_tokens = np.full((batch, length), -1)
        self._sharing = None
        if id_table is not None and batch > 1 and all(map(hides_future, rows)):
            self._sharing = _share_prefixes(id_table[self._real], rows, self._real.sum(1))
        if self._sharing is None:
            slot_tokens[self._real] = np.arange(len(token_slots))
        else:
            slot_tokens[self._real] = self._sharing.tokens
            token_slots = token_slots[self._sharing.sources]

        with torch.inference_mode(False):  # autograd saves these, and cannot save inference tensors
            self.token_slots = torch.from_numpy(token_slots)
            self.slot_tokens = torch.from_numpy(slot_tokens)
        self._packed_masks = {
            mask: self._as_mask(own, mask.device) for mask, own in zip(masks, rows, strict=True)
        }
        self.mask = self._packed_masks[masks[0]]

    def gather(self, x: Tensor) -> Tensor:
        """From `(batch, length, ...)` to `(1, tokens, ...)`.

        An `x` with a batch of 1 serves every sequence. A packing with a batch of 1 packs each
        sequence of `x` alike, and gives `(batch, tokens, ...)`.
        """
        batch, length = self.slot_tokens.shape
        _check_leading_axes("x", x, batch, length, "(batch, length, ...)")
        index = self.token_slots.to(x.device, non_blocking=True)
        if batch == 1:
            return x.index_select(1, index)
        return gather_tokens(x.expand(batch, *x.shape[1:]), index)

    def scatter(self, y: Tensor) -> Tensor:
        """From `(1, tokens, ...)` back to `(batch, length, ...)`, with zeros at padding."""
        batch, length = self.slot_tokens.shape
        rows = 1 if batch == 1 else None
        _check_leading_axes("y", y, rows, self.token_slots.shape[0], "(1, tokens, ...)")
        if self._sharing is not None:
            return spread(y, self.slot_tokens)
        index = self.token_slots.to(y.device, non_blocking=True)
        if batch == 1:
            return y.new_zeros(y.shape[0], length, *y.shape[2:]).index_copy(1, index, y)
        return scatter_tokens(y, index, batch, length)

    def pack_mask(self, mask: Mask) -> Mask:
        """Carry another mask of the same batch, such as a sliding window, into the packed row.

        The rows and keys of padding are left out. Slots that share a token must agree under it.
        """
        _square_length(mask)
        if mask in self._packed_masks:
            return self._packed_masks[mask]
        if not are_func_transforms_active() or hides_values():
            return self._carry(mask)
        with without_func_transforms():
            return self._carry(_unwrapped(mask))

    def _carry(self, mask: Mask) -> Mask:
        rows = self._without_padding(mask)
        if self._sharing is not None and not _agrees(rows, self._sharing, self._real.sum(1)):
            raise ValueError(
                "mask shows a later key, or shows different keys to slots that share a token. "
                "Pack without ids, or add to the ids what tells those slots apart."
            )
        return self._as_mask(rows, mask.device)

    def __repr__(self) -> str:
        return f"Packing(slots={tuple(self.slot_tokens.shape)}, tokens={len(self.token_slots)})"

    def _without_padding(self, mask: Mask) -> Spans:
        batch, length = self._real.shape
        if not fits(mask.shape, (batch, mask.shape[1], length, length)):
            raise ValueError(
                f"mask is {mask.shape}, but the packed batch has {batch} sequences of {length} "
                "slots. Pass a mask of that batch."
            )
        return end_to_end(spans_of(mask), self._real, self._real)

    def _as_mask(self, rows: Spans, device: torch.device) -> Mask:
        if self._sharing is not None:
            rows = _merge_rows(rows, self._sharing)
        return Mask(encode(rows), rows.shape, device)


def _square_length(mask: Mask) -> int:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}. Pass a Mask, such as ks.padding(keep, rows=True) "
            "for a tokenizer's mask."
        )
    if mask.shape[2] != mask.shape[3]:
        raise ValueError(f"mask is {mask.shape}. Pass a self-attention mask, with q_len == kv_len.")
    return mask.shape[3]


def _read_ids(ids: Ints, mask: Mask) -> Array:
    """`ids` as a `(batch, length, n)` array."""
    given = as_tensor("ids", ids)
    table = given[None] if given.ndim == 1 else given
    table = table[..., None] if table.ndim == 2 else table
    batch, _, _, length = mask.shape
    if table.ndim != 3 or batch not in (1, len(table)) or table.shape[1] != length:
        raise ValueError(
            f"ids has shape {tuple(given.shape)}, and mask is {mask.shape}. "
            "Pass ids for every slot, as (batch, length) or (batch, length, n)."
        )
    if table.shape[2] == 0:
        raise ValueError(f"ids has shape {tuple(given.shape)}. Pass at least one id for each slot.")
    return integer_array("ids", table)


def _check_leading_axes(name: str, x: Tensor, batch: int | None, length: int, layout: str) -> None:
    """Check the first two axes of `x`. One row always fits, and any number fit a `batch` of 1."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor, as {layout}.")
    if x.ndim < 2 or x.shape[1] != length or (batch != 1 and x.shape[0] not in (1, batch)):
        raise ValueError(
            f"{name} is {tuple(x.shape)}. "
            f"Pass it as {layout}, which is ({batch or 1}, {length}, ...)."
        )


# Moving tokens. The layers of `keyspan.nn` call these too, so they can be traced.


def real_slots(mask: Mask) -> Tensor | None:
    """Flags, as `(batch, q_len)`, on the queries that see or are seen. `None` is all of them."""
    mask = mask.to("cpu")
    sees = mask.row_counts().any(1)
    if not (is_compiling() or is_under("Vmap")) and sees.all():
        return None
    first_query = mask.shape[3] - mask.shape[2]
    return sees | mask.key_counts().any(1)[:, first_query:]


def gather_tokens(x: Tensor, token_slots: Tensor) -> Tensor:
    """The distinct slots `token_slots` of `(batch, length, ...)`, as `(1, tokens, ...)`."""
    return x.flatten(0, 1).index_select(0, token_slots)[None]


def scatter_tokens(y: Tensor, token_slots: Tensor, batch: int, length: int) -> Tensor:
    """Undo `gather_tokens`, with zeros in the other slots."""
    slots = y.new_zeros(batch * length, *y.shape[2:])
    slots[token_slots] = y.squeeze(0)
    return slots.unflatten(0, (batch, length))


def spread(y: Tensor, slot_tokens: Tensor) -> Tensor:
    """Copy each token to all of its slots. The backward pass sums over them in a fixed order."""
    table = torch.cat([y.new_zeros(1, *y.shape[2:]), y.squeeze(0)])
    index = slot_tokens.to(y.device, non_blocking=True) + 1  # padding reads the row of zeros
    if not y.is_cpu:
        # The gradient of indexing is deterministic on a GPU, and that of `index_select` on a CPU.
        return table[index]
    if table.requires_grad:
        table = table.to(torch.promote_types(y.dtype, torch.float32))  # no long sums in 16 bits
    return table.index_select(0, index.flatten()).unflatten(0, index.shape).to(y.dtype)


# Dropping padding


def end_to_end(mask: Spans, queries: Array, keys: Array) -> Spans:
    """`mask` among the flagged slots of all sequences, laid end to end as one sequence.

    `queries` is `(batch, q_len)` bools, and `keys` is `(batch, kv_len)`.
    """
    if isinstance(mask, Clipped):  # its rows share their spans only before they are cut
        unclipped = end_to_end(mask.unclipped, queries, keys)
        bounds = end_to_end(mask.bounds, queries, keys)
        return spans.intersection(unclipped, bounds, bounds.shape)
    batch, heads, q_len, kv_len = mask.shape
    keys_before = np.zeros(keys.size + 1, np.int64)
    keys.cumsum(out=keys_before[1:])
    sequences, places = queries.nonzero()
    shape = (1, heads, len(places), int(keys_before[-1]))
    check_shape(shape)

    panels = (sequences if batch > 1 else 0) * heads + np.arange(heads)[:, None]
    rows = (panels * q_len + places).ravel()
    sequences = np.tile(sequences, heads)
    if not isinstance(mask, Shared):
        return _renumber_keys(shape, mask, rows, sequences * kv_len, keys_before)
    # Rows that share their spans go on sharing them, within each sequence.
    pairs, index = np.unique(sequences * mask.pool.rows + mask.index[rows], return_inverse=True)
    sequences, rows = np.divmod(pairs, mask.pool.rows)
    pool_shape = (1, 1, len(pairs), shape[3])
    pool = _renumber_keys(pool_shape, mask.pool, rows, sequences * kv_len, keys_before)
    return from_rows(shape, pool, index)


def _renumber_keys(
    shape: Sequence[int], source: Spans, rows: Array, origins: Array, keys_before: Array
) -> Spans:
    """The `rows` of `source`, where key `j` of row `r` becomes `keys_before[origins[r] + j]`."""
    if source.single:
        starts = keys_before[origins + source.starts[rows]]
        ends = keys_before[origins + source.ends[rows]]
        return spans.one_a_row(shape, starts.reshape(shape[:3]), ends.reshape(shape[:3]))
    picked = spans.listed(from_rows((*shape[:3], source.shape[3]), source, rows))
    owners = picked.owners()
    origins = origins[owners]
    starts = keys_before[origins + picked.starts]
    ends = keys_before[origins + picked.ends]
    line_origins = owners * (shape[3] + 1)
    return merged(shape, line_origins + starts, line_origins + ends)


# Sharing prefixes. From here on, slots are the real ones, numbered end to end.


class _PrefixSharing(NamedTuple):
    tokens: Array  # for each slot, its token
    sources: Array  # for each token, one of its slots


def hides_future(rows: Spans) -> bool:
    """Return whether no row of a square mask sees a key after its own."""
    if isinstance(rows, Clipped) and hides_future(rows.bounds):
        return True
    source = rows.pool if isinstance(rows, Shared) else rows
    last_ends = source.ends[source.first[1:] - 1]
    if isinstance(rows, Shared):
        last_ends = last_ends[rows.index]
    return bool((last_ends.reshape(rows.shape[:3]) <= np.arange(1, rows.shape[2] + 1)).all())


def _share_prefixes(ids: Array, masks: Sequence[Spans], lengths: Array) -> _PrefixSharing | None:
    """Give one token to the slots at which sequences have agreed so far. `None` if none do."""
    if len(ids) == 0:
        return None
    signatures = np.concatenate([ids, *(_row_labels(rows, lengths) for rows in masks)], axis=1)
    sharing = _prefix_tree(signatures, lengths)
    if len(sharing.sources) == len(ids):
        return None

    # A row needs one more span wherever its sequence's tokens jump.
    jumps = _run_starts(sharing.tokens).cumsum()
    stops = lengths.cumsum()[lengths > 0]
    most_jumps = (jumps[stops - 1] - jumps[stops - lengths[lengths > 0]]).max()
    if most_jumps <= math.log2(len(lengths)):
        return sharing
    # Put the branch with the most sequences first at each fork. A sequence then jumps only into a
    # branch with at most half of the fork's sequences, so at most log2(batch) times.
    passing = np.bincount(sharing.tokens)[sharing.tokens]
    heavy_first = (len(lengths) - passing) * len(ids) + sharing.tokens
    return _prefix_tree(heavy_first[:, None], lengths)


def _prefix_tree(signatures: Array, lengths: Array) -> _PrefixSharing:
    """Number the nodes of the prefix tree of `(slots, n)` signatures, depth first.

    Sorted, each sequence shares the most with the one before it, and the rest of it is new.
    """
    batch, width = len(lengths), signatures.shape[1]
    depths = np.arange(lengths.max())
    filled = depths < lengths[:, None]
    # Sequences are sorted as strings of bytes, which is their order as numbers in big-endian.
    # A sequence ends in the largest value, which no row label has.
    padded = np.full((batch, len(depths), width), -1, ">i8")
    padded[filled] = signatures
    table = padded.reshape(batch, -1)
    order = table.view(f"V{table[0].nbytes}").ravel().argsort(kind="stable")

    table = table.view(np.int64)[order]
    differs = np.ones((batch, table.shape[1] + 1), bool)
    np.not_equal(table[1:], table[:-1], out=differs[1:, :-1])
    shared = differs.argmax(1) // width
    new = filled[order] & (depths >= shared[:, None])

    # A slot that is not new has the token of the last new slot at its depth.
    numbers = np.where(new, new.cumsum().reshape(new.shape) - 1, 0)
    tokens = np.empty_like(numbers)
    tokens[order] = np.maximum.accumulate(numbers, axis=0)
    first_slots = lengths.cumsum() - lengths
    return _PrefixSharing(tokens[filled], (first_slots[order, None] + depths)[new])


def _row_labels(rows: Spans, lengths: Array) -> Array:
    """`(slots, heads)` numbers, equal just where rows see the same places of their sequences."""
    rows = spans.listed(rows)
    heads = rows.shape[1]
    first_slots = np.tile((lengths.cumsum() - lengths).repeat(lengths), heads)[rows.owners()]
    starts = np.maximum(rows.starts - first_slots, 0)  # an empty row has the span 0:0
    ends = np.maximum(rows.ends - first_slots, 0)
    codes = starts * (rows.shape[3] + 1) + ends
    labels = codes if rows.single else _list_labels(codes, rows.first)
    return labels.reshape(heads, rows.shape[2]).T


def _list_labels(codes: Array, first: Array) -> Array:
    """For each list `codes[first[r]:first[r + 1]]`, the first `r` that has an equal list.

    A hash proposes the equal list, and a comparison decides. Lists that fail it try again.
    """
    hashes = np.add.reduceat(_hash(codes), first[:-1])
    sizes = np.diff(first)
    labels = np.empty(len(sizes), np.int64)
    pending = np.arange(len(sizes))
    while len(pending):
        _, leaders, groups = np.unique(hashes[pending], return_index=True, return_inverse=True)
        proposed = pending[leaders][groups]
        labels[pending] = proposed
        compared = np.minimum(sizes[pending], sizes[proposed])
        own = codes[concatenated_ranges(first[pending], compared)]
        theirs = codes[concatenated_ranges(first[proposed], compared)]
        differs = np.logical_or.reduceat(own != theirs, compared.cumsum() - compared)
        pending = pending[differs | (sizes[pending] != sizes[proposed])]
    return labels


def _hash(codes: Array) -> Array:
    """Scramble each number, so that sums of different lists seldom meet."""
    odd = np.uint64(0x9E3779B97F4A7C15)
    scrambled = codes.view(np.uint64) * odd
    scrambled ^= scrambled >> np.uint64(32)
    scrambled *= odd
    return scrambled ^ (scrambled >> np.uint64(32))


def _run_starts(tokens: Array) -> Array:
    """Flags on the slots whose token does not follow that of the slot before."""
    flags = np.ones(len(tokens), bool)
    flags[1:] = tokens[1:] != tokens[:-1] + 1
    return flags


def _agrees(rows: Spans, sharing: _PrefixSharing, lengths: Array) -> bool:
    """Whether slots that share a token would also share it under the mask `rows`."""
    labels = _row_labels(rows, lengths)
    return hides_future(rows) and np.array_equal(labels, labels[sharing.sources[sharing.tokens]])


def _merge_rows(rows: Spans, sharing: _PrefixSharing) -> Spans:
    """Keep one row for each token, and cut its spans into runs of consecutive tokens."""
    rows = spans.listed(spans.take(rows, 2, sharing.sources))
    shape = (*rows.shape[:3], len(sharing.sources))
    visible = rows.starts < rows.ends
    owners, starts, ends = rows.owners()[visible], rows.starts[visible], rows.ends[visible]

    opens = _run_starts(sharing.tokens)
    slot_runs = opens.cumsum() - 1
    run_bounds = np.append(np.flatnonzero(opens), len(opens))
    run_shifts = sharing.tokens[opens] - run_bounds[:-1]  # from a run's slots to its tokens
    counts = slot_runs[ends - 1] - slot_runs[starts] + 1
    check_spans(int(counts.sum()))
    runs = concatenated_ranges(slot_runs[starts], counts)

    # A sequence's tokens rise, so the pieces of a row come out sorted, and never touch.
    shifts = (owners * (shape[3] + 1)).repeat(counts) + run_shifts[runs]
    starts = np.maximum(starts.repeat(counts), run_bounds[runs])
    ends = np.minimum(ends.repeat(counts), run_bounds[runs + 1])
    return from_line(shape, starts + shifts, ends + shifts)

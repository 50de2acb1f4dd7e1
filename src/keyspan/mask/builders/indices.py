"""Masks from indices: FlashAttention's running totals, chosen blocks of keys, and page tables."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from keyspan import torch_internals
from keyspan.mask import spans
from keyspan.mask.arguments import (
    Ints,
    as_tensor,
    by_sequence,
    integer,
    integer_array,
    integers,
    running_totals_array,
)
from keyspan.mask.core import Mask
from keyspan.mask.encoding import encode, untraced
from keyspan.mask.limits import MAX_LENGTH, MAX_ROWS, check_shape, check_spans
from keyspan.mask.spans import Array


def varlen(cu_q: Ints, cu_k: Ints | None = None, *, causal: bool = False) -> Mask:
    """Each query sees the keys of its own sequence, as in FlashAttention's varlen call.

    The sequences lie end to end. `cu_q` and `cu_k` are the running totals of their queries and
    keys, from 0; `cu_k` is by default `cu_q`. With `causal`, a sequence's queries are its last
    positions, and see no later one.

    >>> print(varlen([0, 2, 3], [0, 3, 5], causal=True))
    ■ ■ · · ·
    ■ ■ ■ · ·
    · · · ■ ■
    """
    if not isinstance(causal, bool):
        raise TypeError(f"causal is {causal!r:.60}. Pass True or False.")
    q_totals, q_len = _read_totals("cu_q", cu_q, MAX_ROWS)
    k_totals, kv_len = (q_totals, q_len) if cu_k is None else _read_totals("cu_k", cu_k, MAX_LENGTH)
    if q_totals.shape != k_totals.shape:
        raise ValueError(
            f"cu_q has {len(q_totals)} entries and cu_k {len(k_totals)}. "
            "Give both one entry for each sequence, after the leading 0."
        )
    return Mask(_varlen(q_totals, k_totals, causal), (1, 1, q_len, kv_len), q_totals.device)


def _read_totals(name: str, value: Ints, most: int) -> tuple[Tensor, int]:
    """Return running totals as a tensor, and the last of them, which may be at most `most`."""
    totals = as_tensor(name, value)
    if totals.ndim != 1 or totals.shape[0] == 0:
        raise ValueError(
            f"{name} has shape {tuple(totals.shape)}. Pass a vector of running totals from 0."
        )
    if isinstance(value, list | tuple):  # the compiler then knows the mask's shape
        return totals, integer(name, value[-1])
    last = integers(name, totals[-1], 0, most)
    return totals, torch_internals.size_from_value(last, most)


@untraced()
def _varlen(cu_q: Tensor, cu_k: Tensor, causal: bool) -> Tensor:
    q_bounds, k_bounds = running_totals_array("cu_q", cu_q), running_totals_array("cu_k", cu_k)
    shape = (1, 1, int(q_bounds[-1]), int(k_bounds[-1]))
    check_shape(shape)
    queries = np.diff(q_bounds)
    starts = k_bounds[:-1].repeat(queries)
    ends = k_bounds[1:].repeat(queries)
    if causal:
        later_queries = q_bounds[1:].repeat(queries) - np.arange(1, shape[2] + 1)
        ends = np.maximum(ends - later_queries, starts)
    return encode(spans.one_a_row(shape, starts, ends))


def selected(indices: Ints, kv_len: int, *, block: int = 1) -> Mask:
    """Each query sees the blocks of `block` keys that its row of `indices` names.

    `indices` is `(batch, heads, q_len, n)` or `(q_len, n)`, as `topk` returns it. A row may be in
    any order and may repeat a block, and -1 names none. The last block may be short.

    >>> print(selected([[0, -1], [2, 0], [1, 2]], 5, block=2))
    ■ ■ · · ·
    ■ ■ · · ■
    · · ■ ■ ■
    """
    indices = as_tensor("indices", indices)
    if indices.ndim not in (2, 4):
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}. Pass (q_len, n) or (batch, heads, q_len, "
            "n): indices[:, None] gives each sequence of a 3-D tensor its own."
        )
    if indices.ndim == 2:
        indices = indices[None, None]
    batch, heads, q_len, count = indices.shape
    shape = (batch, heads, q_len, integer("kv_len", kv_len))
    check_shape(shape)
    check_spans(batch * heads * q_len * count)
    block = min(integer("block", block, 1), MAX_LENGTH)
    return Mask(_selected(indices, shape[3], block), shape, indices.device)


@untraced()
def _selected(indices: Tensor, kv_len: int, block: int) -> Tensor:
    last_block = (kv_len - 1) // block
    blocks = integer_array("indices", indices, -1, last_block)
    starts = np.sort(blocks, 3) * block  # rows that are in order merge in linear time
    return encode(spans.between(starts, starts + block, kv_len))  # block -1 ends at key 0


def paged(table: Ints, lengths: Ints, q_len: int, kv_len: int, *, page_size: int) -> Mask:
    """In a pool of `kv_len` slots, each query sees its sequence's tokens up to its own.

    `table` is `(batch, pages)`: token `t` of sequence `b` lies in page `table[b, t // page_size]`.
    Entries past a sequence's last page are not read. The queries are the last `q_len` of its
    `lengths[b]` tokens. Give attention the pool as `k` and `v` with a batch of 1.

    >>> print(paged([[3, 0, -1]], [4], 3, 8, page_size=2))
    · · · · · · ■ ■
    ■ · · · · · ■ ■
    ■ ■ · · · · ■ ■
    """
    table = by_sequence("table", as_tensor("table", table))
    lengths = as_tensor("lengths", lengths)
    if lengths.ndim > 1 or lengths.numel() != table.shape[0]:
        raise ValueError(
            f"lengths has shape {tuple(lengths.shape)} and table {tuple(table.shape)}. "
            "Pass one length for each row of the table."
        )
    shape = (table.shape[0], 1, integer("q_len", q_len), integer("kv_len", kv_len))
    check_shape(shape)
    page_size = min(integer("page_size", page_size, 1), MAX_LENGTH)
    return Mask(_paged(table, lengths, shape, page_size), shape, table.device)


@untraced()
def _paged(table: Tensor, lengths: Tensor, shape: Sequence[int], page_size: int) -> Tensor:
    batch, _, q_len, kv_len = shape
    pages = integer_array("table", table)
    totals = integer_array("lengths", lengths, 0, pages.shape[1] * page_size).reshape(batch, 1)
    slots, first_tokens, counts = _page_runs(pages, totals, page_size, kv_len)
    check_spans(batch * q_len * slots.shape[1])
    # As `(batch, q_len, runs)`: how many tokens of each run a query sees.
    seen = totals + np.arange(1 - q_len, 1)
    visible = np.minimum(seen[:, :, None] - first_tokens[:, None], counts[:, None])
    starts = slots[:, None, None]
    return encode(spans.between(starts, starts + visible[:, None], kv_len))


def _page_runs(
    pages: Array, totals: Array, page_size: int, kv_len: int
) -> tuple[Array, Array, Array]:
    """Join each sequence's pages into runs that are adjacent in the pool, and sort them by slot.

    Returns each run's first slot, its first token and its number of tokens, as `(batch, runs)`.
    A sequence with fewer runs than another ends in empty ones.
    """
    tokens_in_page = np.minimum(totals - np.arange(pages.shape[1]) * page_size, page_size)
    used = tokens_in_page > 0
    last_page = (kv_len - tokens_in_page) // page_size  # that could hold those tokens
    outside = used & ((pages < 0) | (pages > last_page))
    if outside.any():
        b, entry = np.argwhere(outside)[0].tolist()
        raise ValueError(
            f"table[{b}, {entry}] is {pages[b, entry]}, but lengths[{b}] needs that page to lie in "
            f"the pool of {kv_len} slots. Pass the numbers of pages of {page_size}, from 0."
        )

    opens_run = used.copy()
    opens_run[:, 1:] &= pages[:, 1:] != pages[:, :-1] + 1
    sequence, entry = opens_run.nonzero()
    run = opens_run.cumsum(1)[sequence, entry] - 1
    runs = run.max(initial=0) + 1
    slots = np.full((len(pages), runs), kv_len)
    slots[sequence, run] = pages[sequence, entry] * page_size
    token_bounds = totals.repeat(runs + 1, 1)
    token_bounds[sequence, run] = entry * page_size

    by_slot = np.arange(len(pages))[:, None], slots.argsort(1)
    slots, first_tokens = slots[by_slot], token_bounds[by_slot]
    counts = np.diff(token_bounds)[by_slot]
    overlaps = slots[:, 1:] < (slots + counts)[:, :-1]
    if overlaps.any():
        b, run = np.argwhere(overlaps)[0].tolist()
        raise ValueError(
            f"table[{b}] lists page {slots[b, run + 1] // page_size} twice within lengths[{b}], "
            "so two tokens would share a slot. Give each its own page."
        )
    return slots, first_tokens, counts

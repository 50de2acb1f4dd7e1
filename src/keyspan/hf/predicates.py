"""Turning the closures with which transformers describes a mask into spans.

A *predicate* is such a closure: `(batch, head, q_idx, kv_idx) -> bool`. A *reader* builds the same
mask from the values that the closure captured, without asking about each cell.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask
from torch.nn.functional import pad
from transformers import masking_utils as library

import keyspan as ks
from keyspan import Mask
from keyspan.torch_internals import is_recorded

Predicate = Callable[..., Any]

_readers: dict[CodeType | None, Callable[..., Mask]] = {}


class Cells(NamedTuple):
    """The part of the sequence that a mask covers."""

    batch: int
    q_len: int
    kv_len: int
    q_offset: Any  # an int, or in a traced call a static cache's tensor
    kv_offset: int
    device: torch.device | str = "cpu"
    ranks: Tensor | None = None  # each token's place in its document, where rows hold several

    def window(self, left: int | None, right: int | None) -> Mask:
        offset = self.q_offset - self.kv_offset
        return ks.window(self.q_len, self.kv_len, left=left, right=right, offset=offset)

    def keys(self, values: Tensor) -> Tensor:
        """Return the keys' part of `(batch, slots)` values, with 0 past their end."""
        return _cut(values, self.kv_offset, self.kv_len)

    def queries(self, values: Tensor) -> Tensor:
        return _cut(values, self.q_offset, self.q_len)

    def same(self, ids: Tensor, nothing: int | None = None) -> Mask:
        """Return the cells whose query and key have the same id, unless it is `nothing`."""
        return ks.documents(self.keys(ids), query_ids=self.queries(ids), pad=nothing)

    def slots(self) -> Tensor:
        end = max(self.q_offset + self.q_len, self.kv_offset + self.kv_len)
        return torch.arange(end, device="cpu")[None]


def _cut(values: Tensor, start: int, length: int) -> Tensor:
    part = values[:, start : start + length]
    return part if part.shape[1] == length else pad(part, (0, length - part.shape[1]))


def to_mask(predicate: Predicate, cells: Cells, keep: Tensor | None = None) -> Mask:
    """Return the cells for which `predicate` holds, less the keys that `keep` marks as padding."""
    reader = _readers.get(getattr(predicate, "__code__", None))
    mask = _evaluate(predicate, cells) if reader is None else reader(cells, **_captured(predicate))
    if keep is None:
        return mask
    keys = cells.keys(keep).bool()
    return mask & ks.padding(keys, cells.q_len) if is_recorded() or not keys.all() else mask


def hides_nothing(predicate: Predicate, cells: Cells) -> bool:
    """Return whether `predicate` shows every key, as in an encoder and in most decoding steps."""
    if predicate is library.causal_mask_function:
        return cells.q_offset >= cells.kv_offset + cells.kv_len - 1
    return predicate is library.bidirectional_mask_function


def depends_on_slots_alone(predicate: Predicate) -> bool:
    """Return whether `predicate` holds no data of one batch, so that it can describe another."""
    if getattr(predicate, "__code__", None) not in _readers:
        return False
    captured = _captured(predicate)
    captured.pop("left_padding", None)  # `Cells.ranks` stands in for it
    if "block_sequence_ids" in captured:  # as in a model for images, when it is given none
        return bool((captured["block_sequence_ids"] < 0).all())
    if any(isinstance(value, Tensor) for value in captured.values()):
        return False
    return all(map(depends_on_slots_alone, captured.get("mask_functions", ())))


def _captured(predicate: Predicate) -> dict[str, Any]:
    cells = getattr(predicate, "__closure__", None)
    if not cells or predicate.__module__ != library.__name__:
        return {}
    names = predicate.__code__.co_freevars
    return {name: cell.cell_contents for name, cell in zip(names, cells, strict=True)}


def _evaluate(predicate: Predicate, cells: Cells) -> Mask:
    """Ask an unknown predicate about every cell, a chunk of rows at a time."""
    shifted = library.add_offsets_to_mask_function(predicate, cells.q_offset, cells.kv_offset)
    if is_recorded():  # the graph must ask it again for each input
        return Mask.from_dense(create_mask(shifted, cells.batch, 1, *cells[1:3], cells.device))
    return Mask.from_mask_mod(shifted, cells.batch, 1, *cells[1:3], device=cells.device)


def _joined(join: Callable[[Mask, Mask], Mask]) -> Callable[..., Mask]:
    def read(cells: Cells, mask_functions: tuple[Predicate, ...]) -> Mask:
        if not mask_functions:
            return cells.window(None, None) if join is operator.and_ else ~cells.window(None, None)
        return functools.reduce(join, (to_mask(inner, cells) for inner in mask_functions))

    return read


def _sliding(cells: Cells, sliding_window: int) -> Mask:
    if sliding_window < 1:
        return ~cells.window(None, -sliding_window)
    return cells.window(sliding_window - 1, None)


def _chunks(cells: Cells, chunk_size: int, left_padding: Tensor) -> Mask:
    ranks = cells.slots() - left_padding.cpu()[:, None] if cells.ranks is None else cells.ranks
    return cells.same(ranks // chunk_size)


def learn() -> None:
    """Pair each known closure with its reader. Its names are private, so a sample must match."""
    ids = torch.tensor([[0, 0, -1, -1, 1, 1, 1, 2, 3, 3, -1, 4]] * 2, device="cpu")
    leaves = library.causal_mask_function, library.sliding_window_overlay(3)
    samples: list[tuple[Predicate, Callable[..., Mask]]] = [
        (library.causal_mask_function, lambda cells: cells.window(None, 0)),
        (library.bidirectional_mask_function, lambda cells: cells.window(None, None)),
        (library.sliding_window_overlay(3), _sliding),
        (
            library.sliding_window_bidirectional_overlay(2),
            lambda cells, sliding_window: cells.window(sliding_window, sliding_window),
        ),
        (library.chunked_overlay(3, ids[:, 7]), _chunks),
        (
            library.blockwise_overlay(ids),
            lambda cells, block_sequence_ids: cells.same((block_sequence_ids + 1).clamp(min=0), 0),
        ),
        (
            library.packed_sequence_mask_function(ids),
            lambda cells, packed_sequence_mask: cells.same(packed_sequence_mask),
        ),
        (library.and_masks(*leaves), _joined(operator.and_)),
        (library.or_masks(*leaves), _joined(operator.or_)),
    ]
    cells = Cells(2, q_len=7, kv_len=10, q_offset=4, kv_offset=2)
    for sample, reader in samples:
        with contextlib.suppress(TypeError):  # the closure's names have changed
            if not (reader(cells, **_captured(sample)).to_dense() ^ _dense(sample, cells)).any():
                _readers[sample.__code__] = reader


def _dense(predicate: Predicate, cells: Cells) -> Any:
    return library.sdpa_mask(*cells[:5], mask_function=predicate, allow_is_causal_skip=False)

"""Document ids for `documents` from the forms that other libraries use, and back.

Ids count from 0 in each sequence. They have as many axes as the input, and its device.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad as pad_with
from torch.nn.utils.rnn import pad_sequence

from keyspan.mask.arguments import (
    Ints,
    as_tensor,
    by_sequence,
    device_of,
    integer,
    integers,
    one_id,
    running_totals_array,
)
from keyspan.mask.limits import MAX_LENGTH, check_shape


def ids_from_lengths(lengths: Ints, total: int | None = None) -> Tensor:
    """Return ids for the lengths of one sequence's documents, or for a list of such lists.

    Sequences are filled up to `total`, by default the longest, with the id -1.

    >>> ids_from_lengths([[2, 1, 2], [3]])
    tensor([[ 0,  0,  1,  2,  2],
            [ 0,  0,  0, -1, -1]])
    """
    sizes = _document_lengths(lengths)
    rows = by_sequence("lengths", sizes)
    totals = rows.sum(1)
    longest = int(totals.max()) if len(rows) else 0
    total = longest if total is None else integer("total", total, longest)
    check_shape((len(rows), 1, total, total))
    names = torch.arange(rows.shape[1] + 1, device="cpu")
    names[-1] = -1
    repeats = torch.cat([rows, total - totals[:, None]], 1).flatten()
    ids = names.repeat(len(rows)).repeat_interleave(repeats)
    return ids.view(*sizes.shape[:-1], total).to(device_of(lengths))


def _document_lengths(lengths: Ints) -> Tensor:
    if isinstance(lengths, list | tuple) and lengths and as_tensor("lengths", lengths[0]).ndim == 1:
        rows = [integers("lengths", row, 0, MAX_LENGTH) for row in lengths]
        if any(row.ndim != 1 for row in rows):
            raise ValueError("lengths mixes depths. Pass one list of numbers for each sequence.")
        return pad_sequence(rows, batch_first=True)
    return integers("lengths", lengths, 0, MAX_LENGTH)


def ids_from_cu_seqlens(cu_seqlens: Ints, total: int | None = None) -> Tensor:
    """Return ids for FlashAttention's running totals of the lengths, which start at 0.

    >>> ids_from_cu_seqlens([0, 2, 5])
    tensor([0, 0, 1, 1, 1])
    """
    bounds = as_tensor("cu_seqlens", cu_seqlens)
    by_sequence("cu_seqlens", bounds)  # refuses any other number of axes
    lengths = np.diff(running_totals_array("cu_seqlens", bounds))
    return ids_from_lengths(lengths, total).to(bounds.device)


def ids_from_positions(position_ids: Ints) -> Tensor:
    """Return ids for packed positions. A document starts wherever they do not rise by 1.

    >>> ids_from_positions([[0, 1, 2, 0, 1]])
    tensor([[0, 0, 0, 1, 1]])
    """
    positions = _tokens("position_ids", position_ids)
    return _count_ends(positions.roll(-1, -1) != positions + 1).to(device_of(position_ids))


def ids_from_eos(tokens: Ints, eos: Ints) -> Tensor:
    """Return ids for tokens. `eos`, one id or several, ends its document and belongs to it.

    >>> ids_from_eos([[7, 8, 2, 9, 2, 7]], eos=2)
    tensor([[0, 0, 0, 1, 1, 2]])
    """
    ends = torch.isin(_tokens("tokens", tokens), integers("eos", eos))
    return _count_ends(ends).to(device_of(tokens))


def to_cu_seqlens(ids: Ints, *, pad: int | None = None) -> Tensor:
    """Return FlashAttention's int32 `cu_seqlens` for the tokens `x[ids != pad]`, in that order.

    >>> to_cu_seqlens([[1, 1, 2], [1, 1, 0]], pad=0)
    tensor([0, 2, 3, 5], dtype=torch.int32)
    """
    rows = by_sequence("ids", _tokens("ids", ids))
    real = torch.ones_like(rows, dtype=torch.bool)
    if pad is not None:
        real = rows != one_id("pad", pad)
    sequences, names = real.nonzero()[:, 0], rows[real]
    opens = torch.ones_like(names, dtype=torch.bool)
    opens[1:] = (names.diff() != 0) | (sequences.diff() != 0)
    documents, counts = torch.stack([sequences, names], 1)[opens].unique(dim=0, return_counts=True)
    if (counts > 1).any():
        sequence, name = documents[counts > 1][0].tolist()
        raise ValueError(
            f"ids holds {name} in separate places of sequence {sequence}, which cu_seqlens cannot "
            "say. Keep each document together, or name the padding with pad=."
        )
    bounds = pad_with(opens.nonzero()[:, 0], (0, 1), value=len(names))
    return bounds.to(device_of(ids), torch.int32)


def _tokens(name: str, values: Ints) -> Tensor:
    tokens = as_tensor(name, values)
    batch, length = by_sequence(name, tokens).shape
    check_shape((batch, 1, length, length))
    return integers(name, tokens)


def _count_ends(ends: Tensor) -> Tensor:
    """Return how many documents end before each token."""
    return ends.cumsum(-1) - ends.long()

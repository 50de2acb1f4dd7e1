"""Other libraries' descriptions of packed documents, to and from the ids of `ks.documents`."""

from keyspan.mask.convert import (
    ids_from_cu_seqlens,
    ids_from_eos,
    ids_from_lengths,
    ids_from_positions,
    to_cu_seqlens,
)

__all__ = [
    "ids_from_cu_seqlens",
    "ids_from_eos",
    "ids_from_lengths",
    "ids_from_positions",
    "to_cu_seqlens",
]

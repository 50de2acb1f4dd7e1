"""Spans, the half-open intervals of keys that each row sees: in NumPy, with no loop over rows."""

from keyspan.mask.spans.algebra import complement, intersection, join, take, take_keys, union
from keyspan.mask.spans.results import (
    equal,
    key_counts,
    keys_before,
    row_counts,
    to_dense,
    to_padded,
)
from keyspan.mask.spans.sources import (
    ancestors,
    between,
    from_dense,
    matching,
    own_documents,
    row_chunks,
)
from keyspan.mask.spans.store import (
    Array,
    Clipped,
    Shape,
    Shared,
    Spans,
    clamp_keys,
    concatenate,
    expand,
    fits,
    listed,
    one_a_row,
)
from keyspan.mask.spans.validation import parse

__all__ = [
    "Array",
    "Clipped",
    "Shape",
    "Shared",
    "Spans",
    "ancestors",
    "between",
    "clamp_keys",
    "complement",
    "concatenate",
    "equal",
    "expand",
    "fits",
    "from_dense",
    "intersection",
    "join",
    "key_counts",
    "keys_before",
    "listed",
    "matching",
    "one_a_row",
    "own_documents",
    "parse",
    "row_chunks",
    "row_counts",
    "take",
    "take_keys",
    "to_dense",
    "to_padded",
    "union",
]

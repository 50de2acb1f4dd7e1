"""Reading the labels of a plot's keys and queries."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from keyspan.mask.pictures.grid import printable

_MAX_CHARACTERS = 40  # in a label

Names = Sequence[Any] | None


class Labels(NamedTuple):
    """The names of one sequence's keys and queries."""

    keys: Names = None
    queries: Names = None


def read_labels(labels: Any, query_labels: Any, shape: Sequence[int]) -> list[Labels]:
    """Return the labels of each sequence. The queries are the last keys, unless they have names."""
    batch, _, q_len, kv_len = shape
    keys = _names_by_sequence("labels", labels, batch, kv_len)
    queries = _names_by_sequence("query_labels", query_labels, batch, q_len)
    if labels is not None and query_labels is None and q_len <= kv_len:
        queries = [names and names[kv_len - q_len :] for names in keys]
    return [Labels(*pair) for pair in zip(keys, queries, strict=True)]


def tick_text(label: object) -> str:
    text = printable(label)
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 1] + "…"


def _as_list(name: str, value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} is {value!r}. Pass a list with one label for each token.")
    return list(value)


def _names_by_sequence(name: str, value: Any, batch: int, length: int) -> list[Names]:
    if value is None:
        return [None] * batch
    items = _as_list(name, value)
    first = items[0] if items else None
    nested = isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0
    rows = [_as_list(name, item) for item in items] if nested else [items]
    if len(rows) not in (1, batch) or any(len(row) != length for row in rows):
        raise ValueError(
            f"{name} has {len(rows)} list(s) of {sorted({len(row) for row in rows})} labels. "
            f"Pass {length} labels, or {batch} list(s) of {length}, one for each sequence."
        )
    return list(rows * (batch // len(rows)))

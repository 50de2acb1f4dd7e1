"""What a cache must remember of its tokens, for their documents to carry on."""

from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache

Array = NDArray[Any]

_ATTRIBUTE = "_keyspan_record"


class Record(NamedTuple):
    ids: Array
    positions: Array
    keys: Tensor | None  # with packed rows: the cache's own, to find each row after it has moved


def write_record(cache: Cache, ids: Array, positions: Array) -> None:
    keys = _last_keys(cache) if ids.size and ids.max() > 1 else None
    setattr(cache, _ATTRIBUTE, Record(ids, positions, keys))


def is_plain(cache: Cache | None) -> bool:
    """Whether its record is empty: each row is one document, whose positions count its tokens."""
    record = getattr(cache, _ATTRIBUTE, None)
    return record is not None and not record.ids.size


def read_record(cache: Cache | None, batch: int, past: int) -> Record | None:
    """The record of a cache's `past` tokens, which may have been cropped or reordered since."""
    record: Record | None = getattr(cache, _ATTRIBUTE, None)
    if cache is None or record is None or not past:
        return None
    rows: slice | list[int] = slice(None)
    if record.keys is not None:
        if past > record.ids.shape[1]:
            raise _lost()
        if (keys := _last_keys(cache)) is not record.keys:
            rows = [0] * batch if len(record.ids) == 1 else _origins(keys, record.keys)
    elif len(record.ids) != batch or past > record.ids.shape[1]:
        return None
    return Record(record.ids[rows, :past], record.positions[rows, :past], None)


def _last_keys(cache: Cache) -> Tensor | None:
    layers = getattr(cache, "self_attention_cache", cache).layers
    found = (getattr(layer, "keys", None) for layer in reversed(layers))
    return next((keys for keys in found if keys is not None), None)


def _origins(keys: Tensor | None, recorded: Tensor) -> list[int]:
    """For each row of `keys`, the row of `recorded` that it came from."""
    if keys is None or keys.ndim != 4:
        raise _lost()
    now, before = (
        [row.tobytes() for row in x[:, 0, : keys.shape[2]].float().numpy(force=True)]
        for x in (keys, recorded)
    )
    if not set(now) <= set(before):
        raise _lost()
    return [before.index(row) for row in now]


def _lost() -> ValueError:
    return ValueError(
        "cache holds packed documents, but its keys have changed outside the model, so keyspan "
        "cannot tell whose they are. Fill it again, or pass one document a row."
    )

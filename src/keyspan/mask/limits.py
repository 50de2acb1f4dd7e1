"""The sizes past which a call is refused before it allocates."""

from collections.abc import Sequence

MAX_LENGTH = 2**31 - 1
MAX_ROWS = MAX_SPANS = 2**28
MAX_CELLS = 2**33


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a `(batch, heads, q_len, kv_len)` that no mask may have."""
    batch, heads, q_len, kv_len = shape
    if q_len > MAX_LENGTH or kv_len > MAX_LENGTH:
        raise ValueError(
            f"q_len is {q_len} and kv_len is {kv_len}: the limit is 2**31 - 1. Split the sequence."
        )
    if batch * heads * q_len > MAX_ROWS:
        raise ValueError(
            f"A mask of shape {tuple(shape)} has {batch * heads * q_len} rows: the limit is 2**28. "
            "Split the batch, or share one mask among the heads."
        )


def check_spans(count: int) -> None:
    if count > MAX_SPANS:
        raise ValueError(
            f"This mask needs {count} spans: the limit is 2**28. "
            "Split the batch, or use a pattern with fewer gaps in each row."
        )


def check_cells(what: str, shape: Sequence[int]) -> None:
    batch, heads, q_len, kv_len = shape
    if batch * heads * q_len * kv_len > MAX_CELLS:
        raise ValueError(
            f"{what} would have shape {tuple(shape)}: the limit is 2**33 cells. "
            "Ask for a slice of the rows."
        )

"""Bringing a mask to a device: its spans are copied once, and its cells are computed there."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from keyspan.backends import devices
from keyspan.mask import spans
from keyspan.mask.spans import Array, Spans
from keyspan.mask.spans.store import to_line


def upload(array: Array, device: torch.device) -> Tensor:
    """Copy `array` to `device`. From pinned memory, the copy does not wait for a GPU's queue."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def upload_once(
    mask: Spans, name: Hashable, device: torch.device, build: Callable[[], Array]
) -> Tensor:
    """Upload `build()`, and keep it with `mask` under `name` for later calls."""

    def copy() -> Tensor:
        with torch.inference_mode(False):  # autograd could not save an inference tensor later
            return upload(build(), device)

    # Only the stream that made the copy is sure to run after it.
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return mask.cached((name, device, stream), copy)


def dense(mask: Spans | Tensor, device: torch.device) -> Tensor:
    """Return a mask as a bool tensor on `device`."""
    if isinstance(mask, Tensor):
        return mask.to(device)
    if devices.platform(device) == "cpu":
        return torch.from_numpy(spans.to_dense(mask))
    return dense_on_device(mask, device)


def dense_on_device(mask: Spans, device: torch.device) -> Tensor:
    """Compute the cells of `mask` on `device`, from a copy of its spans that is kept there."""
    kv_len = mask.shape[3]
    if isinstance(mask, spans.Clipped):
        return dense_on_device(mask.unclipped, device) & dense_on_device(mask.bounds, device)
    if isinstance(mask, spans.Shared) and mask.pool.rows <= mask.rows:
        index = upload_once(mask, "index", device, lambda: mask.index)
        return dense_on_device(mask.pool, device).flatten(0, 2)[index].view(mask.shape)
    if mask.single:
        starts = upload_once(mask, "starts", device, lambda: mask.starts[:, None])
        ends = upload_once(mask, "ends", device, lambda: mask.ends[:, None])
        keys = torch.arange(kv_len, dtype=torch.int32, device=device)
        return ((starts <= keys) & (keys < ends)).view(mask.shape)
    # Mark where each span starts and ends. A running sum along the row is then 1 inside a span.
    starts = upload_once(mask, "line starts", device, lambda: _on_line(mask)[0])
    ends = upload_once(mask, "line ends", device, lambda: _on_line(mask)[1])
    marks = torch.zeros(mask.rows * (kv_len + 1), dtype=torch.int8, device=device)
    marks.index_fill_(0, starts, 1)
    marks.index_fill_(0, ends, -1)
    inside = marks.view(mask.rows, kv_len + 1).cumsum(1, dtype=torch.int8)
    return (inside[:, :kv_len] > 0).view(mask.shape)


def _on_line(mask: Spans) -> tuple[Array, Array]:
    """The bounds of the spans that are not empty, with rows of `kv_len + 1` laid end to end."""
    starts, ends = to_line(mask)
    return starts[starts < ends], ends[starts < ends]

"""Sending what the host has planned to a device."""

import torch
from torch import Tensor

from keyspan.mask.spans import Array


def upload(array: Array, device: torch.device) -> Tensor:
    """`array` on `device`. From pinned memory, the copy does not wait for a GPU's queue."""
    host = torch.from_numpy(array)
    return (
        host.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else host.to(device)
    )

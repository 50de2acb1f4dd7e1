"""Dropout that draws its random numbers cheaply on the CPU."""

import torch
from torch import Tensor, nn

from keyspan.torch_internals import is_compiling


class Dropout(nn.Dropout):
    """`torch.nn.Dropout`, from the same generator.

    PyTorch's CPU kernel spends 64 random bits and a float conversion on each element, on one
    thread. This compares 32 bits with a threshold.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if not x.is_cpu or self.p == 1 or is_compiling():
            return nn.functional.dropout(x, self.p)
        pairs = x.new_empty((x.numel() + 1) // 2, dtype=torch.int64)
        pairs.random_(torch.iinfo(torch.int64).min, None)  # all 64 bits, for two elements each
        draws = pairs.view(torch.int32)[: x.numel()].view(x.shape)
        threshold = torch.iinfo(torch.int32).min + int(self.p * 2**32)
        kept = draws >= threshold
        return (x * kept).mul_(1 / (1 - self.p))

"""Linear layers for the few tokens of a decoding step.

Such a product does little but read the weights, and PyTorch's CPU kernel may do that on one thread.
As a batch of products, one for each block of the weight's rows, it runs on all of them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from keyspan import torch_internals

BLOCK_ROWS = 64
MAX_TOKENS = 64
MIN_WEIGHTS = 2**17  # a smaller product is done before other threads have started


def step_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `torch.nn.functional.linear` for `(batch, length, features)` tokens."""
    rows, features = weight.shape
    tokens = x.numel() // features
    splits = (
        rows * features >= MIN_WEIGHTS
        and rows % BLOCK_ROWS == 0
        and 0 < tokens <= MAX_TOKENS
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.layout == torch.strided
        and not torch.overrides.has_torch_function((x, weight))  # such as quantised weights
        and not torch_internals.is_any_autocast_enabled()
    )
    if not splits:
        return nn.functional.linear(x, weight, bias)
    blocks = rows // BLOCK_ROWS
    inputs = x.reshape(tokens, features).expand(blocks, tokens, features)
    weights = weight.view(blocks, BLOCK_ROWS, features).mT
    if bias is None:
        out = torch.bmm(inputs, weights)
    else:
        out = torch.baddbmm(bias.view(blocks, 1, BLOCK_ROWS), inputs, weights)
    return out.transpose(0, 1).reshape(*x.shape[:-1], rows)


def call_linear(module: Any, x: Tensor, cached: bool) -> Tensor:
    """Return `module(x)`. In a cached call, a plain `nn.Linear` runs as `step_linear`."""
    plain = (
        cached
        and type(module) is nn.Linear
        and "forward" not in vars(module)
        and not (torch_internals.has_hooks(module) or torch_internals.has_global_hooks())
    )
    return step_linear(x, module.weight, module.bias) if plain else module(x)

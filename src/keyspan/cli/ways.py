"""The demo's ways to attend within paragraphs that lie end to end."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from keyspan.functional.attention import attention
from keyspan.mask.builders import causal, documents
from keyspan.mask.convert import ids_from_lengths

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # all are (1, heads, tokens, dim)
Way = Callable[[list[int]], Attend]  # from the lengths of a batch's paragraphs


def keyspan(lengths: list[int]) -> Attend:
    mask = documents(ids_from_lengths(lengths)) & causal(sum(lengths))
    return lambda q, k, v: attention(q, k, v, mask)


def _causal_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, is_causal=True)


def sdpa_alone(lengths: list[int]) -> Attend:
    def attend(*qkv: Tensor) -> Tensor:
        parts = zip(*(x.split(lengths, 2) for x in qkv), strict=True)
        return torch.cat([_causal_sdpa(*part) for part in parts], 2)

    return attend


def sdpa_padded(lengths: list[int]) -> Attend:
    """Padding on the right lies in every real token's future, so it needs no mask."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]

    def padded(x: Tensor) -> Tensor:
        return pad_sequence(list(x[0].transpose(0, 1).split(lengths)), True).transpose(1, 2)

    def attend(*qkv: Tensor) -> Tensor:
        out = _causal_sdpa(*map(padded, qkv))
        return out.transpose(1, 2)[real].transpose(0, 1)[None]

    return attend


# The first does the least work, and the second keeps many threads busy. A mask is far slower.
SDPA = {"on each paragraph alone": sdpa_alone, "on a padded batch": sdpa_padded}

"""Named masks."""

from keyspan.mask.builders.basic import (
    causal,
    documents,
    full,
    padding,
    prefix_lm,
    valid_lengths,
    window,
)
from keyspan.mask.builders.catalogue import (
    block_diffusion,
    chunked,
    dilated,
    global_tokens,
    neighborhood,
    shared_prefix,
    tree,
)
from keyspan.mask.builders.indices import paged, selected, varlen

__all__ = [
    "block_diffusion",
    "causal",
    "chunked",
    "dilated",
    "documents",
    "full",
    "global_tokens",
    "neighborhood",
    "padding",
    "paged",
    "prefix_lm",
    "selected",
    "shared_prefix",
    "tree",
    "valid_lengths",
    "varlen",
    "window",
]

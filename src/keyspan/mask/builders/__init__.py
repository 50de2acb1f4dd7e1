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
    "prefix_lm",
    "shared_prefix",
    "tree",
    "valid_lengths",
    "window",
]

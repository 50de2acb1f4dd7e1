"""Named masks."""

from keyspan.builders.basic import (
    causal,
    documents,
    full,
    padding,
    prefix_lm,
    valid_lengths,
    window,
)

__all__ = ["causal", "documents", "full", "padding", "prefix_lm", "valid_lengths", "window"]

"""Exact, leak-proof masked attention for PyTorch that never computes what is hidden."""

from keyspan import process as process
from keyspan.builders import causal, documents, full, padding, prefix_lm, valid_lengths, window
from keyspan.functional.attention import attention, attention_weights, merge_attention
from keyspan.functional.sdpa import scaled_dot_product_attention
from keyspan.functional.softmax import masked_fill, masked_softmax
from keyspan.mask import Mask

__all__ = [
    "Mask",
    "attention",
    "attention_weights",
    "causal",
    "documents",
    "full",
    "masked_fill",
    "masked_softmax",
    "merge_attention",
    "padding",
    "prefix_lm",
    "scaled_dot_product_attention",
    "valid_lengths",
    "window",
]

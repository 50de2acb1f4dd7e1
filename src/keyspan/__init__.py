"""Exact, leak-proof masked attention for PyTorch that never computes what is hidden."""

import importlib
from types import ModuleType

from keyspan import convert, nn
from keyspan.functional.attention import attention, attention_weights, merge_attention
from keyspan.functional.choice import backend
from keyspan.functional.drop_in import scaled_dot_product_attention
from keyspan.functional.replace import replace_sdpa
from keyspan.functional.softmax import masked_fill, masked_softmax
from keyspan.leaks import assert_no_leaks, check_leaks
from keyspan.mask.builders import (
    block_diffusion,
    causal,
    chunked,
    dilated,
    documents,
    full,
    global_tokens,
    neighborhood,
    padding,
    paged,
    prefix_lm,
    selected,
    shared_prefix,
    tree,
    valid_lengths,
    varlen,
    window,
)
from keyspan.mask.core import Mask
from keyspan.mask.packing import pack
from keyspan.score.biases import alibi, relative_bias

__version__ = "0.2.0"

__all__ = [
    "Mask",
    "alibi",
    "assert_no_leaks",
    "attention",
    "attention_weights",
    "backend",
    "block_diffusion",
    "causal",
    "check_leaks",
    "chunked",
    "convert",
    "dilated",
    "documents",
    "full",
    "global_tokens",
    "masked_fill",
    "masked_softmax",
    "merge_attention",
    "neighborhood",
    "nn",
    "pack",
    "padding",
    "paged",
    "prefix_lm",
    "relative_bias",
    "replace_sdpa",
    "scaled_dot_product_attention",
    "selected",
    "shared_prefix",
    "tree",
    "valid_lengths",
    "varlen",
    "window",
]


def __getattr__(name: str) -> ModuleType:
    """These modules need more than PyTorch's core, so they load when they are first named."""
    if name in ("distributed", "hf", "plot"):
        return importlib.import_module(f"keyspan.{name}")
    raise AttributeError(f"module 'keyspan' has no attribute {name!r}")

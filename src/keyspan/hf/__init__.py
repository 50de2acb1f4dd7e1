"""keyspan in Hugging Face transformers: attention, documents that stay apart, and packed batches.

`switch` points a model at keyspan, once `probe` and `packing_probe` have tried it on a few tokens.
A call of the model then passes through these files, which share the records in `state`:

1. `calls` wraps `forward`, and reads its `arguments`.
2. `documents` keeps apart the documents that `markers` finds in a row. If there are none, and under
   `pack=True`, `packing` turns the batch into one row, with the help of `merging` and `heads`.
3. transformers asks `masks` for each kind of layer's mask, which `predicates` builds as spans.
4. Each layer calls `attention` with that mask.
"""

from keyspan.hf.switch import disable, enable, register

__all__ = ["disable", "enable", "register"]

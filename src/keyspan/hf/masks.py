"""The mask function that transformers calls, once for each kind of layer in a pass."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

import keyspan as ks
from keyspan import Mask
from keyspan.hf import calls
from keyspan.hf.arguments import Call
from keyspan.hf.carrier import LayerMask
from keyspan.hf.predicates import Cells, Predicate, to_mask, without_packing


@torch.compiler.disable
def mask_function(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Predicate = causal_mask_function,
    attention_mask: Tensor | Mask | LayerMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> LayerMask:
    call = calls.current()
    if isinstance(attention_mask, LayerMask):  # `generate` made it, for a static cache
        mask = attention_mask.mask
    elif isinstance(attention_mask, Mask):
        mask = attention_mask
    else:
        cells = Cells(batch_size, q_length, kv_length, int(q_offset), int(kv_offset), device)
        mask = _build(mask_function, cells, call, attention_mask)
    return LayerMask(mask.to(device), batch_size, dtype, call.weights)


def _build(predicate: Predicate, cells: Cells, call: Call, keep: Tensor | None) -> Mask:
    if call.positioned:
        predicate = without_packing(predicate)
    mask = _packed(predicate, cells, call, keep) if call.packed else to_mask(predicate, cells)
    return mask if keep is None else mask & ks.padding(cells.keys(keep), cells.q_len)


def _packed(predicate: Predicate, cells: Cells, call: Call, keep: Tensor | None) -> Mask:
    documents = call.documents
    assert documents is not None
    if call.memory is not None and keep is call.memory.keep:
        asking = torch.from_numpy(documents.numbers)[:, -cells.q_len :]
        return to_mask(predicate, cells) & ks.documents(call.memory.numbers, query_ids=asking)
    if documents.ids.shape != (cells.batch, cells.q_offset + cells.q_len):
        raise ValueError(
            f"The input holds packed documents as {documents.ids.shape}, but the model attends "
            f"over {(cells.batch, cells.q_offset + cells.q_len)} tokens. Pass one document a row."
        )
    ranks, ids = torch.from_numpy(documents.ranks()), torch.from_numpy(documents.ids)
    return to_mask(predicate, cells._replace(ranks=ranks)) & cells.same(ids)

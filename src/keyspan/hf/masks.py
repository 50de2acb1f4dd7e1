"""The mask function that transformers calls, once for each kind of layer in a pass."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

import keyspan as ks
from keyspan import Mask
from keyspan.hf import calls
from keyspan.hf.arguments import Call
from keyspan.hf.carrier import LayerMask
from keyspan.hf.limits import check_empty_rows
from keyspan.hf.predicates import Cells, Predicate, is_open_step, to_mask, without_packing
from keyspan.hf.state import outside_graph
from keyspan.mask.encoding import is_traced


@outside_graph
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
    call, shape = calls.current(), (batch_size, 1, q_length, kv_length)
    if isinstance(attention_mask, LayerMask):  # `generate` made it, for a static cache
        return LayerMask(attention_mask.mask, attention_mask.shape, dtype, device, call.weights)
    if isinstance(attention_mask, Mask):
        shape = (batch_size, *attention_mask.shape[1:])
        return LayerMask(attention_mask, shape, dtype, device, call.weights)
    cells = Cells(batch_size, q_length, kv_length, int(q_offset), int(kv_offset), device)
    mask = _build(mask_function, cells, call, attention_mask)
    check_empty_rows(mask, call.findings)
    return LayerMask(mask, shape, dtype, device, call.weights)


def _build(predicate: Predicate, cells: Cells, call: Call, keep: Tensor | None) -> Mask | None:
    if call.positioned:
        predicate = without_packing(predicate)
    mask = None
    if call.packed:
        mask = _packed(predicate, cells, call, keep)
    elif not is_open_step(predicate, cells):
        mask = to_mask(predicate, cells)
    if keep is None or (keys := cells.keys(keep).bool()).all():
        return mask
    if mask is None and not is_traced():  # a stand-in must not outlive its trace
        return _step_padding(keys.numpy(force=True).tobytes(), len(keys))
    real = ks.padding(keys, cells.q_len)
    return real if mask is None else mask & real


@functools.lru_cache(maxsize=1)  # cross-attention asks for the same at each step, and its plan
def _step_padding(keep: bytes, batch: int) -> Mask:
    return ks.padding(np.frombuffer(keep, bool).reshape(batch, -1), 1)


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

"""The mask function that transformers calls, once for each kind of layer in a pass."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

import keyspan as ks
from keyspan import Mask
from keyspan.hf import calls
from keyspan.hf.arguments import Call
from keyspan.hf.predicates import Cells, Predicate, to_mask, without_packing


class NotATensorError(ValueError, AttributeError):
    """A model used its mask as a tensor. As an `AttributeError`, it lets `hasattr` work."""


class LayerMask:
    """What travels from the mask function to the attention function.

    All that a layer needs of the call is bound here, so a checkpointed layer finds it again. It is
    no tensor on purpose: a model that computes with its mask fails instead of going wrong.
    """

    ndim = 4

    def __init__(self, mask: Mask, weights: bool) -> None:
        self.mask, self.weights, self.shape = mask, weights, mask.shape

    def to(self, *_: Any, **__: Any) -> "LayerMask":
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotATensorError(
            "This model computes with its attention mask, which keyspan keeps as spans. "
            'Use attn_implementation="sdpa" or "eager" for it.'
        )

    __getattr__ = __getitem__ = __invert__ = _refuse
    __add__ = __radd__ = __rsub__ = __mul__ = __rmul__ = __and__ = __rand__ = _refuse
    __lt__ = __gt__ = __le__ = __ge__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


@torch.compiler.disable
def mask_function(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Predicate = causal_mask_function,
    attention_mask: Tensor | Mask | LayerMask | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> LayerMask:
    if isinstance(attention_mask, LayerMask):
        return attention_mask
    call = calls.current()
    if isinstance(attention_mask, Mask):
        return LayerMask(attention_mask, call.weights)
    cells = Cells(batch_size, q_length, kv_length, int(q_offset), int(kv_offset), device)
    predicate = without_packing(mask_function) if call.positioned else mask_function
    if call.documents is not None and call.documents.packed:
        mask = _packed(predicate, cells, call, attention_mask)
    else:
        mask = to_mask(predicate, cells)
    if attention_mask is not None:
        mask &= ks.padding(cells.keys(attention_mask), q_length)
    return LayerMask(mask, call.weights)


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

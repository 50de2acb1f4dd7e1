"""The mask function that transformers calls, and the mask that it hands to each layer."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.masking_utils import causal_mask_function

import keyspan as ks
from keyspan import Mask
from keyspan.hf.predicates import Cells, Predicate, hides_nothing, to_mask
from keyspan.hf.state import (
    ENABLED_NAME,
    Call,
    CannotMergeError,
    findings_of,
    outside_graph,
    running,
)
from keyspan.mask.arguments import raise_if
from keyspan.mask.core import operand_of
from keyspan.mask.packing import Packing
from keyspan.torch_internals import is_recorded, is_traced, tree_map_only


class LayerMask:
    """A `Mask`, with all else that a layer needs of the call: a checkpointed one finds it here.

    To a model that computes with its mask, it is the additive tensor that eager attention gets.
    That tensor is made only then.
    """

    ndim = 4

    def __init__(
        self, mask: Mask | None, shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> None:
        self.mask = mask  # None where nothing is hidden
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, torch.device(device)
        self.wants_weights = False
        self.rule: tuple[Predicate, Tensor | None] | None = None  # its predicate and padding
        self.in_batch: tuple[Packing, Mask] | None = None  # for the weights of a packed row
        self._additive: Tensor | None = None

    def _changed(self, **attributes: Any) -> "LayerMask":
        changed = copy.copy(self)
        vars(changed).update(attributes, _additive=None)
        return changed

    def _spans(self) -> Mask:
        return ks.full(*self.shape[2:]) if self.mask is None else self.mask

    def additive(self) -> Tensor:
        if self._additive is None:
            cells = self._spans().to(self.device).to_additive(self.dtype)
            self._additive = cells.clamp_(min=torch.finfo(self.dtype).min).expand(self.shape)
        return self._additive

    def to(self, *args: Any, **kwargs: Any) -> "LayerMask | Tensor":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            return self.additive().to(*args, **kwargs)
        return self._changed(dtype=like.dtype, device=like.device)

    def __getitem__(self, key: Any) -> "LayerMask | Tensor":
        items = key if isinstance(key, tuple) else (key,)
        only_slices = all(isinstance(item, slice) or item is ... for item in items)
        if only_slices and items[0] in (..., slice(None)):
            part = self._spans()[key]
            return self._changed(mask=part, shape=torch.Size((self.shape[0], *part.shape[1:])))
        return self.additive()[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"keyspan's attention mask is read-only, and has no {name}.")
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_additive(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.additive(), name)(*others)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg", *_COMPARISONS):
    setattr(LayerMask, f"__{_name}__", _on_additive(f"__{_name}__"))


@outside_graph
def mask_function(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: Any = 0,
    mask_function: Predicate = causal_mask_function,
    attention_mask: Tensor | Mask | LayerMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: PreTrainedConfig | None = None,
    **_: Any,
) -> LayerMask:
    """Build the mask for one kind of layer, once in each pass."""
    call = running.call
    is_unseen_text = call is None and hasattr(config, "vocab_size")
    if is_unseen_text and getattr(config, "_attn_implementation", None) is not ENABLED_NAME:
        # Its user expects documents to be kept apart, but `attention_mask` has lost their numbers.
        raise ValueError(
            f'A model with a {type(config).__name__} has attn_implementation="keyspan", but '
            "keyspan did not see its call. Call keyspan.hf.enable(model) on it, or "
            "keyspan.hf.register() before it is built."
        )
    if isinstance(attention_mask, Mask):
        shape = (batch_size, *attention_mask.shape[1:])
        attention_mask = LayerMask(attention_mask, shape, dtype, device)
    if isinstance(attention_mask, LayerMask):  # or `generate` made it, for a static cache
        wants_weights = call is not None and call.wants_weights
        like = {"dtype": dtype, "device": torch.device(device)}
        return attention_mask._changed(wants_weights=wants_weights, **like)
    if not is_recorded():
        q_offset, kv_offset = int(q_offset), int(kv_offset)
    cells = Cells(batch_size, q_length, kv_length, q_offset, kv_offset, device)
    return layer_mask(call, mask_function, cells, attention_mask, dtype)


def layer_mask(
    call: Call | None, predicate: Predicate, cells: Cells, keep: Tensor | None, dtype: torch.dtype
) -> LayerMask:
    """Build the mask in which `predicate` holds, without the keys that `keep` marks as padding."""
    if call is not None and call.build_mask is not None:
        mask = call.build_mask(predicate, cells, keep)
    elif not is_traced() and hides_nothing(predicate, cells):
        mask = _padding_only(cells, keep)
    else:
        mask = to_mask(predicate, cells, keep)
    result = LayerMask(mask, (cells.batch, 1, cells.q_len, cells.kv_len), dtype, cells.device)
    if call is None:
        return result
    result.wants_weights = call.wants_weights
    if call.is_generate:
        result.rule = predicate, keep
    if mask is not None:
        mask = result.mask = _check_empty_rows(mask, findings_of(call.model).reads_padding)
    if call.packing is not None:
        try:
            result.mask = call.packing.pack_mask(mask)
        except ValueError as error:  # slots that share a token differ under this mask
            raise CannotMergeError from error
        if call.wants_weights:
            result.in_batch = call.packing, mask
    return result


def _padding_only(cells: Cells, keep: Tensor | None) -> Mask | None:
    """Return the mask that hides padding and nothing else, or `None` if there is no padding."""
    if keep is None:
        return None
    keys = cells.keys(keep).bool().numpy(force=True)
    return None if keys.all() else _padding_mask(keys.tobytes(), len(keys), cells.q_len)


@functools.lru_cache(maxsize=1)  # cross-attention asks for the same at each step, and its plan
def _padding_mask(keep: bytes, batch: int, q_len: int) -> Mask:
    return ks.padding(np.frombuffer(keep, bool).reshape(batch, -1), q_len)


def _check_empty_rows(mask: Mask, padding_read: tuple[str, ...]) -> Mask:
    """Refuse rows that see nothing, on a side where the model's real tokens read their padding.

    Such a row gives zeros here, and an average in eager attention. A traced graph makes the check
    when it computes the mask that this returns.
    """
    for side in padding_read:
        sees = mask.row_counts() > 0
        rows = sees if side == "right" else sees.flip(-1)
        fault = (rows.long().cumsum(-1).gt(0) & ~rows).any()  # an empty row after one that sees
        message = (
            f"attention_mask pads on the {side}, but this model's real tokens read that "
            "padding outside its attention mask, so keyspan would differ from eager attention. "
            "Pad on the other side, or batch sequences of one length."
        )
        if is_recorded():
            mask = Mask(raise_if(operand_of(mask), fault, message), mask.shape, mask.device)
        elif fault:
            raise ValueError(message)
    return mask

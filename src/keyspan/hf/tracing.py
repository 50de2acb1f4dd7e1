"""Calls whose tensors keyspan cannot read: under `torch.export`, ONNX export and `torch.vmap`.

Such a call runs each row as one document, and is not packed. The search for documents becomes a
check inside the graph, which raises when a later input marks any.
"""

from typing import Any

import torch
from torch import Tensor

from keyspan.hf.arguments import cache_in, takes
from keyspan.hf.state import Call, findings_of
from keyspan.mask.arguments import raise_if

_MARKED = (
    "The input marks packed documents, which an exported model or vmap cannot keep apart. "
    "Pass one document a row: an attention_mask of 0 and 1, and position_ids that do not fall."
)


def refuse_documents(call: Call) -> None:
    """Make the call's tokens depend on a check that its arguments mark no documents."""
    arguments = call.arguments
    if any(arguments.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx")):
        raise ValueError(_MARKED)
    faults = []
    for side in ("", "encoder_", "decoder_"):
        mask = arguments.get(f"{side}attention_mask")
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            continue  # the caller's own mask has the last word
        if mask is not None and mask.dtype != torch.bool:
            faults.append((mask > 1).any())
        positions = arguments.get(f"{side}position_ids")
        if positions is not None and takes(call.model, f"{side}input_ids"):
            faults.append(_restarts(call, positions, mask))
    if faults:
        fault = torch.stack([x.cpu() for x in faults]).any()
        name = next(name for name, x in arguments.items() if isinstance(x, Tensor))
        call.arguments = arguments | {name: raise_if(arguments[name], fault, _MARKED)}


def _restarts(call: Call, positions: Tensor, mask: Tensor | None) -> Tensor:
    """Return whether a real token's position falls, or stays at the first while others differ."""
    positions = positions[(None,) * (3 - positions.ndim)]
    axes, _, length = positions.shape
    first = findings_of(call.model).first_position
    real = torch.ones_like(positions[0], dtype=torch.bool)
    if mask is not None:
        real = mask[:, mask.shape[1] - length :] != 0
    ranks = real.long().cumsum(1)
    if axes == 3:  # an image's axes go back and forth, so only a return to the first counts
        return (real & (ranks > 1) & (positions == first).all(0)).any()
    # Move each row's real tokens together, from place 1 on. Place 0 takes the padding.
    values = positions[0].expand(real.shape)
    moved = values.new_zeros(real.shape[0], length + 1).scatter(1, ranks * real.long(), values)
    steps = values - moved.gather(1, (ranks - 1).clamp(min=0))
    follows = real & (ranks > 1)
    varies = (follows & (steps != 0)).any(1, keepdim=True)
    faults = follows & ((steps < 0) | ((steps == 0) & (values <= first) & varies))
    cache = cache_in(call.arguments)
    if cache is not None and mask is not None:
        cached = (mask[:, : mask.shape[1] - length] != 0).sum(1, keepdim=True)
        faults = faults | (real & ~follows & (values == first) & (cached > first))
    return faults.any()


def unwrap_integers(x: Any) -> Any:
    """Take integers, which have no derivative, out of the wrappers of `torch.func`."""
    is_integer = isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex())
    return torch.func.debug_unwrap(x) if is_integer else x

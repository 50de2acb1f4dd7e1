"""What packing does for the head, the part of a model that comes after its trunk.

The head gets hidden states in the batch's layout, so it needs no change to be right, as long as
the padded slots that it reads were computed. Hooks then spare its linear layers the other slots,
and the loss of a language model is taken from the logits before they are scattered.

transformers' own heads keep each slot in its place. A *custom* head, one with other people's code,
may not, so its linear layers are spared only where they get the hidden states themselves.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from keyspan.hf.arguments import tokens_in
from keyspan.hf.documents import NO_LABEL
from keyspan.hf.state import Call, Projection, findings_of, outside_graph, running, state_of
from keyspan.mask.packing import spread
from keyspan.torch_internals import is_traced, version_of

LOSS_ARGUMENTS = ("labels", "shift_labels", "num_items_in_batch")  # these reach the trunk unused

# The padded slots that a head may read beside those with a label, from the fewest to the most.
READS = ("none", "first", "last", "all")

_KNOWN_PACKAGES = ("torch", "transformers", "peft")  # whose heads and layers are not custom
_WIDE = 4096  # features from which a row is worth a copy of its own
_HOOKS = "_keyspan_hooks"  # under which a linear layer keeps the handles of its hooks


def slots_read(trunk_call: Call, real: Tensor) -> Tensor:
    """Return `(batch, length)` flags on the slots that a pooler, a head or a loss will read."""
    read = torch.zeros_like(real)
    read[:, 0] = getattr(trunk_call.model, "pooler", None) is not None
    for call in trunk_call.outer_calls():
        reads = state_of(call.model).head_reads
        if reads in ("all", None) or is_untried(call.model):
            return torch.ones_like(real)
        if reads == "first":
            read[:, 0] = True
        if reads == "last":
            read[torch.arange(len(read), device="cpu"), _last_token(trunk_call)] = True
        logits_to_keep = call.arguments.get("logits_to_keep")
        if call.generating or (isinstance(logits_to_keep, int) and logits_to_keep == 1):
            read[:, -1] = True
        if (labels := _labels(call)) is not None and labels.shape == real.shape:
            read |= labels != call.arguments.get("ignore_index", NO_LABEL)
        elif (given := call.arguments.get("labels")) is not None:
            is_per_slot = isinstance(given, Tensor) and given.shape[:2] == real.shape
            if is_per_slot or not findings_of(call.model).pools:
                return torch.ones_like(real)  # such labels do not say which slots they score
    return read


def _last_token(trunk_call: Call) -> Tensor | int:
    """Return the slot that a decoder's classifier reads: the last that does not hold the pad id."""
    ids = trunk_call.on_host.get("input_ids")
    pad = trunk_call.model.config.get_text_config().pad_token_id
    if ids is None or pad is None:
        return -1
    return (torch.arange(ids.shape[1], device="cpu") * (ids != pad)).argmax(1)


def _labels(call: Call) -> Tensor | None:
    """Return, on the host, the label that each slot's output is scored against."""
    is_shifted = call.arguments.get("shift_labels") is not None
    labels = call.on_host.get("shift_labels" if is_shifted else "labels")
    tokens = tokens_in(call.arguments)
    if labels is None or tokens is None or labels.shape != tokens.shape[:2]:
        return None
    if is_shifted or not call.model.can_generate():
        return labels
    ignored = call.arguments.get("ignore_index", NO_LABEL)
    return nn.functional.pad(labels[:, 1:], (0, 1), value=ignored)


def attach(model: PreTrainedModel) -> None:
    """Hook the head's linear layers that have no hooks yet, such as a resized vocabulary's."""
    for layer in linear_layers(model):
        if _HOOKS not in vars(layer):
            vars(layer)[_HOOKS] = (
                layer.register_forward_pre_hook(_gather_input),
                layer.register_forward_hook(_scatter_output, prepend=True),
            )
    loss = LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss)
    if model.can_generate() and loss is ForCausalLMLoss and "_loss_function" not in vars(model):
        model.loss_function = causal_lm_loss


def detach(model: PreTrainedModel) -> None:
    """Undo `attach`."""
    for layer in linear_layers(model):
        for hook in vars(layer).pop(_HOOKS, ()):
            hook.remove()
    if vars(model).get("_loss_function") is causal_lm_loss:
        del vars(model)["_loss_function"]


def _head_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield `module`, and the modules below it that belong to no model below it."""
    yield module
    if not isinstance(module, nn.Linear):
        for child in module.children():
            if not isinstance(child, PreTrainedModel):
                yield from _head_modules(child)


def linear_layers(model: PreTrainedModel) -> list[nn.Linear]:
    return [module for module in _head_modules(model) if isinstance(module, nn.Linear)]


def custom_classes(model: PreTrainedModel) -> frozenset[str]:
    """Return the names of the classes that make the model's head a custom one."""
    classes = {type(x) for x in _head_modules(model) if not isinstance(x, nn.Linear)}
    return frozenset(
        each.forward.__qualname__
        for each in classes
        if each.forward.__module__.partition(".")[0] not in _KNOWN_PACKAGES
    )


def is_untried(model: PreTrainedModel) -> bool:
    """Return whether custom code has joined the model's head since it was probed for packing."""
    state = state_of(model)
    return state.head_reads is not None and not custom_classes(model) <= state.tried_head


@outside_graph
def _gather_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Give a linear layer of the head only the slots that the trunk computed, as one row."""
    call = running.call
    if call is None or call.trunk_output is None or not args:
        return None
    call.projection = None
    packing, packed_hidden, hidden = call.trunk_output
    x, last_slots = args[0], call.arguments.get("logits_to_keep", 0)
    if not isinstance(last_slots, int) or last_slots == 1 or x.ndim != 3:
        return None
    slot_tokens = packing.slot_tokens[:, -last_slots:]
    if x.shape[:2] != slot_tokens.shape:
        return None
    is_hidden = x.data_ptr() == hidden[:, -last_slots:].data_ptr()
    if custom_classes(call.model):
        if not is_hidden:
            return None
        if not torch.equal(x, spread(packed_hidden.detach(), slot_tokens)):
            return None  # the head has changed them in place
    kept = slot_tokens >= 0
    slots = kept.flatten().nonzero().flatten()
    rows = torch.arange(len(slots), device="cpu")
    if is_hidden:  # so slots that share a token are still equal
        tokens, rows = slot_tokens[kept].unique(return_inverse=True)
        firsts = torch.empty_like(tokens)
        slots = firsts.scatter_reduce_(0, rows, slots, "amin", include_self=False)
    if len(slots) in (0, kept.numel()):
        return None
    call.projection = Projection(slot_tokens.masked_scatter(kept, rows))
    slots = slots.to(x.device, non_blocking=True)
    return (x[slots // x.shape[1], slots % x.shape[1]][None], *args[1:])


@outside_graph
def _scatter_output(layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    """Put the output of a layer that `_gather_input` served back into the batch's layout."""
    call = running.call
    if call is None or (projection := call.projection) is None:
        return None
    projection.packed = output
    is_wide = output.is_cpu and output.shape[-1] >= _WIDE and not is_traced()
    projection.scattered = (_SpreadWide.apply if is_wide else spread)(output, projection.slot_rows)
    projection.version = 0 if output.is_inference() else version_of(projection.scattered)
    return projection.scattered


class _SpreadWide(torch.autograd.Function):
    """`spread` for a vocabulary's logits on the CPU, which never writes to their padding.

    They can take gigabytes, whose page faults would cost a fifth of the packed pass. NumPy's zeros
    lie on huge pages, and cost nothing until they are touched.
    """

    @staticmethod
    def forward(ctx: Any, packed: Tensor, slot_rows: Tensor) -> Tensor:
        ctx.slot_rows, ctx.shape = slot_rows, packed.shape
        shape = (*slot_rows.shape, packed.shape[-1])
        zeros = torch.from_numpy(np.zeros(math.prod(shape) * packed.itemsize, np.uint8))
        scattered = packed.new_empty(0).set_(zeros.untyped_storage()).resize_(shape)
        rows = slot_rows.flatten()
        is_padding = rows < 0
        # A run is a stretch of padding, or of slots whose packed rows follow each other.
        shifts = torch.where(is_padding, len(rows), rows - torch.arange(len(rows), device="cpu"))
        run_lengths = shifts.unique_consecutive(return_counts=True)[1]
        first_rows = rows[run_lengths.cumsum(0) - run_lengths].tolist()
        runs = scattered.flatten(0, 1).split(run_lengths.tolist())
        for run, first in zip(runs, first_rows, strict=True):
            if first >= 0:
                run.copy_(packed[0, first : first + len(run)])
        return scattered

    @staticmethod
    def backward(ctx: Any, d_scattered: Tensor) -> tuple[Tensor, None]:
        _, rows, width = ctx.shape
        sum_dtype = torch.promote_types(d_scattered.dtype, torch.float32)
        sums = d_scattered.new_zeros(rows + 1, width, dtype=sum_dtype)  # row 0 takes the padding
        sums.index_add_(0, ctx.slot_rows.flatten() + 1, d_scattered.flatten(0, 1).to(sum_dtype))
        return sums[None, 1:].to(d_scattered.dtype), None


def causal_lm_loss(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
    """transformers' loss for a causal language model, over the packed logits if there are any."""
    if (packed := _packed_logits(logits, labels, options.get("shift_labels"))) is not None:
        logits, options["shift_labels"] = packed
    return ForCausalLMLoss(logits, labels, vocab_size, **options)


@outside_graph
def _packed_logits(
    logits: Tensor, labels: Tensor, shift_labels: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """Return logits and shifted labels that give the same loss, with no row for padding."""
    call = running.call
    if call is None or (projection := call.projection) is None or logits.is_inference():
        return None
    if logits is not projection.scattered or version_of(logits) != projection.version:
        return None  # the head has changed the logits since
    given = call.arguments
    if labels is not given.get("labels") or shift_labels is not given.get("shift_labels"):
        return None
    shifted, packed = _labels(call), projection.packed
    if shifted is None or packed is None or shifted.shape != projection.slot_rows.shape:
        return None
    ignored = given.get("ignore_index", NO_LABEL)
    rows, targets = projection.slot_rows[shifted != ignored], shifted[shifted != ignored]
    if len(rows.unique()) < len(rows):  # a shared token is scored once for each sequence
        return spread(packed, rows[None]), targets[None]
    return packed, shifted.new_full(packed.shape[:2], ignored).index_put_((0 * rows, rows), targets)

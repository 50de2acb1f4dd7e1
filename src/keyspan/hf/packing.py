"""Running a padded batch through a model as one row, for `enable(model, pack=True)`.

The *trunk* is the part of a model that turns tokens into hidden states. Its wrapper

1. packs the batch on the host, from its mask, its ids and the slots that the head reads;
2. calls the trunk on the packed row, with the positions that each token had in the batch;
3. builds each layer's mask for the batch, and carries it into the row;
4. scatters the outputs, and the keys and values for a cache, back into the batch's layout.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

import keyspan as ks
from keyspan import Mask
from keyspan.hf import heads, merging
from keyspan.hf.arguments import Arguments, cache_in, cache_keyword, takes, tokens_in
from keyspan.hf.masks import LayerMask, layer_mask
from keyspan.hf.predicates import Cells, Predicate, depends_on_slots_alone, to_mask
from keyspan.hf.state import (
    Call,
    CannotMergeError,
    CannotPackError,
    Trunk,
    TrunkOutput,
    findings_of,
    state_of,
)
from keyspan.mask.packing import Packing
from keyspan.torch_internals import forward_hooks, has_hooks, tree_leaves, tree_map_only

# Without padding, a batch is packed only if this share of its slots repeat a prefix. A start token
# that all rows share does not pay for the copies.
_WORTH_MERGING = 0.05
# PEFT's hooks hand these to its layers, for mixed and activated adapters: a value a sequence.
_PER_SEQUENCE_KEYWORDS = frozenset({"adapter_names", "alora_offsets"})


def default_positions(style: str, first: int, real: Tensor, ids: Tensor | None) -> Tensor:
    """Return the positions that a model gives itself: it counts its slots, its mask or its ids."""
    if style == "mask":  # OPT
        return real.cumsum(1) * real - 1
    if style == "ids" and ids is not None:  # RoBERTa, whose pad id is the position before the first
        counted = ids != first - 1
        return counted.cumsum(1) * counted + first - 1
    return torch.arange(real.shape[1], device=real.device)[None] + first


def pack_call(call: Call, may_merge: bool) -> "PackedCall | None":
    """Return the trunk's call on one row, or `None` if the call must run as it is."""
    trunk, tokens = state_of(call.model).trunk, tokens_in(call.arguments)
    if trunk is None or tokens is None or (real := _real_slots(call, tokens)) is None:
        return None
    has_padding = not real.all()
    may_merge = may_merge and len(real) > 1 and merging.rows_may_merge(call, trunk)
    if not (has_padding or may_merge) or not _can_pack(call, trunk, tokens):
        return None

    per_slot = {name: call.on_host[name] for name in _per_slot_names(call)}
    if "position_ids" not in per_slot:
        first = findings_of(call.model).first_position
        ids = per_slot.get("input_ids")
        per_slot["position_ids"] = default_positions(trunk.positions, first, real, ids)
    if takes(call.model, "token_type_ids") and _has_type_buffer(call.model):
        per_slot.setdefault("token_type_ids", torch.zeros_like(real, dtype=torch.int64))
    kept = real | heads.slots_read(call, real)
    if trunk.reads_last_position:
        kept.view(-1)[per_slot["position_ids"].expand_as(kept).argmax()] = True
    if not kept.any():  # a model cannot run on no tokens
        kept[0, 0] = True
    if kept.all() and not may_merge:
        return None

    mask = ks.padding(kept, rows=True)
    if trunk.is_causal:
        mask &= ks.causal(kept.shape[1])
    packing = ks.pack(mask, merging.slot_ids(per_slot, real) if may_merge else None)
    length = len(packing.token_slots)
    if kept.all() and length > (1 - _WORTH_MERGING) * kept.numel():
        return None
    # A hook may give equal ids other embeddings, and then they share nothing.
    is_hooked = trunk.takes_embeddings and has_hooks(call.model.get_input_embeddings())
    if (int(kept.sum()) if is_hooked else length) > trunk.longest_row:
        return None

    # The call is packed from here on. Sharded embeddings must run once on each rank.
    embeddings = None
    if is_hooked and (ids := call.arguments.get("input_ids")) is not None:
        embeddings = call.model.get_input_embeddings()(ids)  # in the layout that the hook expects
        if length < kept.sum():
            packing = ks.pack(mask, merging.slot_ids(per_slot, real, embeddings))
    return PackedCall(call, trunk, packing, mask, real, per_slot, embeddings)


def _has_type_buffer(model: nn.Module) -> bool:
    """Return whether the model cuts its default token types from a buffer, which a row outgrows."""
    return hasattr(getattr(model, "embeddings", None), "token_type_ids")


def _can_pack(call: Call, trunk: Trunk, tokens: Tensor) -> bool:
    """Return whether packing understands the call: its arguments, its cache and its hooks."""
    arguments = call.arguments
    if call.has_documents or call.build_mask is not None or not tokens.numel():
        return False
    if tokens.ndim != (3 if tokens.is_floating_point() else 2):
        return False
    if any(state_of(outer.model).trunk for outer in call.outer_calls()):
        return False  # the outermost trunk has decided
    if tokens.shape[1] > trunk.longest_row or _adapts_each_sequence(call):
        return False
    cache = cache_in(arguments)
    if cache is not None and (cache.get_seq_length() > 0 or not trunk.fills_cache):
        return False
    if _makes_cache(call, trunk) and not trunk.fills_cache:
        return False
    if arguments.get("input_ids") is not None and arguments.get("inputs_embeds") is not None:
        return False
    understood = {"attention_mask", "inputs_embeds", *heads.LOSS_ARGUMENTS, *_per_slot_names(call)}
    others = [value for name, value in arguments.items() if name not in understood]
    if any(isinstance(leaf, Tensor) for leaf in tree_leaves(others)):
        return False  # such as images, or an encoder's states
    # NEFTune's noise depends on the batch's shape, and this model embeds its own tokens.
    return trunk.takes_embeddings or not merging.is_noisy(call.model.get_input_embeddings())


def _adapts_each_sequence(call: Call) -> bool:
    """Return whether PEFT is telling its layers what to do by a sequence's place in the batch."""
    models = [each.model for each in (call, *call.outer_calls())]
    if not any("peft_config" in vars(model) for model in models):
        return False
    hooks = (hook for module in models[-1].modules() for hook in forward_hooks(module))
    return any(_PER_SEQUENCE_KEYWORDS.intersection(getattr(hook, "keywords", ())) for hook in hooks)


def _per_slot_names(call: Call) -> list[str]:
    """Return the names of the integer arguments with a value for each slot, such as token types."""
    tokens = tokens_in(call.arguments)
    assert tokens is not None
    batch, length = tokens.shape[:2]
    return [
        name
        for name, x in call.on_host.items()
        if x.shape in ((batch, length), (1, length))
        and not x.is_floating_point()
        and name not in ("attention_mask", *heads.LOSS_ARGUMENTS)
    ]


def _real_slots(call: Call, tokens: Tensor) -> Tensor | None:
    """Return `(batch, length)` flags on the host, or `None` if the caller made its own masks."""
    given = call.arguments.get("attention_mask")
    if given is None:
        return torch.ones(tokens.shape[:2], dtype=torch.bool, device="cpu")
    keep = call.on_host.get("attention_mask")
    made = tree_leaves(given)
    if made and all(isinstance(mask, LayerMask) and mask.rule for mask in made):
        _, keep = made[0].rule  # for a static cache, `generate` builds the masks before the call
        keep = torch.ones(tokens.shape[:2], device="cpu") if keep is None else keep.cpu()
    return keep != 0 if keep is not None and keep.shape == tokens.shape[:2] else None


def _makes_cache(call: Call, trunk: Trunk) -> bool:
    """Return whether the trunk would make a cache if it were given none."""
    model = call.model
    wanted = call.arguments.get("use_cache")
    if wanted is None:
        wanted = getattr(model.config.get_text_config(), "use_cache", False)
    if not wanted or not trunk.has_cache:
        return False
    is_training = model.training and torch.is_grad_enabled()
    return not (is_training and any(vars(x).get("gradient_checkpointing") for x in model.modules()))


def _batch_mask(
    packing: Packing,
    real: Tensor,
    known: dict[Predicate, Mask],
    predicate: Predicate,
    cells: Cells,
    keep: Tensor | None,
) -> Mask:
    """Return the mask that a layer would have had in the batch. `cells` are the row's."""
    tokens = len(packing.token_slots)
    if cells[:5] != (1, tokens, tokens, 0, 0) or not depends_on_slots_alone(predicate):
        raise CannotPackError
    if predicate in known:
        return known[predicate]
    batch, length = real.shape
    return to_mask(predicate, Cells(batch, length, length, 0, 0, ranks=merging.ranks(real)), real)


class PackedCall:
    """The trunk's call on the packed row, which is `row`, and the way back from its output."""

    def __init__(
        self,
        call: Call,
        trunk: Trunk,
        packing: Packing,
        mask: Mask,
        real: Tensor,
        per_slot: dict[str, Tensor],
        embeddings: Tensor | None,
    ) -> None:
        self._call, self._packing, self._real = call, packing, real
        kept_slots = int((packing.slot_tokens >= 0).sum())
        # Unless a head reads some padding, the mask that was packed is that of a plain layer.
        plain = causal_mask_function if trunk.is_causal else bidirectional_mask_function
        known: dict[Predicate, Mask] = {plain: mask} if kept_slots == real.sum() else {}
        # A bound method would make a cycle, and keep the logits until Python next collects garbage.
        build_mask = functools.partial(_batch_mask, packing, real, known)
        self.row = dataclasses.replace(call, build_mask=build_mask, packing=packing)

        tokens = tokens_in(call.arguments)
        assert tokens is not None
        self._device = tokens.device
        arguments = dict(call.arguments)
        for name, x in per_slot.items():
            dtype = x.dtype if arguments.get(name) is None else arguments[name].dtype
            arguments[name] = packing.gather(x).to(self._device, dtype, non_blocking=True)
        embeddings = arguments.get("inputs_embeds") if embeddings is None else embeddings
        if embeddings is not None:
            arguments |= {"input_ids": None, "inputs_embeds": packing.gather(embeddings)}

        # The layers put the row's keys and values into a cache that keeps all of them.
        self._cache, self._row_cache = cache_in(arguments), DynamicCache()
        if self._cache is not None:
            arguments |= {k: self._row_cache for k, x in arguments.items() if x is self._cache}
        elif _makes_cache(call, trunk):
            self._cache = DynamicCache(config=call.model.config)
            arguments[cache_keyword(call.model)] = self._row_cache
        given = arguments.get("attention_mask")
        if isinstance(given, LayerMask | dict):
            arguments["attention_mask"] = tree_map_only(LayerMask, self._repacked, given)
        else:
            arguments["attention_mask"] = torch.ones_like(
                arguments["position_ids"], dtype=torch.int64
            )
        self.row.arguments = arguments | {"return_dict": True}
        has_merged = len(packing.token_slots) < kept_slots
        self._random_state = merging.random_state(self._device) if has_merged else None

    def _repacked(self, made: LayerMask) -> LayerMask:
        """Return the row's mask for one that `generate` built for the batch."""
        assert made.rule is not None
        length = len(self._packing.token_slots)
        cells = Cells(1, length, length, 0, 0, made.device)
        return layer_mask(self.row, made.rule[0], cells, None, made.dtype)

    def unpack(self, output: Any) -> Any:
        """Return the row's output in the batch's layout, and fill the caller's cache."""
        state = self._random_state
        if state is not None and not torch.equal(state, merging.random_state(self._device)):
            raise CannotMergeError  # the model drew random numbers, which rows may not share
        model = self._call.model
        fields: Arguments = {}
        for name, value in output.items():
            if value is self._row_cache:
                fields[name] = self._cache
            elif value is self.row.arguments.get(name):
                fields[name] = self._call.arguments.get(name)  # some models return an argument
            elif name == "pooler_output":
                fields[name] = _pool(model, fields["last_hidden_state"])
            else:
                fields[name] = tree_map_only(Tensor, lambda x, k=name: self._scatter(k, x), value)
        if self._cache is not None:
            self._fill(self._cache)
        hidden = output["last_hidden_state"], fields["last_hidden_state"]
        for outer in self._call.outer_calls():
            outer.trunk_output = TrunkOutput(self._packing, *hidden)
        for name, value in fields.items():
            output[name] = value
        wants_tuple = self._call.arguments.get("return_dict", model.config.return_dict) is False
        return output.to_tuple() if wants_tuple else output

    def _scatter(self, name: str, x: Tensor) -> Tensor:
        """Return one tensor of the output `name` in the batch's layout."""
        batch, length = self._real.shape
        tokens = len(self._packing.token_slots)
        if name == "attentions":  # the attention function returns them in the batch's layout
            if x.shape[0] == batch and x.shape[2:] == (length, length):
                return x
        elif x.ndim == 3 and x.shape[:2] == (1, tokens):
            return self._packing.scatter(x)
        elif x.ndim == 2 and len(x) == tokens:  # a router's logits
            return self._packing.scatter(x[None]).flatten(0, 1)
        raise CannotPackError

    def _fill(self, cache: Cache) -> None:
        """Move the row's keys and values into the caller's cache, in the batch's layout."""
        layers: list[Any] = self._row_cache.layers
        for index, layer in enumerate(layers):
            if layer.get_seq_length():
                keys, values = (
                    self._packing.scatter(x.transpose(1, 2)).transpose(1, 2)
                    for x in (layer.keys, layer.values)
                )
                layer.keys = layer.values = None  # so that only one layer is held twice
                cache.update(keys, values, index)


def _pool(model: Any, hidden: Tensor) -> Tensor:
    """Run the model's pooler, which reads each sequence's first slot, on the batch."""
    if isinstance(model.pooler, nn.Linear):  # ALBERT
        return model.pooler_activation(model.pooler(hidden[:, 0]))
    return model.pooler(hidden)

"""Trying a model on a small padded batch, to see whether and how it can be packed.

Each question is settled by a packed pass that must equal the unpacked one. Passes go through the
whole model where they can, since a sharded model gathers its weights there.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from keyspan.hf import heads
from keyspan.hf.arguments import (
    Arguments,
    accepts,
    as_passed,
    by_name,
    cache_in,
    cache_keyword,
    takes,
)
from keyspan.hf.documents import row_limit
from keyspan.hf.packing import default_positions
from keyspan.hf.probe import MODEL_ERRORS, device_of_weights, inference, ordinary_tokens
from keyspan.hf.state import Trunk, configs, findings_of, outermost, parts, state_of
from keyspan.torch_internals import tree_leaves

# A full row, one that shares a prefix with it, one padded on the left, and one with a hole.
_KEEP = [
    [1, 1, 1, 1, 1, 1, 1, 1, 1],
    [1, 1, 1, 1, 1, 1, 0, 0, 0],
    [0, 0, 0, 1, 1, 1, 1, 1, 1],
    [1, 1, 0, 0, 1, 1, 1, 0, 0],
]
_SHARED = 4  # tokens of the first two rows
_MARGIN = 4  # on the tolerance of one token, since whole rows are compared and not their median


def _refusal(model: PreTrainedModel, reason: str) -> ValueError:
    return ValueError(
        f"model is a {type(model).__name__}, which keyspan cannot pack: {reason}. "
        "Call enable(model) without pack=True."
    )


def examine(model: PreTrainedModel) -> None:
    """Note on the model's parts how each is packed, or refuse the model."""
    if fault := findings_of(model).documents_fault:
        raise _refusal(model, f"its sequences cannot share a row, as {fault}")
    if model.config.is_encoder_decoder:
        raise _refusal(model, "it is an encoder-decoder")
    try:
        with inference(model):
            _PackingTrial(model).run()
    except BaseException:
        forget(model)
        raise


def forget(model: PreTrainedModel) -> None:
    """Undo `examine`."""
    for part in parts(model):
        state_of(part).trunk = state_of(part).head_reads = None
        heads.detach(part)


class _PackingTrial:
    """The passes that find a model's `Trunk` and what its head reads."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.subject: Any = model  # the part that the passes call
        self.tolerance = _MARGIN * findings_of(model).tolerance
        self.keep = torch.tensor(_KEEP, device=device_of_weights(model))
        ids = torch.tensor(ordinary_tokens(model, self.keep.numel()), device=self.keep.device)
        self.ids = ids.view_as(self.keep)
        self.ids[1, :_SHARED] = self.ids[0, :_SHARED]
        # Models tell padding by the mask or by the id. The last row's padding has ordinary ids.
        pad = getattr(model.config.get_text_config(), "pad_token_id", None)
        if isinstance(pad, int) and 0 <= pad < model.config.get_text_config().vocab_size:
            self.ids[:-1].masked_fill_(self.keep[:-1] == 0, pad)
        self.trunks: list[PreTrainedModel] = []  # outermost first

    def run(self) -> None:
        """Leave the settings that pack the model right on its parts, or refuse it."""
        forget(self.model)
        expected = self._first_pass()
        if not any(takes(trunk, "position_ids") for trunk in self.trunks):
            raise _refusal(self.model, "it takes no position_ids, which packed tokens need")
        if "pooled" in expected and getattr(self.trunks[0], "pooler", None) is None:
            raise _refusal(self.model, "it has no pooler that could run apart from its layers")
        trunk = self._describe(expected)
        self._set(trunk, "none")
        if not self._matches(expected, "hidden", "pooled"):
            raise _refusal(self.model, "its output for a packed batch differs from the usual one")

        # A hook makes the wrapper embed the batch itself.
        with self.model.get_input_embeddings().register_forward_hook(lambda *_: None):
            self._set(trunk._replace(takes_embeddings=True), "none")
            needs_ids = takes(self.trunks[-1], "per_layer_inputs")
            trunk = trunk._replace(
                takes_embeddings=not needs_ids and self._matches(expected, "hidden")
            )
        # Some models with images note their positions at the prompt, for the later steps.
        if trunk.has_cache and not hasattr(self.trunks[0], "rope_deltas"):
            trunk = trunk._replace(fills_cache=self._can_decode(trunk))

        if self.subject is not self.model:  # its head needs other inputs, as multiple choice does
            self._set(trunk, "last" if trunk.is_causal else "first")
            return
        shows_results = any(name.isdigit() for name in expected)
        for reads in heads.READS if shows_results else ["all"]:
            self._set(trunk, reads)
            if self._matches(expected, *expected.keys() - {"cache"}):
                return
        raise _refusal(self.model, "its head gives another result for a packed batch")

    def _first_pass(self) -> dict[str, Any]:
        """Run the model, or else its base model, unpacked, and find its trunks."""
        for subject in dict.fromkeys([self.model, self.model.base_model]):
            self.subject = subject
            try:
                return self._pass(use_cache=True)
            except MODEL_ERRORS as error:
                failure = error
            if heads.custom_classes(self.model):
                raise ValueError(
                    f"model is a {type(self.model).__name__}, which keyspan cannot pack: its own "
                    f"head fails on input_ids and attention_mask alone ({failure}), so the slots "
                    "that it reads are unknown. If it reads no padding, call "
                    "enable(model.base_model, pack=True)."
                ) from failure
        raise _refusal(self.model, f"it fails on a padded batch ({failure})") from failure

    def _describe(self, expected: dict[str, Any]) -> Trunk:
        """Find all about the trunk that unpacked passes can show."""
        first_position = findings_of(self.model).first_position
        errors = {}
        for style in ("slots", "mask", "ids"):
            positions = default_positions(style, first_position, self.keep != 0, self.ids)
            try:
                hidden = self._pass(position_ids=positions.expand_as(self.keep))["hidden"]
                errors[style] = float((hidden - expected["hidden"]).abs().max())
            except MODEL_ERRORS:
                errors[style] = math.inf
            if errors[style] == 0:
                break
        hidden = expected["hidden"][:2, :_SHARED]
        says_causal = any(getattr(layer, "is_causal", False) for layer in self.trunks[0].modules())
        rope = str([getattr(config, "rope_parameters", None) for config in configs(self.model)])
        return Trunk(
            positions=min(errors, key=errors.__getitem__),
            is_causal=says_causal and self._error(hidden[0], hidden[1]) <= self.tolerance,
            has_cache=expected["cache"] is not None,
            reads_last_position="dynamic" in rope or "longrope" in rope,
            longest_row=row_limit(self.model)[1],
        )

    def _can_decode(self, trunk: Trunk) -> bool:
        """Return whether a step after a packed prompt equals one after the usual prompt."""
        keep = torch.cat([self.keep, self.keep[:1, :1].expand(len(self.keep), 1)], 1)
        steps = []
        for settings in (None, trunk._replace(fills_cache=True)):
            self._set(settings, "none")
            try:
                cache = {cache_keyword(self.trunks[0]): self._pass(use_cache=True)["cache"]}
                step = self._pass(
                    input_ids=self.ids[:, -4:-3], attention_mask=keep, **cache, use_cache=True
                )
            except MODEL_ERRORS:
                return False
            steps.append(step["hidden"])
        return self._error(*steps) <= self.tolerance

    def _set(self, trunk: Trunk | None, head_reads: str) -> None:
        """Make the next passes pack with these settings, or run unpacked if `trunk` is `None`."""
        for part in parts(self.model):
            is_trunk = any(part is found for found in self.trunks)
            state_of(part).trunk = trunk if is_trunk else None
            holds_trunk = not is_trunk and any(inner is self.trunks[0] for inner in parts(part))
            state_of(part).head_reads = head_reads if holds_trunk else None
            if holds_trunk:
                state_of(part).tried_head = heads.custom_classes(part)
                heads.attach(part)  # now, so that the hooks of `_open_head` come before these

    def _pass(self, **changes: Any) -> dict[str, Any]:
        """Return the trunk's `hidden`, `pooled` and `cache`, and the head's tensors by number."""
        batch: Arguments = {"input_ids": self.ids, "attention_mask": self.keep}
        options: Arguments = {"use_cache": False, "return_dict": True}
        if hasattr(self.model.config.get_text_config(), "output_router_logits"):
            # A router's loss fails in a cached step, whose mask is longer than its tokens.
            options["output_router_logits"] = cache_in(changes) is None
        for name, value in changes.items():
            (batch if name in batch else options)[name] = value
        accepted = {name: x for name, x in options.items() if accepts(self.subject, name)}
        with self._watch() as seen, self._open_head(), self._tell_trunk(options):
            output = self.subject(**batch, **accepted)
        self.trunks = self.trunks or [part for part, _ in reversed(seen)]
        if not seen:
            return {}
        trunk_output = seen[-1][1]
        values = output.values() if isinstance(output, ModelOutput) else tree_leaves(output)
        tensors = [x for x in values if isinstance(x, Tensor)]  # a cache may come and go among them
        results: Arguments = {str(place): x for place, x in enumerate(tensors)}
        results |= {"hidden": trunk_output.last_hidden_state, "cache": cache_in(trunk_output)}
        if (pooled := trunk_output.get("pooler_output")) is not None:
            results["pooled"] = pooled
        return results

    @contextmanager
    def _watch(self) -> Iterator[list[tuple[PreTrainedModel, Any]]]:
        """Collect the outputs of the parts that return hidden states, innermost first."""
        seen: list[tuple[PreTrainedModel, Any]] = []

        def note_output(part: PreTrainedModel, args: Any, output: Any) -> None:
            is_trunk = hasattr(output, "last_hidden_state") and not hasattr(output, "logits")
            if is_trunk and takes(part, "input_ids"):
                seen.append((part, output))

        with ExitStack() as hooks:
            for part in parts(self.subject):
                hooks.enter_context(part.register_forward_hook(note_output))
            yield seen

    @contextmanager
    def _open_head(self) -> Iterator[None]:
        """Let the head's linear layers show what they read, even while their weights are zero."""
        prober = threading.get_ident()

        def add_input(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
            if threading.get_ident() != prober or not args:  # another model may share the layer
                return output
            return output + args[0][..., :1].to(output)

        is_head = bool(outermost(self.subject))
        with ExitStack() as hooks:
            for layer in heads.linear_layers(self.subject) if is_head else []:
                hooks.enter_context(layer.register_forward_hook(add_input, prepend=True))
            yield

    @contextmanager
    def _tell_trunk(self, options: Arguments) -> Iterator[None]:
        """Hand `options` to the model inside a custom head, which may not pass them on."""
        wants_tuple = False

        def add_options(part: PreTrainedModel, args: Any, kwargs: Arguments) -> Any:
            nonlocal wants_tuple
            arguments = by_name(part, args, kwargs)
            wants_tuple = arguments.get("return_dict", part.config.return_dict) is False
            accepted = {name: x for name, x in options.items() if accepts(part, name)}
            return as_passed(arguments | accepted, len(args))

        def restore_tuple(part: PreTrainedModel, args: Any, output: Any) -> Any:
            return output.to_tuple() if wants_tuple else output

        with ExitStack() as hooks:
            for part in outermost(self.subject) if heads.custom_classes(self.subject) else []:
                hooks.enter_context(part.register_forward_pre_hook(add_options, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(restore_tuple))
            yield

    def _matches(self, expected: dict[str, Any], *names: str) -> bool:
        """Return whether a pass is packed, and gives the expected results of these names."""
        try:
            results = self._pass()
        except MODEL_ERRORS:
            return False
        was_packed = (
            "all" in [state_of(self.subject).head_reads] or not results["hidden"][1, -1].any()
        )
        errors = [self._error(results[name], expected[name]) for name in names if name in expected]
        return was_packed and max(errors) <= self.tolerance

    def _error(self, ours: Tensor, theirs: Tensor) -> float:
        """Return the worst row's error, as a share of the size of a usual row."""
        ours, theirs = ours.float().nan_to_num(0, 0, 0), theirs.float().nan_to_num(0, 0, 0)
        if ours.shape != theirs.shape:
            return math.inf
        if ours.ndim == 3 and ours.shape[:2] == self.keep.shape:
            ours, theirs = (x * self.keep[..., None].to(x.device) for x in (ours, theirs))
        ours, theirs = (torch.atleast_2d(x).flatten(1) for x in (ours, theirs))
        size = theirs.norm(dim=1).mean().clamp(min=1e-30)
        return float((ours - theirs).norm(dim=1).max() / size)

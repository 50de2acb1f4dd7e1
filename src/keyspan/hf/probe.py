"""Trying a model on a few tokens, to see whether keyspan runs it right."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from keyspan.hf.arguments import takes
from keyspan.hf.state import Packing, outermost, parts, refusal, state_of, using

_UNTRIED = Packing("it could not be checked, since it does not run on token ids alone")
_MIXES = Packing(
    "it carries data between them, through a convolution, a recurrence or a mask of its own"
)
_COUNTS = Packing("its positions do not restart with each document")

_LENGTH = 8  # of a document


def check_structure(model: PreTrainedModel) -> None:
    for part in parts(model):
        dispatches = any(map(_dispatches, part.modules()))
        if not dispatches and (part is model or not part._can_set_attn_implementation()):
            name = "it" if part is model else f"its {type(part).__name__}"
            raise refusal(model, f"{name} has its own attention, or none")


def _dispatches(module: nn.Module) -> bool:
    source = sys.modules.get(type(module).forward.__module__)
    return hasattr(source, "ALL_ATTENTION_FUNCTIONS")


def examine(model: PreTrainedModel) -> None:
    """Refuse a model that differs from its eager self, and note whether it takes packed input."""
    check_structure(model)
    before = [(part, state_of(part).packing) for part in parts(model)]
    try:
        _note(model, _UNTRIED)
        with _undisturbed(model):
            _examine(model)
    except BaseException:
        for part, packing in before:
            state_of(part).packing = packing
        raise


def _examine(model: PreTrainedModel) -> None:
    # A head that pools, or that needs more than tokens, is checked through the models inside it.
    for subject in dict.fromkeys([model, model.base_model]):
        if isinstance(subject, PreTrainedModel) and (trial := _Trial.on(subject)):
            _note(model, trial.packing(trial.compare_with_eager()))
            return
    for inner in outermost(model):
        _examine(inner)


def _note(model: PreTrainedModel, packing: Packing) -> None:
    for part in parts(model):
        state_of(part).packing = packing


@contextmanager
def _undisturbed(model: PreTrainedModel) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    device = _device(model)
    devices = [] if device.type == "cpu" else [device]
    try:
        for module, _ in modes:
            module.training = False
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices, device_type=device.type),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        for module, training in modes:
            module.training = training


def _device(model: nn.Module) -> torch.device:
    # Offloaded weights are on "meta", and their hooks move the inputs.
    return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))


def _errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each token, the size of the difference as a share of the output's."""
    same = ours == theirs  # logits may be -inf
    size = theirs.nan_to_num(0, 0, 0).norm(dim=-1).clamp(min=1e-30)
    return ((ours - theirs).masked_fill(same, 0).norm(dim=-1) / size).nan_to_num(math.inf, math.inf)


class _Trial:
    """A model that runs on token ids, and its eager output on a padded document."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.embeddings = model, model.get_input_embeddings()
        self.eps = torch.finfo(model.dtype).eps
        self.tokens = self._ordinary_tokens()
        self.padded = self.tokens[: 2 * _LENGTH], [0, 0] + [1] * (2 * _LENGTH - 3) + [0]
        with using(model, "eager"), self.embeddings.register_forward_hook(self._note_precision):
            self.eager = self.run(*self.padded)

    @classmethod
    def on(cls, model: PreTrainedModel) -> "_Trial | None":
        try:
            return cls(model) if takes(model, "input_ids") else None
        except torch.OutOfMemoryError:
            raise
        except Exception:  # eager attention fails too, so the model needs other inputs
            return None

    def _ordinary_tokens(self) -> list[int]:
        config = self.model.config
        settings = vars(config) | vars(config.get_text_config())
        special = [value for name, value in settings.items() if "token_i" in name]
        size = min(self.embeddings.weight.shape[0], 2000)
        ordinary = [token for token in range(size // 2, size) if token not in special]
        return [ordinary[37 * step % len(ordinary)] for step in range(3 * _LENGTH)]

    def _note_precision(self, module: nn.Module, args: Any, output: Tensor) -> None:
        self.eps = max(self.eps, torch.finfo(output.dtype).eps)  # sharding may cast the weights

    def run(self, tokens: list[int], numbers: list[int]) -> Tensor:
        """The output for each real token of one row."""
        inputs = {"input_ids": tokens, "attention_mask": numbers}
        if takes(self.model, "decoder_input_ids"):
            numbers = [*numbers, 0]  # so that the two sides' masks cannot be mistaken
            inputs |= {"decoder_input_ids": tokens + tokens[:1], "decoder_attention_mask": numbers}
        device = _device(self.model)
        output = self.model(**{k: torch.tensor([v], device=device) for k, v in inputs.items()})[0]
        if output.ndim != 3 or output.shape[:2] != (1, len(numbers)):
            raise ValueError(f"its output is {tuple(output.shape)}, not one vector a token")
        return output[0].cpu()[torch.tensor(numbers, device="cpu") > 0].float()

    def compare_with_eager(self) -> float:
        """The usual difference from eager attention, which measures the model's rounding."""
        try:
            errors = _errors(self.run(*self.padded), self.eager)
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            reason = f"it asks for more than keyspan's attention does ({error})"
            raise refusal(self.model, reason) from error
        # The median, since in 16 bits rounding can send single tokens to other experts.
        noise = float(errors.median())
        if noise > max(1e-2, 4 * math.sqrt(self.eps)):
            raise refusal(self.model, f"its output differs from eager attention's by {noise:.0%}")
        return noise

    def packing(self, noise: float) -> Packing:
        tolerance = max(1e-4, 2 * self.eps, 4 * noise)
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        found = _COUNTS
        for first_position in [0, pad + 1] if isinstance(pad, int) and 0 <= pad < 4 else [0]:
            _note(self.model, Packing(None, first_position))  # RoBERTa counts on from its pad id
            try:
                found = self._try_packing(tolerance) or Packing(None, first_position)
            except (ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
                return Packing(f"it fails on them ({error})")
            if found is not _COUNTS:
                break
        return found

    def _try_packing(self, tolerance: float) -> Packing | None:
        """Run one document after two others, after NaN, and alone."""
        a, b, same = (self.tokens[i : i + _LENGTH] for i in range(0, 3 * _LENGTH, _LENGTH))
        if isinstance(mask_token := getattr(self.model.config, "mask_token_id", None), int):
            b[-1] = mask_token  # ESM scales a whole row by its share of these
        numbers = [1] * (_LENGTH - 1) + [2] * _LENGTH  # an odd start upsets any grouping of slots
        after_a, after_b = (self.run(x[1:] + same, numbers)[-_LENGTH:] for x in (a, b))
        # NaN passes through a weight that is small, or zero before training.
        with self.embeddings.register_forward_hook(_poison_first_document):
            after_nan = self.run(a[1:] + same, numbers)[-_LENGTH:]
        if after_nan.isnan().any() or _errors(after_a, after_b).max() > 4 * tolerance:
            return _MIXES
        alone = self.run(same, [1] * _LENGTH)
        return _COUNTS if _errors(after_a, alone).median() > tolerance else None


def _poison_first_document(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    poisoned = output.clone()
    poisoned[:, : _LENGTH - 1] = math.nan
    return poisoned

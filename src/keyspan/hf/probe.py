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
from keyspan.hf.state import Findings, outermost, parts, state_of, using

_UNTRIED = Findings("it could not be checked, since it does not run on token ids alone")
_MIXES = "it carries data between them, through a convolution, a recurrence or a mask of its own"
_COUNTS = "its positions do not restart with each document"

_LENGTH = 8  # of a document; those beside it are one shorter, which upsets any grouping of slots
_REAL = [1] * _LENGTH


class RefusalError(ValueError):
    pass


def _refusal(model: nn.Module, reason: str) -> RefusalError:
    return RefusalError(
        f"model is a {type(model).__name__}, which keyspan cannot run: {reason}. "
        'Use attn_implementation="sdpa" or "eager" for it.'
    )


def check_structure(model: PreTrainedModel) -> None:
    for part in parts(model):
        dispatches = any(map(_dispatches, part.modules()))
        if not dispatches and (part is model or not part._can_set_attn_implementation()):
            name = "it" if part is model else f"its {type(part).__name__}"
            raise _refusal(model, f"{name} has its own attention, or none")


def _dispatches(module: nn.Module) -> bool:
    source = sys.modules.get(type(module).forward.__module__)
    return hasattr(source, "ALL_ATTENTION_FUNCTIONS")


def examine(model: PreTrainedModel) -> None:
    """Refuse a model that differs from its eager self, and note whether it takes packed input."""
    check_structure(model)
    before = [(part, state_of(part).findings) for part in parts(model)]
    try:
        _note(model, _UNTRIED)
        with _undisturbed(model):
            _examine(model)
    except BaseException:
        for part, findings in before:
            state_of(part).findings = findings
        raise


def _examine(model: PreTrainedModel) -> None:
    # A head that pools, or that needs more than tokens, is checked through the models inside it.
    for subject in dict.fromkeys([model, model.base_model]):
        if isinstance(subject, PreTrainedModel) and (trial := _Trial.on(subject)):
            _note(model, trial.findings())
            return
    for inner in outermost(model):
        _examine(inner)


def _note(model: PreTrainedModel, findings: Findings) -> None:
    for part in parts(model):
        state_of(part).findings = findings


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
    """A model that runs on token ids. All passes are of one short row."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.embeddings = model, model.get_input_embeddings()
        self.eps = torch.finfo(model.dtype).eps
        self.document, self.other, self.another = self._documents()
        with using(model, "eager"), self.embeddings.register_forward_hook(self._note_precision):
            self.eager = self._run(self.document, _REAL)

    @classmethod
    def on(cls, model: PreTrainedModel) -> "_Trial | None":
        try:
            return cls(model) if takes(model, "input_ids") else None
        except torch.OutOfMemoryError:
            raise
        except Exception:  # eager attention fails too, so the model needs other inputs
            return None

    def findings(self) -> Findings:
        try:
            alone = self._run(self.document, _REAL)
            # The usual difference from eager attention measures the model's rounding.
            self.tolerance = max(1e-4, 2 * self.eps, 4 * self._compare(alone, self.eager))
            sides = tuple(side for side in ("left", "right") if self._reads_padding(side))
            self._compare_padded(*(0 if side in sides else 3 for side in ("left", "right")))
        except RefusalError:
            raise
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            reason = f"it asks for more than keyspan's attention does ({error})"
            raise _refusal(self.model, reason) from error
        except IndexError as error:
            reason = f"it cannot take the {2 * _LENGTH - 1} tokens that would check it ({error})"
            raise _refusal(self.model, reason) from error
        return self._packing(alone)._replace(reads_padding=sides)

    def _documents(self) -> list[list[int]]:
        config = self.model.config
        settings = vars(config) | vars(config.get_text_config())
        special = [value for name, value in settings.items() if "token_i" in name]
        size = len(self.embeddings.get_parameter("weight"))
        ordinary = [token for token in range(size)[:2000] if token not in special]
        ordinary = ordinary[len(ordinary) // 2 :]
        tokens = [ordinary[37 * step % len(ordinary)] for step in range(3 * _LENGTH)]
        if (mask_token := settings.get("mask_token_id")) is not None and mask_token < size:
            tokens[-6:] = [mask_token] * 6  # ESM scales a whole row by its share of these
        return [tokens[:_LENGTH], tokens[_LENGTH + 1 : 2 * _LENGTH], tokens[2 * _LENGTH + 1 :]]

    def _note_precision(self, module: nn.Module, args: Any, output: Tensor) -> None:
        self.eps = max(self.eps, torch.finfo(output.dtype).eps)  # sharding may cast the weights

    def _run(self, tokens: list[int], numbers: list[int]) -> Tensor:
        """The output for the last document of a row."""
        inputs = {"input_ids": tokens, "attention_mask": numbers}
        if takes(self.model, "decoder_input_ids"):
            numbers = [*numbers, 0]  # so that the two sides' masks cannot be mistaken
            inputs |= {"decoder_input_ids": tokens + tokens[:1], "decoder_attention_mask": numbers}
        device = _device(self.model)
        output = self.model(**{k: torch.tensor([v], device=device) for k, v in inputs.items()})[0]
        if output.ndim != 3 or output.shape[:2] != (1, len(numbers)):
            raise ValueError(f"its output is {tuple(output.shape)}, not one vector a token")
        return output[0].cpu()[torch.tensor(numbers, device="cpu") == max(numbers)].float()

    def _compare(self, ours: Tensor, eager: Tensor) -> float:
        # The median, since in 16 bits rounding can send single tokens to other experts.
        error = float(_errors(ours, eager).median())
        if error > max(1e-2, 4 * math.sqrt(self.eps)):
            raise _refusal(self.model, f"its output differs from eager attention's by {error:.0%}")
        return error

    def _compare_padded(self, left: int, right: int) -> None:
        tokens = self.other[:left] + self.document + self.other[:right]
        numbers = [0] * left + _REAL + [0] * right
        with using(self.model, "eager"):
            eager = self._run(tokens, numbers)
        self._compare(self._run(tokens, numbers), eager)

    def _beside(self, other: list[int], side: str, number: int) -> Tensor:
        """The document's output beside `other`, which is padding or a document by its `number`."""
        others, own = [number] * len(other), [number + 1] * _LENGTH
        if side == "left":
            return self._run(other + self.document, others + own)
        return self._run(self.document + other, own + others)

    def _gets_nan(self, side: str, number: int) -> bool:
        """NaN passes through a weight that is small, or zero before training, in any dtype."""
        start = 0 if side == "left" else _LENGTH

        def poison(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            poisoned = output.clone()
            poisoned[:, start : start + len(self.other)] = math.nan
            return poisoned

        with self.embeddings.register_forward_hook(poison):
            return bool(self._beside(self.other, side, number).isnan().any())

    def _reads_padding(self, side: str) -> bool:
        if not self._gets_nan(side, 0):
            return False
        # NaN also passes where a model multiplies its padding by zero.
        outputs = (self._beside(other, side, 0) for other in (self.other, self.another))
        return bool(_errors(*outputs).max() > self.tolerance)

    def _packing(self, alone: Tensor) -> Findings:
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        for first_position in [0, pad + 1] if isinstance(pad, int) and 0 <= pad < 4 else [0]:
            _note(self.model, Findings(None, first_position))  # RoBERTa counts on from its pad id
            try:
                fault = self._packing_fault(alone)
            except (ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
                fault = f"it fails on them ({error})"
            if fault != _COUNTS:
                break
        return Findings(fault) if fault else Findings(None, first_position)

    def _packing_fault(self, alone: Tensor) -> str | None:
        if self._gets_nan("left", 1):
            return _MIXES
        first, second = (self._beside(other, "left", 1) for other in (self.other, self.another))
        if _errors(first, second).max() > 4 * self.tolerance:  # by token ids, not embeddings
            return _MIXES
        return _COUNTS if _errors(first, alone).median() > self.tolerance else None

"""Trying a model on a few tokens, to see whether keyspan runs it right.

The probe compares the model with its own eager attention, plain and padded. It then puts a document
beside padding and beside other documents, to see what reaches it outside the mask.
"""

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from keyspan.hf.arguments import takes
from keyspan.hf.state import Findings, eager_attention, outermost, parts, state_of
from keyspan.torch_internals import tree_leaves

_UNTRIED = Findings("it could not be checked, since it does not run on token ids alone")
_MIXES = "it carries data between them, through a convolution, a recurrence or a mask of its own"
_COUNTS = "its positions do not restart with each document"

_LENGTH = 8  # of a document; those beside it are one shorter, which upsets any grouping of slots
_REAL = [1] * _LENGTH
_PADDING = 3  # slots on each side of a padded document
_MARGIN = 4  # a difference counts once it is this many times the model's rounding

# What a model raises when it cannot take an input.
MODEL_ERRORS = (ValueError, TypeError, AttributeError, IndexError, KeyError, RuntimeError)


class RefusalError(ValueError):
    """The model cannot run on keyspan at all."""


class _PoolsError(ValueError):
    """The model gave one result for each row, where the probe needs one for each token."""


def _refusal(model: nn.Module, reason: str) -> RefusalError:
    return RefusalError(
        f"model is a {type(model).__name__}, which keyspan cannot run: {reason}. "
        'Use attn_implementation="sdpa" or "eager" for it.'
    )


def check_structure(model: PreTrainedModel) -> None:
    """Refuse a model with a part that does not take its attention from transformers' registry."""
    for part in parts(model):
        dispatches = any(map(_dispatches, part.modules()))
        if not dispatches and (part is model or not part._can_set_attn_implementation()):
            name = "it" if part is model else f"its {type(part).__name__}"
            raise _refusal(model, f"{name} has its own attention, or none")


def _dispatches(module: nn.Module) -> bool:
    """Return whether the file that defines the module looks attention up in the registry."""
    source = sys.modules.get(type(module).forward.__module__)
    return hasattr(source, "ALL_ATTENTION_FUNCTIONS")


def examine(model: PreTrainedModel) -> None:
    """Refuse a model that differs from its eager self, and note the findings on all its parts."""
    check_structure(model)
    unverified = [state_of(part) for part in parts(model) if not state_of(part).is_verified]
    try:
        _note(model, _UNTRIED)
        with inference(model):
            _examine(model)
    except BaseException:
        for state in unverified:
            state.findings = None
        raise
    for state in unverified:
        state.is_verified = True


def _examine(model: PreTrainedModel) -> None:
    # A head that pools, or that needs more than tokens, is checked through the models inside it.
    pools = False
    for subject in dict.fromkeys([model, model.base_model]):
        try:
            findings = _try(subject) if isinstance(subject, PreTrainedModel) else None
        except _PoolsError:
            pools = True
            continue
        if findings:
            _note(model, findings._replace(pools=False))  # only the head may pool
            if pools or findings.pools or (subject is not model and not model.can_generate()):
                state_of(model).findings = findings._replace(pools=True)
            return
    for inner in outermost(model):
        if not state_of(inner).is_verified:
            _examine(inner)


def _try(model: PreTrainedModel) -> Findings | None:
    """Return the findings, or `None` if the model does not give a vector for each token id."""
    if state_of(model).is_verified:
        return state_of(model).findings
    if not takes(model, "input_ids"):
        return None
    try:
        trial = _Trial(model)
    except (torch.OutOfMemoryError, _PoolsError):
        raise
    except Exception:  # eager attention fails too, so the model needs other inputs
        return None
    return trial.findings()


def _note(model: PreTrainedModel, findings: Findings) -> None:
    """Give `findings` to each part of the model whose own are not final."""
    for state in map(state_of, parts(model)):
        if not state.is_verified:
            state.findings = findings


@contextmanager
def inference(model: PreTrainedModel) -> Iterator[None]:
    """Run in evaluation mode, without gradients and in the model's own types."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.autocast(device_of_weights(model).type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


def device_of_weights(model: nn.Module) -> torch.device:
    # Offloaded weights are on "meta", and their hooks move the inputs.
    return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))


def float_tensors(output: Any) -> list[Tensor]:
    """Return a model's results in order, whether it gave a tensor, a tuple or a dictionary."""
    return [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]


def relative_errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return, for each vector, the size of the difference as a share of its own size."""
    difference = (ours - theirs).masked_fill(ours == theirs, 0)  # logits may be -inf
    size = theirs.nan_to_num(0, 0, 0).norm(dim=-1).clamp(min=1e-30)
    return (difference.norm(dim=-1) / size).nan_to_num(math.inf, math.inf)


def ordinary_tokens(model: PreTrainedModel, count: int) -> list[int]:
    """Return token ids that mean nothing special to the model."""
    config = model.config
    settings = vars(config) | vars(config.get_text_config())
    special = [value for name, value in settings.items() if "token_i" in name]
    embeddings = model.get_input_embeddings()
    size = getattr(embeddings, "num_embeddings", None) or len(embeddings.get_parameter("weight"))
    ordinary = [token for token in range(size)[:2000] if token not in special]
    ordinary = ordinary[len(ordinary) // 2 :]
    stride = 37  # a prime, so that the tokens differ
    return [ordinary[stride * step % len(ordinary)] for step in range(count)]


class _Trial:
    """The passes of one model that runs on token ids. Each is one or two short rows."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.embeddings = model, model.get_input_embeddings()
        self.pools = False  # whether a head also gives a result for each row, as in pre-training
        self.eps = torch.finfo(model.dtype).eps
        self.document, self.other, self.another = self._documents()
        with self._eager(), self.embeddings.register_forward_hook(self._note_precision):
            self.eager = self._run(self.document, _REAL)
            # Dynamic quantisation takes its scale from all rows, so company changes the rounding.
            in_company = self._run(self.document, _REAL, second_row=[*self.other, self.another[0]])
        self.rounding = float(relative_errors(in_company, self.eager).median())

    def findings(self) -> Findings:
        try:
            alone = self._run(self.document, _REAL)
            rounding = max(self.rounding, self._compare(alone, self.eager))
            self.tolerance = max(1e-4, 2 * self.eps, _MARGIN * rounding)
            sides = tuple(side for side in ("left", "right") if self._reads_padding(side))
            left, right = (0 if side in sides else _PADDING for side in ("left", "right"))
            self._compare_padded(left, right)
        except RefusalError:
            raise
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            reason = f"it asks for more than keyspan's attention does ({error})"
            raise _refusal(self.model, reason) from error
        except IndexError as error:
            reason = f"it cannot take the {2 * _LENGTH - 1} tokens that would check it ({error})"
            raise _refusal(self.model, reason) from error
        findings = self._try_documents(alone)
        return findings._replace(reads_padding=sides, pools=self.pools, tolerance=self.tolerance)

    def _eager(self) -> AbstractContextManager[None]:
        """Switch to eager attention, unless a model inside has been checked and may be running."""
        in_use = any(state_of(part).is_verified for part in parts(self.model))
        return nullcontext() if in_use else eager_attention(self.model)

    def _documents(self) -> list[list[int]]:
        """Return the document that is watched, and two shorter ones to put beside it."""
        tokens = ordinary_tokens(self.model, 3 * _LENGTH)
        mask_token = getattr(self.model.config.get_text_config(), "mask_token_id", None)
        if mask_token is not None and mask_token < getattr(self.embeddings, "num_embeddings", 0):
            tokens[-6:] = [mask_token] * 6  # ESM scales a whole row by its share of these
        return [tokens[:_LENGTH], tokens[_LENGTH + 1 : 2 * _LENGTH], tokens[2 * _LENGTH + 1 :]]

    def _note_precision(self, module: nn.Module, args: Any, output: Tensor) -> None:
        self.eps = max(self.eps, torch.finfo(output.dtype).eps)  # sharding may cast the weights

    def _run(
        self, tokens: list[int], numbers: list[int], second_row: list[int] | None = None
    ) -> Tensor:
        """Return the output for the document with the highest number in the row `tokens`."""
        rows = [tokens] if second_row is None else [tokens, second_row]
        inputs = {"input_ids": rows, "attention_mask": [numbers] * len(rows)}
        if takes(self.model, "decoder_input_ids"):
            numbers = [*numbers, 0]  # so that the two sides' masks cannot be mistaken
            inputs["decoder_input_ids"] = [row + row[:1] for row in rows]
            inputs["decoder_attention_mask"] = [numbers] * len(rows)
        device = device_of_weights(self.model)
        outputs = self.model(**{name: torch.tensor(x, device=device) for name, x in inputs.items()})
        if hasattr(outputs, "start_logits"):  # question answering
            output = torch.stack([outputs.start_logits, outputs.end_logits], -1)
        else:
            output, *others = float_tensors(outputs)
            if second_row is not None and self.model.base_model is not self.model:
                per_row = [x for x in others if x.ndim in (1, 2) and len(x) == len(rows)]
                self.pools = any(x.shape != output.shape[:2] for x in per_row)
        if output.ndim in (1, 2) and len(output) == len(rows):
            raise _PoolsError(f"its output is {tuple(output.shape)}, one result a row")
        if output.ndim != 3 or output.shape[:2] != (len(rows), len(numbers)):
            raise ValueError(f"its output is {tuple(output.shape)}, not one vector a token")
        return output[0].cpu()[torch.tensor(numbers, device="cpu") == max(numbers)].float()

    def _compare(self, ours: Tensor, eager: Tensor) -> float:
        """Return the usual token's error, and refuse the model if rounding cannot explain it."""
        # The median, since in 16 bits rounding can send single tokens to other experts.
        error = float(relative_errors(ours, eager).median())
        if error > max(1e-2, _MARGIN * math.sqrt(self.eps), _MARGIN * self.rounding):
            raise _refusal(self.model, f"its output differs from eager attention's by {error:.0%}")
        return error

    def _compare_padded(self, left: int, right: int) -> None:
        tokens = self.other[:left] + self.document + self.other[:right]
        numbers = [0] * left + _REAL + [0] * right
        with self._eager():
            eager = self._run(tokens, numbers)
        self._compare(self._run(tokens, numbers), eager)

    def _beside(self, other: list[int], side: str, number: int) -> Tensor:
        """Return the document's output beside `other`, which is padding if `number` is 0."""
        others, own = [number] * len(other), [number + 1] * _LENGTH
        if side == "left":
            return self._run(other + self.document, others + own)
        return self._run(self.document + other, own + others)

    def _gets_nan(self, side: str, number: int) -> bool | None:
        """Return whether NaN beside the document reaches it, or `None` if the model rejects NaN.

        NaN passes through a weight that is small, or zero before training, in any dtype.
        """
        start = 0 if side == "left" else _LENGTH
        prober = threading.get_ident()

        def poison(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            if threading.get_ident() != prober:  # another model may share these embeddings
                return output
            poisoned = output.clone()
            poisoned[:, start : start + len(self.other)] = math.nan
            return poisoned

        with self.embeddings.register_forward_hook(poison):
            try:
                return bool(self._beside(self.other, side, number).isnan().any())
            except RuntimeError:  # as dynamic quantisation raises
                return None

    def _reads_padding(self, side: str) -> bool:
        """Return whether the document's output depends on padding on this side of it."""
        if self._gets_nan(side, 0) is False:
            return False
        # NaN also passes where a model multiplies its padding by zero.
        outputs = (self._beside(other, side, 0) for other in (self.other, self.another))
        return bool(relative_errors(*outputs).max() > self.tolerance)

    def _try_documents(self, alone: Tensor) -> Findings:
        """Find the first position, and whether a document beside another runs as if alone."""
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        after_pad = [pad + 1] if isinstance(pad, int) and 0 <= pad < 4 else []  # as RoBERTa counts
        faults = []
        for first_position in [0, *after_pad]:
            _note(self.model, Findings(None, first_position))
            try:
                fault, error = self._documents_fault(alone)
            except MODEL_ERRORS as failure:
                fault, error = f"it fails on them ({failure})", math.inf
            faults.append((error, first_position, fault))
            if fault not in (None, _COUNTS) or error < self.tolerance / _MARGIN:
                break
        _, first_position, fault = min(faults)
        return Findings(fault) if fault else Findings(None, first_position)

    def _documents_fault(self, alone: Tensor) -> tuple[str | None, float]:
        """Return why a second document differs from itself alone, if it does, and by how much."""
        if self._gets_nan("left", 1):
            return _MIXES, math.inf
        first, second = (self._beside(other, "left", 1) for other in (self.other, self.another))
        if relative_errors(first, second).max() > _MARGIN * self.tolerance:
            return _MIXES, math.inf  # by token ids, not embeddings
        error = float(relative_errors(first, alone).median())
        return _COUNTS if error > self.tolerance else None, error

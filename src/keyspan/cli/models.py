"""Loading a Hugging Face model without its remote code, and the inputs to try it on."""

import os
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from keyspan.cli.terminal import UserError, first_line
from keyspan.mask.builders import causal, documents, full, padding
from keyspan.mask.core import Mask

_LENGTH, _REAL, _DOCUMENTS = 12, (7, 10), (4, 3, 5)


class Case(NamedTuple):
    """The arguments of `check_leaks`."""

    fn: Callable[[Tensor], Tensor]
    inputs: Tensor
    mask: Mask


def load(name: str) -> Any:
    """The model without its head, in float32."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if (name.startswith(".") or os.path.isabs(name)) and not os.path.exists(name):
        raise UserError(f"Cannot load {name!r}: there is no such folder.")
    try:
        # A config may name a kernel on the Hub as its implementation: `None` is the default one.
        model, loading = transformers.AutoModel.from_pretrained(
            name,
            trust_remote_code=False,
            use_kernels=False,
            attn_implementation=None,
            experts_implementation=None,
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:  # the Hub, JSON, safetensors and pickle each have their own
        remote = "trust_remote_code" in str(error)
        reason = "it needs its own code, which is never run." if remote else first_line(error)
        raise UserError(f"Cannot load {name!r}: {reason}") from error
    if model.main_input_name != "input_ids":
        raise UserError(
            f"{name!r} reads {model.main_input_name}, not token ids. Use ks.check_leaks in Python."
        )
    if missing := sorted(loading["missing_keys"]):
        print(
            f"The checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "They are drawn at random.",
            file=sys.stderr,
        )
    return model.eval()


def cases(model: Any) -> dict[str, Case]:
    """The checks that apply to `model`, by name."""
    ids = _ordinary_ids(model)
    if not model.config.is_encoder_decoder:
        return _stack(lambda x, **given: model(input_ids=x, **given)[0], ids, _is_causal(model))

    def encoder(x: Tensor, **given: Tensor) -> Tensor:
        return model.get_encoder()(input_ids=x, **given)[0]

    def decoder(x: Tensor, **given: Tensor) -> Tensor:
        renamed = {f"decoder_{name}": value for name, value in given.items()}
        return model(input_ids=ids.flip(1), decoder_input_ids=x, **renamed)[0]

    stacks = {"encoder": _stack(encoder, ids, False), "decoder": _stack(decoder, ids, True)}
    return {  # these models have no way to mark packed documents
        f"{part} {name}": case
        for part, stack in stacks.items()
        for name, case in stack.items()
        if name != "packing"
    }


def _stack(call: Callable[..., Tensor], ids: Tensor, is_causal: bool) -> dict[str, Case]:
    base = causal(_LENGTH) if is_causal else full(_LENGTH)

    def case(mask: Mask, **given: Tensor) -> Case:
        return Case(lambda x: call(x, **given), ids, base & mask)

    right = (torch.arange(_LENGTH) < torch.tensor(_REAL)[:, None]).long()
    left = right.flip(1)
    positions = torch.cat([torch.arange(size) for size in _DOCUMENTS]).repeat(len(ids), 1)
    return ({"causality": case(base)} if is_causal else {}) | {
        "right padding": case(padding(right, rows=True), attention_mask=right),
        "left padding": case(padding(left, rows=True), attention_mask=left),
        "packing": case(documents((positions == 0).cumsum(1)), position_ids=positions),
    }


def _is_causal(model: Any) -> bool:
    """Whether the model is meant to be causal. What it does is the thing under test."""
    config = model.config.get_text_config()
    both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if both_ways or not getattr(config, "is_causal", True):
        return False
    kinds = {type(config), type(model.config)}
    if any(kind in transformers.MODEL_FOR_MASKED_LM_MAPPING for kind in kinds):
        return bool(getattr(config, "is_decoder", False))
    return any(kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING for kind in kinds) or any(
        getattr(module, "is_causal", False) for module in model.modules()
    )


def _ordinary_ids(model: Any) -> Tensor:
    """Random tokens, none of them special: some models read meaning into padding or an image."""
    config = model.config.get_text_config()
    settings = config.to_dict() | model.config.to_dict()
    marks = [
        value for name, value in settings.items() if name.endswith(("token_id", "token_index"))
    ]
    special = {token for mark in marks for token in (mark if isinstance(mark, list) else [mark])}
    pool = [token for token in range(getattr(config, "vocab_size", 256)) if token not in special]
    return torch.tensor(random.Random(0).choices(pool, k=len(_REAL) * _LENGTH)).view(-1, _LENGTH)

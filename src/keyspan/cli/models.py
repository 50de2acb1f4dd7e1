"""Loading a Hugging Face model without its remote code, and the inputs to try it on."""

import functools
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
from keyspan.mask.convert import ids_from_lengths
from keyspan.mask.core import Mask

_LENGTH = 12  # of each sequence
_REAL_LENGTHS = (7, 10)  # of the two sequences, when they are padded
_DOCUMENT_LENGTHS = (4, 3, 5)  # in each sequence, when they are packed


class LeakCase(NamedTuple):
    """The arguments of `check_leaks`."""

    fn: Callable[[Tensor], Tensor]
    inputs: Tensor
    mask: Mask


def load_model(name: str) -> Any:
    """Load the model without its head, in float32."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if (name.startswith(".") or os.path.isabs(name)) and not os.path.exists(name):
        raise UserError(f"Cannot load {name!r}: there is no such folder.")
    try:
        # A config may name a kernel on the Hub as its implementation: `None` is the default one.
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config._attn_implementation = None
        model, loading = transformers.AutoModel.from_pretrained(
            name,
            config=config,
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


def leak_cases(model: Any) -> dict[str, LeakCase]:
    """Return the checks that apply to `model`, by name."""
    ids = _ordinary_ids(model)
    if model.config.is_encoder_decoder:
        return _encoder_decoder_cases(model, ids)

    def hidden_states(x: Tensor, **inputs: Tensor) -> Tensor:
        return model(input_ids=x, **inputs)[0]

    return _stack_cases(hidden_states, ids, _first_position(model), is_causal=_is_causal(model))


def _encoder_decoder_cases(model: Any, ids: Tensor) -> dict[str, LeakCase]:
    def encoder(x: Tensor, **inputs: Tensor) -> Tensor:
        return model.get_encoder()(input_ids=x, **inputs)[0]

    def decoder(x: Tensor, **inputs: Tensor) -> Tensor:
        renamed = {f"decoder_{name}": value for name, value in inputs.items()}
        return model(input_ids=ids.flip(1), decoder_input_ids=x, **renamed)[0]

    found: dict[str, LeakCase] = {}
    for part, call in ("encoder", encoder), ("decoder", decoder):
        own = _stack_cases(call, ids, is_causal=part == "decoder")
        del own["packing"]  # these models have no way to mark packed documents
        found |= {f"{part} {name}": case for name, case in own.items()}
    return found


def _stack_cases(
    call: Callable[..., Tensor], ids: Tensor, first_position: int = 0, *, is_causal: bool
) -> dict[str, LeakCase]:
    """Return the checks of one stack of layers, which `call(ids, **inputs)` runs."""
    base = causal(_LENGTH) if is_causal else full(_LENGTH)

    def case(mask: Mask, **inputs: Tensor) -> LeakCase:
        return LeakCase(functools.partial(call, **inputs), ids, base & mask)

    found = {"causality": case(base)} if is_causal else {}
    keep = (torch.arange(_LENGTH) < torch.tensor(_REAL_LENGTHS)[:, None]).long()
    for name, flags in ("right padding", keep), ("left padding", keep.flip(1)):
        found[name] = case(padding(flags, rows=True), attention_mask=flags)
    positions = first_position + torch.cat([torch.arange(length) for length in _DOCUMENT_LENGTHS])
    packed = documents(ids_from_lengths(_DOCUMENT_LENGTHS))
    found["packing"] = case(packed, position_ids=positions.repeat(len(ids), 1))
    return found


def _first_position(model: Any) -> int:
    """Return a sequence's first position. RoBERTa and its kin start just past their pad id."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    pad = getattr(table, "padding_idx", None)
    return 0 if pad is None else pad + 1


def _is_causal(model: Any) -> bool:
    """Tell from the config and the class whether the model is meant to be causal."""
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
    """Draw tokens that are not special: some models treat padding or an image's token apart."""
    config = model.config.get_text_config()
    special = set()
    for name, value in (config.to_dict() | model.config.to_dict()).items():
        if name.endswith(("token_id", "token_index")):
            special.update(value if isinstance(value, list) else [value])
    vocabulary = range(getattr(config, "vocab_size", 256))
    ordinary = [token for token in vocabulary if token not in special]
    drawn = random.Random(0).choices(ordinary, k=len(_REAL_LENGTHS) * _LENGTH)
    return torch.tensor(drawn).view(-1, _LENGTH)

"""Refusing the inputs on which a model would go wrong, though it is right on others."""

from torch import nn

from keyspan import Mask
from keyspan.hf.state import Findings, findings_of, implementations


def cannot_pack(model: nn.Module, reason: str) -> ValueError:
    return ValueError(
        f"The input to {type(model).__name__} holds packed documents (by its position_ids, "
        f"cu_seq_lens_q, seq_idx or attention_mask), but {reason}. Pass one document a row."
    )


def check_packing(model: nn.Module, length: int) -> None:
    """Refuse packed rows of `length` tokens, unless each document would run as if alone."""
    if fault := findings_of(model).packing_fault:
        raise cannot_pack(model, fault)
    # These layers count along the whole row, which shows only past what the probe tries.
    for config, _ in implementations(model):
        limits = {"expert_capacity": getattr(config, "expert_capacity", None)}
        if getattr(config, "attn_temperature_tuning", False):
            limits["floor_scale"] = config.floor_scale - 1
        for name, limit in limits.items():
            if limit is not None and length > limit:
                reason = f"its {name} is counted along the row, whose {length} tokens pass {limit}"
                raise cannot_pack(model, reason)


def check_empty_rows(mask: Mask | None, findings: Findings) -> None:
    """A padded row that sees nothing gives zeros here, and an average in eager attention.

    That matters only to a model whose real tokens read their padding outside the mask.
    """
    if mask is None or not findings.reads_padding:
        return
    live = mask.row_counts() > 0
    for side in findings.reads_padding:
        rows = live if side == "right" else live.flip(-1)
        if (rows[..., :-1] & ~rows[..., 1:]).any():
            raise ValueError(
                f"attention_mask pads on the {side}, but this model's real tokens read that "
                "padding outside its attention mask, so keyspan would differ from eager attention. "
                "Pad on the other side, or batch sequences of one length."
            )

"""What an architecture is held to. Each check raises `AssertionError` where keyspan differs."""

import copy
import inspect
from typing import NamedTuple

import torch

import keyspan.hf
from tools.hf_sweep import tiny

MATCHES, UNPACKED, REFUSED = "matches", "matches, and refuses packed input", "refused"
UNPADDED, NOT_BUILT, WRONG = "matches, and refuses some padding", "not built", "WRONG"
NO_PACK = "matches, and refuses `pack=True`"

LENGTHS = (7, 1, 11)  # of the packed documents
TOLERANCE = 1e-3  # as a share of the largest value


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


def tokens(batch, length):
    return torch.randint(20, 200, (batch, length), generator=torch.Generator().manual_seed(length))


def assert_near(what, ours, theirs, tolerance=TOLERANCE):
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    assert error <= tolerance, f"{what}: off by {error:.1e}"


def with_gradients(model, logits):
    """The logits, and all weights' gradients for a fixed random loss."""
    logits = logits.float()
    loss = (logits * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))).sum()
    model.zero_grad()
    loss.backward()
    weights = model.parameters()
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
    return logits.detach(), torch.cat([gradient.float().flatten() for gradient in gradients])


def assert_same(what, ours, theirs, tolerance=TOLERANCE):
    assert_near(f"{what}, logits", ours[0], theirs[0], tolerance)
    assert_near(f"{what}, gradients", ours[1], theirs[1], tolerance)


def padded_mask(side):
    keep = torch.ones(2, 12, dtype=torch.long)
    keep[1, 6:] = 0
    return keep.flip(1) if side == "left" else keep


def padded(model, side):
    keep = padded_mask(side)
    logits = model(**tiny.inputs(model, tokens(2, 12), attention_mask=keep)).logits
    return with_gradients(model, logits[keep.bool()])


def unmasked(model, **others):
    return with_gradients(model, model(**tiny.inputs(model, tokens(2, 12), **others)).logits)


def alone(model):
    documents = tokens(1, sum(LENGTHS)).split(LENGTHS, 1)
    inputs = [tiny.inputs(model, x, attention_mask=torch.ones_like(x)) for x in documents]
    logits = [model(**each).logits for each in inputs]
    return with_gradients(model, torch.cat(logits, 1))


def packed(model, **markers):
    return with_gradients(
        model, model(**tiny.inputs(model, tokens(1, sum(LENGTHS)), **markers)).logits
    )


def markers(eager):
    """The three ways to mark documents."""
    lengths = torch.tensor(LENGTHS)
    ways = {
        "attention_mask": torch.arange(1, 4).repeat_interleave(lengths)[None],
        "cu_seq_lens_q": torch.tensor([0, *lengths.cumsum(0)], dtype=torch.int32),
    }
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    return ways | {"position_ids": positions + _first_position(eager)}


@torch.no_grad()
def _first_position(eager):
    """RoBERTa and its like count on from their pad id."""
    if "position_ids" not in inspect.signature(eager.forward).parameters:
        return 0
    arguments = tiny.inputs(eager, tokens(1, 4))
    counted = eager(**arguments, position_ids=torch.arange(4)[None]).logits
    return 0 if counted.allclose(eager(**arguments).logits) else eager.config.pad_token_id + 1


def generated(model, keep, **options):
    result = model.generate(
        input_ids=tokens(2, 12), attention_mask=keep, max_new_tokens=4, min_new_tokens=4,
        do_sample=False, pad_token_id=0, output_logits=True, return_dict_in_generate=True,
        **{"num_beams": 1} | options,
    )  # fmt: skip
    return torch.stack(result.logits)


def _check_generation(model, eager, keep):
    for cache in ("dynamic", "static"):
        try:
            expected = generated(eager, keep, cache_implementation=cache)
        except Exception:  # this architecture has no such cache
            continue
        assert_near(f"{cache} cache", generated(model, keep, cache_implementation=cache), expected)


def _check_padding(model, eager, side):
    """Whether padding on that side is taken."""
    try:
        ours = padded(model, side)
    except ValueError as error:
        if f"pads on the {side}" in str(error):
            return False
        raise
    assert_same(f"padded on the {side}", ours, padded(eager, side))
    return True


def _check_packing(model, eager):
    """The reason for refusing packed input, or None if some way of marking it is taken."""
    ways, refusals, expected = markers(eager), [], None
    for name, value in ways.items():
        try:
            ours = packed(model, **{name: value})
        except ValueError as error:
            refusals.append(str(error))
            continue
        expected = expected or alone(eager)
        assert_same(f"packed by {name}", ours, expected)
    return refusals[0].partition("but ")[2] if len(refusals) == len(ways) else None


def grouped_batch():
    """Rows that share prefixes to two depths, with padding on both sides and a hole."""
    rows, keep = tokens(5, 14), torch.ones(5, 14, dtype=torch.long)
    rows[1, :9], rows[2, :6], rows[4, :11] = rows[0, :9], rows[0, :6], rows[3, :11]
    keep[1, 11:] = keep[2, 7:9] = keep[3:, :3] = 0
    return rows, keep


def scored(model):
    """The logits of real tokens, and all gradients, with a loss that reads some padding too."""
    rows, keep = grouped_batch()
    output = model(input_ids=rows, attention_mask=keep, labels=rows.masked_fill(keep == 0, -100))
    logits = output.logits[keep.bool()]
    return with_gradients(model, logits + output.loss)


def _check_pack(kind, eager):
    """The reason why `pack=True` refuses the model, or None if it gives what `enable` gives."""
    model = keyspan.hf.enable(copy.deepcopy(eager))
    expected = scored(model) if not eager.config.is_encoder_decoder else None
    try:
        keyspan.hf.enable(model, pack=True)
    except ValueError as error:
        return str(error).partition("cannot pack: ")[2]
    assert_same("pack=True", scored(model), expected)
    rows, keep = grouped_batch()
    logits = model(input_ids=rows, attention_mask=keep, use_cache=False).logits
    assert torch.equal(logits[1, -1], logits[2, 7]), "pack=True computes padding"
    if kind != "masked":
        _check_generation(model, eager, padded_mask("left"))
    return None


def _loaded_with_keyspan(kind, eager):
    """The results by `attn_implementation="keyspan"`, or None if it raises."""
    keyspan.hf.register()
    try:
        model = tiny.from_config(kind, eager.config, "keyspan").eval()
        model.load_state_dict(eager.state_dict())
        return unmasked(model)
    except (ValueError, KeyError):  # some look up a class by the implementation's name
        return None


def judge(kind, eager):
    """How keyspan does on an eager model. A silent difference raises `AssertionError`."""
    model, loaded = copy.deepcopy(eager), _loaded_with_keyspan(kind, eager)
    random_state = torch.get_rng_state()
    try:
        keyspan.hf.enable(model)
    except ValueError as error:
        assert loaded is None, "enable refuses it, but attn_implementation does not"
        assert model.config._attn_implementation == "eager", "it was refused, but changed"
        return Outcome(REFUSED, str(error).partition("cannot run: ")[2])
    assert torch.equal(random_state, torch.get_rng_state()), "enable drew random numbers"
    # Given no mask at all, some versions of Moshi's eager attention see the future.
    expected = unmasked(eager, attention_mask=torch.ones(2, 12, dtype=torch.long))
    assert_same("without a mask", unmasked(model), expected)
    if loaded is not None:
        assert_same("loaded with keyspan", loaded, expected)
    sides = [side for side in ("left", "right") if not _check_padding(model, eager, side)]
    if kind != "masked":
        _check_generation(model, eager, padded_mask("left") | ("left" in sides))
    reason = _check_packing(model, eager)
    if sides:
        packing = "" if reason is None else ", and packed input"
        return Outcome(UNPADDED, f"{' and '.join(sides)} padding that real tokens read{packing}")
    if reason is not None:
        return Outcome(UNPACKED, reason)
    reason = _check_pack(kind, eager)
    return Outcome(MATCHES) if reason is None else Outcome(NO_PACK, reason)

"""Every form of an input gives the same mask, and what could be misread is refused."""

import numpy as np
import pytest
import torch

import keyspan as ks
from keyspan import Mask, convert
from keyspan.mask import builders


def _read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


def _tuples(values):
    return tuple(map(_tuples, values)) if isinstance(values, list) else values


NUMPY_TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4", "q", "Q", "f2", "f4", "g"]
TORCH_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TORCH_TYPES += ["bfloat16", "float16", "float64"]
FORMS = {
    "tuples": _tuples,
    "floats": lambda x: np.array(x, float).tolist(),
    "tensors in a list": lambda x: list(torch.tensor(x)),
    "arrays in a list": lambda x: list(np.array(x)),
    "read-only": _read_only,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "column-major": np.asfortranarray,
    "strided array": lambda x: np.stack([x, x], -1)[..., 0],
    "strided tensor": lambda x: torch.tensor(x)[..., None].repeat_interleave(2, -1)[..., 0],
    "needs a gradient": lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True),
    **{f"numpy {t}": lambda x, t=t: np.array(x, t) for t in NUMPY_TYPES},
    **{f"torch {t}": lambda x, t=t: torch.tensor(x).to(getattr(torch, t)) for t in TORCH_TYPES},
}
IDS, KEEP = [[1, 1, 2, 0], [3, 1, 3, 3]], [[0, 1, 1, 1], [1, 0, 1, 0]]
USES = [
    ([127, 0, 5], lambda x: ks.valid_lengths(x, 300, rows=True)),
    (IDS, lambda x: ks.valid_lengths(x, 4)),
    ([127, 2], lambda x: ks.prefix_lm(x, 300)),
    ([127, 2], lambda x: ks.window(200, 400, left=130, right=130, offset=x)),
    ([127, 2], lambda x: builders.chunked(100, 200, 400, offset=x)),
    ([127, 2], lambda x: builders.dilated(3, 200, 400, left=9, right=9, offset=x)),
    (KEEP, ks.padding),
    (KEEP, lambda x: ks.padding(x, 3, rows=True)),
    (KEEP, builders.global_tokens),
    (IDS, lambda x: ks.documents(x, pad=0)),
    (IDS, lambda x: ks.documents(KEEP, query_ids=x)),
    (IDS, lambda x: builders.shared_prefix(x, prefix=1)),
    ([[[[0, 127]]]], lambda x: Mask.from_spans(x, [[[[3, 200]]]], 300)),
    ([2, 0], lambda x: ks.valid_lengths([1, 2, 3], 3)[x, :]),
    ([100, 100], lambda x: ks.documents(convert.ids_from_lengths(x))),
    ([[1, 3], [2, 2]], lambda x: ks.documents(convert.ids_from_lengths(x))),
    ([0, 3, 127], lambda x: ks.documents(convert.ids_from_cu_seqlens(x))),
    ([126, 127, 0], lambda x: ks.documents(convert.ids_from_positions(x))),
    (IDS, lambda x: ks.documents(convert.ids_from_eos(x, 1))),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_all_forms_give_the_same_mask(form):
    for values, build in USES:
        assert build(form(values)).equal(build(values))
    three, one = form([3, 1])
    want = ks.window(3, 3, left=1, right=1, offset=1)
    assert ks.window(three, three, left=one, right=one, offset=one).equal(want)
    assert ks.valid_lengths(one, three).equal(ks.valid_lengths([1], 3))
    assert ks.documents(IDS, pad=one).equal(ks.documents(IDS, pad=1))
    assert want[:, :, one:three:one].equal(want[:, :, 1:3])
    assert all(type(size) is int for size in ks.causal(three, one).shape)


def test_bools_and_broadcast_inputs():
    for keep in (np.array(KEEP, bool), torch.tensor(KEEP).bool(), np.array(KEEP, bool).tolist()):
        assert ks.padding(keep).equal(ks.padding(KEEP))
    for ids in (np.broadcast_to(IDS[1], (2, 4)), torch.tensor(IDS[1]).expand(2, 4)):
        assert ks.documents(ids).equal(ks.documents([IDS[1]] * 2))
    assert ks.valid_lengths(range(3), 3).equal(ks.valid_lengths([0, 1, 2], 3))


def test_inputs_are_copied_and_left_alone():
    for values, build in USES:
        for given in (torch.tensor(values), np.array(values)):
            mask = build(given)
            assert given.tolist() == values
            given *= 0
            assert mask.equal(build(values))


CELLS = torch.ones(2, 2, dtype=torch.bool)
PAIR = ks.valid_lengths([1, 2], 3)
VALUE_ERRORS = {
    r"lengths holds 2\.5": lambda: ks.valid_lengths([2.5], 4),
    "lengths holds nan": lambda: ks.valid_lengths([float("nan")], 4),
    "lengths holds inf": lambda: ks.prefix_lm([float("inf")], 4),
    r"lengths holds 5\. .* 0\.\.4": lambda: ks.valid_lengths([5], 4),
    "lengths holds -1": lambda: ks.prefix_lm(-1, 4),
    "lengths holds 4294967297": lambda: ks.valid_lengths([2**32 + 1], 4),
    "lengths holds 18446744073709551615": lambda: ks.valid_lengths([2**64 - 1], 4),
    "lengths holds a number that does not fit": lambda: ks.valid_lengths([10**30], 4),
    r"lengths has shape \(1, 3\)": lambda: ks.valid_lengths([[1, 2, 3]], 4),
    r"lengths has shape \(1, 1\)": lambda: ks.prefix_lm([[1]], 4),
    "lengths is on the meta": lambda: ks.valid_lengths(torch.ones(1, device="meta"), 4),
    "keep holds 2": lambda: ks.padding([[1, 2]]),
    "keep holds -inf": lambda: ks.padding([[0, -torch.inf]]),
    "keep holds -10000": lambda: ks.padding([[0.0, -1e4]]),
    "keep is ragged": lambda: ks.padding([[1, 1], [1]]),
    r"keep has shape \(1, 1, 2\)": lambda: ks.padding([[[1, 1]]]),
    "is_global holds 3": lambda: builders.global_tokens([3, 0]),
    "left is -1.*left=None": lambda: ks.window(4, left=-1, right=0),
    "right is -1.*right=None": lambda: builders.dilated(2, 4, left=1, right=-1),
    r"left holds 1\.5": lambda: ks.window(4, left=1.5, right=0),
    "q_len is -1": lambda: ks.causal(-1),
    "kv_len is -2": lambda: ks.causal(1, -2),
    r"offset holds 0\.5": lambda: ks.causal(4, offset=0.5),
    r"offset has shape \(1, 1\)": lambda: ks.causal(4, offset=[[1]]),
    "rows=True .* q_len is 3": lambda: ks.valid_lengths([1], 3, 2, rows=True),
    "rows=True .* q_len is 4": lambda: ks.padding([[1, 1]], 4, rows=True),
    "documents without query_ids": lambda: ks.documents([[1, 1]], 3),
    "global_tokens needs": lambda: builders.global_tokens([[1, 1]], 3),
    "shared_prefix needs": lambda: builders.shared_prefix([[1, 1]], 3),
    r"query_ids has shape \(1, 1\)": lambda: ks.documents(IDS, query_ids=[[1]]),
    "pad is 9223372036854775808": lambda: ks.documents(IDS, pad=2**63),
    "pad and prefix are both 0": lambda: builders.shared_prefix(IDS, pad=0),
    "size is 0": lambda: builders.chunked(0, 4),
    "step is 0": lambda: builders.dilated(0, 4, left=1, right=1),
    "size is 2, which has no centre": lambda: builders.neighborhood(4, 4, size=2),
    r"parents\[0, 1\] is 1": lambda: builders.tree([-1, 1]),
    "parents holds -2": lambda: builders.tree([-2]),
    "kv_len is 1, below the 2 nodes": lambda: builders.tree([-1, 0], 1),
    "ends holds 5": lambda: Mask.from_spans([[[[0]]]], [[[[5]]]], 4),
    "starts holds -1": lambda: Mask.from_spans([[[[-1]]]], [[[[2]]]], 4),
    r"starts holds 0\.5": lambda: Mask.from_spans([[[[0.5]]]], [[[[2]]]], 4),
    r"starts is \(1,\)": lambda: Mask.from_spans([0], [2], 4),
    r"allowed is \(1, 2, 2\).*\n.*\[:, None\]": lambda: Mask.from_dense(CELLS[None]),
    r"blocked is \(2,\)": lambda: Mask.from_blocked(CELLS[0]),
    "do not fit in &": lambda: ks.causal(3) & ks.causal(1, 3),
    r"do not fit in \|": lambda: PAIR | ks.valid_lengths([1, 2, 3], 3),
    "index on batch holds 2": lambda: PAIR[2],
    "index on kv_len holds -4": lambda: PAIR[..., -4],
    r"index on heads holds 0\.5": lambda: PAIR[:, 0.5],
    "step on q_len is -1": lambda: PAIR[:, :, ::-1],
    "step on heads is 0": lambda: PAIR[:, ::0],
    "does not rise": lambda: PAIR[..., [1, 0]],
    "pairs or a grid": lambda: PAIR[[0, 1], :, [0, 1]],
    "one bool for each": lambda: PAIR[[True]],
    "stays 4-D, so None": lambda: PAIR[None],
    r"stays 4-D, so \(0, 0, 0, 0, 0\)": lambda: PAIR[0, 0, 0, 0, 0],
}
TYPE_ERRORS = {
    "lengths is torch.bool.*ks.padding": lambda: ks.valid_lengths([True, False], 2),
    "ids is torch.bool": lambda: ks.documents(CELLS),
    "lengths is torch.complex": lambda: ks.valid_lengths(torch.tensor([1j]), 2),
    "lengths must hold numbers": lambda: ks.valid_lengths(None, 2),
    "keep must hold numbers": lambda: ks.padding(PAIR),
    "q_len must hold numbers": lambda: ks.causal("3"),
    "q_len is torch.bool": lambda: ks.causal(True),
    r"q_len has shape \(2,\)": lambda: ks.causal([3, 4]),
    "both None": lambda: ks.causal(None),
    "rows is 'no'": lambda: ks.padding(KEEP, rows="no"),
    "keep is nested or sparse": lambda: ks.padding(CELLS.to_sparse()),
    "allowed is torch.float32": lambda: Mask.from_dense(CELLS.float()),
    "blocked is torch.int64": lambda: Mask.from_blocked(CELLS.long()),
    "& needs two masks, got a Tensor": lambda: CELLS & ks.causal(2),
    r"\| needs two masks, got a ndarray": lambda: CELLS.numpy() | ks.causal(2),
    "& needs two masks, got a NoneType": lambda: PAIR & None,
    "equal needs two masks": lambda: PAIR.equal(CELLS),
    "neither true nor false": lambda: PAIR and PAIR,
    "not iterable": lambda: list(PAIR),
    "dtype is torch.int64": lambda: PAIR.to_additive(torch.int64),
    "dtype is torch.float8": lambda: PAIR.to_additive(torch.float8_e4m3fn),
    "no dtype.*to_additive": lambda: PAIR.to(torch.float16),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_refusals(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()

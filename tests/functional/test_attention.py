"""The arguments of `attention`, and its two companions. tests/contract checks its numbers."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks
from tests.support import qkv, random_call, results

ONES = torch.ones(2, 2, 4, 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": ONES}, TypeError, "ks.padding.*Mask.from_dense"),
        ({"mask": ONES.long()}, TypeError, "mask is torch.int64"),
        ({"mask": ONES[0].bool()}, ValueError, r"batch or the heads.\nPass mask\[:, None\]"),
        ({"mask": ONES[0, 0].bool()}, ValueError, "batch or the queries"),
        ({"mask": ONES[..., :3].bool()}, ValueError, r"mask is \(2, 2, 4, 3\)"),
        ({"mask": ks.causal(1, 4)}, ValueError, r"mask is \(1, 1, 1, 4\)"),
        ({"mask": ks.valid_lengths([1, 2, 3], 4)}, ValueError, r"mask is \(3, 1, 4, 4\)"),
        ({"mask": "causal"}, TypeError, "mask is a str"),
        ({"bias": ONES.bool()}, TypeError, "bias is bool"),
        ({"bias": ONES[0]}, ValueError, "four axes"),
        ({"bias": ONES.double()}, TypeError, "bias is torch.float64"),
        ({"sinks": torch.ones(1)}, ValueError, "one logit per query head"),
        ({"softcap": 0}, ValueError, "None for no cap"),
        ({"softcap": 1e39}, ValueError, "softcap is"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "no gradient"),
        ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
        ({"backend": "flash"}, ValueError, "backend is 'flash'"),
        ({"k": ONES.half()}, TypeError, "k is torch.float16 but q"),
        ({"q": ONES.long()}, TypeError, "q is torch.int64"),
        ({"q": ONES[0]}, ValueError, r"q\[:, None\]"),
        ({"v": ONES[:, :, :3]}, ValueError, "same heads and length"),
        ({"k": torch.ones(1, 2, 4, 4)}, ValueError, "both q's batch, or 1"),
        ({"q": torch.ones(2, 3, 4, 4)}, ValueError, "3 heads"),
        ({"v": ONES.to("meta")}, ValueError, "v is on meta"),
        (dict.fromkeys("qkv", ONES.double()) | {"backend": "cpu"}, ValueError, "float64"),
        (dict.fromkeys("kv", ONES[:, :, :1].expand(2, 2, 2**31, 4)), ValueError, r"2\*\*31"),
    ],
)
def test_refusals_change_nothing(options, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        ks.attention(**dict.fromkeys("qkv", ONES) | {"dropout": 0.1} | options)
    assert torch.equal(state, torch.get_rng_state())


def test_numbers_and_masks_come_in_any_form():
    tensors, allowed = qkv(1, 2, 4, 4, 8), torch.rand(1, 1, 4, 4) < 0.7
    want = ks.attention(
        **tensors, mask=allowed, scale=0.5, softcap=2.0, sinks=torch.tensor([1.0, 2])
    )
    options = {"scale": torch.tensor(0.5), "softcap": np.int8(2), "sinks": [1, 2], "dropout": 0}
    assert torch.equal(ks.attention(**tensors, mask=allowed.numpy(), **options), want)


@pytest.mark.parametrize("backend", ["cpu", "portable", "reference"])
def test_autocast_is_as_in_pytorch(backend):
    tensors = qkv(1, 2, 20, 20, 8)
    bias = torch.full((1, 1, 1, 20), torch.finfo().min)  # -inf in bfloat16
    with torch.autocast("cpu"):
        got = results(
            ks.attention, tensors | {"v": tensors["v"].bfloat16()}, bias=bias, backend=backend
        )
        assert got["out"].dtype == sdpa(*tensors.values()).dtype == torch.bfloat16
    low = {name: x.bfloat16() for name, x in tensors.items()}
    want = results(ks.attention, low, bias=bias, backend=backend)
    assert got["q"].dtype == torch.float32
    assert all(torch.equal(got[name].bfloat16(), want[name]) for name in want)


def test_float64_passes_gradcheck():
    tensors = qkv(2, 2, 3, 5, 2, torch.float64, kv_heads=1) | {
        "bias": torch.randn(1, 2, 3, 5).double(),
        "sinks": torch.randn(2).double(),
    }
    mask = ks.causal(3, 5) & ks.valid_lengths([4, 0], 3, 5)

    def call(*inputs):
        torch.manual_seed(0)
        named = dict(zip(tensors, inputs, strict=True))
        return ks.attention(**named, mask=mask, softcap=2.0, dropout=0.2, return_lse=True)

    assert torch.autograd.gradcheck(call, [x.requires_grad_() for x in tensors.values()])


def test_results_keep_the_layout_of_their_inputs():
    inputs = {name: x.transpose(1, 2) for name, x in qkv(2, 20, 3, 3, 16).items()}
    assert all(x.transpose(1, 2).is_contiguous() for x in results(ks.attention, inputs).values())


@pytest.mark.parametrize("seed", range(12))
def test_weights_give_the_output(seed):
    tensors, options = random_call(seed, torch.float32)
    options = {name: options[name] for name in ("mask", "scale", "softcap", "score_mod")}

    def through_weights(q, k, v, **rest):
        return ks.attention_weights(q, k, **rest) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    got, want = (results(f, tensors, **options) for f in (through_weights, ks.attention))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sinks", [None, [0.0]])
def test_a_hidden_key_has_no_weight_in_a_row_of_nan(sinks):
    q, k = (
        torch.ones(1, 1, 3, 2),
        torch.tensor([0, math.nan, 0]).view(1, 1, 3, 1).expand(1, 1, 3, 2),
    )
    weights = ks.attention_weights(q, k, ks.causal(3), sinks=sinks)[0, 0]
    assert not weights.triu(1).any()
    assert weights[0, 0] == (0.5 if sinks else 1)
    assert weights[1, :2].isnan().all()


def test_too_many_weights_are_refused():
    q = torch.ones(1).expand(1, 1, 2**17, 1)
    with pytest.raises(ValueError, match=r"2\*\*33"):
        ks.attention_weights(q, q)


def test_merged_parts_equal_the_whole():
    tensors = qkv(2, 2, 30, 30, 8) | {"sinks": torch.randn(2)}
    mask = ks.causal(30) & ks.padding(torch.arange(30) >= torch.tensor([[0], [12]]))

    def in_parts(q, k, v, sinks):
        parts = [
            ks.attention(
                q, k[:, :, cut], v[:, :, cut], mask[..., cut], sinks=extra, return_lse=True
            )
            for cut, extra in ((slice(10), None), (slice(10, 11), sinks), (slice(11, 30), None))
        ]
        return ks.merge_attention(*zip(*parts, strict=True))

    torch.testing.assert_close(
        results(in_parts, tensors), results(ks.attention, tensors, mask=mask, return_lse=True)
    )


def test_merging_rows_that_see_nothing():
    parts = {
        "outputs": torch.full((2, 1, 1, 1, 3), math.nan),
        "lses": torch.full((2, 1, 1, 1), -math.inf),
    }
    got = results(ks.merge_attention, parts, d_out=parts["outputs"][0])
    assert got.pop("lse") == -math.inf
    assert not any(x.any() for x in got.values())


def test_merging_a_row_that_has_only_a_sink():
    def merged(q, k, v, sinks):
        nothing = ks.valid_lengths([0], 3)
        parts = [ks.attention(q, k, v, nothing, sinks=x, return_lse=True) for x in (sinks, None)]
        return ks.merge_attention(*zip(*parts, strict=True))[0]

    tensors = qkv(1, 1, 3, 3, 4) | {"sinks": torch.ones(1)}
    got = results(merged, tensors, d_out=torch.full((1, 1, 3, 4), math.nan))
    assert not any(x.any() for x in got.values())


def test_merging_refuses_parts_that_do_not_match():
    with pytest.raises(ValueError, match="2 outputs and 1 lses"):
        ks.merge_attention([ONES, ONES], [ONES[..., 0]])
    with pytest.raises(ValueError, match="beside"):
        ks.merge_attention([ONES], [ONES])


def test_a_mask_without_values_serves_only_inputs_without_values():
    mask = ONES.bool().to("meta")
    for call in (
        lambda x: ks.attention(x, x, x, mask),
        lambda x: ks.attention(x, x, x, mask, backend="reference"),
        lambda x: ks.attention_weights(x, x, mask),
        lambda x: ks.masked_softmax(x, mask),
    ):
        assert call(ONES.to("meta")).shape == ONES.shape
        with pytest.raises(ValueError, match="mask is on the meta device"):
            call(ONES)


def test_merging_names_what_is_not_a_list():
    with pytest.raises(TypeError, match="lses is a list_iterator"):
        ks.merge_attention([ONES], iter([ONES[..., 0]]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ks.attention_weights(x, x, ks.causal(4)),
        lambda x: ks.attention(x, x, x, ks.causal(4), backend="reference"),
    ],
)
def test_the_dense_forms_give_gradients_per_sample(call):
    samples = torch.randn(3, 1, 2, 4, 8, requires_grad=True)
    got = torch.vmap(torch.func.grad(lambda x: call(x).square().sum()))(samples)
    (want,) = torch.autograd.grad(call(samples[:, 0]).square().sum(), samples)
    torch.testing.assert_close(got, want)

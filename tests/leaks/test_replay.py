import pytest
import torch
import transformers
from torch.nn import functional as F

import keyspan as ks
from keyspan.leaks.replay import Float64Replay

X = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0)).bfloat16()


def in_place(x):
    out = x.new_zeros(2, 9, 16)
    out[:, 1:] = x / 3
    out[0].mul_(7)
    return out.mT.reshape(2, -1).float()


def grouped(x):
    offsets = torch.tensor([3, 3, 8], dtype=torch.int32)
    return torch._grouped_mm(x[0], (x.flatten(0, 1) / 3).expand(3, 16, 16).clone(), offsets)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: (x + 1000) - 1000, X.double()),
        (in_place, F.pad(X.double() / 3 * torch.tensor([7, 1]).view(2, 1, 1), (0, 0, 1, 0)).mT),
        (lambda x: F.dropout(x / 3, 0.5), X.double() / 3),
        (grouped, X[0].double() @ (X.flatten(0, 1).double() / 3)),
    ],
)
def test_results_are_those_of_float64(fn, expected):
    out = Float64Replay(drop_odd_columns=False).run(fn, X.clone())
    torch.testing.assert_close(out.flatten(), expected.flatten(), rtol=0, atol=1e-12)


def test_a_model_sees_its_own_dtypes_and_its_own_writes():
    def fn(x):
        y = x.float() / 3
        assert ((x * 2).dtype, y.dtype) == (torch.bfloat16, torch.float32)
        y.numpy()[0] = 5
        return y + 0

    assert (Float64Replay(drop_odd_columns=False).run(fn, X)[0] == 5).all()


def test_unset_memory_gets_no_float64_copy():
    def fn(x):
        for _ in range(8):
            _ = x + 2**-12  # frees copies whose values round to those of x
        out = torch.empty_like(x)
        out.view(torch.int16).copy_(x.view(torch.int16))
        return out

    assert torch.equal(Float64Replay(drop_odd_columns=False).run(fn, X), X.double())


def test_positions_that_collide_in_bfloat16_are_a_leak():
    def fn(x):
        x = x * 2
        places = torch.arange(255, 263, dtype=x.dtype)
        return F.scaled_dot_product_attention(x * 0, x, x, places <= places[:, None])

    assert (0, 1, 2) in ks.check_leaks(fn, X, ks.causal(8)).leaks


def test_a_mixture_of_experts_from_transformers_is_judged_in_bfloat16():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=8, attention_dropout=0.1, router_jitter_noise=0.01
    )
    model, ids = transformers.MixtralModel(config).bfloat16(), torch.randint(50, (2, 4))
    ks.assert_no_leaks(lambda x: model(x)[0], ids, ks.causal(4))
    report = ks.check_leaks(lambda x: model(x)[0], ids, ks.window(4, left=2, right=0))
    assert (report.leaks, report.across, report.notes) == ([(0, 3, 0), (1, 3, 0)], [], [])

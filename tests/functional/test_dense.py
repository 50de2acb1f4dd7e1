"""Higher derivatives through each interface. `tests/contract` has them on each back end."""

import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import keyspan as ks
from tests.support import run_python, same_bits

MASK = ks.causal(3) & ks.valid_lengths([2], 3, rows=True)
torch.manual_seed(0)
LAYER = ks.nn.MultiheadAttention(4, 2)  # PyTorch gets the tangent of a LayerNorm's tangent wrong


def layer(x):
    weights = {name: w.to(x.dtype) for name, w in LAYER.named_parameters()}
    return torch.func.functional_call(LAYER, weights, x[0], {"mask": MASK})


def merged(x):
    halves = [
        ks.attention(x, x[:, :, part], x[:, :, part], MASK[..., part], return_lse=True)
        for part in (slice(1), slice(1, 3))
    ]
    return ks.merge_attention(*zip(*halves, strict=True))[0]


INTERFACES = {
    "attention": lambda x: ks.attention(x, x, x, MASK),
    "drop-in": lambda x: ks.scaled_dot_product_attention(x[0], x[0], x[0], is_causal=True),
    "weights": lambda x: ks.attention_weights(x, x, MASK),
    "softmax": lambda x: ks.masked_softmax(x[..., :3], MASK),
    "merge": merged,
    "layer": layer,
}
HESSIANS = {
    "reverse twice": lambda f, x: torch.func.jacrev(torch.func.jacrev(f))(x),
    "forward twice": lambda f, x: torch.func.jacfwd(torch.func.jacfwd(f))(x),
    "forward over reverse": lambda f, x: torch.func.hessian(f)(x),
    "batched gradients": lambda f, x: torch.autograd.functional.hessian(f, x, vectorize=True),
}


def by_differences(function, x, step=1e-5):
    """The Hessian, from first derivatives in float64."""
    gradient = torch.func.grad(function)
    moves = step * torch.eye(x.numel(), dtype=torch.float64).view(-1, *x.shape)
    rows = [(gradient(x + move) - gradient(x - move)) / (2 * step) for move in moves]
    return torch.stack(rows).view(*x.shape, *x.shape)


@pytest.mark.parametrize("name", INTERFACES)
def test_hessians(name):
    def loss(x):
        return INTERFACES[name](x).sin().sum()

    x = torch.randn(1, 1, 3, 4)
    want = by_differences(loss, x.double()).float()
    for way, hessian in HESSIANS.items():
        got = hessian(loss, x)
        torch.testing.assert_close(got, want, atol=2e-4, rtol=1e-3, msg=f"{way}: {{}}".format)


@pytest.mark.parametrize("name", ["attention", "softmax"])
def test_a_tangent_through_the_backward_pass_alone(name):
    x = torch.randn(1, 1, 3, 4)
    out, pull_back = torch.func.vjp(INTERFACES[name], x)
    d_out, tangent = torch.randn(2, *out.shape)
    torch.testing.assert_close(
        torch.func.jvp(pull_back, (d_out,), (tangent,))[1], pull_back(tangent)
    )


def test_a_penalty_under_checkpointing_and_autocast():
    def penalised(attend, x):
        (first,) = torch.autograd.grad(attend(x).float().sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    x, attend = torch.randn(1, 1, 3, 4, requires_grad=True), INTERFACES["attention"]
    want = penalised(attend, x)
    assert same_bits(penalised(lambda x: checkpoint(attend, x, use_reentrant=False), x), want)
    with torch.autocast("cpu"):
        torch.testing.assert_close(penalised(attend, x), want, atol=0.1, rtol=0.1)


def test_forward_mode_in_another_thread_changes_nothing():
    x, found = torch.randn(1, 2, 3, 16), []
    thread = threading.Thread(target=lambda: found.append(ks.attention(x, x, x, MASK)))
    with forward_ad.dual_level():
        thread.start()
        thread.join()
    assert same_bits(found[0], ks.attention(x, x, x, MASK))


def test_a_first_derivative_takes_no_dense_memory():
    code = """
    import torch, keyspan as ks
    x, mask = torch.randn(1, 1, 50_000, 8), ks.window(50_000, left=3, right=0)
    print(torch.func.grad(lambda x: ks.attention(x, x, x, mask).sum())(x).isfinite().all().item())
    """
    assert run_python(code, memory_gb=2) == "True\n"

"""Which of PyTorch's kernels a common call gets on a GPU, and what else it costs.

The tensors are on the meta device, at real sizes. They have no values, so any step that made the
host wait for one would raise.
"""

import inspect
from collections import Counter

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.overrides import TorchFunctionMode

import keyspan as ks
from keyspan.backends import sdpa, upload
from keyspan.backends.contract import Problem
from keyspan.mask.core import spans_of
from keyspan.torch_internals import TorchDispatchMode, tree_leaves
from tests import gpus

N = 4096


def sdpa_kernel(platform, q, k, v, mask=None, dropout_p=0.0, is_causal=False, **options):
    """The kernel that SDPA picks. Where cuDNN's is preferred, it stands in for a fused one."""
    assert mask is None or (mask.dtype == q.dtype and mask.stride(3) == 1 and not is_causal)
    assert options["scale"] > 0
    assert dropout_p < 1
    assert q.shape[0] == k.shape[0] < 2**16
    if platform == "mps":
        return "mps"
    gpus.assert_aligned(q, k, v)
    fits_flash = q.dtype in gpus.HALVES and q.shape[3] == v.shape[3] <= 256
    if platform != "cuda without flash" and fits_flash and mask is None:
        return "flash"
    return "efficient" if q.shape[1] == k.shape[1] else "dense math"


class Kernel(torch.autograd.Function):
    """Takes the place of a fused kernel, which the meta device would split into dense steps."""

    @staticmethod
    def forward(ctx, q, k, v):
        ctx.shapes = q.shape, k.shape, v.shape
        return q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)

    @staticmethod
    def backward(ctx, d_out):
        return tuple(map(d_out.new_empty, ctx.shapes))


class CallCounter(TorchDispatchMode):
    """Counts the fused kernels, the other operators that launch work, and their largest result."""

    def __init__(self):
        super().__init__()
        self.kernels, self.operators, self.largest, self.uploads = Counter(), 0, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        results = [x for x in tree_leaves(out) if isinstance(x, torch.Tensor) and x.is_meta]
        if name == "_varlen_attn":
            gpus.assert_aligned(*args[:3])
            self.kernels["varlen"] += 1
        elif results and not (operator.is_view or "empty" in name or "varlen" in name):
            self.operators += 1
            self.largest = max(self.largest, *(x.nbytes for x in results))
        return out


def costs_of(platform, call, monkeypatch):
    """The costs of `call()` when it is made again, as each later layer makes it."""
    costs, copy = CallCounter(), upload.upload

    class Sdpa(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is not torch.ops.aten.scaled_dot_product_attention.default:
                return function(*args, **(kwargs or {}))
            costs.kernels[sdpa_kernel(platform, *args, **kwargs)] += 1
            return Kernel.apply(*args[:3])

    def counted_copy(*args):
        costs.uploads += 1
        return copy(*args)

    with gpus.pretend(platform.split()[0], flash="without" not in platform), Sdpa():
        call()
        costs.kernels.clear()
        monkeypatch.setattr(upload, "upload", counted_copy)
        with costs:
            call()
    return costs


def step(mask, batch=4, q_len=N, kv_len=N, dtype=torch.bfloat16, dim=128, **options):
    """One layer's attention with 32 query heads and 8 key heads: decoding, or else training."""
    training = q_len > 1
    shapes = (batch, q_len, 32, dim), *[(batch, kv_len, 8, dim)] * 2
    inputs = [
        torch.empty(shape, dtype=dtype, device="meta").transpose(1, 2).requires_grad_(training)
        for shape in shapes
    ]

    def call():
        out = ks.attention(*inputs, mask, **options)
        assert out.shape == inputs[0].shape
        if training:
            torch.autograd.grad(out, inputs, torch.empty_like(out))

    return call


def lengths(batch=4):
    return torch.linspace(N // 3, N, batch).long()


def left_padding(q_len=N):
    return ks.padding(torch.arange(N) >= N - lengths()[:, None], q_len) & ks.causal(q_len, N)


def documents(length=N):
    return ks.documents(torch.arange(length)[None] // 700) & ks.causal(length)


def answers_to_one_prompt():
    ids = torch.arange(8 * 1024).view(8, 1024)
    ids[:, :600] = ids[0, :600].clone()
    mask = ks.pack(ks.causal(1024), ids).mask
    return step(mask, 1, *mask.shape[2:])


CALLS = {
    "no mask": lambda: step(None),
    "causal": lambda: step(ks.causal(N)),
    "causal, float32": lambda: step(ks.causal(N), dtype=torch.float32),
    "causal, dropout": lambda: step(ks.causal(N), dropout=0.1),
    "causal, odd dim": lambda: step(ks.causal(N), dim=36, scale=-1.0),
    "padding": lambda: step(ks.valid_lengths(lengths(), N)),
    "padding, dropout": lambda: step(ks.valid_lengths(lengths(), N), dropout=0.1),
    "left padding, causal": lambda: step(left_padding()),
    "right padding, causal": lambda: step(ks.valid_lengths(lengths(), N) & ks.causal(N)),
    "documents": lambda: step(documents()),
    "window": lambda: step(ks.window(N, left=511, right=0)),
    "prefix tree": answers_to_one_prompt,
    "sinks and window": lambda: step(ks.window(N, left=511, right=0) | ks.valid_lengths([4], N)),
    "decoding": lambda: step(ks.causal(1, N, offset=700), q_len=1),
    "decoding, padded": lambda: step(left_padding(1), q_len=1),
    "bool tensor": lambda: step(torch.empty(4, 1, N, N, dtype=torch.bool, device="meta")),
    "bias": lambda: step(None, bias=torch.empty(1, 32, N, N, device="meta").bfloat16()),
}

# The fused kernels of each call with FlashAttention on NVIDIA and on AMD, and the most operators
# beside them, forward and backward together. MPS makes as many SDPA calls as AMD.
EXPECTED = {
    "no mask": ({"flash": 1}, {"flash": 1}, 0),
    "causal": ({"flash": 1}, {"flash": 1}, 47),
    "causal, float32": ({"efficient": 1}, {"efficient": 1}, 51),
    "causal, dropout": ({"flash": 1}, {"flash": 1}, 47),
    "causal, odd dim": ({"flash": 1}, {"flash": 1}, 52),
    "padding": ({"varlen": 1}, {"efficient": 1}, 8),
    "padding, dropout": ({"efficient": 1}, {"efficient": 1}, 74),
    "left padding, causal": ({"varlen": 1}, {"efficient": 2}, 64),
    "right padding, causal": ({"varlen": 2}, {"efficient": 2}, 82),
    "documents": ({"varlen": 1}, {"efficient": 3}, 52),
    "window": ({"varlen": 1}, {"efficient": 2}, 52),
    "prefix tree": ({"varlen": 1}, {"efficient": 2}, 58),
    "sinks and window": ({"efficient": 2}, {"efficient": 2}, 171),
    "decoding": ({"flash": 1}, {"flash": 1}, 0),
    "decoding, padded": ({"varlen": 1}, {"efficient": 1}, 2),
    "bool tensor": ({"efficient": 1}, {"efficient": 1}, 72),
    "bias": ({"efficient": 1}, {"efficient": 1}, 86),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("platform", ["cuda", "cuda without flash", "rocm", "mps"])
def test_the_kernels_and_operators_of_common_calls(platform, name, monkeypatch):
    on_cuda, on_rocm, operators = EXPECTED[name]
    if "enable_gqa" not in inspect.signature(varlen_attn).parameters:
        # PyTorch 2.11 needs `k` and `v` repeated for grouped heads, and their gradients summed.
        operators += (2 if "decoding" in name else 4) * on_cuda.get("varlen", 0)
    calls = sum(on_rocm.values())
    expected = {
        "cuda": on_cuda,
        "cuda without flash": {"efficient": calls},
        "rocm": on_rocm,
        "mps": {"mps": calls},
    }
    costs = costs_of(platform, CALLS[name](), monkeypatch)
    assert costs.kernels == expected[platform]
    assert costs.operators <= (operators if platform == "cuda" else 90 * calls)
    assert costs.uploads == 0


@pytest.mark.parametrize("platform", ["cuda", "mps"])
def test_the_calls_do_not_grow_with_the_batch(platform, monkeypatch):
    small, large = (
        costs_of(platform, step(ks.valid_lengths(lengths(n), N) & ks.causal(N), n), monkeypatch)
        for n in (2, 32)
    )
    assert (small.kernels, small.operators) == (large.kernels, large.operators)


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_long_packed_row_builds_no_dense_mask(platform, monkeypatch):
    length = 2**15
    costs = costs_of(platform, step(documents(length), 1, length, length, dim=8), monkeypatch)
    assert costs.largest < length**2 / 32


def test_a_batch_too_large_for_one_launch_is_cut(monkeypatch):
    batch = 70_000
    mask = ks.valid_lengths(1 + torch.arange(batch) % 4, 4)
    assert costs_of("cuda", step(mask, batch, 4, 4), monkeypatch).kernels.total() == 2


@pytest.mark.parametrize("ragged", [False, True])
def test_keys_that_all_sequences_share_are_not_copied_for_each(ragged, monkeypatch):
    mask = spans_of(ks.causal(1, N, offset=N - 1 - torch.arange(64))) if ragged else None
    q = torch.empty(64, 8, 1, 128, dtype=torch.bfloat16, device="meta")
    k = q.new_empty(1, 8, N, 128)
    problem = Problem(q, k, k, mask, None, None, None, scale=1.0, softcap=0.0, dropout=0.0)
    assert costs_of("cuda", lambda: sdpa.attention(problem), monkeypatch).largest <= k.nbytes


@pytest.mark.parametrize("platform", ["cuda", "mps"])
@pytest.mark.parametrize("function", ["masked_softmax", "masked_fill", "attention_weights"])
def test_a_dense_mask_is_computed_on_the_device(platform, function, monkeypatch):
    mask, x = left_padding(), torch.empty(4, 2, N, N, device="meta")
    call = {
        "masked_softmax": lambda: ks.masked_softmax(x, mask),
        "masked_fill": lambda: ks.masked_fill(x, mask, value=-1.0),
        "attention_weights": lambda: ks.attention_weights(x, x, mask),
    }[function]
    monkeypatch.delattr(ks.Mask, "to_dense")
    assert costs_of(platform, call, monkeypatch).uploads == 0

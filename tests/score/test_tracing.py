"""A traced function means what it means in PyTorch, or is refused."""

import math

import numpy as np
import pytest
import torch

from keyspan.score import evaluation
from keyspan.score.tracing import trace
from tests.score.expressions import on_dense, random_expression, score_function

SHAPE = (2, 3, 5, 7)
CPU = torch.device("cpu")
ALL = torch.tensor(True)


def traced(function, scores, visible=ALL):
    score_mod = trace(function, scores.dtype, CPU)
    return evaluation.modify(score_mod, scores, evaluation.all_positions(scores), visible)


def cell_by_cell(function, scores):
    cells = [function(scores[at], *torch.tensor(at)) for at in np.ndindex(scores.shape)]
    return torch.tensor([float(x) for x in cells], dtype=scores.dtype).view(scores.shape)


TABLE = torch.arange(21.0).view(3, 7)
BYTES = torch.tensor([3, 250, 0, 7, 128, 1, 2], dtype=torch.uint8)
HALF = torch.tensor(0.5)


def augmented(score, batch, head, q_idx, kv_idx):
    score = score.clone()
    score += q_idx
    score /= 2
    return score + (2 < kv_idx) + (3 - head)  # noqa: SIM300


MEANINGS = {
    "augmented": augmented,
    "floor division": lambda s, b, h, i, j: (i - j) // 2 + (i - j) // -3 + (i - j) // -1,
    "remainder": lambda s, b, h, i, j: (i - j) % 3 + 10 * ((i - j) % -3) + 7 % (j + 1),
    "floats divided": lambda s, b, h, i, j: s // 0.3 + s % -0.7 + s.div(2, rounding_mode="trunc"),
    "true division": lambda s, b, h, i, j: (h + 1) / 3 + 1 / (j + 1),
    "integer power": lambda s, b, h, i, j: 2 ** (i - j) + (-1) ** (j - i) + (i - j) ** 3,
    "float power": lambda s, b, h, i, j: 2.0 ** -(h + 1) + s**2 + s.abs().pow(s),
    "bytes wrap": lambda s, b, h, i, j: BYTES[i] - BYTES[j] + (~BYTES[j]) // 3,
    "bools": lambda s, b, h, i, j: ((i > j) + (j > 2)) * 3 + ((i > 1) * (j > 1) == (h > 0)),
    "logic": lambda s, b, h, i, j: 1 * torch.logical_and(i, s > 0) + ((i > 1) ^ ~(j > 1)),
    "casts": lambda s, b, h, i, j: (3 * s).long() + s.bfloat16().float() + i.bool().to(s.dtype),
    "negative index": lambda s, b, h, i, j: TABLE[-1 - h, i - j],
    "chained index": lambda s, b, h, i, j: TABLE[h][j] + TABLE[:, j][h] + TABLE[..., 1:][h, i],
    "slices": lambda s, b, h, i, j: TABLE[h, ::2][b] + TABLE[h].long()[-2] + TABLE[..., j][0],
    "no axes": lambda s, b, h, i, j: HALF * s + torch.tensor(2) ** h - HALF / (j + 1) + (s > HALF),
    "one entry": lambda s, b, h, i, j: s * TABLE[:, 1, None, None][h] + torch.ones(1),
    "NumPy numbers": lambda s, b, h, i, j: np.float32(0.5) * s + j * np.int64(2),
    "where": lambda s, b, h, i, j: (
        torch.where(i > j, 1, 0.5) + HALF.where(s > 0, s).where(h > 0, s)
    ),
    "fills": lambda s, b, h, i, j: s.masked_fill(i > j, -math.inf) + torch.full_like(h, 2.5),
    "clamps": lambda s, b, h, i, j: s.clamp(h, 1) + j.clamp(max=2.5) + torch.max(s, HALF),
    "dot": lambda s, b, h, i, j: torch.dot(TABLE[h], TABLE[b]) + TABLE[:, i] @ TABLE[:, j],
    "a constant": lambda s, b, h, i, j: 1.5,
    "alpha": lambda s, b, h, i, j: torch.sub(s, j, alpha=2) + torch.rsqrt(i + 1) - s.square(),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_operations_mean_what_they_do_in_pytorch(name):
    scores = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    expected = cell_by_cell(MEANINGS[name], scores)
    torch.testing.assert_close(traced(MEANINGS[name], scores), expected)


@pytest.mark.parametrize("seed", range(60))
def test_random_expressions_and_their_derivatives_equal_autograds(seed):
    source, tensors = random_expression(seed, SHAPE)
    tensors = {
        name: x.double().requires_grad_() if x.is_floating_point() else x
        for name, x in tensors.items()
    }
    function = score_function(source, tensors)
    torch.manual_seed(seed)
    scores = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
    score_mod = trace(function, scores.dtype, CPU)
    trained = [n for n, x in enumerate(score_mod.tensors) if x.requires_grad]
    leaves = [scores, *(score_mod.tensors[n] for n in trained)]
    expected = on_dense(function, scores)
    d_result = torch.randn_like(scores).masked_fill(expected == -math.inf, 0)
    wanted = torch.autograd.grad(expected, leaves, d_result, materialize_grads=True)

    positions, sums = (
        evaluation.all_positions(scores),
        evaluation.zero_gradients(score_mod.tensors, trained),
    )
    with torch.no_grad():
        result = evaluation.modify(score_mod, scores, positions, ALL)
        d_scores = evaluation.differentiate(score_mod, scores, positions, d_result, sums)
    close = {"rtol": 1e-6, "atol": 1e-6, "msg": lambda message: f"{source}\n{message}"}
    torch.testing.assert_close((result, d_scores, *sums.values()), (expected, *wanted), **close)
    result = evaluation.modify_for_autograd(score_mod, scores, expected != -math.inf)
    found = torch.autograd.grad(result, leaves, d_result, materialize_grads=True)
    torch.testing.assert_close((result, *found), (expected, *wanted), **close)


def test_new_values_leave_the_record_as_it_was():
    def scaled(gain, table):
        return trace(lambda s, b, h, i, j: gain * s + table[j], torch.float32, CPU)

    first, second = scaled(0.5, torch.zeros(3)), scaled(2.0, torch.ones(9))
    assert first.record == second.record
    assert (second.floats, second.ints, second.tensors[0].sum()) == ([2.0], [9], 9)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, b, h, i, j: s + TABLE[0, :6][j],
        lambda s, b, h, i, j: s + TABLE[0, :6][-1 - j],
        lambda s, b, h, i, j: s + i // (j - 6),
    ],
)
def test_a_fault_raises_only_in_a_visible_cell(function):
    scores = torch.zeros(SHAPE)
    assert traced(function, scores, torch.arange(7) < 6)[..., :6].isfinite().all()
    with pytest.raises(IndexError, match="in a visible cell"):
        traced(function, scores)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-1, 1)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda s, b, h, i, j: torch.erf(s), "erf"),
        (lambda s, b, h, i, j: s.cumsum(0), "cumsum"),
        (lambda s, b, h, i, j: HALF.add_(s), "in-place"),
        (lambda s, b, h, i, j: torch.nn.functional.gelu(s), "gelu"),
        (lambda s, b, h, i, j: s + (i << 1), "lshift"),
        (lambda s, b, h, i, j: torch.max(s, 0), "maximum with a number"),
        (lambda s, b, h, i, j: torch.exp(s, out=HALF), "exp with .*out"),
        (lambda s, b, h, i, j: s if i > j else 0, "Python bool"),
        (lambda s, b, h, i, j: s + [1, 2, 3][h], "Python number"),
        (lambda s, b, h, i, j: s + math.log(j), "Python number"),
        (lambda s, b, h, i, j: s + TABLE[h], r"shape \(7,\)"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], "3 indices"),
        (lambda s, b, h, i, j: s + TABLE[h, j / 2], "indexes with torch.float32"),
        (lambda s, b, h, i, j: s & j, "'and' to torch.float32"),
        (lambda s, b, h, i, j: s + j**-1, "negative power"),
        (lambda s, b, h, i, j: StraightThrough.apply(s), "autograd.Function"),
        (lambda s, b, h, i, j: i >= j, "returned a bool"),
        (lambda s, b, h, i, j: None, "returned a NoneType"),
        (TABLE, "score_mod is a Tensor"),
    ],
)
def test_anything_else_is_refused_by_its_name(function, name):
    with pytest.raises((ValueError, TypeError), match=name):
        trace(function, torch.float32, CPU)

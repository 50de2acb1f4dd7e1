"""The passes that score functions are compiled to, and the sums of their tensors' gradients."""

import ctypes
import itertools
import math

import pytest
import torch

import keyspan as ks
from keyspan.backends.cpu.score_mod import calls
from keyspan.backends.cpu.scores import PassArguments
from keyspan.score.tracing import trace
from tests import oracle
from tests.support import assert_matches_reference, qkv, results, same_bits

CPU = torch.device("cpu")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 3.0, -3.0, 0.5, -2.5, 88.5, -100.0, 200.0, 1e-40, 3e38, -4e9]
SPECIAL += [math.inf, -math.inf, math.nan]


def through_a_pass(function, *operands):
    """`function` of 64 × 64 operands, as the CPU kernels compute it."""

    def score_mod(score, batch, head, q_idx, kv_idx):
        return function(*[x[q_idx, kv_idx] for x in operands])

    prepared = calls.PreparedScoreMod(trace(score_mod, torch.float32, CPU), "kv_idx")
    scores, inputs = torch.zeros(2, 64, 64)
    cells = PassArguments(*[0] * len(PassArguments._fields))._replace(
        values=prepared.passes.score_values,
        scores=scores.data_ptr(),
        inputs=inputs.data_ptr(),
        lines=64,
        lanes=64,
    )
    ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(cells)))(prepared.passes.score_forward)(*cells)
    return scores


def floats(count):
    """Operands of all sizes, with every combination of the special values."""
    spread = torch.randn(count, 4096) * 10 ** (torch.rand(count, 4096) * 5 - 3)
    special = torch.tensor(list(itertools.product(SPECIAL, repeat=count))).T
    spread[:, : special.shape[1]] = special
    return spread.view(count, 64, 64)


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "sin", "cos", "tanh", "sigmoid", "sqrt"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_are_right_to_a_few_roundings(name, dtype):
    (x,) = floats(1)
    found = through_a_pass(getattr(torch, name), x.to(dtype))
    expected = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=4e-7, atol=1e-38, equal_nan=True)


@pytest.mark.parametrize("name", ["pow", "remainder", "floor_divide", "minimum", "maximum"])
def test_operations_on_two_floats_are_pytorchs(name):
    x, y = floats(2)
    # One at a time, since PyTorch's vector code has no remainder for a huge quotient.
    pairs = zip(x.flatten(), y.flatten(), strict=True)
    expected = torch.stack([getattr(torch, name)(*pair) for pair in pairs]).view(64, 64)
    found = through_a_pass(getattr(torch, name), x, y)
    torch.testing.assert_close(found, expected, rtol=2e-7, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_integers_wrap_and_divide_as_pytorchs(dtype):
    x, y = torch.randint(-(2**63), 2**63 - 1, (2, 64, 64)) >> torch.randint(64, (2, 64, 64))
    x, y = x.to(dtype), y.to(dtype)
    y[y == 0] = 3

    def function(x, y):
        mixed = (x // y) ^ (x % y) ^ x.div(y, rounding_mode="trunc") ^ (x * y - abs(x)) ^ x**y
        return torch.where(x < y, mixed, -torch.maximum(mixed, y)).long() % 1_000_003

    assert torch.equal(through_a_pass(function, x, y), function(x, y).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.float64])
def test_casts_round_as_pytorchs(dtype):
    (x,) = floats(1)
    x[x.abs() < 1e-4] = 0
    for found in (
        through_a_pass(lambda x: x.to(dtype) * 1.0, x),
        through_a_pass(lambda x: x * 1.0, x.to(dtype)),
    ):
        torch.testing.assert_close(found, x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_t5s_buckets_fall_where_pytorch_puts_them():
    def bucket(distance):
        return (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).long()

    distances = torch.arange(1, 4097).view(64, 64)
    assert torch.equal(through_a_pass(bucket, distances), bucket(distances).float())


READS = {
    "a table by head": ((2, 9), lambda x, b, h, i, j: x[h, (i - j).clamp(-4, 4)]),
    "one number": ((), lambda x, b, h, i, j: x * (i - j) / 500),
    "by key": ((700,), lambda x, b, h, i, j: x[j]),
    "by cell, too large to copy": ((700, 700), lambda x, b, h, i, j: x[i, j]),
    "transposed too": ((700, 700), lambda x, b, h, i, j: x[i, j] * x[j, i]),
}


@pytest.mark.parametrize("name", READS)
def test_a_tensors_gradient_has_the_same_bits_at_any_thread_count(name):
    shape, read = READS[name]
    tensors = qkv(2, 2, 700, 700, 16, kv_heads=1) | {"x": torch.randn(shape)}

    def through(attention):
        def call(x, **arguments):
            return attention(**arguments, score_mod=lambda s, *cell: s + read(x, *cell))

        return call

    mask, threads, found = ks.causal(700), torch.get_num_threads(), []
    try:
        for count in (1, 2, 3, 7):
            torch.set_num_threads(count)
            found.append(results(through(ks.attention), tensors, mask=mask))
    finally:
        torch.set_num_threads(threads)
    assert all(same_bits(got[key], found[0][key]) for got in found for key in got)
    assert_matches_reference(through(ks.attention), tensors, through(oracle.attention), mask=mask)


def test_a_hidden_nan_does_not_count_a_tensors_gradient_twice():
    """The tile is visited again, for the gradient of its queries."""
    tensors = qkv(1, 1, 40, 40, 16) | {"table": torch.randn(1, 9)}
    mask = ks.padding(torch.arange(40) != 20)

    def attend(table, **arguments):
        return ks.attention(**arguments, score_mod=ks.relative_bias(table, 40))

    clean = results(attend, tensors, mask=mask)
    tensors["k"][:, :, 20] = math.nan
    assert same_bits(results(attend, tensors, mask=mask)["table"], clean["table"])


def test_new_values_and_shapes_compile_nothing():
    def step(length, gain):
        table = torch.randn(2, length + 1, requires_grad=True)
        relative = ks.relative_bias(table, length)
        out = ks.attention(
            **qkv(1, 2, length, length, 8), score_mod=lambda *x: relative(*x) ** gain
        )
        out.sum().backward()
        return calls._compile.cache_info().misses

    assert step(20, 2) == step(30, 3)

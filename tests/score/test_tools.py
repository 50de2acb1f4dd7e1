"""Score functions under PyTorch's tools."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import keyspan as ks
from keyspan.score import evaluation
from keyspan.score.tracing import trace
from tests import oracle
from tests.score.test_tracing import MEANINGS, SHAPE, traced
from tests.support import qkv, results


def attend(q, k, v, table, bias=None, attention=ks.attention):
    relative = ks.relative_bias(table, q.shape[2])

    def score_mod(score, b, h, i, j):
        return torch.where(~(j > i), relative(0.7 * score, b, h, i, j).tanh(), -torch.inf)

    return attention(q, k, v, bias=bias, score_mod=score_mod).float()


def by_the_oracle(*arguments, **tensors):
    return attend(*arguments, **tensors, attention=oracle.attention)


def by_the_weights(*arguments, **tensors):
    def attention(q, k, v, **options):
        return ks.attention_weights(q, k, **options) @ v

    return attend(*arguments, **tensors, attention=attention)


def tensors():
    return qkv(2, 2, 20, 20, 8) | {"table": torch.randn(2, 9), "bias": torch.randn(1, 2, 20, 1)}


@pytest.mark.parametrize("function", [attend, by_the_weights])
def test_one_graph_serves_any_values(function):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for given in (tensors(), tensors()):
        assert_close(results(compiled, given), results(by_the_oracle, given))
    assert counter.frame_count == 1


def test_numbers_that_change_compile_once_more_and_no_further():
    def scaled(q, gain, shift):
        return ks.attention(q, q, q, score_mod=lambda s, b, h, i, j: gain * s + (j + shift) % 3)

    torch.compiler.reset()
    counter, q = CompileCounterWithBackend("aot_eager"), torch.randn(1, 2, 20, 8)
    compiled = torch.compile(scaled, fullgraph=True, backend=counter)
    for step in range(2, 7):
        assert_close(compiled(q, step / 7, step), scaled(q, step / 7, step))
    assert counter.frame_count == 2


def test_the_compiler_follows_every_operation():
    def trace_all(scores):
        return [trace(function, scores.dtype, scores.device) for function in MEANINGS.values()]

    scores = torch.randn(SHAPE)
    found = torch.compile(trace_all, fullgraph=True, backend="eager")(scores)
    for score_mod, function in zip(found, MEANINGS.values(), strict=True):
        result = evaluation.modify(score_mod, scores, evaluation.all_positions(scores), None)
        assert_close(result, traced(function, scores))


def test_an_index_out_of_range_raises_in_a_graph_too():
    def weights(q, table):
        return ks.attention_weights(q, q, score_mod=lambda s, b, h, i, j: s + table[j])

    compiled = torch.compile(weights, fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.ones(1, 1, 5, 4), torch.ones(4))


def test_transforms_and_higher_derivatives():
    q, k, v, table, bias = tensors().values()

    def derivatives(function):
        def loss(table, bias):
            return function(q, k, v, table, bias).square().sum()

        gradient = torch.func.grad(loss, (0, 1))
        batch = torch.stack([table, -table]), torch.stack([bias, 2 * bias])
        return (
            torch.vmap(gradient)(*batch),
            torch.func.grad(lambda *x: torch.vmap(loss)(*x).sum(), (0, 1))(*batch),
            torch.func.vjp(loss, table, bias)[1](torch.tensor(1.0)),
            torch.func.jvp(loss, (table, bias), (table, bias)),
            torch.func.grad(lambda x: gradient(x, bias)[0].square().sum())(table),
            torch.autograd.functional.jacobian(loss, (table, bias), vectorize=True),
        )

    assert_close(derivatives(attend), derivatives(by_the_oracle), atol=1e-4, rtol=1e-4)


def test_the_compiler_follows_abs_and_a_dot_of_dynamic_rows():
    def score_mod(score, batch, head, q_idx, kv_idx):
        score += head**2 * abs(score) - abs(q_idx - kv_idx)
        score = score + torch.dot(rows[head], rows[0])
        return score.masked_fill(~(q_idx >= kv_idx), 1.0) * (kv_idx != 2)

    def run(x):
        return ks.attention(x, x, x, score_mod=score_mod)

    x, rows = torch.randn(1, 2, 5, 8), torch.randn(2, 3)
    assert_close(torch.compile(run, backend="eager", fullgraph=True, dynamic=True)(x), run(x))


def test_a_strict_export_follows_operators_and_dynamic_sizes():
    class Model(torch.nn.Module):
        def forward(self, x):
            def score_mod(score, batch, head, q_idx, kv_idx):
                return score + (x.shape[2] - kv_idx) * q_idx / x.shape[2]

            return ks.attention(x, x, x, score_mod=score_mod)

    example, shapes = (torch.randn(1, 2, 5, 8),), [{2: torch.export.Dim("length")}]
    program = torch.export.export(Model(), example, dynamic_shapes=shapes, strict=True)
    x = torch.randn(1, 2, 9, 8)
    assert_close(program.module()(x), Model()(x))


def test_an_exported_program_takes_other_lengths():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(2, 9))

        def forward(self, x):
            return attend(x, x, x, self.table)

    model, file, dynamic = Model(), io.BytesIO(), torch.export.Dim.DYNAMIC
    shapes = [{0: dynamic, 2: dynamic}]
    program = torch.export.export(model, (torch.randn(2, 2, 20, 8),), dynamic_shapes=shapes)
    torch.export.save(program, file)
    x = torch.randn(3, 2, 33, 8)
    assert_close(torch.export.load(file).module()(x), by_the_oracle(x, x, x, model.table))


def test_onnx_runtime_runs_it_and_raises_out_of_range():
    pytest.importorskip("onnxruntime")

    class Model(torch.nn.Module):
        def forward(self, x, table, buckets):
            def score_mod(score, b, h, i, j):
                return torch.where(
                    j <= i, score.tanh() + table[h, buckets[(i - j) // 2]], -torch.inf
                )

            return ks.attention(x, x, x, score_mod=score_mod)

    model, given = Model().eval(), (torch.randn(1, 2, 9, 8), torch.randn(2, 4))
    buckets = torch.tensor([0, 3, -1, 2, 2])
    program = torch.onnx.export(model, (*given, buckets), dynamo=True, verbose=False)
    assert_close(program(*given, buckets)[0], model(*given, buckets))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        program(*given, buckets + 1)


def test_a_tensor_whose_storage_was_freed_is_refused():
    q, table = torch.randn(1, 2, 5, 8), torch.randn(2, 5)
    table.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="A tensor that score_mod reads needs 40 bytes"):
        ks.attention(q, q, q, score_mod=lambda score, b, h, i, j: score + table[h, j])


def test_tensors_from_inference_mode_can_be_used_in_training():
    def gradient(inference):
        with torch.inference_mode(inference):
            options = {"bias": torch.eye(5)[None, None], "sinks": torch.ones(2)}
            options["score_mod"] = ks.alibi(torch.tensor([0.5, 1]), 5, offset=[1])
        return torch.autograd.grad(ks.attention(q, q, q, **options).square().sum(), q)[0]

    q = torch.randn(1, 2, 5, 8, requires_grad=True)
    assert torch.equal(gradient(True), gradient(False))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_jit_trace_is_refused():
    alibi = ks.alibi([1.0], 5)
    with pytest.raises(ValueError, match="cannot record a score_mod"):
        torch.jit.trace(lambda q: ks.attention(q, q, q, score_mod=alibi), torch.randn(1, 1, 5, 8))


def test_an_index_into_a_numpy_array_is_refused():
    q, slopes = torch.randn(1, 2, 5, 8), torch.ones(2).numpy()
    with pytest.raises(ValueError, match="Make the array a tensor"):
        ks.attention(q, q, q, score_mod=lambda score, b, h, i, j: score + slopes[h])

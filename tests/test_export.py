"""Exported programs and ONNX models obey new masks, at new batches and lengths."""

import io
import math

import pytest
import torch
from torch.export import Dim

import keyspan as ks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
BATCH, LENGTH = Dim("batch"), Dim("length")


class Model(torch.nn.Module):
    """`function(self, x, keep)`, for `(batch, length, 8)` tokens and a tokenizer's mask."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.encoder = ks.nn.EncoderLayer(8, 2, 16)
        self.decoder = ks.nn.DecoderLayer(8, 2, 16, cross_attention=True, rotary=ks.nn.Rotary())
        self.sinks = torch.nn.Parameter(torch.randn(2))
        self.eval()

    def forward(self, x, keep):
        return self.function(self, x, keep)


def heads(x):
    return x.unflatten(2, (2, 4)).transpose(1, 2)


def cells_of(keep):
    return (keep[:, :, None] * keep[:, None]).bool()[:, None]


def bool_tensor(model, x, keep):
    x = heads(x)
    return ks.attention(x, x[:, :1], x[:, :1], cells_of(keep))


def features(model, x, keep):
    x, mask = heads(x), ks.padding(keep, rows=True) & ks.causal(keep.shape[1])
    bias = keep.cumsum(1)[:, None, None].float()
    return ks.attention(x, x, x, mask, bias=bias, softcap=3.0, sinks=model.sinks, return_lse=True)


def drop_in(model, x, keep):
    x, attend = heads(x), ks.scaled_dot_product_attention
    hidden = torch.zeros_like(keep, dtype=x.dtype).masked_fill(keep == 0, -math.inf)
    y = attend(x, x, x, cells_of(keep))
    return y, attend(y, y, y, is_causal=True), attend(y[:, 0], y[:, 0], y[:, 0], hidden[:, None])


def layers(model, x, keep):
    memory = model.encoder(x, mask=cells_of(keep))
    mask = ks.padding(keep, rows=True)
    return model.decoder(x, memory, mask=mask, memory_mask=ks.padding(keep))


def textbook(model, x, keep):
    x = x.nan_to_num()
    weights = ks.attention_weights(heads(x), heads(x), ks.padding(keep))
    return weights, ks.masked_softmax(x @ x.mT, lengths=keep.sum(1))


def builders(model, x, keep):
    length, lengths = keep.shape[1], keep.sum(1)
    masks = [
        ks.window(length, left=1, right=2, offset=lengths - 3) | ks.chunked(3, length),
        ks.valid_lengths(lengths, length, rows=True).complement(),
        ks.valid_lengths(keep.cumsum(1), length),
        ks.documents(keep.cumsum(1), pad=0) & ks.prefix_lm(lengths, length),
        ks.global_tokens(keep),
        ks.shared_prefix(keep.cumsum(1), pad=2),
        ks.Mask.from_blocked(cells_of(keep))[:, :, -1:],
        ks.padding(keep)[:, :, [0, -1]],
    ]
    return [mask.to_dense() for mask in masks] + [masks[0].row_counts(), masks[0].key_counts()]


def batch_of(batch, length):
    """Tokens whose padding is NaN and has holes. The last of several sequences is all padding."""
    keep = (torch.rand(batch, length) < 0.7).long()
    keep[0, 0] = 1
    keep[1:][-1:] = 0
    return torch.randn(batch, length, 8).masked_fill(keep[..., None] == 0, math.nan), keep


def exported(model, inputs, dynamic_shapes, strict=False):
    file = io.BytesIO()
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes, strict=strict)
    torch.export.save(program, file)
    return torch.export.load(file).module()


def in_onnx(model, inputs, dynamic_shapes):
    runtime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(model, inputs, dynamic_shapes=dynamic_shapes, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = runtime.InferenceSession(program.model_proto.SerializeToString())

    def run(*tensors):
        feed = {
            port.name: x.numpy()
            for port, x in zip(program.model.graph.inputs, tensors, strict=True)
        }
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    return run


def as_list(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


@pytest.mark.parametrize("export", [exported, in_onnx])
@pytest.mark.parametrize("function", [bool_tensor, features, drop_in, layers, textbook, builders])
def test_any_batch_length_and_mask(export, function):
    model, example = Model(function), (torch.randn(3, 5, 8), torch.ones(3, 5, dtype=torch.int64))
    run = export(model, example, [{0: BATCH, 1: LENGTH}] * 2)
    for sizes in (3, 5), (4, 70), (1, 9), (2, 1):
        inputs = batch_of(*sizes)
        torch.testing.assert_close(as_list(run(*inputs)), as_list(model(*inputs)))


def test_strict_export():
    model = Model(layers)
    run = exported(model, batch_of(3, 5), [{0: BATCH, 1: LENGTH}] * 2, strict=True)
    inputs = batch_of(4, 9)
    torch.testing.assert_close(run(*inputs), model(*inputs))


def given_mask(model, x, mask):
    return model.encoder(x, mask=mask)


def masked_batch(*sizes):
    x, keep = batch_of(*sizes)
    return x, ks.padding(keep, rows=True)


def test_a_mask_as_an_input():
    model, shapes = Model(given_mask), torch.export.AdditionalInputs()
    shapes.add(masked_batch(3, 5))
    shapes.add(masked_batch(4, 9))
    run = exported(model, masked_batch(3, 5), shapes)
    inputs = masked_batch(2, 30)
    torch.testing.assert_close(run(*inputs), model(*inputs))


@pytest.mark.parametrize("export", [exported, in_onnx])
def test_a_mask_as_a_constant(export):
    near = ks.window(5, left=1, right=0)

    def function(model, x, keep):
        x = heads(x.nan_to_num())
        return ks.attention(x, x, x, near), ks.attention(x, x, x, near & ks.padding(keep))

    model, inputs = Model(function), batch_of(4, 5)
    run = export(model, batch_of(3, 5), [{0: BATCH}] * 2)
    torch.testing.assert_close(as_list(run(*inputs)), as_list(model(*inputs)))


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (given_mask, masked_batch, "cannot be an input"),
        (lambda _, x, keep: ks.tree(keep * 0 - 1).to_dense(), batch_of, "no form in ONNX"),
        (lambda _, x, keep: ks.attention(*[heads(x)] * 3, dropout=0.5), batch_of, "eval"),
    ],
)
def test_what_onnx_cannot_hold_is_refused(function, inputs, message):
    pytest.importorskip("onnxscript")
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        torch.onnx.export(Model(function), inputs(3, 5), verbose=False)


@pytest.mark.parametrize("function", [features, layers])
def test_gradients_per_sample_with_a_mask_each(function):
    model, (x, keep) = Model(function), batch_of(4, 9)
    weights = dict(model.named_parameters())

    def loss(weights, x, keep):
        out = torch.func.functional_call(model, weights, (x[None], keep[None]))
        return as_list(out)[0].sin().sum()

    got = torch.vmap(torch.func.grad(loss, (0, 1)), (None, 0, 0))(weights, x, keep)
    for sample in range(4):
        want = torch.func.grad(loss, (0, 1))(weights, x[sample], keep[sample])
        own = {name: each[sample] for name, each in got[0].items()}, got[1][sample]
        torch.testing.assert_close(own, want, atol=1e-4, rtol=1e-4)


def test_an_exported_program_refuses_forward_mode():
    x, keep = torch.randn(2, 3, 8, requires_grad=True), torch.ones(2, 3, dtype=torch.int64)
    run = exported(Model(bool_tensor), (x, keep), None)
    with pytest.raises(RuntimeError, match="no forward mode"):
        torch.func.jvp(lambda x: run(x, keep), (x,), (x,))


def test_a_page_table_has_a_dynamic_batch():
    class Step(torch.nn.Module):
        def forward(self, q, pool, table, lengths):
            return ks.attention(q, pool, pool, ks.paged(table, lengths, 1, 8, page_size=2))

    def inputs(batch):
        table = torch.rand(batch, 4).argsort(1)
        return torch.randn(batch, 2, 1, 4), torch.randn(1, 2, 8, 4), table, torch.arange(batch)

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(Step(), inputs(3), dynamic_shapes=[batch, None, batch, batch])
    other = inputs(7)
    torch.testing.assert_close(program.module()(*other), Step()(*other))

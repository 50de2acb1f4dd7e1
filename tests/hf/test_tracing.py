"""Enabled models under `torch.export`, ONNX and `torch.func`, against eager attention."""

import pytest
import torch
from torch.export import Dim

import keyspan.hf
from tests.hf.models import MARKERS, NUMBERS, POSITIONS, TOKENS, assert_close, eager, pair
from tests.test_export import as_list, exported, in_onnx
from tools.hf_sweep import tiny
from tools.hf_sweep.checks import tokens

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
SIZES = {0: Dim("batch"), 1: Dim("length", max=32)}


class Logits(torch.nn.Module):
    def __init__(self, model, names=("attention_mask",)):
        super().__init__()
        self.model, self.names = model, names
        self.eval()

    def forward(self, ids, others):
        arguments = tiny.inputs(self.model, ids, **dict(zip(self.names, others, strict=True)))
        return self.model(**arguments, use_cache=False).logits


def padded(batch, length):
    """Rows with padding on the right, and on the left of the first."""
    keep = (torch.arange(length) < torch.randint(3, length + 1, (batch, 1))).long()
    keep[0, 0] = 0
    return tokens(batch, length), keep


def export_logits(export, model, names=("attention_mask",)):
    ids = tokens(3, 6)
    others = [torch.arange(6).repeat(3, 1) if "pos" in n else torch.ones_like(ids) for n in names]
    run = export(Logits(model, names), (ids, others), [SIZES, [SIZES] * len(names)])
    if export is exported:
        return lambda ids, *others: run(ids, list(others))
    return lambda *inputs: as_list(run(*inputs))[0]


@pytest.mark.parametrize(
    ("export", "name", "pack"),
    [
        (exported, "llama", True),
        (exported, "gemma3", False),
        (exported, "t5", False),
        (in_onnx, "llama", False),
        (in_onnx, "bert", True),
    ],
)
def test_a_new_mask_is_obeyed(export, name, pack):
    run = export_logits(export, keyspan.hf.enable(eager(name), pack=pack))
    for sizes in (3, 6), (1, 4), (4, 20):
        ids, keep = padded(*sizes)
        assert_close(run(ids, keep)[keep > 0], Logits(eager(name))(ids, [keep])[keep > 0])


@pytest.mark.parametrize("export", [exported, in_onnx])
def test_documents_are_refused_when_the_model_runs(export):
    (model, reference), names = pair("gpt2"), ("attention_mask", "position_ids")
    run = export_logits(export, model, names)
    ones, slots = torch.ones_like(TOKENS), torch.arange(12)[None]
    keep = (slots % 5 > 1).long()
    ordinary = [(ones, slots + slots // 4), (ones, 0 * slots), (keep, keep.cumsum(1) * keep)]
    for mask, positions in ordinary:
        want = Logits(reference, names)(TOKENS, [mask, positions])
        assert_close(run(TOKENS, mask, positions)[mask > 0], want[mask > 0])
    for marks in (NUMBERS, slots), (ones, POSITIONS), ((slots != 4).long(), POSITIONS):
        with pytest.raises(Exception, match=r"marks packed documents|out of data bounds"):
            run(TOKENS, *marks)


def test_the_model_itself_exports_with_keywords():
    (model, reference), (ids, keep) = pair("bert"), padded(3, 6)
    keywords = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    program = torch.export.export(
        model, (), keywords, dynamic_shapes=dict.fromkeys(keywords, SIZES)
    )
    got = program.module()(input_ids=ids, attention_mask=keep).logits
    assert_close(got[keep > 0], reference(ids, keep).logits[keep > 0])


@pytest.mark.parametrize("pack", [False, True])
def test_derivatives(pack):
    ids, keep = padded(2, 6)
    embeddings = eager("llama").get_input_embeddings()(ids).detach()

    def derivatives(model):
        def loss(x, keep):
            logits = model(inputs_embeds=x, attention_mask=keep, use_cache=False).logits
            return (logits.sin() * keep[..., None]).mean()

        x = embeddings.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(x, keep), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), x)
        tangent = torch.func.jvp(lambda x: loss(x, keep), (embeddings,), (embeddings.cos(),))
        each = torch.vmap(torch.func.grad(loss))(embeddings[:, None], keep[:, None])
        return second, tangent, each

    assert_close(
        derivatives(keyspan.hf.enable(eager("llama"), pack=pack)), derivatives(eager("llama"))
    )


@pytest.mark.parametrize("marker", MARKERS)
def test_forward_mode_keeps_documents_apart(marker):
    model, reference = pair("llama")
    x = reference.get_input_embeddings()(TOKENS).detach()

    def ours(x):
        return model(inputs_embeds=x, use_cache=False, **{marker: MARKERS[marker] + 0}).logits

    def theirs(x):
        return torch.cat([reference(inputs_embeds=part).logits for part in x.split([5, 7], 1)], 1)

    assert_close(*(torch.func.jvp(function, (x,), (x.cos(),)) for function in (ours, theirs)))

import pytest
import torch
from torch import nn

from keyspan.nn import DecoderLayer
from keyspan.nn.linear import call_linear
from tests.nn.models import close, gradients, in_steps


@pytest.mark.parametrize("bias", [True, False])
def test_a_wide_layer_decodes_as_its_full_pass(bias):
    layer = DecoderLayer(384, 6, 512, bias=bias)
    x, memory = torch.randn(3, 5, 384, requires_grad=True), torch.randn(3, 4, 384)
    with torch.profiler.profile() as profile:
        out = in_steps(layer, x, [3, 1, 0, 1], memory)
    assert any(event.name.endswith("bmm") for event in profile.events())
    expected = layer(x, memory)
    close(out, expected)
    close(gradients(out, x, layer), gradients(expected, x, layer))


def test_hooks_and_patches_on_a_linear_module_are_obeyed():
    module, x = nn.Linear(512, 512), torch.randn(1, 1, 512)
    expected = -module(x)
    for register in module.register_forward_hook, nn.modules.module.register_module_forward_hook:
        with register(lambda _, inputs, out: -out):
            assert torch.equal(call_linear(module, x, cached=True), expected)
    module.forward = torch.neg
    assert torch.equal(call_linear(module, x, cached=True), -x)

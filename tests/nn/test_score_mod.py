"""A score function in the layers gets the caller's indices, whatever is gathered or cached."""

import pytest
import torch
from torch.testing import assert_close

import keyspan as ks

KEEP = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1, 0]]).bool()


def lookup(table):
    return lambda score, batch, head, q_idx, kv_idx: score + table[batch, head, q_idx, kv_idx]


@pytest.mark.parametrize("keep", [KEEP, KEEP.sort(1).values], ids=["holes", "left padding"])
def test_an_encoder_equals_torchs_with_a_dense_bias(keep):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    theirs = torch.nn.TransformerEncoder(layer, 2)
    x, table = torch.randn(2, 7, 16), torch.randn(2, 2, 7, 7, requires_grad=True)
    bias = table.masked_fill(~keep[:, None, None], -torch.inf).flatten(0, 1)
    expected = theirs(x, bias)[keep]
    ours = ks.nn.Encoder.from_torch(theirs)
    found = ours(x, mask=ks.padding(keep, rows=True), score_mod=lookup(table))[keep]
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(out[:, 0].sum(), table) for out in (found, expected)])


def test_cross_attention_and_its_recorded_weights():
    theirs = torch.nn.MultiheadAttention(16, 2, batch_first=True)
    x, memory, table = torch.randn(2, 3, 16), torch.randn(2, 7, 16), torch.randn(2, 2, 3, 7)
    bias = table.masked_fill(~KEEP[:, None, None], -torch.inf).flatten(0, 1)
    expected = theirs(x, memory, memory, attn_mask=bias, average_attn_weights=False)
    ours = ks.nn.MultiheadAttention.from_torch(theirs)
    with ks.nn.record_weights(ours) as weights:
        out = ours(x, memory, mask=ks.padding(KEEP, 3), score_mod=lookup(table))
    assert_close((out, weights[""]), expected)


def test_cached_steps_equal_one_call_and_the_memory_is_left_alone():
    decoder = ks.nn.Decoder([ks.nn.DecoderLayer(16, 2, 32) for _ in range(2)])
    x, memory, table = torch.randn(2, 7, 16), torch.randn(2, 20, 16), torch.randn(2, 2, 7, 7)
    whole = decoder(x, memory, mask=ks.padding(KEEP), score_mod=lookup(table))
    cache = ks.nn.KVCache()
    for start, end in (0, 4), (4, 5), (5, 7):
        mask, score_mod = ks.padding(KEEP[:, :end], end - start), lookup(table[:, :, start:])
        step = decoder(x[:, start:end], memory, mask=mask, cache=cache, score_mod=score_mod)
        assert_close(step, whole[:, start:end])


def test_a_wrapper_can_give_one_layer_its_own_function():
    class WithAlibi(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = ks.nn.EncoderLayer(16, 2, 32)

        def forward(self, x, mask):
            return self.layer(x, mask=mask, score_mod=alibi)

    alibi, wrapper, x = ks.alibi([0.5, 0.25], 7), WithAlibi(), torch.randn(2, 7, 16)
    encoder, mask = ks.nn.Encoder([wrapper]), ks.padding(KEEP, rows=True)
    assert_close(encoder(x, mask=mask), wrapper(x, mask))
    with pytest.raises(ValueError, match="both to a module and to a part"):
        encoder(x, mask=mask, score_mod=alibi)

"""`keyspan.nn` against the `torch.nn` modules that it was converted from."""

import warnings

import torch
from torch import nn
from torch.nn.functional import linear, scaled_dot_product_attention

import keyspan as ks
from benchmarks.race import race, report

DIM, HEADS, HIDDEN = 512, 8, 2048
BATCH, SLOTS = 8, 512
RAGGED = [512, 356, 250, 180, 130, 96, 70, 44]  # 40% of the slots
WHOLE = [SLOTS] * BATCH


def flags(lengths, slots=SLOTS):
    return torch.arange(slots) < torch.tensor(lengths)[:, None]


def agree(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * b.abs().max().item())


def training(lengths, dropout):
    """Forward and backward. keyspan builds its masks inside the step; torch gets them prebuilt."""
    theirs = nn.TransformerDecoderLayer(DIM, HEADS, HIDDEN, dropout, batch_first=True)
    ours = ks.nn.DecoderLayer.from_torch(theirs)
    x, memory = (torch.randn(BATCH, SLOTS, DIM, requires_grad=True) for _ in range(2))
    keep, memory_keep = flags(lengths), flags(lengths[3:] + lengths[:3])
    d_out = torch.randn_like(x) * keep[..., None]
    masks = {"tgt_mask": ~ks.causal(SLOTS).to_dense()[0, 0], "tgt_is_causal": True}
    if not keep.all():
        masks |= {"tgt_key_padding_mask": ~keep, "memory_key_padding_mask": ~memory_keep}

    def run_ours():
        mask, memory_mask = ks.padding(keep, rows=True), ks.padding(memory_keep, SLOTS)
        return ours(x, memory, mask=mask, memory_mask=memory_mask)

    def step(layer, run):
        return torch.autograd.grad(run(), [x, memory, *layer.parameters()], d_out)

    def run_theirs():
        return theirs(x, memory, **masks)

    ours.eval(), theirs.eval()
    agree(run_ours()[keep], run_theirs()[keep])
    ours.train(), theirs.train()
    runners = {
        "keyspan": lambda: step(ours, run_ours),
        "torch.nn": lambda: step(theirs, run_theirs),
    }
    return race(runners, rounds=3)


@torch.inference_mode()
def encoder_inference(lengths):
    """With padding on the right, torch takes its fast path through nested tensors."""
    theirs = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(DIM, HEADS, HIDDEN, batch_first=True), 2, mask_check=False
    ).eval()
    ours = ks.nn.Encoder.from_torch(theirs)
    keep = flags(lengths, max(lengths))
    x, padding = torch.randn(*keep.shape, DIM), None if keep.all() else ~keep
    runners = {
        "keyspan": lambda: ours(x, mask=ks.padding(keep, rows=True)),
        "torch.nn": lambda: theirs(x, src_key_padding_mask=padding),
    }
    agree(*(run() for run in runners.values()))  # zeros at padding show that it took that path
    return race(runners, rounds=3)


class CachedByHand:
    """A post-norm `torch.nn` decoder, which has no cache, with one that is allocated in full."""

    def __init__(self, decoder, memory, slots):
        self.layers, self.length = decoder.layers, 0
        batch, _, self.dim = memory.shape
        self.own = torch.empty(len(self.layers), 2, batch, HEADS, slots, self.dim // HEADS)
        self.memory = [
            self.project(layer.multihead_attn, memory, slice(self.dim, None)).contiguous()
            for layer in self.layers
        ]

    @staticmethod
    def project(module, x, rows):
        out = linear(x, module.in_proj_weight[rows], module.in_proj_bias[rows])
        return out.unflatten(2, (-1, HEADS, module.head_dim)).permute(2, 0, 3, 1, 4)

    @staticmethod
    def attend(module, q, k, v, causal=False):
        out = scaled_dot_product_attention(q, k, v, is_causal=causal)
        return module.out_proj(out.transpose(1, 2).flatten(2))

    def __call__(self, x):
        start, self.length = self.length, self.length + x.shape[1]
        for layer, own, memory in zip(self.layers, self.own, self.memory, strict=True):
            qkv = self.project(layer.self_attn, x, slice(None))
            own[:, :, :, start : self.length] = qkv[1:]
            keys = own[:, :, :, : self.length]
            x = layer.norm1(x + self.attend(layer.self_attn, qkv[0], *keys, causal=start == 0))
            (q,) = self.project(layer.multihead_attn, x, slice(self.dim))
            x = layer.norm2(x + self.attend(layer.multihead_attn, q, *memory))
            x = layer.norm3(x + layer.linear2(layer.linear1(x).relu()))
        return x


@torch.inference_mode()
def decoding(batch, prompt, steps=24, source=128, dim=DIM):
    """A prompt, then one token at a time. `torch.nn` alone has to run the whole prefix again."""
    theirs = nn.TransformerDecoder(
        nn.TransformerDecoderLayer(dim, HEADS, 4 * dim, batch_first=True), 2
    ).eval()
    ours = ks.nn.Decoder.from_torch(theirs)
    x, memory = torch.randn(batch, prompt + steps, dim), torch.randn(batch, source, dim)
    chunks, future = x.split([prompt] + [1] * steps, 1), ~ks.causal(x.shape[1]).to_dense()[0, 0]

    def cached():
        cache = ks.nn.KVCache()
        return [ours(chunk, memory, cache=cache)[:, -1] for chunk in chunks]

    def again():
        ends = range(prompt, prompt + steps + 1)
        return [theirs(x[:, :n], memory, future[:n, :n], tgt_is_causal=True)[:, -1] for n in ends]

    def by_hand():
        decoder = CachedByHand(theirs, memory, prompt + steps)
        return [decoder(chunk)[:, -1] for chunk in chunks]

    runners = {"keyspan": cached, "torch.nn": again, "SDPA cached by hand": by_hand}
    for peer in (again, by_hand):
        agree(torch.stack(cached()), torch.stack(peer()))
    return race(runners, rounds=3)


CASES = {
    "DecoderLayer step, 40% real": lambda: training(RAGGED, 0.0),
    "DecoderLayer step, 40% real, dropout 0.1": lambda: training(RAGGED, 0.1),
    "DecoderLayer step, unpadded": lambda: training(WHOLE, 0.0),
    "Encoder inference, 40% real": lambda: encoder_inference(RAGGED),
    "Encoder inference, 32 sentences of 8 to 39": lambda: encoder_inference(list(range(8, 40))),
    "Encoder inference, unpadded": lambda: encoder_inference(WHOLE),
    "Decoder, 32 tokens then 24 steps, batch 1": lambda: decoding(1, 32),
    "Decoder, 32 tokens then 24 steps, batch 8": lambda: decoding(8, 32),
    "The same, batch 1, 64 features": lambda: decoding(1, 32, dim=64),
}


def main():
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    for label, case in CASES.items():
        torch.manual_seed(0)
        report(label, case())

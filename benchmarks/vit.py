"""A whole vision transformer under `ks.replace_sdpa`, beside the same model on PyTorch's SDPA."""

import torch
import transformers

import keyspan as ks
from benchmarks.race import race, report


def vit_small(batch, side, train=False):
    """ViT-S/16 with random weights, on images of `side` × `side` pixels."""
    config = transformers.ViTConfig(
        image_size=side, hidden_size=384, intermediate_size=1536, num_attention_heads=6
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa")
    model.train(train).requires_grad_(train)
    images = torch.randn(batch, 3, side, side)

    def stock():
        out = model(images).last_hidden_state
        if train:
            model.zero_grad()
            out[:, 0, 0].sum().backward()
        return out

    def replaced():
        with ks.replace_sdpa():
            return stock()

    torch.testing.assert_close(replaced(), stock(), rtol=0, atol=1e-4)
    times = race({"keyspan": replaced, "sdpa": stock}, rounds=3)
    work = "forward + backward" if train else "forward"
    report(f"{batch} × {(side // 16) ** 2 + 1} tokens, {work}", times)


def main():
    vit_small(1, 224)
    vit_small(8, 224)
    vit_small(1, 512)
    vit_small(1, 768)
    vit_small(1, 512, train=True)

"""The grid's masks, as keyspan and as each peer would have them."""

import itertools
import random

import torch
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks

SHAPES = [(32, 8, 128, 64), (8, 12, 512, 64), (2, 8, 2048, 64)]
KINDS = ["causal", "pad", "pad+causal", "pad rows+causal", "documents", "window"]


def grid():
    for shape, kind in itertools.product(SHAPES, KINDS):
        yield shape, Case(kind, shape[0], shape[2])


def draw(shape, count=3, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) for _ in range(count)]


class Case:
    """One kind of mask, or "none", with lengths and documents drawn from a seed.

    The first sequence is whole, and the others are 1/8 to all real. Each holds 3 to 8 documents.
    A window is 256 keys, or half the length if that is less.
    """

    def __init__(self, kind, batch, n, seed=0):
        rng = random.Random(seed)
        self.kind, self.n, self.width = kind, n, min(256, n // 2)
        self.lengths = torch.tensor([n] + [rng.randint(n // 8, n) for _ in range(batch - 1)])
        cuts = [sorted(rng.sample(range(1, n), rng.randint(2, 7))) for _ in range(batch)]
        self.pieces = [[b - a for a, b in itertools.pairwise([0, *row, n])] for row in cuts]
        self.ids = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in self.pieces])

    def mask(self):
        n = self.n
        match self.kind:
            case "none":
                return None
            case "causal":
                return ks.causal(n)
            case "pad":
                return ks.valid_lengths(self.lengths, n)
            case "pad+causal":
                return ks.valid_lengths(self.lengths, n) & ks.causal(n)
            case "pad rows+causal":
                return ks.valid_lengths(self.lengths, n, rows=True) & ks.causal(n)
            case "documents":
                return ks.documents(self.ids) & ks.causal(n)
        return ks.window(n, left=self.width - 1, right=0)

    def keyspan(self, **options):
        mask = self.mask()
        return lambda q, k, v: ks.attention(q, k, v, mask, **options)

    def predicate(self):
        """The mask as a FlexAttention `mask_mod`."""
        lengths, ids, width = self.lengths, self.ids, self.width
        return {
            "none": lambda b, h, i, j: j >= 0,
            "causal": lambda b, h, i, j: j <= i,
            "pad": lambda b, h, i, j: j < lengths[b],
            "pad+causal": lambda b, h, i, j: (j <= i) & (j < lengths[b]),
            "pad rows+causal": lambda b, h, i, j: (j <= i) & (i < lengths[b]),
            "documents": lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]),
            "window": lambda b, h, i, j: (j <= i) & (i - j < width),
        }[self.kind]

    def dense(self):
        """The smallest 4-D bool tensor that says it."""
        b, j = torch.arange(len(self.lengths)).view(-1, 1, 1, 1), torch.arange(self.n)
        return self.predicate()(b, None, j.view(1, 1, -1, 1), j.view(1, 1, 1, -1))

    def sdpa(self, **options):
        """What users write: `is_causal` where that is enough, else a dense mask, built already."""
        if self.kind in ("none", "causal"):
            return lambda q, k, v: sdpa(q, k, v, is_causal=self.kind == "causal", **options)
        allowed = self.dense()
        return lambda q, k, v: sdpa(q, k, v, allowed, **options)

    def sliced(self):
        """What an expert writes: a call for each sequence, document or band of the window."""
        if self.kind in ("none", "causal"):
            return None
        if self.kind == "window":
            return self._bands()
        one = self._documents if self.kind == "documents" else self._sequence
        layouts = self.pieces if self.kind == "documents" else self.lengths.tolist()
        return lambda *qkv: torch.cat(list(map(one, *(x.split(1) for x in qkv), layouts)))

    def _documents(self, q, k, v, pieces):
        parts = zip(*(x.split(pieces, 2) for x in (q, k, v)), strict=True)
        return torch.cat([sdpa(*part, is_causal=True) for part in parts], 2)

    def _sequence(self, q, k, v, length):
        rows = length if self.kind == "pad rows+causal" else self.n
        out = sdpa(q[:, :, :rows], k[:, :, :length], v[:, :, :length], is_causal=self.kind != "pad")
        return out if rows == self.n else pad(out, (0, 0, 0, self.n - rows))

    def _bands(self):
        band = torch.ones(self.width, 2 * self.width, dtype=torch.bool).tril(self.width).triu(1)

        def attend(q, k, v):
            q, k, v = (x.split(self.width, 2) for x in (q, k, v))
            outs = [sdpa(q[0], k[0], v[0], is_causal=True)]
            for i in range(1, len(q)):
                keys, values = torch.cat(k[i - 1 : i + 1], 2), torch.cat(v[i - 1 : i + 1], 2)
                outs.append(sdpa(q[i], keys, values, band[: q[i].shape[2], : keys.shape[2]]))
            return torch.cat(outs, 2)

        return attend

    def flex(self):
        """Compiled FlexAttention, which on the CPU has no backward pass."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        torch.compiler.reset()
        blocks = create_block_mask(self.predicate(), len(self.lengths), None, self.n, self.n, "cpu")
        compiled = torch.compile(flex_attention, dynamic=False)
        return lambda q, k, v: compiled(q, k, v, block_mask=blocks)

    def contenders(self, flex=False):
        peers = {
            "sdpa": self.sdpa(),
            "sliced": self.sliced(),
            "flex": self.flex() if flex else None,
        }
        return {"keyspan": self.keyspan(), **peers}

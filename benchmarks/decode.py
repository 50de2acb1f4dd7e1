"""A few new tokens on a ragged cache or a pool of pages, and the cost of a tiny call."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keyspan as ks
from benchmarks.cases import Case
from benchmarks.race import race_functions, report


def ragged(batch, heads, kv_heads, q_len, kv_len, dim, dtype=torch.float32):
    lengths = Case("pad", batch, kv_len).lengths
    mask = ks.valid_lengths(lengths, q_len, kv_len)
    allowed, sizes = mask.to_dense(), lengths.tolist()

    def sliced(q, k, v):
        """Each sequence alone, with a group's query heads folded into rows."""
        folded = q.view(batch, 1, kv_heads, -1, dim)
        outs = [sdpa(folded[b], k[b, None, :, :n], v[b, None, :, :n]) for b, n in enumerate(sizes)]
        return torch.cat(outs).reshape(q.shape)

    contenders = {
        "keyspan": lambda q, k, v: ks.attention(q, k, v, mask),
        "sdpa": lambda q, k, v: sdpa(q, k, v, allowed, enable_gqa=True),
        "sliced": sliced,
    }
    q = torch.randn(batch, heads, q_len, dim, dtype=dtype)
    k, v = torch.randn(2, batch, kv_heads, kv_len, dim, dtype=dtype)
    label = f"({batch}, {heads}/{kv_heads}, {q_len} on {kv_len}, {dim}) {str(dtype)[6:]}"
    report(label, race_functions(contenders, [q, k, v], rounds=7))


def paged(batch, heads, kv_heads, q_len, kv_len, dim, page_size, dtype=torch.float32):
    """A shuffled pool of pages, beside keyspan itself on a contiguous cache of the same tokens."""
    lengths = Case("pad", batch, kv_len).lengths
    table = torch.randperm(batch * kv_len // page_size).view(batch, -1)
    slots = (table[:, :, None] * page_size + torch.arange(page_size)).flatten()
    q = torch.randn(batch, heads, q_len, dim, dtype=dtype)
    cache = torch.randn(2, batch, kv_heads, kv_len, dim, dtype=dtype)
    pool = torch.zeros(2, 1, kv_heads, batch * kv_len, dim, dtype=dtype)
    pool[:, 0, :, slots] = cache.transpose(1, 2).flatten(2, 3)
    in_pool = ks.paged(table, lengths, q_len, batch * kv_len, page_size=page_size)
    in_cache = ks.causal(q_len, kv_len, offset=lengths - q_len)
    (pool_k, pool_v), (cache_k, cache_v) = pool, cache
    contenders = {
        "keyspan": lambda q: ks.attention(q, pool_k, pool_v, in_pool),
        "contiguous": lambda q: ks.attention(q, cache_k, cache_v, in_cache),
    }
    shape = f"({batch}, {heads}/{kv_heads}, {q_len} on {kv_len}, {dim}) {str(dtype)[6:]}"
    report(f"{shape}, pages of {page_size}", race_functions(contenders, [q], rounds=9))


def pools():
    for page_size in 16, 256:
        paged(8, 32, 8, 1, 4096, 128, page_size)
        paged(8, 32, 8, 1, 4096, 128, page_size, torch.bfloat16)
        paged(8, 32, 8, 4, 2048, 128, page_size)
        paged(8, 12, 12, 1, 1024, 64, page_size)
        paged(1, 8, 1, 1, 32768, 128, page_size)


def tiny(kv_len):
    inputs = [torch.randn(1, 12, 1, 64), *torch.randn(2, 1, 12, kv_len, 64)]
    contenders = {"keyspan": ks.attention, "sdpa": sdpa}
    times = race_functions(contenders, inputs, rounds=10, repeats=200)
    report(f"(1, 12, 1 on {kv_len}, 64): {(times['keyspan'] - times['sdpa']) * 1e6:+.1f} µs", times)


def main():
    ragged(8, 32, 8, 1, 4096, 128)
    ragged(8, 32, 8, 1, 4096, 128, torch.bfloat16)
    ragged(8, 32, 8, 4, 4096, 128)
    ragged(8, 32, 8, 12, 2048, 128)
    ragged(8, 12, 12, 1, 1000, 64)
    ragged(8, 12, 12, 1, 1000, 64, torch.bfloat16)
    ragged(1, 8, 1, 1, 30000, 128)
    pools()
    tiny(512)
    tiny(32)

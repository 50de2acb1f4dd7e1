"""Random masks beside their cells, which come from each builder's rule and from no span."""

import itertools

import torch

from keyspan import Mask
from keyspan.mask import builders, spans
from keyspan.mask.core import spans_of

SIZES = (0, 1, 2, 3, 7, 20, 45)


def assert_is(mask, cells):
    """`mask` has just these cells, in the one form that equal masks share."""
    assert mask.shape == tuple(cells.shape) == spans_of(mask).shape
    assert torch.equal(mask.to_dense(), cells)
    assert torch.equal(mask.row_counts(), cells.sum(3))
    assert torch.equal(mask.key_counts(), cells.sum(2))
    assert mask.density == int(cells.sum()) / max(cells.numel(), 1)
    assert mask.equal(Mask.from_dense(cells))
    assert spans.equal(spans.parse(spans_of(mask).encoded), spans_of(mask))


def by_rule(rule, batch, q_len, kv_len, offset=None):
    """The cells at which `rule(b, p, j)` holds, asked one by one in Python's own integers."""
    offsets = [kv_len - q_len] * batch if offset is None else torch.tensor(offset).view(-1).tolist()
    places = itertools.product(range(batch), range(q_len), range(kv_len))
    cells = [bool(rule(b, i + offsets[b], j)) for b, i, j in places]
    return torch.tensor(cells, dtype=torch.bool).view(batch, 1, q_len, kv_len)


def _draw(rng, batch, length, values):
    """A `(batch, length)` table, in stretches or scattered, as a tensor and as lists."""
    stay, rows = rng.choice([0, 0.5, 0.9]), [[] for _ in range(batch)]
    for row, _ in itertools.product(rows, range(length)):
        row.append(row[-1] if row and rng.random() < stay else rng.choice(values))
    return torch.tensor(rows, dtype=torch.int64).view(batch, length), rows


def _offset(rng, batch):
    """An `offset` argument, and the batch that it gives."""
    many = [rng.randint(-50, 50) for _ in range(batch)]
    return rng.choice([(None, 1), (rng.randint(-9, 9), 1), (many, batch)])


def _within(distance, limit):
    return limit is None or distance <= limit


def full(rng, batch, q, kv):
    return builders.full(q, kv), by_rule(lambda b, p, j: True, 1, q, kv)


def causal(rng, batch, q, kv):
    offset, batch = _offset(rng, batch)
    cells = by_rule(lambda b, p, j: j <= p, batch, q, kv, offset)
    return builders.causal(q, kv, offset=offset), cells


def window(rng, batch, q, kv):
    (offset, batch), (left, right) = _offset(rng, batch), rng.choices([None, 0, 1, 5, 10**30], k=2)

    def rule(b, p, j):
        return _within(p - j, left) and _within(j - p, right)

    mask = builders.window(q, kv, left=left, right=right, offset=offset)
    return mask, by_rule(rule, batch, q, kv, offset)


def valid_lengths(rng, batch, q, kv):
    rows, per_query = q <= kv and rng.random() < 0.5, rng.random() < 0.5
    table, lengths = _draw(rng, batch, q if per_query else 1, range(kv + 1))

    def rule(b, p, j):
        length = lengths[b][p - (kv - q) if per_query else 0]
        return j < length and (p < length or not rows)

    mask = builders.valid_lengths(table if per_query else table[:, 0], q, kv, rows=rows)
    return mask, by_rule(rule, batch, q, kv)


def padding(rng, batch, q, kv):
    rows, (table, keep) = q <= kv and rng.random() < 0.5, _draw(rng, batch, kv, [0, 1])
    cells = by_rule(lambda b, p, j: keep[b][j] and (not rows or keep[b][p]), batch, q, kv)
    return builders.padding(table, q, rows=rows), cells


def documents(rng, batch, q, kv):
    names, pad = [-(2**63), -1, 0, 3, 2**63 - 1], rng.choice([None, 0, 9])
    table, ids = _draw(rng, batch, kv, names)
    if rng.random() < 0.4:
        ids = (table := table.sort().values).tolist()
    if q <= kv and rng.random() < 0.6:
        cells = by_rule(lambda b, p, j: ids[b][j] == ids[b][p] != pad, batch, q, kv)
        return builders.documents(table, q, pad=pad), cells
    query_ids, asks = _draw(rng, batch, q, [*names, 5])
    cells = by_rule(lambda b, i, j: ids[b][j] == asks[b][i] != pad, batch, q, kv, [0] * batch)
    return builders.documents(table, pad=pad, query_ids=query_ids), cells


def prefix_lm(rng, batch, q, kv):
    lengths = [rng.randint(0, kv) for _ in range(batch)]
    cells = by_rule(lambda b, p, j: j < lengths[b] or j <= p, batch, q, kv)
    return builders.prefix_lm(lengths, q, kv), cells


def chunked(rng, batch, q, kv):
    (offset, batch), size = _offset(rng, batch), rng.choice([1, 2, 5, 10**30])
    cells = by_rule(lambda b, p, j: j // size == p // size, batch, q, kv, offset)
    return builders.chunked(size, q, kv, offset=offset), cells


def dilated(rng, batch, q, kv):
    (offset, batch), step = _offset(rng, batch), rng.choice([1, 2, 3, 11, 10**30])
    left, right = rng.choices([None, 0, 1, 4, 10**30], k=2)

    def rule(b, p, j):
        steps, rest = divmod(j - p, step)
        return rest == 0 and _within(-steps, left) and _within(steps, right)

    mask = builders.dilated(step, q, kv, left=left, right=right, offset=offset)
    return mask, by_rule(rule, batch, q, kv, offset)


def global_tokens(rng, batch, q, kv):
    table, chosen = _draw(rng, batch, kv, [0, 0, 1])
    cells = by_rule(lambda b, p, j: chosen[b][p] or chosen[b][j], batch, q, kv)
    return builders.global_tokens(table, q), cells


def shared_prefix(rng, batch, q, kv):
    (table, ids), pad = _draw(rng, batch, kv, range(4)), rng.choice([None, 3])
    prefix = rng.choice([0, 1, 9])

    def rule(b, p, j):
        return j <= p and ids[b][j] in (prefix, ids[b][p]) and ids[b][p] != pad

    return builders.shared_prefix(table, q, prefix=prefix, pad=pad), by_rule(rule, batch, q, kv)


def tree(rng, batch, q, kv):
    parents = [[rng.choice([i - 1, rng.randrange(-1, i)]) for i in range(q)] for _ in range(batch)]

    def rule(b, node, j):
        while node > j - (kv - q) and node >= 0:
            node = parents[b][node]
        return j < kv - q or node == j - (kv - q)

    mask = builders.tree(torch.tensor(parents).view(batch, q), kv)
    return mask, by_rule(rule, batch, q, kv, [0] * batch)


def from_spans(rng, batch, q, kv):
    starts, ends = torch.randint(kv + 1, (2, batch, rng.choice([1, 2]), q, rng.randrange(4), 1))
    cells = ((starts <= torch.arange(kv)) & (torch.arange(kv) < ends)).any(3)
    return Mask.from_spans(starts[..., 0], ends[..., 0], kv), cells


def from_dense(rng, batch, q, kv):
    shape = batch, rng.choice([1, 2]), q, kv
    cells = torch.rand([rng.choice([1, size, size]) for size in shape]) < rng.random()
    return Mask.from_dense(cells.expand(shape)), cells.expand(shape)


ANY_SIZES = [full, causal, window, valid_lengths, padding, documents, prefix_lm, chunked, dilated]
ANY_SIZES += [from_spans, from_dense]
OWN_POSITIONS = [global_tokens, shared_prefix, tree]  # these need q_len <= kv_len


def composed(rng, batch, q, kv, depth=2):
    """A random expression of builders, `&`, `|` and `~`."""
    if depth == 0:
        maker = rng.choice(ANY_SIZES + [padding] * 3 + (OWN_POSITIONS if q <= kv else []))
        return maker(rng, rng.choice([1, batch]), q, kv)
    (a, x), (b, y) = (composed(rng, batch, q, kv, rng.randrange(depth)) for _ in range(2))
    return rng.choice([(a & b, x & y), (a | b, x | y), (~a, ~x), (a & ~b, x & ~y)])

"""Which kernel calls run a mask, and how the tensors are cut up for them.

    the mask                                     runs as
    nothing hidden, or square and causal         one SDPA call, on a view of the keys
    pieces, where FlashAttention can run them    one or two calls of `varlen_attn`
    any other spans                              an SDPA call with a dense mask for each block
    a bool tensor on a GPU                       one SDPA call with that mask

What is worked out for a `Mask` is kept with it, on the host and on the device.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan import torch_internals
from keyspan.backends import devices
from keyspan.backends.contract import Problem, sum_dtype
from keyspan.backends.partition import BlockCosts, MaskBlock, blocks_of
from keyspan.backends.sdpa import kernels
from keyspan.backends.sdpa.pieces import MOST_SEQUENCES, Pieces, find_pieces
from keyspan.backends.upload import dense, upload_once
from keyspan.mask import spans
from keyspan.mask.arguments import distinct
from keyspan.mask.spans import Array, Spans
from keyspan.mask.spans.store import from_rows

# For each sequence, so that the number of calls does not grow with the batch. The figures for a
# CPU are measured. Those for other devices are estimates, which leave blocks of some 2,000 rows.
CPU_COSTS = BlockCosts(call=2**12, key=48, most=math.inf, by_sequence=False)
DEVICE_COSTS = BlockCosts(call=2**21, key=128, most=math.inf, by_sequence=False)

_MOST_KEY_COPIES = 32  # each branch of a prefix tree gathers the keys of its ancestors
_MOST_SHARED_KEY_COPIES = 2  # of a `k` and `v` that all sequences share


def attention(problem: Problem) -> Tensor:
    """Return the output, which autograd can differentiate. No axis may be empty.

    The problem has no sinks or softcap. Its `seed` is not read, and its `mask` may be `None`.
    """
    with devices.without_autocast(problem.q.device):
        fitted = kernels.fitted(problem._replace(mask=_mask_for_kernels(problem)))
        shares_keys = problem.k.shape[0] < problem.q.shape[0]
        if shares_keys:
            out = _attend(_as_one_sequence(fitted), _MOST_SHARED_KEY_COPIES)
            out = out.squeeze(0).unflatten(1, (problem.q.shape[0], -1)).transpose(0, 1)
        else:
            out = _attend(fitted, _MOST_KEY_COPIES)
    if out.shape[3] != problem.v.shape[3]:
        out = out[..., : problem.v.shape[3]]
    if _heads_inside(problem.q) and not _heads_inside(out):
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    return out.to(problem.q.dtype)


def _heads_inside(x: Tensor) -> bool:
    """Whether `x` is laid out as a transposed `(batch, length, heads, dim)`."""
    return 0 < x.stride(1) < x.stride(2)


def _mask_for_kernels(problem: Problem) -> Any:
    """Return `None`, spans, or a bool tensor on the device with size 1 where it broadcasts."""
    mask = problem.mask
    if not isinstance(mask, Tensor):
        return mask
    if devices.platform(mask.device) == "cpu" and not torch_internals.is_recorded():
        cells = distinct(mask)
        if cells.shape[2] > 1:  # else there are no rows to tell apart
            return spans.from_dense(cells.expand(-1, -1, -1, problem.k.shape[2]).numpy())
    return distinct(mask).to(problem.q.device)


def _as_one_sequence(problem: Problem) -> Problem:
    """Join the rows of sequences that share their keys, so that no key is copied for each."""
    batch, _, q_len, _ = problem.q.shape

    def joined(x: Any) -> Any:
        if x is None or (x.shape[0] == 1 and x.shape[2] == 1):
            return x
        return x.expand(batch, -1, q_len, -1).transpose(0, 1).flatten(1, 2).unsqueeze(0)

    def joined_spans(mask: Spans) -> Spans:
        _, heads, _, kv_len = mask.shape
        rows = np.arange(mask.rows).reshape(mask.shape[:3])
        by_head = np.broadcast_to(rows, (batch, heads, q_len)).swapaxes(0, 1)
        return from_rows((1, heads, batch * q_len, kv_len), mask, by_head.ravel())

    given = problem.mask
    if isinstance(given, Spans):
        mask = given.cached(("one sequence", batch), lambda: joined_spans(given))
    else:
        mask = joined(given)
    return problem._replace(q=joined(problem.q), mask=mask, bias=joined(problem.bias))


def _attend(problem: Problem, most_key_copies: int) -> Tensor:
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    if q.shape[0] > MOST_SEQUENCES:
        return _by_halves(problem, most_key_copies)
    if not isinstance(mask, Spans):
        return kernels.masked(problem, mask)

    if problem.bias is None:
        if plain := mask.cached(_plain_form, lambda: _plain_form(mask)):
            keys, is_causal = plain
            if keys != slice(0, k.shape[2]):
                problem = problem._replace(k=k[:, :, keys], v=v[:, :, keys])
            return kernels.causal(problem, mask) if is_causal else kernels.full(problem)
        if not problem.dropout and devices.has_flash(q, k, v):
            name = Pieces, q.shape[0], most_key_copies
            if calls := mask.cached(name, lambda: find_pieces(mask, q.shape[0], most_key_copies)):
                return _by_pieces(problem, mask, name, calls)
    return _by_blocks(problem, mask)


def _by_halves(problem: Problem, most_key_copies: int) -> Tensor:
    """Attend to each half of a batch that is too large for one launch."""
    batch = problem.q.shape[0]
    outs = []
    for sequences in np.array_split(np.arange(batch), 2):
        half: dict[str, Any] = {}
        for name in ("q", "k", "v", "mask", "bias"):
            x = getattr(problem, name)
            if isinstance(x, Spans) and x.shape[0] > 1:
                half[name] = spans.take(x, 0, sequences)
            elif isinstance(x, Tensor) and x.shape[0] > 1:
                half[name] = x.narrow(0, int(sequences[0]), len(sequences))
        outs.append(_attend(problem._replace(**half), most_key_copies))
    return torch.cat(outs)


def _plain_form(mask: Spans) -> tuple[slice, bool] | None:
    """Return a range of keys and `is_causal`, if SDPA needs no more than these to run `mask`."""
    if not mask.single:
        return None
    ends = mask.ends.reshape(-1, mask.shape[2])
    start, end = int(mask.starts[0]), int(ends[0, -1])
    if start == end or (mask.starts != start).any():
        return None
    if (ends == end).all():
        return slice(start, end), False
    if (ends == start + 1 + np.arange(mask.shape[2])).all():
        return slice(start, end), True
    return None


def _by_pieces(problem: Problem, mask: Spans, name: Any, calls: list[Pieces]) -> Tensor:
    """Gather the tokens of each varlen call, and scatter its output."""
    q, k, v = problem.q, problem.k, problem.v
    batch, heads, q_len, dim = q.shape
    out = None
    for number, pieces in enumerate(calls):
        queries = _token_index(mask, (name, number, "queries"), pieces.queries, q)
        keys = _token_index(mask, (name, number, "keys"), pieces.keys, k)
        own = problem._replace(q=_gather(q, queries), k=_gather(k, keys), v=_gather(v, keys))
        tokens = kernels.varlen(own, mask, (name, number), pieces).squeeze(0).transpose(0, 1)
        if queries is None:
            return tokens.unflatten(0, (batch, q_len)).transpose(1, 2)
        if out is None:
            out = q.new_zeros(batch, q_len, heads, dim)
        out[queries] = tokens
    assert out is not None
    return out.transpose(1, 2)


def _token_index(mask: Spans, name: Any, tokens: Array, x: Tensor) -> tuple[Tensor, ...] | None:
    """The sequence and the position of each of `tokens` in `x`, or `None` for all in order."""
    batch, _, length, _ = x.shape
    if mask.cached((name, "all"), lambda: np.array_equal(tokens, np.arange(batch * length))):
        return None
    return upload_once(mask, name, x.device, lambda: np.stack(np.divmod(tokens, length))).unbind()


def _gather(x: Tensor, index: tuple[Tensor, ...] | None) -> Tensor:
    """Return the tokens at `index` as one sequence, in which a token's heads are adjacent."""
    by_token = x.transpose(1, 2)
    tokens = by_token.flatten(0, 1) if index is None else by_token[index]
    return tokens.transpose(0, 1).unsqueeze(0)


def _by_blocks(problem: Problem, mask: Spans) -> Tensor:
    """Attend within each block of rows, over the keys that they see, and join the outputs."""
    q, k, v, bias = problem.q, problem.k, problem.v, problem.bias
    costs = CPU_COSTS if devices.platform(q.device) == "cpu" else DEVICE_COSTS
    batch = q.shape[0]
    blocks = blocks_of(mask, batch, costs._replace(call=costs.call * batch))
    if not blocks:  # one hidden key gives the zeros, and their gradients
        bias = None if bias is None else bias[..., :1]
        problem = problem._replace(k=k[:, :, :1], v=v[:, :, :1], bias=bias)
        return kernels.masked(problem, q.new_zeros(1, 1, 1, 1, dtype=torch.bool))

    # Cut the rows in one step. Each slice of its own would get a gradient as large as the whole.
    edges = [edge for block in blocks for edge in (block.rows.start, block.rows.stop)]
    sizes = np.diff([0, *edges, q.shape[2]]).tolist()  # a gap, a block, a gap, ...
    queries = _split_rows(q, sizes)
    biases = _split_rows(bias, sizes)
    keys = _cut_keys(k, blocks)
    values = _cut_keys(v, blocks)

    outs = []
    for block, q_part, k_part, v_part, bias_part in zip(
        blocks, queries, keys, values, biases, strict=True
    ):
        if bias_part is not None and bias_part.shape[3] > 1:
            bias_part = bias_part[..., block.key_index(q.device)]
        own = problem._replace(q=q_part, k=k_part, v=v_part, bias=bias_part)
        outs.append(kernels.masked(own, _cells(block, q.device)))
    return _join_rows(outs, gaps=sizes[::2])


def _split_rows(x: Any, sizes: list[int]) -> list[Any]:
    """Return every second part of the rows of `x`, or `x` for each if it has no rows to cut."""
    if x is None or x.shape[2] == 1 or sizes == [0, x.shape[2], 0]:
        return [x] * (len(sizes) // 2)
    # The gradient comes back contiguous in the order of axes that is split.
    parts = x.transpose(1, 2).split(sizes, 1)
    return [part.transpose(1, 2) for part in parts[1::2]]


def _join_rows(outs: list[Tensor], gaps: list[int]) -> Tensor:
    """Join the blocks' outputs, with `gaps` rows of zeros before, between and after them."""
    if gaps == [0, 0]:
        return outs[0]
    batch, heads, _, dim = outs[0].shape
    parts = []
    for gap, out in zip(gaps, [*outs, None], strict=True):
        if gap:
            parts.append(outs[0].new_zeros(batch, gap, heads, dim))
        if out is not None:
            parts.append(out.transpose(1, 2))
    return torch.cat(parts, 1).transpose(1, 2)


def _cells(block: MaskBlock, device: torch.device) -> Tensor | None:
    """A block's mask as bools, with one row if all rows are alike. `None` if nothing is hidden."""
    if block.full:
        return None
    mask = block.mask

    def one_row_if_alike() -> Spans:
        first_row = spans.take(mask, 2, np.arange(1))
        counts = spans.row_counts(mask)
        alike = (counts == counts[..., :1]).all() and spans.equal(
            spans.expand(first_row, mask.shape), mask
        )
        return first_row if alike else mask

    return dense(mask.cached("distinct rows", one_row_if_alike), device)


def _cut_keys(x: Tensor, blocks: list[MaskBlock]) -> tuple[Tensor, ...]:
    """Return each block's part of the keys or values `x`."""
    keys = blocks[0].keys
    if len(blocks) == 1 and isinstance(keys, slice) and keys == slice(0, x.shape[2]):
        return (x,)
    return _CutKeys.apply(x, blocks)


class _CutKeys(torch.autograd.Function):
    """Takes each block's keys. Their gradients are summed in one tensor, and in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: list[MaskBlock]) -> tuple[Tensor, ...]:
        ctx.blocks, ctx.shape = blocks, x.shape
        return tuple(x[:, :, block.key_index(x.device)] for block in blocks)

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor, None]:
        batch, heads, length, dim = ctx.shape
        dtype = d_parts[0].dtype
        by_token = d_parts[0].new_zeros(batch, length, heads, dim, dtype=sum_dtype(dtype))
        d_x = by_token.transpose(1, 2)
        for block, d_part in zip(ctx.blocks, d_parts, strict=True):
            block.add_to_keys(d_x, d_part.to(d_x.dtype))
        return d_x.to(dtype), None

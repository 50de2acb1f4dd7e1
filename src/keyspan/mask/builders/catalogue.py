"""Masks for long contexts, shared prompts, speculative decoding, images and diffusion."""

import torch
from torch import Tensor

from keyspan.mask import spans
from keyspan.mask.arguments import (
    UNLIMITED,
    Ints,
    as_tensor,
    by_sequence,
    device_of,
    flags,
    integer,
    integers,
    one_id,
    positions,
    reach,
    read_offset,
    require_own_positions,
    sizes,
)
from keyspan.mask.builders.basic import causal, documents, padding, valid_lengths, window
from keyspan.mask.core import Mask, between
from keyspan.mask.encoding import encode, untraced
from keyspan.mask.limits import check_shape, check_spans


def chunked(
    size: int, q_len: int, kv_len: int | None = None, *, offset: Ints | None = None
) -> Mask:
    """Each query sees the chunk of `size` keys that it is in: `j // size == p // size`.

    For a decoder, add `& causal(...)`.

    >>> print(chunked(2, 5))
    ■ ■ · · ·
    ■ ■ · · ·
    · · ■ ■ ·
    · · ■ ■ ·
    · · · · ■
    """
    size = min(integer("size", size, 1), UNLIMITED)
    q_len, kv_len = sizes(q_len, kv_len)
    starts = positions(q_len, kv_len, offset) // size * size
    return between(starts, starts + size, kv_len).to(device_of(offset))


def dilated(
    step: int,
    q_len: int,
    kv_len: int | None = None,
    *,
    left: int | None,
    right: int | None,
    offset: Ints | None = None,
) -> Mask:
    """Each query sees every `step`-th key from its own: `left` such keys before, `right` after.

    That is `j == p + n * step` for `-left <= n <= right`. `None` is unlimited.

    >>> print(dilated(2, 3, 7, left=2, right=0))
    ■ · ■ · ■ · ·
    · ■ · ■ · ■ ·
    · · ■ · ■ · ■
    """
    step = min(integer("step", step, 1), UNLIMITED)
    q_len, kv_len = sizes(q_len, kv_len)
    if step == 1:
        return window(q_len, kv_len, left=left, right=right, offset=offset)
    left, right = reach("left", left), reach("right", right)
    count = min(left + right + 1, (kv_len + step - 1) // step)
    _, (batch, *_) = read_offset(offset, q_len, kv_len)
    check_spans(batch * q_len * count)
    here = positions(q_len, kv_len, offset)
    first = torch.maximum(here - min(left * step, UNLIMITED), here % step)
    keys = first + torch.arange(count, device="cpu") * step
    ends = keys + (keys <= here + min(right * step, UNLIMITED))
    return between(keys, ends, kv_len).to(device_of(offset))


def global_tokens(is_global: Ints, q_len: int | None = None) -> Mask:
    """The tokens at which `(batch, kv_len)` `is_global` is 1 see all keys, and all queries them.

    For Longformer's pattern, add `| window(...)`.

    >>> print(global_tokens([[1, 0, 0, 0]]))
    ■ ■ ■ ■
    ■ · · ·
    ■ · · ·
    ■ · · ·
    """
    is_global = by_sequence("is_global", as_tensor("is_global", is_global))
    q_len, kv_len = sizes(q_len, is_global.shape[1])
    check_shape((is_global.shape[0], 1, q_len, kv_len))
    require_own_positions("global_tokens", q_len, kv_len)
    chosen = flags("is_global", is_global)
    rows = valid_lengths(torch.where(chosen[:, kv_len - q_len :], kv_len, 0), q_len, kv_len)
    return (rows | padding(chosen, q_len)).to(is_global.device)


def shared_prefix(
    ids: Ints, q_len: int | None = None, *, prefix: int = 0, pad: int | None = None
) -> Mask:
    """Causal branches after one prompt: a query sees earlier keys with its own id or `prefix`.

    `ids` is `(batch, kv_len)`. Tokens whose id is `pad` see nothing, and nothing sees them.

    >>> print(shared_prefix([[0, 0, 1, 1, 2]]))
    ■ · · · ·
    ■ ■ · · ·
    ■ ■ ■ · ·
    ■ ■ ■ ■ ·
    ■ ■ · · ■
    """
    ids, prefix = by_sequence("ids", as_tensor("ids", ids)), one_id("prefix", prefix)
    q_len, kv_len = sizes(q_len, ids.shape[1])
    require_own_positions("shared_prefix", q_len, kv_len)
    own, keys = documents(ids, q_len, pad=pad), integers("ids", ids)
    wanted = torch.full_like(keys[:, kv_len - q_len :], prefix)
    if pad is not None:
        pad = one_id("pad", pad)
        if pad == prefix:
            raise ValueError(f"pad and prefix are both {pad}. Give the prompt an id of its own.")
        wanted = wanted.masked_fill(keys[:, kv_len - q_len :] == pad, pad)
    return (own | documents(keys, pad=pad, query_ids=wanted)) & causal(q_len, kv_len)


def tree(parents: Ints, kv_len: int | None = None) -> Mask:
    """Each node of a draft tree sees itself, its ancestors, and the cache before the tree.

    `parents` is `(batch, nodes)`: the index of an earlier node, or -1 for a root. The nodes are
    the queries, and the last of the `kv_len` keys.

    >>> print(tree([[-1, 0, 0, 1]], 6))
    ■ ■ ■ · · ·
    ■ ■ ■ ■ · ·
    ■ ■ ■ · ■ ·
    ■ ■ ■ ■ · ■
    """
    parents = by_sequence("parents", as_tensor("parents", parents))
    nodes, kv_len = sizes(parents.shape[1], kv_len)
    if nodes > kv_len:
        raise ValueError(f"kv_len is {kv_len}, below the {nodes} nodes. Pass the cache plus them.")
    shape = parents.shape[0], 1, nodes, kv_len
    check_shape(shape)
    return Mask(_ancestors(integers("parents", parents, -1, nodes), kv_len), shape, parents.device)


@untraced()
def _ancestors(parents: Tensor, kv_len: int) -> Tensor:
    late = (parents >= torch.arange(parents.shape[1], device="cpu")).nonzero()
    if len(late):
        b, i = late[0].tolist()
        raise ValueError(
            f"parents[{b}, {i}] is {int(parents[b, i])}. List each parent before its children, "
            "and give a root the parent -1."
        )
    return encode(spans.ancestors(parents.numpy(), kv_len))


def neighborhood(height: int, width: int, *, size: int | tuple[int, int]) -> Mask:
    """Each pixel of an image, flattened row by row, sees the `size` × `size` square around it.

    `size` is odd, or an odd `(height, width)`. At an edge the square moves inward, as in
    neighborhood attention, so all pixels see equally many.

    >>> print(neighborhood(2, 4, size=(1, 3))[:, :, :5])
    ■ ■ ■ · · · · ·
    ■ ■ ■ · · · · ·
    · ■ ■ ■ · · · ·
    · ■ ■ ■ · · · ·
    · · · · ■ ■ ■ ·
    """
    height, width = integer("height", height), integer("width", width)
    sides = [
        integer("size", s, 1) for s in (size if isinstance(size, tuple | list) else [size] * 2)
    ]
    if len(sides) != 2 or sides[0] % 2 == 0 or sides[1] % 2 == 0:
        raise ValueError(f"size is {size}, which has no centre. Pass one or two odd numbers.")
    tall, wide = min(sides[0], height), min(sides[1], width)
    pixels, _ = sizes(height * width, None)
    # A row has one span of `keys` keys for each line of its square. Whole lines join into one.
    lines, keys = (min(tall, 1), tall * width) if wide == width else (tall, wide)
    check_spans(pixels * lines)
    here = positions(pixels, pixels)
    top = (here // max(width, 1) - tall // 2).clamp(0, height - tall)
    left = (here % max(width, 1) - wide // 2).clamp(0, width - wide)
    starts = top * width + left + torch.arange(lines, device="cpu") * width
    return between(starts, starts + keys, pixels)


def block_diffusion(size: int, length: int) -> Mask:
    """The training mask over `length` noisy tokens and then their `length` clean ones.

    In blocks of `size`, a noisy token sees its own noisy block and the clean blocks before it.
    A clean token sees its own clean block and those before it.

    >>> print(block_diffusion(2, 4))
    ■ ■ · · · · · ·
    ■ ■ · · · · · ·
    · · ■ ■ ■ ■ · ·
    · · ■ ■ ■ ■ · ·
    · · · · ■ ■ · ·
    · · · · ■ ■ · ·
    · · · · ■ ■ ■ ■
    · · · · ■ ■ ■ ■
    """
    size, length = min(integer("size", size, 1), UNLIMITED), integer("length", length)
    total, _ = sizes(2 * length, None)
    check_spans(2 * total)
    here = positions(total, total)
    noisy = here < length
    start = here % max(length, 1) // size * size  # of the token's block, within its half
    end = (start + size).clamp(max=length)
    clean = between(torch.full_like(here, length), length + torch.where(noisy, start, end), total)
    return between(start, end * noisy, total) | clean

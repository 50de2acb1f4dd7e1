"""The backward kernel: how the work of `backward` is cut into tasks.

No two tasks write to one gradient, so there are no atomics. With enough heads, a task is a whole
head of keys, with all the tiles that use it. With few, each head is cut into *parts*:

    for each tile that uses the head:
        if it is among the part's queries:  visit all its blocks, and write its dQ
        else:                               visit only its blocks that hold some of the part's keys
        on either visit, add to dK and dV for the part's keys alone

A block whose queries and keys belong to two parts is thus computed twice, and no block more often.

Attention sinks and class tokens are the first keys, and every tile sees them. Their owner would
have to visit all tiles while the other threads wait. So with many parts, the first `DEFERRED_KEYS`
keys are in none. The owner of a tile's queries sets their terms aside, and the last part to end
adds them up.

Each key gets its terms in the order of the tiles, however the work is cut. The bits therefore do
not depend on the number of threads.

Memory:

    scratch.extra        the `KeySums` of a part's keys
    args.task_results    for each head of keys: a count of its finished parts, and then for each
                         tile the `KeySums` of its deferred terms
"""

import math
from collections.abc import Sequence

from keyspan.backends.cpu.arguments import (
    COUNTER_BYTES,
    Arguments,
    BackwardTasks,
    Sizes,
    rows_of,
    take_task,
)
from keyspan.backends.cpu.backward import Owned, backpropagate_tile, prepare_scratch
from keyspan.backends.cpu.blocks import Tile, block_reaching, key_range, sees_keys, tile_of
from keyspan.backends.cpu.prefetch import clear_prefetches, push_prefetch
from keyspan.backends.cpu.score_mod.calls import TaskLimits
from keyspan.backends.cpu.scratch import BLOCK_KEYS, Scratch, take_scratch
from keyspan.backends.cpu.simd import fetch_and_increment, int_at, read_int
from keyspan.backends.cpu.sums import (
    CARRY_EVERY,
    KeySums,
    add_key_terms,
    key_sums_bytes,
    key_terms_bytes,
    place_key_sums,
    place_key_terms,
    write_key_sums,
    zero_key_sums,
)
from keyspan.backends.cpu.tiles import prefetch_keys
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE

DEFERRED_KEYS = 16
_LAST_TASKS = 4  # for each thread. A thread takes one of these only when it is free
# Short parts share more blocks, which are then computed twice.
_LEAST_PART_KEYS = 2 * BLOCK_KEYS
_LONG_PART_KEYS = 16 * BLOCK_KEYS  # from here on that matters less than an even load
_FEW_PARTS = 8  # with no more than these, the first keys' owner holds the others up little


def cut_into_tasks(
    sizes: Sizes,
    key_batch: int,
    d_bias_shape: Sequence[int] | None,
    limits: TaskLimits,
    is_unfused: bool,
    team_size: int,
) -> BackwardTasks:
    """Choose the tasks. `key_batch` is the batch of `k`, and `limits` are a score function's."""
    # Only one task may add to a cell of a gradient, so it takes all that share the cell.
    spans_batch = limits.spans_batch or (d_bias_shape and d_bias_shape[0] == 1)
    spans_heads = limits.spans_heads or (d_bias_shape and d_bias_shape[1] == 1)
    key_sequences = sizes.batch // key_batch
    task_sequences = sizes.batch if spans_batch else key_sequences
    task_kv_heads = sizes.kv_heads if spans_heads else 1
    whole_tasks = (sizes.batch // task_sequences) * (sizes.kv_heads // task_kv_heads)
    parts = _parts(sizes.kv_len, whole_tasks, team_size)
    if limits.groups:
        power_of_two = 2 ** (parts.bit_length() - 1)
        parts = min(limits.groups, power_of_two)
    tiles_per_head = math.ceil(sizes.q_len / TILE)
    tiles_per_key = key_sequences * (sizes.heads // sizes.kv_heads) * tiles_per_head
    # Deferring pays for a long sequence in many parts. It does not cover the bias's gradient.
    defers = parts > _FEW_PARTS and tiles_per_head > CARRY_EVERY and not d_bias_shape
    return BackwardTasks(
        task_sequences=task_sequences,
        task_kv_heads=task_kv_heads,
        parts=parts,
        key_sequences=key_sequences,
        tiles_per_key=tiles_per_key,
        deferred_keys=DEFERRED_KEYS if defers else 0,
        deferred_bytes=key_terms_bytes(sizes, DEFERRED_KEYS),
        unfused=is_unfused,
        carries_keys=tiles_per_key > CARRY_EVERY,
    )


def _parts(kv_len: int, whole_tasks: int, team_size: int) -> int:
    """Into how many parts each task is cut: one for each thread, or two to even out the load."""
    if whole_tasks >= team_size:
        return 1
    parts = math.ceil(team_size / whole_tasks)
    if kv_len >= 2 * parts * _LONG_PART_KEYS or team_size % whole_tasks:
        parts = math.ceil(2 * team_size / whole_tasks)
    return min(parts, math.ceil(kv_len / _LEAST_PART_KEYS))


def part_bytes(sizes: Sizes, tasks: BackwardTasks, is_float32: bool) -> int:
    """How much of `scratch.extra` the longest part takes."""
    blocks = math.ceil(sizes.kv_len / (BLOCK_KEYS * tasks.parts))
    keys = min(blocks * BLOCK_KEYS, sizes.kv_len)
    return key_sums_bytes(sizes, keys, is_float32, tasks.carries_keys)


def task_results_shape(sizes: Sizes, tasks: BackwardTasks) -> tuple[int, int] | None:
    """The rows and bytes of `args.task_results`, if it is needed."""
    if not tasks.deferred_keys:
        return None
    key_heads = sizes.batch // tasks.key_sequences * sizes.kv_heads
    return key_heads, COUNTER_BYTES + tasks.tiles_per_key * tasks.deferred_bytes


@inner
def _plan_prefetches(
    args: Arguments, scratch: Scratch, tile: Tile, upcoming: Tile, owns_queries: bool
) -> None:
    """Ask for this tile's dQ, and for what the upcoming one touches. The last asked comes first."""
    stack = scratch.prefetches
    clear_prefetches(stack)
    if args.parts == 1:  # else these rows may be another thread's
        prefetch_keys(args, scratch, args.d_k, args.d_v, tile, upcoming)
    if owns_queries:
        prefetch_keys(args, scratch, args.k, args.v, tile, upcoming)
    if sees_keys(upcoming):
        batch, head, query, rows = upcoming.batch, upcoming.head, upcoming.query, upcoming.rows
        push_prefetch(stack, rows_of(args.out, batch, head, query), rows, args.v_dim)
        push_prefetch(stack, rows_of(args.d_out, batch, head, query), rows, args.v_dim)
        push_prefetch(stack, rows_of(args.q, batch, head, query), rows, args.dim)
    if owns_queries:
        d_q = rows_of(args.d_q, tile.batch, tile.head, tile.query)
        push_prefetch(stack, d_q, tile.rows, args.dim)


@inner
def _tile_number(args: Arguments, batch: int, kv_head: int, number: int) -> Tile:
    """One of the tiles that use a head of keys, counted over sequences, query heads and queries."""
    group = args.heads // args.kv_heads
    head_number, index = divmod(number, args.tiles_per_head)
    sequence, head_in_group = divmod(head_number, group)
    return tile_of(args, batch + sequence, kv_head * group + head_in_group, index)


@inner
def _results_of(args: Arguments, batch: int, kv_head: int) -> int:
    """The address of a head's counter in `args.task_results`."""
    head_bytes = COUNTER_BYTES + args.tiles_per_key * args.deferred_bytes
    return args.task_results.address + (batch * args.kv_heads + kv_head) * head_bytes


@inner
def _deferred_terms(args: Arguments, batch: int, kv_head: int, number: int) -> KeySums:
    """Where the tile of this number sets aside its terms for the deferred keys."""
    at = _results_of(args, batch, kv_head) + COUNTER_BYTES + number * args.deferred_bytes
    return place_key_terms(args, at, args.deferred_keys)


@inner
def _add_deferred_terms(args: Arguments, scratch: Scratch, batch: int, kv_head: int) -> None:
    """Write dK and dV of a head's deferred keys."""
    d_k = rows_of(args.d_k, batch, kv_head, 0)
    d_v = rows_of(args.d_v, batch, kv_head, 0)
    sums = place_key_sums(args, scratch, d_k, d_v, 0, args.deferred_keys)
    zero_key_sums(args, sums, 0, args.deferred_keys)
    for number in range(args.tiles_per_key):
        add_key_terms(args, sums, _deferred_terms(args, batch, kv_head, number), args.deferred_keys)
    write_key_sums(args, sums, d_k, d_v, 0, args.deferred_keys)


@inner
def _first_key_of(args: Arguments, part: int) -> int:
    """Parts meet where blocks mostly do, since a block that is in two is computed by both."""
    blocks = (args.kv_len + BLOCK_KEYS - 1) // BLOCK_KEYS
    key = blocks * part // args.parts * BLOCK_KEYS
    return min(max(key, args.deferred_keys), args.kv_len)


@inner
def _sees_any_of(args: Arguments, tile: Tile, key: int, key_end: int) -> bool:
    block = block_reaching(args, tile, key)
    return block.keys > 0 and block.key < key_end


@inner
def _backpropagate_part(
    args: Arguments, scratch: Scratch, batch: int, kv_head: int, part: int, afterwards: Tile
) -> None:
    """Write one part of the gradients of a head of keys, and of the queries that use it.

    `afterwards` is the tile to prefetch during the last one.
    """
    query = args.tiles_per_head * part // args.parts * TILE
    query_end = args.tiles_per_head * (part + 1) // args.parts * TILE
    key = _first_key_of(args, part)
    key_end = _first_key_of(args, part + 1)
    d_k = rows_of(args.d_k, batch, kv_head, 0)
    d_v = rows_of(args.d_v, batch, kv_head, 0)
    sums = place_key_sums(args, scratch, d_k, d_v, key, key_end)
    zeroed_end = key  # sums are zeroed just before their first use, to have them in the cache
    upcoming = _tile_number(args, batch, kv_head, 0)
    for number in range(args.tiles_per_key):
        tile = upcoming
        is_last = number + 1 == args.tiles_per_key
        upcoming = afterwards if is_last else _tile_number(args, batch, kv_head, number + 1)
        owns_queries = query <= tile.query < query_end
        if not (owns_queries or _sees_any_of(args, tile, key, key_end)):
            continue
        _plan_prefetches(args, scratch, tile, upcoming, owns_queries)
        _, seen_end = key_range(tile)
        needed_end = max(zeroed_end, min(seen_end, key_end))
        zero_key_sums(args, sums, zeroed_end, needed_end)
        zeroed_end = needed_end
        owned = Owned(
            queries=owns_queries,
            score_tensors=owns_queries,
            key=key,
            key_end=key_end,
            sums=sums,
            deferred_keys=args.deferred_keys if owns_queries else 0,
            deferred=_deferred_terms(args, batch, kv_head, number),
        )
        zero_key_sums(args, owned.deferred, 0, owned.deferred_keys)
        backpropagate_tile(args, scratch, tile, owned)
    zero_key_sums(args, sums, zeroed_end, key_end)
    write_key_sums(args, sums, d_k, d_v, key, key_end)
    if args.deferred_keys:
        finished_before = fetch_and_increment(_results_of(args, batch, kv_head))
        if finished_before == args.parts - 1:
            _add_deferred_terms(args, scratch, batch, kv_head)


@inner
def _first_head_of(args: Arguments, task: int) -> tuple[int, int]:
    """A task's first sequence and first head of keys."""
    batch, kv_head = divmod(task // args.parts, args.kv_heads // args.task_kv_heads)
    if args.heaviest_first and args.task_sequences == 1:
        batch = read_int(int_at(args.heaviest_first, batch))
    return batch, kv_head


def backward_kernel(args: Arguments) -> None:
    """Take tasks until none is left. A task spans all heads that add to one gradient."""
    scratch = take_scratch(args)
    prepare_scratch(args, scratch)
    tasks = args.batch // args.task_sequences * (args.kv_heads // args.task_kv_heads) * args.parts
    task = take_task(args)
    while task < tasks:
        # Taking the next task early lets its first tile be prefetched.
        takes_early = task + _LAST_TASKS * args.threads < tasks
        next_task = take_task(args) if takes_early else task
        next_batch, next_kv_head = _first_head_of(args, min(next_task, tasks - 1))
        afterwards = _tile_number(args, next_batch, next_kv_head, 0)
        first_batch, first_kv_head = _first_head_of(args, task)
        for batch in range(first_batch, first_batch + args.task_sequences, args.key_sequences):
            for kv_head in range(first_kv_head, first_kv_head + args.task_kv_heads):
                _backpropagate_part(args, scratch, batch, kv_head, task % args.parts, afterwards)
        task = next_task if takes_early else take_task(args)

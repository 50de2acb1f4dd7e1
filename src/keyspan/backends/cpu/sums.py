"""Where results are summed over many blocks, and how such a sum stays accurate.

A float32 sum of thousands of terms, one after another, rounds more than PyTorch's sums do. So after
every `CARRY_EVERY` terms a running sum is *carried*: it is added to a total, and then holds only
the rounding error of that addition. A shorter sum never needs its total, and pays nothing.

A tile's output or dQ is summed in `scratch.accumulator`, whose total is `scratch.total`. The dK and
dV of a task's keys are summed in `KeySums`.
"""

from typing import NamedTuple

from keyspan.backends.cpu.arguments import Arguments, Sizes
from keyspan.backends.cpu.codegen import shared
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.matrix import (
    Matrix,
    copy_out,
    element,
    fill_with_zeros,
    float_matrix,
    holds_vectors,
    submatrix,
)
from keyspan.backends.cpu.scratch import Scratch, rows_in, whole_cache_lines
from keyspan.backends.cpu.simd import (
    FLOAT_BYTES,
    INT_BYTES,
    Vector,
    choose,
    differs,
    int_at,
    load,
    read_int,
    splat,
    store,
    whole_vectors,
    write_int,
)
from keyspan.backends.jit import inner

CARRY_EVERY = 32


@inner
def two_sum(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """`x + y`, and what rounding took from it (Knuth). That is 0 where the sum is not finite."""
    zero = splat(0.0)
    total = x + y
    y_taken = total - x
    x_taken = total - y_taken
    error = (x - x_taken) + (y - y_taken)
    return total, choose(differs(error - error, zero), zero, error)


@shared
def carry(total: Matrix, running: Matrix, rows: int, columns: int) -> None:
    """Add `running` to `total`, and leave the rounding error in `running`."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            total_at = element(total, row, column)
            running_at = element(running, row, column)
            rounded, error = two_sum(load(total_at), load(running_at))
            store(total_at, rounded)
            store(running_at, error)


@inner
def collect(total: Matrix, running: Matrix, rows: int, columns: int) -> None:
    """End a sum that has been carried, with its result in `running`."""
    carry(running, total, rows, columns)


# A tile's accumulator


@inner
def start_rows(scratch: Scratch, rows: int, columns: int) -> None:
    """Make the accumulator's first `rows` rows hold sums, by zeroing those that do not yet."""
    if rows > scratch.started_rows:
        unstarted = rows_in(scratch, scratch.accumulator, scratch.started_rows)
        fill_with_zeros(unstarted, rows - scratch.started_rows, whole_vectors(columns))
        scratch.started_rows = rows


@inner
def is_time_to_carry(terms: int) -> bool:
    """Whether to carry a sum that has this many terms, before it gets another."""
    return terms > 0 and terms % CARRY_EVERY == 0


@inner
def carry_accumulator(scratch: Scratch, rows: int, columns: int, blocks: int) -> None:
    """Carry the accumulator, which has summed `blocks` blocks."""
    total = rows_in(scratch, scratch.total, 0)
    if blocks == CARRY_EVERY:
        start_rows(scratch, rows, columns)
        fill_with_zeros(total, rows, whole_vectors(columns))
    carry(total, rows_in(scratch, scratch.accumulator, 0), rows, columns)


@inner
def collect_accumulator(scratch: Scratch, rows: int, columns: int) -> None:
    total = rows_in(scratch, scratch.total, 0)
    collect(total, rows_in(scratch, scratch.accumulator, 0), rows, columns)


# The gradients of a range of keys


class KeySums(NamedTuple):
    """Float32 sums of dK and dV. Each is indexed by the key, and covers only a task's own keys.

    The running sums are the gradients themselves, if those are whole vectors of float32. All else
    lies in `scratch.extra`. Each key counts its own terms, so that it is carried at the same
    moments whichever task owns it. Totals and counts exist only if `args.carries_keys`.
    """

    k: Matrix
    v: Matrix
    k_totals: Matrix
    v_totals: Matrix
    counts: int  # the address of an int64 for each key


def key_sums_bytes(sizes: Sizes, keys: int, is_float32: bool, carries: bool) -> int:
    """How much of `scratch.extra` `place_key_sums` takes."""
    size = whole_cache_lines(INT_BYTES * keys) if carries else 0
    for dim in sizes.dim, sizes.v_dim:
        in_place = is_float32 and dim % LANES == 0
        size += (carries + (not in_place)) * keys * whole_cache_lines(FLOAT_BYTES * dim)
    return size


def key_terms_bytes(sizes: Sizes, keys: int) -> int:
    """How much memory `place_key_terms` takes."""
    rows = sum(whole_cache_lines(FLOAT_BYTES * dim) for dim in (sizes.dim, sizes.v_dim))
    return keys * rows + whole_cache_lines(INT_BYTES * keys)


@inner
def _place_rows(free: int, key: int, key_end: int, columns: int) -> tuple[Matrix, int]:
    """A matrix whose rows `key:key_end` lie at the address `free`, and the address after them."""
    row_stride = FLOAT_BYTES * whole_vectors(columns)
    return float_matrix(free - key * row_stride, row_stride), free + (key_end - key) * row_stride


@inner
def place_key_sums(
    args: Arguments, scratch: Scratch, d_k: Matrix, d_v: Matrix, key: int, key_end: int
) -> KeySums:
    free = scratch.extra
    k = d_k
    v = d_v
    if not holds_vectors(d_k, args.dim):
        k, free = _place_rows(free, key, key_end, args.dim)
    if not holds_vectors(d_v, args.v_dim):
        v, free = _place_rows(free, key, key_end, args.v_dim)
    k_totals, free = _place_rows(free, key, key_end, args.dim)
    v_totals, free = _place_rows(free, key, key_end, args.v_dim)
    return KeySums(k=k, v=v, k_totals=k_totals, v_totals=v_totals, counts=int_at(free, -key))


@inner
def place_key_terms(args: Arguments, free: int, keys: int) -> KeySums:
    """Sums at the address `free` for the first `keys` keys, which will get one term at most."""
    k, free = _place_rows(free, 0, keys, args.dim)
    v, free = _place_rows(free, 0, keys, args.v_dim)
    return KeySums(k=k, v=v, k_totals=k, v_totals=v, counts=free)


@inner
def zero_key_sums(args: Arguments, sums: KeySums, key: int, key_end: int) -> None:
    """Start the sums of a range of keys. A total is zeroed when it is first needed."""
    fill_with_zeros(submatrix(sums.k, key, 0), key_end - key, whole_vectors(args.dim))
    fill_with_zeros(submatrix(sums.v, key, 0), key_end - key, whole_vectors(args.v_dim))
    if args.carries_keys:
        for each in range(key, key_end):
            write_int(int_at(sums.counts, each), 0)


@inner
def count_key_terms(args: Arguments, sums: KeySums, key: int, key_end: int) -> None:
    """Note that these keys are about to get a term, and carry those that are due."""
    if not args.carries_keys:
        return
    for each in range(key, key_end):
        terms = read_int(int_at(sums.counts, each))
        write_int(int_at(sums.counts, each), terms + 1)
        if is_time_to_carry(terms):
            k_total = submatrix(sums.k_totals, each, 0)
            v_total = submatrix(sums.v_totals, each, 0)
            if terms == CARRY_EVERY:
                fill_with_zeros(k_total, 1, whole_vectors(args.dim))
                fill_with_zeros(v_total, 1, whole_vectors(args.v_dim))
            carry(k_total, submatrix(sums.k, each, 0), 1, args.dim)
            carry(v_total, submatrix(sums.v, each, 0), 1, args.v_dim)


@inner
def _add_row(target: Matrix, source: Matrix, row: int, columns: int) -> None:
    for column in range(0, columns, LANES):
        at = element(target, row, column)
        store(at, load(at) + load(element(source, row, column)))


@inner
def add_key_terms(args: Arguments, sums: KeySums, terms: KeySums, keys: int) -> None:
    """Add what `place_key_terms` holds, with the bits that adding it directly would have given."""
    for key in range(keys):
        if read_int(int_at(terms.counts, key)):
            count_key_terms(args, sums, key, key + 1)
            _add_row(sums.k, terms.k, key, args.dim)
            _add_row(sums.v, terms.v, key, args.v_dim)


@inner
def write_key_sums(
    args: Arguments, sums: KeySums, d_k: Matrix, d_v: Matrix, key: int, key_end: int
) -> None:
    """End the sums of a range of keys, with their results in the gradients."""
    if args.carries_keys:
        for each in range(key, key_end):
            if read_int(int_at(sums.counts, each)) > CARRY_EVERY:
                collect(submatrix(sums.k_totals, each, 0), submatrix(sums.k, each, 0), 1, args.dim)
                collect(
                    submatrix(sums.v_totals, each, 0), submatrix(sums.v, each, 0), 1, args.v_dim
                )
    keys = key_end - key
    if not holds_vectors(d_k, args.dim):
        copy_out(submatrix(d_k, key, 0), submatrix(sums.k, key, 0), keys, args.dim, row_factors=0)
    if not holds_vectors(d_v, args.v_dim):
        copy_out(submatrix(d_v, key, 0), submatrix(sums.v, key, 0), keys, args.v_dim, row_factors=0)

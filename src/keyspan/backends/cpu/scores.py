"""What happens to a block of scores in scratch between the matrix products.

`modify_scores` is the one place where scaled dot products become scores, for the forward pass,
decoding and the backward pass. `backpropagate_scores` is its derivative. Hiding, dropout and the
sinks are here too. Each feature is a pass of its own over the block, so that one compiled kernel
serves all calls, and a call pays only for the features that it uses.
"""

import math
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from keyspan.backends import dropout
from keyspan.backends.cpu.arguments import Arguments, rows_of
from keyspan.backends.cpu.blocks import Block, Tile
from keyspan.backends.cpu.codegen import I64, Builder, Value, numba_type, primitive, shared
from keyspan.backends.cpu.dtypes import FLOAT32, load_first, store_first
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.matrix import (
    LINE_BYTES,
    Matrix,
    cell,
    copy_in,
    element,
    float_matrix,
    submatrix,
    transpose_in,
)
from keyspan.backends.cpu.scratch import Scratch, rows_in
from keyspan.backends.cpu.simd import (
    ALL_LANES,
    EXP_BATCH,
    EXP_LIMIT,
    FLOAT_BYTES,
    FLOATS,
    INT_BYTES,
    INTS,
    LANE_NUMBERS,
    Vector,
    choose,
    constant,
    differs,
    emit_splat_int32,
    exp,
    float_at,
    i64,
    int_at,
    load,
    maximum,
    read_float,
    read_int,
    splat,
    splat_bits,
    store,
    tanh,
    vector,
    whole_vectors,
    write_int,
)
from keyspan.backends.cpu.sums import two_sum
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE, bit_range

NEGATIVE_INFINITY, ZERO = 0xFF80_0000, 0  # as the bits of a float32, for `hide`


class ScoreRanges(NamedTuple):
    """Which scores a block in scratch holds: ranges of heads, queries and keys of one sequence.

    The score of head `head + h`, query `query + i` and key `key + j` is

        in line `j` and lane `query % TILE + i`       where `keys_in_lanes` is 0, and `heads` is 1
        in line `h * queries + i` and lane `j`        where it is 1, which is in decoding

    The other lanes of the vectors that these touch hold any numbers, and are never used.
    """

    batch: int
    head: int
    heads: int
    query: int
    queries: int
    key: int
    keys: int
    keys_in_lanes: int


class Region(NamedTuple):
    """The whole vectors that a pass covers: in the first `lines` lines, a range of lanes."""

    lines: int
    lane: int
    end_lane: int


@inner
def ranges_of(tile: Tile, block: Block) -> ScoreRanges:
    return ScoreRanges(
        batch=tile.batch,
        head=tile.head,
        heads=1,
        query=tile.query + block.lane,
        queries=block.rows,
        key=block.key,
        keys=block.keys,
        keys_in_lanes=0,
    )


@inner
def region_of(ranges: ScoreRanges) -> Region:
    if ranges.keys_in_lanes:
        return Region(ranges.heads * ranges.queries, 0, whole_vectors(ranges.keys))
    lane = ranges.query % TILE
    return Region(ranges.keys, lane, lane + whole_vectors(ranges.queries))


@inner
def block_region(block: Block) -> Region:
    return Region(block.keys, block.lane, block.lane + whole_vectors(block.rows))


@inner
def block_lanes(lines: int, block: Block) -> Matrix:
    """An area of lines as a matrix, from a block's first lane on."""
    return float_matrix(float_at(lines, block.lane), LINE_BYTES)


# Passes. Each argument that is an integer and has no other note is the address of a block.


@shared
def add(target: int, terms: int, region: Region) -> None:
    for line in range(region.lines):
        for lane in range(region.lane, region.end_lane, LANES):
            at = cell(target, line, lane)
            store(at, load(at) + load(cell(terms, line, lane)))


@shared
def multiply(target: int, factors: int, region: Region) -> None:
    for line in range(region.lines):
        for lane in range(region.lane, region.end_lane, LANES):
            at = cell(target, line, lane)
            store(at, load(at) * load(cell(factors, line, lane)))


@shared
def scale(target: int, factor: float, region: Region) -> None:
    for lane in range(region.lane, region.end_lane, LANES):
        for line in range(region.lines):
            at = cell(target, line, lane)
            store(at, load(at) * splat(factor))


@shared
def hide(target: int, region: Region, bitmasks: int, bitmask_stride: int, bits: int) -> None:
    """Write the float with these `bits` in each lane whose bit is clear in its line's bitmask."""
    value = splat_bits(bits)
    always_visible = -1
    for line in range(region.lines):
        always_visible &= read_int(bitmasks + line * bitmask_stride)
    for lane in range(region.lane, region.end_lane, LANES):
        if (always_visible >> lane) & ALL_LANES == ALL_LANES:
            continue
        for line in range(region.lines):
            at = cell(target, line, lane)
            visible = read_int(bitmasks + line * bitmask_stride) >> lane
            store(at, choose(visible, load(at), value))


@inner
def hide_in_block(target: int, block: Block, bits: int) -> None:
    """`hide` for the cells that a tile's block hides, if there are any."""
    if block.bitmasks:
        hide(target, block_region(block), block.bitmasks, block.bitmask_stride, bits)


@inner
def pad_for_exp_batch(scores: int, lines: int, lane: int) -> None:
    """Give one vector of lanes more lines of hidden scores, up to a multiple of `EXP_BATCH`."""
    for line in range(lines, (lines + EXP_BATCH - 1) & -EXP_BATCH):
        store(cell(scores, line, lane), splat(-math.inf))


# From dot products to scores, and back


@shared
def _softcap(scores: int, derivative: int, region: Region, softcap: float) -> None:
    limit = splat(softcap)
    one = splat(1.0)
    for line in range(region.lines):
        for lane in range(region.lane, region.end_lane, LANES):
            at = cell(scores, line, lane)
            t = tanh(load(at) / limit)
            store(at, t * limit)
            store(cell(derivative, line, lane), (one - t) * (one + t))


class PassArguments(NamedTuple):
    """The arguments of a score function's pass. `score_mod/passes.py` generates those."""

    values: int  # the address of the function's numbers, and of where its tensors are
    scores: int  # the address of the first cell's score, or in the backward pass of its gradient
    inputs: int  # likewise, where the forward pass keeps the scores that it was given
    batch: int
    head: int
    first_line: int  # the query or key of the first cell, along each axis
    first_lane: int
    lines: int
    lanes: int
    bitmasks: int  # the address of the first line's bitmask, or 0 if all cells are visible
    bitmask_stride: int
    first_bit: int  # the bit of the first lane in a bitmask
    owns: int  # whether the backward pass adds to the gradients of the function's tensors


@primitive(i64(i64, numba_type(PassArguments)))
def _call_pass(builder: Builder, address: Value, cells: Value) -> Value:
    function_type = ir.FunctionType(I64, [I64] * len(PassArguments._fields))
    function = builder.inttoptr(address, function_type.as_pointer())
    return builder.call(function, cgutils.unpack_tuple(builder, cells))


@shared
def _run_score_pass(
    args: Arguments,
    scratch: Scratch,
    address: int,
    target: int,
    ranges: ScoreRanges,
    bitmasks: int,
    bitmask_stride: int,
    owns: int,
) -> bool:
    """Run a score function's pass over the block `target`. Return whether it may hold `-inf`."""
    first_line, lines = ranges.key, ranges.keys
    first_lane, lanes = ranges.query, ranges.queries
    if ranges.keys_in_lanes:
        first_line, lines, first_lane, lanes = first_lane, lanes, first_line, lines
    lane = region_of(ranges).lane
    hides = 0
    for head in range(ranges.heads):
        line = head * lines
        cells = PassArguments(
            values=args.score_values,
            scores=cell(target, line, lane),
            inputs=cell(scratch.score_inputs, line, lane),
            batch=ranges.batch,
            head=ranges.head + head,
            first_line=first_line,
            first_lane=first_lane,
            lines=lines,
            lanes=lanes,
            bitmasks=bitmasks + line * bitmask_stride,
            bitmask_stride=bitmask_stride,
            first_bit=lane,
            owns=owns,
        )
        hides |= _call_pass(address, cells)
    return hides != 0


@inner
def modify_scores(
    args: Arguments, scratch: Scratch, ranges: ScoreRanges, bitmasks: int, bitmask_stride: int
) -> bool:
    """Turn the scaled dot products in `scratch.scores` into scores, hidden ones included.

    `load_bias` has been called for the same ranges, and `bitmasks` (0 for none) say what the
    mask and the bias leave visible. The softcap's derivative is left in `scratch.score_derivative`.
    Return whether the score function may hide more cells, by `-inf`.
    """
    region = region_of(ranges)
    if args.softcap:
        _softcap(scratch.scores, scratch.score_derivative, region, args.softcap)
    if args.bias.address:
        add(scratch.scores, scratch.bias, region)
    if not args.score_forward:
        return False
    return _run_score_pass(
        args, scratch, args.score_forward, scratch.scores, ranges, bitmasks, bitmask_stride, 0
    )


@inner
def backpropagate_scores(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, key: int, keys: int, owns: bool
) -> None:
    """Turn `scratch.d_scores` into the gradient of the scaled dot products.

    It also adds to the gradients of what `modify_scores` read, as far as they are this task's: to
    the bias's for `keys` keys from `key` on, and to the score function's if it `owns` the block.
    Hidden cells may hold anything, before and after.
    """
    if args.score_backward:
        _run_score_pass(
            args,
            scratch,
            args.score_backward,
            scratch.d_scores,
            ranges_of(tile, block),
            block.bitmasks,
            block.bitmask_stride,
            owns,
        )
    if args.d_bias.address and keys > 0:
        hide_in_block(scratch.d_scores, block, ZERO)
        _add_to_d_bias(args, scratch, tile, block, key, keys)
    if args.softcap:
        multiply(scratch.d_scores, scratch.score_derivative, block_region(block))


# The bias


@inner
def load_bias(args: Arguments, scratch: Scratch, ranges: ScoreRanges) -> None:
    """Copy a block of the bias to `scratch.bias`, laid out as its scores are."""
    queries, keys = ranges.queries, ranges.keys
    for head in range(ranges.heads):
        rows = rows_of(args.bias, ranges.batch, ranges.head + head, ranges.query)
        bias = submatrix(rows, 0, ranges.key)
        if ranges.keys_in_lanes:
            target = float_matrix(cell(scratch.bias, head * queries, 0), LINE_BYTES)
            copy_in(target, bias, queries, keys, factor=1.0)
        else:
            lines = float_at(scratch.bias, ranges.query % TILE)
            staging = rows_in(scratch, scratch.staging, 0)
            transpose_in(lines, bias, queries, keys, factor=1.0, staging=staging, prefetches=0)


@inner
def narrow_bitmasks(
    scratch: Scratch, source: int, region: Region, bitmasks: int, bitmask_stride: int
) -> tuple[bool, bool]:
    """Write `scratch.bitmasks`: `bitmasks` (0 for none), less the cells where `source` is `-inf`.

    Return whether any cell of the region is visible, and whether all are.
    """
    hidden = splat(-math.inf)
    all_lanes = bit_range(region.lane, region.end_lane)
    sometimes_visible = 0
    always_visible = all_lanes
    for line in range(region.lines):
        visible = 0
        for lane in range(region.lane, region.end_lane, LANES):
            visible |= differs(load(cell(source, line, lane)), hidden) << lane
        if bitmasks:
            visible &= read_int(bitmasks + line * bitmask_stride)
        write_int(int_at(scratch.bitmasks, line), visible)
        sometimes_visible |= visible
        always_visible &= visible
    return sometimes_visible != 0, always_visible == all_lanes


@inner
def with_bias(args: Arguments, scratch: Scratch, tile: Tile, block: Block) -> Block:
    """Load a block's bias, if the call has one, and return a block that also hides its `-inf`.

    That block has no keys if nothing in it is visible.
    """
    if not args.bias.address:
        return block
    load_bias(args, scratch, ranges_of(tile, block))
    return narrowed(scratch, scratch.bias, block)


@inner
def narrowed(scratch: Scratch, source: int, block: Block) -> Block:
    """A block that also hides the cells where `source` is `-inf`. It has no keys if that is all."""
    any_visible, all_visible = narrow_bitmasks(
        scratch, source, block_region(block), block.bitmasks, block.bitmask_stride
    )
    return Block(
        key=block.key,
        keys=block.keys if any_visible else 0,
        lane=block.lane,
        rows=block.rows,
        bitmasks=0 if all_visible else scratch.bitmasks,
        bitmask_stride=INT_BYTES,
        stretch=block.stretch,
    )


@shared
def add_rows(target: Matrix, errors: int, source: Matrix, rows: int, columns: int) -> None:
    """`target += source`, in float32. Where the target broadcasts, the rows are summed first.

    `errors` is 0, or the bytes from the target to a matrix like it, which holds its rounding errors
    until the next addition. That keeps a sum of very many terms accurate.
    """
    together = rows if target.row_stride == 0 else 1
    for first in range(0, rows, together):
        for column in range(0, columns, LANES):
            term = load(element(source, first, column))
            lost = splat(0.0)
            for row in range(first + 1, first + together):
                term, error = two_sum(term, load(element(source, row, column)))
                lost = lost + error
            term = term + lost
            at = element(target, first, column)
            count = columns - column
            old = load_first(FLOAT32, at, FLOAT_BYTES, count)
            if errors:
                term = term + load_first(FLOAT32, at + errors, FLOAT_BYTES, count)
                _, error = two_sum(old, term)
                store_first(FLOAT32, at + errors, error, count)
            store_first(FLOAT32, at, old + term, count)


@inner
def _add_to_d_bias(
    args: Arguments, scratch: Scratch, tile: Tile, block: Block, key: int, keys: int
) -> None:
    """Add the gradients of some keys' scores. They are transposed through `scratch.bias`."""
    d_scores = submatrix(block_lanes(scratch.d_scores, block), key - block.key, 0)
    staging = rows_in(scratch, scratch.staging, 0)
    lanes = whole_vectors(block.rows)
    transpose_in(scratch.bias, d_scores, keys, lanes, factor=1.0, staging=staging, prefetches=0)
    d_bias = rows_of(args.d_bias, tile.batch, tile.head, tile.query + block.lane)
    errors = args.d_bias_errors.address - args.d_bias.address if args.d_bias_errors.address else 0
    terms = float_matrix(scratch.bias, LINE_BYTES)
    add_rows(submatrix(d_bias, 0, key), errors, terms, block.rows, keys)


# Dropout, by the hash that `backends/dropout.py` defines

_scramble = inner(dropout.scramble)


def _emit_scramble(builder: Builder, x: Value) -> Value:
    for shift, multiplier in dropout.ROUNDS:
        x = builder.xor(x, builder.lshr(x, constant(shift, INTS)))
        x = builder.mul(x, constant(multiplier, INTS))
    return builder.xor(x, builder.lshr(x, constant(dropout.LAST_SHIFT, INTS)))


@primitive(vector(i64, i64))
def _row_hashes(builder: Builder, head_hash: Value, query: Value) -> Value:
    """The hashes of consecutive rows, as the bits of a vector."""
    rows = builder.add(emit_splat_int32(builder, query), LANE_NUMBERS)
    hashes = _emit_scramble(builder, builder.xor(rows, emit_splat_int32(builder, head_hash)))
    return builder.bitcast(hashes, FLOATS)


@primitive(vector(vector, i64, i64, vector))
def _keep_factors(
    builder: Builder, row_hashes: Value, key_hash: Value, threshold: Value, rescale: Value
) -> Value:
    """`rescale` in the lanes whose weight is kept, and 0 in the others."""
    both = builder.xor(builder.bitcast(row_hashes, INTS), emit_splat_int32(builder, key_hash))
    draws = builder.lshr(_emit_scramble(builder, both), constant(1, INTS))
    kept = builder.icmp_signed(">=", draws, emit_splat_int32(builder, threshold))
    return builder.select(kept, rescale, constant(0.0))


@shared
def draw_dropout(args: Arguments, scratch: Scratch, tile: Tile, block: Block) -> None:
    """Put dropout's factor for each weight of a block in `scratch.keep`."""
    seed = read_int(args.seed.address)
    head_hash = _scramble((seed ^ (tile.batch * args.heads + tile.head)) & dropout.LOW_BITS)
    head_hash = _scramble(head_hash ^ (seed >> 32))
    key_hashes = scratch.staging
    for line in range(block.keys):
        write_int(int_at(key_hashes, line), _scramble(block.key + line + 1))
    threshold = args.dropout_threshold
    rescale = splat(args.dropout_rescale)
    keep = scratch.keep
    for lane in range(block.lane, block.lane + block.rows, LANES):
        row_hashes = _row_hashes(head_hash, tile.query + lane)
        for line in range(block.keys):
            key_hash = read_int(int_at(key_hashes, line))
            store(cell(keep, line, lane), _keep_factors(row_hashes, key_hash, threshold, rescale))


# Sinks


@inner
def inverse_sum(args: Arguments, head: int, row_max: Vector, row_sum: Vector) -> Vector:
    """One over the softmax's denominator, with the head's sink. It is 0 for an empty row."""
    zero = splat(0.0)
    denominator = row_sum
    if args.sinks.address:
        sink = splat(read_float(float_at(args.sinks.address, head)))
        # Past the limit of `exp`, the sink takes all of the weight.
        below_max = row_max - sink
        sink_is_nan = differs(sink, sink)
        past_limit = differs(maximum(splat(-EXP_LIMIT), below_max), below_max) & ~sink_is_nan
        denominator = row_sum + choose(past_limit, splat(math.inf), exp(zero - below_max))
    return choose(differs(row_sum, zero), splat(1.0) / denominator, zero)

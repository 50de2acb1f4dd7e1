"""The loops that apply a score function, or its derivative, to one block of scores.

Each step is computed once for each value that its level lets it take:

    forward     compute the uniform steps
                for each of the levels lane, line and diagonal: compute its steps into strips
                for each cell: load from the strips, and compute the rest

    backward    the same, but each cell adds to the gradients of the strips that it loaded from
                for each level: pass those gradients back to the tensors that were read

A *strip* is an array on the stack. In a block, either the queries lie along the lanes and a line is
a key, or the reverse. A pass is compiled for one of the two. It takes the fields of
`PassArguments`, and returns whether it may have written `-inf`.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from keyspan.backends.cpu.codegen import I8, I64, Builder, Value, call, rolled_loop
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.matrix import LINE_BYTES
from keyspan.backends.cpu.score_mod import operations
from keyspan.backends.cpu.score_mod.levels import STRIP_LEVELS, Level, Levels
from keyspan.backends.cpu.score_mod.operations import Known, emit_any, vector_type, zeros
from keyspan.backends.cpu.scores import PassArguments
from keyspan.backends.cpu.simd import (
    FLOAT_BYTES,
    INT_BYTES,
    constant,
    emit_flags,
    emit_load,
    emit_offset,
    emit_splat,
    emit_store,
)
from keyspan.score.derivative import backpropagate, differentiable_steps
from keyspan.score.form import any_fault, form_of
from keyspan.score.steps import POSITIONS, Step, ordered
from keyspan.score.steps import constant as constant_step

_SIDE = LINE_BYTES // FLOAT_BYTES  # the most lanes, and the most lines


class ValueLayout(NamedTuple):
    """Which values a call has. They are 8 bytes each, in the order of `names`."""

    ints: int
    floats: int
    ranks: tuple[int, ...]  # of the tensors
    trained: tuple[int, ...]  # the numbers of those that get a gradient

    def names(self) -> list[tuple[Any, ...]]:
        """A name for each value. A stride is in bytes."""
        names: list[tuple[Any, ...]] = [("fault",)]  # a pass sets it to 1
        names += [("float", number) for number in range(self.floats)]
        names += [("int", number) for number in range(self.ints)]
        for number, rank in enumerate(self.ranks):
            names += [("tensor", number), *[("tensor", number, axis) for axis in range(rank)]]
        for number in self.trained:
            axes = ("batch", "head", "group", *range(self.ranks[number]))
            names += [("sums", number), *[("sums", number, axis) for axis in axes]]
        return [*names, ("q_len",), ("groups",)]


class _Place(NamedTuple):
    """Where a vector of cells is in its block."""

    line: Value
    lane: Value  # of its first cell


class _PassEmitter:
    """Emits one pass. A method that names steps emits them at the builder's current place."""

    def __init__(self, module: Any, name: str, layout: ValueLayout, lane_op: str) -> None:
        function = ir.Function(
            module, ir.FunctionType(I64, [I64] * len(PassArguments._fields)), name
        )
        self.builder: Builder = ir.IRBuilder(function.append_basic_block())
        self.cells: Any = PassArguments(*function.args)
        self.levels = Levels(lane_op)
        self._lane_op = lane_op
        self._slots = {name: slot for slot, name in enumerate(layout.names())}
        self._uniform: Known = {}
        self._strips: dict[Step, Value] = {}

    # The call's values

    def _address_of(self, *name: Any) -> Value:
        return self.builder.add(self.cells.values, I64(INT_BYTES * self._slots[name]))

    def _value(self, *name: Any, kind: Any = I64) -> Value:
        value = emit_load(self.builder, self._address_of(*name), kind)
        value.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return value

    def _addresses(self, array: str, read: Step, start: Value, known: Known) -> Value:
        """Where `read` is in its "tensor", or in the "sums" of its gradient."""
        builder = self.builder
        addresses = emit_splat(builder, start)
        for axis, index in enumerate(read.operands):
            stride = emit_splat(builder, self._value(array, read.value, axis))
            addresses = emit_offset(builder, addresses, stride, known[index])
        return addresses

    def _source(self, known: Known, step: Step) -> Value:
        if step.op != "read":
            element = vector_type(step.dtype).element
            return emit_splat(self.builder, self._value(step.op, step.value, kind=element))
        addresses = self._addresses("tensor", step, self._value("tensor", step.value), known)
        same = self.levels[step] == Level.UNIFORM
        return operations.emit_read(self.builder, addresses, step.dtype, same)

    def compute(self, outputs: Sequence[Step], known: Known) -> list[Value]:
        source = functools.partial(self._source, known)
        return operations.emit_steps(self.builder, outputs, known, source)

    def compute_uniform(self, outputs: Sequence[Step]) -> None:
        """Compute the uniform steps that `outputs` need, for all later loops."""
        steps = [x for x in ordered(outputs) if self.levels[x] == Level.UNIFORM]
        for step in steps:
            if step.op in POSITIONS:
                self._uniform[step] = emit_splat(self.builder, getattr(self.cells, step.op))
        self.compute(steps, self._uniform)

    # Strips

    def _vectors(self, count: Value) -> Value:
        return self.builder.udiv(self.builder.add(count, I64(LANES - 1)), I64(LANES))

    def _length(self, level: Level) -> Value:
        """The entries in a strip. A vector of cells loads from the diagonals with all its lanes."""
        if level == Level.DIAGONAL:
            lanes = self.builder.mul(self._vectors(self.cells.lanes), I64(LANES))
            return self.builder.add(lanes, self.builder.sub(self.cells.lines, I64(1)))
        return {Level.UNIFORM: I64(1), Level.LANE: self.cells.lanes}.get(level, self.cells.lines)

    def new_strip(self, step: Step, zeroed: bool = False) -> Value:
        level = self.levels[step]
        entries = {Level.UNIFORM: LANES, Level.DIAGONAL: 2 * _SIDE}.get(level, _SIDE)
        kind = ir.ArrayType(operations.stored_type(step.dtype), entries // LANES)
        strip = cgutils.alloca_once(self.builder, kind)
        if zeroed:
            size = I64(entries * step.dtype.itemsize)
            cgutils.memset(self.builder, self.builder.bitcast(strip, I8.as_pointer()), size, 0)
        return strip

    def _entry(self, strip: Value, dtype: torch.dtype, index: Value, whole: bool = True) -> Value:
        """A pointer to the `whole` vector that starts at an entry, or to the entry alone."""
        kind = operations.stored_type(dtype)
        entry = self.builder.gep(self.builder.bitcast(strip, kind.element.as_pointer()), [index])
        return self.builder.bitcast(entry, kind.as_pointer()) if whole else entry

    def load_strip(self, strip: Value, dtype: torch.dtype, index: Value) -> Value:
        stored = self.builder.load(self._entry(strip, dtype, index), align=1)
        return operations.emit_from_stored(self.builder, stored, dtype)

    def _index(self, level: Level, place: _Place) -> Value:
        """The entry of a strip that belongs to the first cell of a vector."""
        if level == Level.DIAGONAL:
            lines_after = self.builder.sub(self.builder.sub(self.cells.lines, I64(1)), place.line)
            return self.builder.add(place.lane, lines_after)
        return {Level.UNIFORM: I64(0), Level.LANE: place.lane, Level.LINE: place.line}[level]

    @contextlib.contextmanager
    def each_entry(self, level: Level, outputs: Sequence[Step]) -> Iterator[tuple[Value, Known]]:
        """A loop over the vectors of a strip. It yields the first entry, and their positions.

        A diagonal stands for all its cells at the place where it crosses the block's last line.
        """
        builder, cells = self.builder, self.cells
        with rolled_loop(builder, self._vectors(self._length(level))) as vector:
            index = builder.mul(vector, I64(LANES))
            counting = ir.Constant(vector_type(torch.int64), list(range(LANES)))
            along = builder.add(emit_splat(builder, index), counting)
            lanes = builder.add(emit_splat(builder, cells.first_lane), along)
            last_line = emit_splat(builder, builder.sub(cells.lines, I64(1)))
            lines = emit_splat(builder, cells.first_line)
            lines = builder.add(lines, along if level == Level.LINE else last_line)
            known = dict(self._uniform)
            for step in ordered(outputs, known.__contains__):
                if step.op in ("q_idx", "kv_idx"):
                    known[step] = lanes if step.op == self._lane_op else lines
            yield index, known

    def _loaded(self, outputs: Sequence[Step]) -> list[Step]:
        """The steps that the cells load from strips, in order to compute `outputs`."""
        steps = ordered(outputs, lambda step: self.levels[step] != Level.CELL)
        return [step for step in steps if self.levels[step] in STRIP_LEVELS]

    def fill_strips(self, outputs: Sequence[Step]) -> None:
        """Fill the strips that `outputs` need and that are not filled yet."""
        missing = [step for step in self._loaded(outputs) if step not in self._strips]
        for level in STRIP_LEVELS:
            steps = [step for step in missing if self.levels[step] == level]
            if not steps:
                continue
            self._strips |= {step: self.new_strip(step) for step in steps}
            with self.each_entry(level, steps) as (index, known):
                for step in steps:
                    (value,) = self.compute([step], known)
                    stored = operations.emit_to_stored(self.builder, value, step.dtype)
                    entry = self._entry(self._strips[step], step.dtype, index)
                    self.builder.store(stored, entry, align=1)

    def is_ever_true(self, conditions: Sequence[Step]) -> Value:
        """Whether any of these conditions, none at the level of cells, may hold in the block."""
        builder = self.builder
        found = cgutils.alloca_once_value(builder, zeros(torch.bool))
        for level in (Level.UNIFORM, *STRIP_LEVELS):
            steps = [step for step in conditions if self.levels[step] == level]
            if steps:
                with self.each_entry(level, steps) as (_, known):
                    for flags in self.compute(steps, known):
                        builder.store(builder.or_(builder.load(found), flags), found)
        return emit_any(builder, builder.load(found))

    # Cells

    def each_line(self) -> contextlib.AbstractContextManager[Value]:
        return rolled_loop(self.builder, self.cells.lines)

    @contextlib.contextmanager
    def each_vector(self) -> Iterator[Value]:
        """A loop over the vectors of a line. It yields their first lane."""
        with rolled_loop(self.builder, self._vectors(self.cells.lanes)) as vector:
            yield self.builder.mul(vector, I64(LANES))

    def load(self, outputs: Sequence[Step], place: _Place) -> Known:
        """All that a vector of cells is given, in order to compute `outputs`."""
        return self._uniform | {step: self._load(step, place) for step in self._loaded(outputs)}

    def _load(self, step: Step, place: _Place) -> Value:
        strip, level = self._strips[step], self.levels[step]
        if level != Level.LINE:
            return self.load_strip(strip, step.dtype, self._index(level, place))
        entry = self.builder.load(self._entry(strip, step.dtype, place.line, whole=False))
        return operations.emit_from_stored(
            self.builder, emit_splat(self.builder, entry), step.dtype
        )

    def cell(self, block: Value, place: _Place) -> Value:
        """The address of a vector of cells."""
        line = emit_offset(self.builder, block, I64(LINE_BYTES), place.line)
        return emit_offset(self.builder, line, I64(FLOAT_BYTES), place.lane)

    def visible(self, place: _Place) -> Value:
        """Which cells of a vector are in the block, and visible."""
        builder, cells = self.builder, self.cells
        bits = builder.lshr(I64(-1), builder.sub(I64(_SIDE), cells.lanes))
        is_full = cgutils.is_null(builder, cells.bitmasks)
        at = emit_offset(builder, cells.bitmasks, cells.bitmask_stride, place.line)
        bitmask = emit_load(builder, builder.select(is_full, cells.scores, at), I64)
        shown = builder.select(is_full, bits, builder.lshr(bitmask, cells.first_bit))
        return emit_flags(builder, builder.lshr(builder.and_(bits, shown), place.lane))

    def report_fault(self, faults: Value) -> None:
        with self.builder.if_then(emit_any(self.builder, faults), likely=False):
            emit_store(self.builder, self._address_of("fault"), I64(1))

    # Gradients

    def add_to_strip(self, strip: Value, step: Step, place: _Place, terms: Value) -> None:
        """Add a vector of cells' gradients to those of `step`. A line's are added in `end_line`."""
        entry = self._entry(strip, step.dtype, self._index(self.levels[step], place))
        total = self.builder.fadd(self.builder.load(entry, align=1), terms)
        self.builder.store(total, entry, align=1)

    def end_line(self, strip: Value, step: Step, line: Value, running: Value) -> None:
        """Write the sum of the vector `running` as a line's gradient, and clear it."""
        builder, kind = self.builder, vector_type(step.dtype)
        name = f"llvm.vector.reduce.fadd.{operations.type_suffix(kind)}"
        total = call(builder, name, kind.element, kind.element(0), builder.load(running))
        total.fastmath.add("reassoc")
        builder.store(total, self._entry(strip, step.dtype, line, whole=False))
        builder.store(zeros(step.dtype), running)

    def add_to_tensor(self, read: Step, terms: Value, known: Known) -> None:
        """Add to the gradient of what `read` read, in the copy of the sums that the block has."""
        builder, cells = self.builder, self.cells
        # The inverse of `tiles * group // groups`, which is the first tile of a group.
        tile = builder.udiv(cells.first_lane, I64(_SIDE))
        tiles = builder.udiv(builder.add(self._value("q_len"), I64(_SIDE - 1)), I64(_SIDE))
        ends = builder.mul(builder.add(tile, I64(1)), self._value("groups"))
        group = builder.udiv(builder.sub(ends, I64(1)), tiles)
        start = self._value("sums", read.value)
        for axis, index in (("batch", cells.batch), ("head", cells.head), ("group", group)):
            start = emit_offset(builder, start, self._value("sums", read.value, axis), index)
        operations.emit_scatter_add(builder, self._addresses("sums", read, start, known), terms)


def emit_forward(module: Any, name: str, record: str, layout: ValueLayout, lane_op: str) -> None:
    """Define the pass that replaces scores with the function's results."""
    form = form_of(record)
    emitter = _PassEmitter(module, name, layout, lane_op)
    builder, cells = emitter.builder, emitter.cells
    hidden = cgutils.alloca_once_value(builder, zeros(torch.bool))

    def apply_to_cells(fault: Step | None) -> None:
        outputs = [form.result] if fault is None else [form.result, fault]
        emitter.fill_strips(outputs)
        faults = cgutils.alloca_once_value(builder, zeros(torch.bool))
        with emitter.each_vector() as lane, emitter.each_line() as line:
            place = _Place(line, lane)
            known = emitter.load(outputs, place)
            known[form.score] = emit_load(builder, emitter.cell(cells.scores, place))
            result, *flags = emitter.compute(outputs, known)
            if _needs_inputs(record):
                emit_store(builder, emitter.cell(cells.inputs, place), known[form.score])
            emit_store(builder, emitter.cell(cells.scores, place), result)
            hides = builder.fcmp_ordered("==", result, constant(-torch.inf))
            builder.store(builder.or_(builder.load(hidden), hides), hidden)
            if flags:
                seen = builder.and_(flags[0], emitter.visible(place))
                builder.store(builder.or_(builder.load(faults), seen), faults)
        emitter.report_fault(builder.load(faults))

    fault = any_fault(form)
    emitter.compute_uniform([form.result] if fault is None else [form.result, fault])
    if fault is None or any(emitter.levels[x] == Level.CELL for x in form.faults):
        apply_to_cells(fault)
    else:
        # In most blocks no index is out of range even where it is hidden, which the strips show.
        emitter.fill_strips([form.result])
        with builder.if_else(emitter.is_ever_true(form.faults)) as (if_suspect, if_clear):
            with if_clear:
                apply_to_cells(None)
            with if_suspect:
                apply_to_cells(fault)
    builder.ret(builder.zext(emit_any(builder, builder.load(hidden)), I64))


@functools.lru_cache(maxsize=256)
def _needs_inputs(record: str) -> bool:
    """Whether a backward pass may need the scores that the function was given."""
    form = form_of(record)
    tensors = {int(step.value) for step in ordered([form.result]) if step.op == "read"}
    given = {form.result: Step("d_result", form.result.dtype)}
    ends = backpropagate(given, differentiable_steps(form.result, tensors), lambda step: False)
    indices = [index for step in ends for index in step.operands]
    return form.score in ordered([*ends.values(), *indices])


def emit_backward(module: Any, name: str, record: str, layout: ValueLayout) -> None:
    """Define the pass that turns the gradients of the function's results into those of the scores.

    It also adds to the sums of the trained tensors. Queries lie along the lanes.
    """
    form = form_of(record)
    emitter = _PassEmitter(module, name, layout, "q_idx")
    builder, cells, levels = emitter.builder, emitter.cells, emitter.levels
    wanted = differentiable_steps(form.result, layout.trained)
    d_result = Step("d_result", form.result.dtype)
    ends = backpropagate({form.result: d_result}, wanted, lambda step: levels[step] != Level.CELL)
    d_score = ends.pop(form.score, constant_step(0, form.score.dtype))
    reads = [step for step in ends if levels[step] == Level.CELL]
    outputs = [d_score, *ends.values(), *[index for read in reads for index in read.operands]]
    owns = cgutils.is_not_null(builder, cells.owns)

    emitter.compute_uniform([*outputs, *ends])
    emitter.fill_strips(outputs)
    strips = {step: emitter.new_strip(step, zeroed=True) for step in ends if step not in reads}
    running = {
        step: cgutils.alloca_once_value(builder, zeros(step.dtype))
        for step in strips
        if levels[step] == Level.LINE
    }

    def backpropagate_cells(place: _Place) -> None:
        known = emitter.load(outputs, place)
        given = emit_load(builder, emitter.cell(cells.scores, place))
        known[d_result] = builder.select(emitter.visible(place), given, constant(0.0))
        known[form.score] = emit_load(builder, emitter.cell(cells.inputs, place))
        if d_score is not d_result:
            emit_store(
                builder, emitter.cell(cells.scores, place), *emitter.compute([d_score], known)
            )
        for step, gradient in ends.items():
            (terms,) = emitter.compute([gradient], known)
            if step in running:
                builder.store(builder.fadd(builder.load(running[step]), terms), running[step])
            elif step in strips:
                emitter.add_to_strip(strips[step], step, place, terms)
            else:
                emitter.compute(step.operands, known)
                with builder.if_then(owns):
                    emitter.add_to_tensor(step, terms, known)

    with emitter.each_line() as line:
        with emitter.each_vector() as lane:
            backpropagate_cells(_Place(line, lane))
        for step, total in running.items():
            emitter.end_line(strips[step], step, line, total)

    with builder.if_then(owns):
        for level in (Level.UNIFORM, *STRIP_LEVELS):
            own = {step: strip for step, strip in strips.items() if levels[step] == level}
            if own:
                _pass_strips_back(emitter, level, own, wanted)
    builder.ret(I64(0))


def _pass_strips_back(
    emitter: _PassEmitter, level: Level, strips: dict[Step, Value], wanted: set[Step]
) -> None:
    """Pass the gradients in the strips of one level back to the tensors that their steps read."""
    given = {step: Step("given", step.dtype) for step in strips}
    d_reads = backpropagate(given, wanted, lambda step: False)
    with emitter.each_entry(level, [*d_reads.values(), *d_reads]) as (index, known):
        for step, strip in strips.items():
            known[given[step]] = emitter.load_strip(strip, step.dtype, index)
        for read, gradient in d_reads.items():
            terms, *_ = emitter.compute([gradient, *read.operands], known)
            emitter.add_to_tensor(read, terms, known)

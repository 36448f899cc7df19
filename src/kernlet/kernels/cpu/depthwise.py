"""Depthwise convolution.

A task takes a band of rows. For each block of channels it copies the padded band to scratch memory that fits
the first cache, then slides the filter over that. Narrow integers are stored as words of neighbouring
columns, so that one dot product serves several taps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernlet.backends.device import ARENA
from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import THREADS
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.cpu.sweep import first_lanes
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.terms import Contraction, Job, Storage
from kernlet.kernels.words import Words, permute_last, split_axis

_MOST_UNROLLED_TAPS = 9


class Tile(NamedTuple):
    lanes: int
    word_taps: int  # neighbouring taps in a word


def pack_weights(node: Value, target: Target) -> tuple[Value, Tile]:
    """To [..., channel blocks, rows, words of a row, channels of a block, elements of a word]."""
    x, w = node.inputs[:2]
    words = Words(x.dtype, w.dtype)
    lanes = target.vector_bytes // words.dtype.size
    if lanes < 16 and not sizes.at_most(w.shape[-1], lanes):
        lanes *= 2  # half a cache line of floats, or a full register of narrowed results
    tile = Tile(lanes, words.depth if node.attrs["dilations"][1] == 1 else 1)
    w = split_axis(p.reshape(w, (*w.shape[:-2], w.shape[-1])), -2, tile.word_taps)
    w = p.pad(w, [(0, 0)] * (w.rank - 2) + [(0, words.depth - tile.word_taps), (0, 0)], p.literal(0, w.dtype))
    return permute_last(split_axis(w, -1, lanes), (3, 0, 1, 4, 2)), tile


def build(job: Job, target: Target) -> Built:
    return _Nest(job, target).build()


class _Nest:
    def __init__(self, job: Job, target: Target) -> None:
        self.b = Emitter(target)
        self.job = job
        self.spec: Contraction = job.anchor
        spec = self.spec
        self.lanes, self.word_taps = spec.tile
        self.words = Words(spec.x.dtype, spec.weights.dtype)
        *self.leading, self.height, self.width, self.channels = job.shape
        self.row_words = -(-spec.taps[1] // self.word_taps)
        self.reach_y = (spec.taps[0] - 1) * spec.dilations[0] + 1
        self.pitch = (
            (self.width - 1) * spec.strides[1] + (self.row_words * self.word_taps - 1) * spec.dilations[1] + 1
        )

        line_bytes = sizes.maximum(self.pitch, 1) * self.lanes * self.words.dtype.size
        fitting = sizes.maximum(
            (target.l1_bytes // line_bytes - self.reach_y) // spec.strides[0] + 1,
            4 * self.reach_y // 3 // spec.strides[0] + 2,
        )
        bands = sizes.maximum(sizes.ceil_div(self.height, fitting), 1)
        self.band = sizes.maximum(sizes.ceil_div(self.height, bands), 1)
        self.length = ((self.band - 1) * spec.strides[0] + self.reach_y) * self.pitch * self.lanes
        self.scratch = Storage(ARENA, THREADS * self.length * self.words.dtype.size)

    def build(self) -> Built:
        b, lanes = self.b, self.lanes
        blocks = sizes.ceil_div(self.channels, lanes)
        extents = [*self.leading, sizes.ceil_div(self.height, self.band)]
        # Threads share the channels in whole cache lines of the result.
        together = max(64 // (lanes * self.job.out.dtype.size), 1)
        extents.append(sizes.ceil_div(blocks, together))
        with b.work_items(sizes.product(extents)) as task:
            *self.image, number, share = b.unravel(task, extents)
            self.first_row = number * self.band
            self.rows = b.min(self.band, self.height - self.first_row)
            with b.loop(share * together, b.min((share + 1) * together, blocks)) as block:
                whole = self.channels // lanes
                if whole != 0:
                    with b.when(block < whole):
                        self._block(block, lanes, None)
                if not sizes.divides(lanes, self.channels):
                    with b.when(block >= whole):
                        rest = self.channels % lanes
                        self._block(
                            block,
                            *(
                                (rest, None)
                                if isinstance(rest, int)
                                else (lanes, first_lanes(b, rest, lanes))
                            ),
                        )
        vectors = (
            sizes.product(self.job.shape[:-1])
            * blocks
            * (lanes * self.words.dtype.size // b.target.vector_bytes)
        )
        return b.built(f"depthwise {self.spec.taps} by {self.spec.strides} to {self.job.shape}",
            vectors * (self.spec.taps[0] * self.spec.taps[1] + terms.cost(self.job.term) + 4) // 2,
        )

    def _block(self, block: Instr, lanes: int, mask: Instr | None) -> None:
        def at(row: Operand, column: Operand) -> Point:
            return Point(self.b, [*self.image, row, column, block * self.lanes], -1, lanes, mask)

        self._copy_band(at)
        self._slide(at, block)

    def _scratch_at(self, row: Operand, column: Operand) -> Instr:
        b = self.b
        return (
            b.id("thread") * self.length
            + b.value(row) * (self.pitch * self.lanes)
            + b.value(column) * self.lanes
        )

    def _copy_band(self, at: Callable[[Operand, Operand], Point]) -> None:
        b, spec, words = self.b, self.spec, self.words
        (top, left), buffer = (amounts[0] for amounts in spec.padding), b.buffer_of(self.scratch, words.dtype)
        low = sizes.clamp(left, 0, self.pitch)
        high = sizes.clamp(left + spec.x_shape[-2], low, self.pitch)
        with b.loop(0, (self.rows - 1) * spec.strides[0] + self.reach_y) as line:
            row = self.first_row * spec.strides[0] + line - top
            end = b.select((row >= 0) & (row < spec.x_shape[-3]), high, low)
            word = b.var(b.const(0, words.dtype, self.lanes))

            def append(column: Instr, value: Instr) -> None:
                """The word at a column ends with that column's element."""
                value = b.shuffle([value], [min(lane, value.lanes - 1) for lane in range(self.lanes)]).cast(
                    words.dtype
                )
                if self.word_taps > 1:
                    bits = spec.x.dtype.bits
                    value = (word.get().cast(dt.uint32) >> bits).cast(dt.int32) | (value << 32 - bits)
                    word.set(value)
                b.store(buffer, self._scratch_at(line, column), value)

            fill = Point(b, []).evaluate(spec.fill)
            with b.loop(0, low) as column:
                append(column, fill)
            with b.loop(low, end) as column:
                append(column, at(row, column - left).evaluate(spec.x))
            with b.loop(end, self.pitch) as column:
                append(column, fill)

    def _slide(self, at: Callable[[Operand, Operand], Point], block: Instr) -> None:
        b, spec, words = self.b, self.spec, self.words
        assert spec.weights.view is not None
        scratch, weights = (
            b.buffer_of(self.scratch, words.dtype),
            b.buffer_of(spec.weights.attr, spec.weights.dtype),
        )
        word_elements = self.lanes * words.depth
        panel = Point(b, self.image).position(spec.weights.view) + block * (
            spec.taps[0] * self.row_words * word_elements
        )
        (product,) = (term for term in terms.walk(self.job.term) if term.op == "product")
        count = self._columns_at_once()
        with b.loop(0, self.rows) as row, b.loop(0, self.width, count) as first:
            if sizes.at_most(count, self.width):
                first = b.min(first, self.width - count)
                columns = [first + i for i in range(count)]
            else:
                columns = [b.min(first + i, self.width - 1) for i in range(count)]
            totals = [b.var(b.const(0, words.dtype, self.lanes)) for _ in columns]

            def add_taps(tap_row: Operand, tap_words: Sequence[Operand]) -> None:
                line = row * spec.strides[0] + b.value(tap_row) * spec.dilations[0]
                loaded: dict[Instr, Instr] = {}  # neighbouring columns share words
                for word in map(b.value, tap_words):
                    w = b.load(
                        weights,
                        panel + (b.value(tap_row) * self.row_words + word) * word_elements,
                        self.lanes,
                        dtype=words.dtype,
                    )
                    offset = word * (self.word_taps * spec.dilations[1]) + (self.word_taps - 1)
                    for column, total in zip(columns, totals, strict=True):
                        position = self._scratch_at(line, column * spec.strides[1] + offset)
                        if position not in loaded:
                            loaded[position] = b.load(scratch, position, self.lanes)
                        total.set(words.multiply_add(total.get(), loaded[position], w))

            if spec.taps[0] * self.row_words <= _MOST_UNROLLED_TAPS:
                for tap_row in range(spec.taps[0]):
                    add_taps(tap_row, range(self.row_words))
            elif self.row_words <= _MOST_UNROLLED_TAPS:
                with b.loop(0, spec.taps[0]) as tap:
                    add_taps(tap, range(self.row_words))
            else:
                with b.loop(0, spec.taps[0]) as tap, b.loop(0, self.row_words) as word:
                    add_taps(tap, [word])
            for column, total in zip(columns, totals, strict=True):
                point = at(self.first_row + row, column)
                point.values[product] = total.get()[: point.lanes]
                point.store(self.job.out, point.evaluate(self.job.term))

    def _columns_at_once(self) -> int:
        """Enough independent sums to hide their latency, with little of the row computed twice."""
        target, width = self.b.target, max(sizes.guess(self.width), 1)
        most = min(
            target.registers // 2 // (self.lanes * self.words.dtype.size // target.vector_bytes), 8, width
        )
        return min(range(most, 0, -1), key=lambda count: -(-width // count) * (count + 1))

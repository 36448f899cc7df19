"""Depthwise convolution.

A task takes a band of rows and a share of the channels. For each block of channels, padded input rows pass
through a ring that stays in the first cache, and the filter slides over that. Narrow integers are stored as
words of neighbouring columns, so that one dot product serves several taps.

If a dense contraction makes the input, its tiles go straight into the ring: in an inverted residual block,
the widest tensor never exists.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import THREADS, Size
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir.intrinsics import settled
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.cpu.band import thread_scratch
from kernlet.kernels.cpu.dense import Dense, fewest_shares, store_tile
from kernlet.kernels.cpu.tiles import Turn, bias_at, choose_tile, for_blocks, lanes_of, widened, without_bias
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.terms import Contraction, Job, Term
from kernlet.kernels.words import Words, permute_last, split_axis

_MOST_UNROLLED_TAPS = 9
_CHANNEL_PADDING = 64  # a block's last vector may overhang the channels


def _word_taps(words: Words, dilations: Sequence[int]) -> int:
    return words.depth if dilations[1] == 1 else 1


def pack_weights(node: Value, target: Target) -> Value:
    """To [..., rows, words of a row, channels, elements of a word]."""
    x, w = node.inputs[:2]
    words = Words.on(target, x.dtype, w.dtype)
    taps = _word_taps(words, node.attrs["dilations"])
    w = split_axis(p.reshape(w, (*w.shape[:-2], w.shape[-1])), -2, taps)
    padding = [(0, words.depth - taps), (0, _padded(w.shape[-1]) - w.shape[-1])]
    return permute_last(p.pad(w, [(0, 0)] * (w.rank - 2) + padding, p.literal(0, w.dtype)), (1, 0))


def _padded(channels: Size) -> Size:
    return sizes.round_up(channels, 16) + (0 if isinstance(channels, int) else _CHANNEL_PADDING)


def build(job: Job, target: Target) -> Built:
    return _Nest(job, target).build()


def _with_other_sign(flip: Term) -> Term | None:
    """Adds 128 to the zero point, instead of flipping a sign bit later. After a ReLU that makes it 0."""
    source, bits = flip.args
    if source.attr != "cast" or source.args[0].attr != "narrow_saturating" or flip.dtype is not dt.uint8:
        return None
    total = source.args[0].args[0]
    if (
        bits.attr != 128
        or source.args[0].dtype is not dt.int8
        or total.attr != "add"
        or total.args[1].op != "literal"
    ):
        return None
    zero = replace(total.args[1], attr=total.args[1].attr + 128)
    return terms.clamped(replace(total, args=(total.args[0], zero)), dt.uint8)


def _low_bits(x: Term) -> Term:
    """A term with the same low bits that skips packing integers only to unpack them."""
    if x.op != "apply":
        return x
    if x.attr == "narrow":
        return x.args[0]
    if x.attr == "narrow_saturating":
        return terms.clamped(x.args[0], x.dtype)
    if x.attr == "cast" and x.args[0].dtype.is_integer and x.args[0].dtype.size == x.dtype.size:
        return _low_bits(x.args[0])
    if x.attr == "xor" and x.args[1].op == "literal":
        if (flipped := _with_other_sign(x)) is not None:
            return flipped
        inner = _low_bits(x.args[0])
        return Term("apply", inner.dtype, (inner, replace(x.args[1], dtype=inner.dtype)), "xor")
    return x


class _Nest:
    def __init__(self, job: Job, target: Target) -> None:
        self.b = Emitter(target)
        epilogue, self.bias = without_bias(job.term, job.shape)
        self.job = replace(job, term=epilogue)
        self.spec: Contraction = job.anchor
        spec = self.spec
        self.words = Words.on(target, spec.x.dtype, spec.weights.dtype)
        self.x = _low_bits(spec.x)
        *self.leading, self.height, self.width, self.channels = job.shape
        self.word_taps = _word_taps(self.words, spec.dilations)
        self.row_words = -(-spec.taps[1] // self.word_taps)
        self.reach_y = (spec.taps[0] - 1) * spec.dilations[0] + 1
        reach_x = (self.row_words * self.word_taps - 1) * spec.dilations[1] + 1
        (self.top, _), (self.left, _) = spec.padding
        self.pitch = sizes.maximum((self.width - 1) * spec.strides[1] + reach_x, self.left + spec.x_shape[-2])

        self.lanes = lanes_of(self.words, target)
        self.source = spec.source and Dense(self.b, spec.source, spec.x_shape, self.x)
        if self.source:
            self.x = self.source.epilogue
            widths = (1, 2) if target.registers < 32 else (1, 2, 3)
            self.tile = choose_tile(
                self.source.width, self.channels, self.source.words, target, widths, exact=True
            )
            self.block = self.tile.vectors * self.lanes
        else:  # a cache line of floats, or enough integers to pack their results well
            self.block = max(16, self.lanes * (2 if self.words.depth > 1 else 1))
        self.blocks = sizes.ceil_div(self.channels, self.block)

    def _partition(self) -> tuple[Size, Size]:
        """The rows of a band, and the number of shares of the channels."""
        spec, images = self.spec, sizes.maximum(sizes.product(self.leading), 1)
        # Every block of channels reads the band's input again, and writes a part of each of its pixels.
        pixel_bytes = self.source.pixel_bytes if self.source else self.channels * spec.x.dtype.size
        row_bytes = (
            spec.x_shape[-2] * spec.strides[0] * pixel_bytes
            + self.width * self.channels * self.job.out.dtype.size // 4
        )
        # Bands overlap. At most an eighth of a source's work is done twice; a copy is cheaper to repeat.
        thinnest = (8 if self.source else 2) * max(self.reach_y - spec.strides[0], 1) // spec.strides[0]
        fitting = sizes.maximum(
            self.b.target.l2_bytes // 2 // sizes.maximum(row_bytes, 1), thinnest if self.source else 4
        )
        bands = sizes.maximum(sizes.ceil_div(self.height, fitting), 1)
        # Threads keep to their own rows, as in the layers around this one, unless that repeats too much.
        even = sizes.round_up(bands * images, THREADS) // images
        most = sizes.maximum(self.height * 4 // (3 * max(thinnest, 1)), bands)
        half = sizes.maximum(even // 2, 1)
        bands = sizes.select(
            sizes.less(most, even),
            sizes.maximum(sizes.select(sizes.less(most, half), half // 2, half), bands),
            even,
        )
        bands = sizes.maximum(bands, sizes.ceil_div(THREADS, images * sizes.maximum(self.blocks, 1)))
        rows = sizes.maximum(sizes.ceil_div(self.height, sizes.maximum(bands, 1)), 1)
        tasks = sizes.maximum(images * sizes.ceil_div(self.height, rows), 1)
        if self.source and not self.source.reads_in_place:  # every share copies the band again
            shares = fewest_shares(tasks)
        else:
            shares = sizes.ceil_div(8 * THREADS, tasks)
        return rows, sizes.clamp(shares, 1, sizes.maximum(self.blocks, 1))

    def build(self) -> Built:
        b, spec = self.b, self.spec
        rows, shares = self._partition()
        word = Term("load", self.words.dtype)
        ring, self.ring_start = thread_scratch(b, self.reach_y * self.pitch * self.block, word)
        self.ring = b.buffer_of(ring, word.dtype)
        extents = [*self.leading, sizes.ceil_div(self.height, rows), shares]
        with b.work_items(sizes.product(extents)) as task:
            *self.image, number, share = b.unravel(task, extents)
            self.first_row = number * rows
            self.lines = (b.min(rows, self.height - self.first_row) - 1) * spec.strides[0] + self.reach_y
            if self.source:
                height, width = spec.x_shape[-3:-1]
                start = b.clamp(self.first_row * spec.strides[0] - self.top, 0, sizes.maximum(height - 1, 0))
                stop = b.clamp(self.first_row * spec.strides[0] - self.top + self.lines, start + 1, height)
                most = sizes.minimum(rows * spec.strides[0] + self.reach_y, height) * width
                self.source.begin(self.image, start * width, stop * width, most)
            first, last = share * self.blocks // shares, (share + 1) * self.blocks // shares
            for_blocks(b, self.channels, self.block, first, last, self._block)
        vectors = sizes.ceil_div(self.channels, self.lanes)
        work = sizes.product(self.job.shape[:-1]) * (sizes.product(spec.taps) + terms.cost(self.job.term))
        work += sizes.product(spec.x_shape[:-1]) * (
            terms.cost(spec.x) + 2 + (self.source.steps if self.source else 0)
        )
        name = f"dense {spec.source.taps} of {spec.source.x_shape[-1]}, " if spec.source else ""
        return b.built(
            f"{name}depthwise {spec.taps} by {spec.strides} to {self.job.shape}", work * vectors // 2
        )

    def _block(self, block: Instr, count: int) -> None:
        b, stride, channel = self.b, self.spec.strides[0], block * self.block
        with b.loop(0, self.lines) as line:
            self._fill_line(line, channel, count)
            first_line = line - (self.reach_y - 1)
            with b.when((first_line >= 0) & (first_line % stride).eq(0)):
                self._slide(first_line, channel, count)

    def _ring_at(self, line: Instr, column: Operand) -> Instr:
        return (
            self.ring_start
            + line % self.reach_y * (self.pitch * self.block)
            + self.b.value(column) * self.block
        )

    def _fill_line(self, line: Instr, channel: Instr, count: int) -> None:
        b, spec, words = self.b, self.spec, self.words
        lanes, (height, width) = -(-count // self.lanes) * self.lanes, spec.x_shape[-3:-1]
        row = self.first_row * spec.strides[0] + line - self.top
        word = b.var(b.const(0, words.dtype, lanes))

        def append(column: Instr, value: Instr) -> None:
            """The word at a column ends with that column's element."""
            value = widened(value, lanes).cast(words.dtype)
            if self.word_taps > 1:
                bits = spec.x.dtype.bits
                value = (word.get().cast(dt.uint32) >> bits).cast(dt.int32) | (value << 32 - bits)
                word.set(value)
            b.store(self.ring, self._ring_at(line, column), value)

        def element(column: Instr, product: Instr | None = None) -> None:
            point = Point(b, [*self.image, row, column, channel], -1, count, self._mask(channel, count))
            if product is not None:
                point.values[terms.product_in(self.x)] = product
            else:  # each pixel is in another cache line, too far apart for the hardware to foresee
                for load in terms.loads(self.x):
                    if load.is_plain_load and load.view and load.strides[-2] != 0:
                        ahead = point.position(load.view) + max(self.block, 64 // load.dtype.size)
                        b.prefetch(b.buffer_of(load.attr, load.dtype), ahead, level=2)
            append(column + self.left, point.evaluate(self.x))

        inside, fill = (row >= 0) & (row < height), Point(b, []).evaluate(spec.fill)
        with b.loop(0, self.left) as column:
            append(column, fill)
        with b.when(inside):
            if self.source:
                self._from_source(self.source, line, row, channel, count, element)
            else:
                with b.loop(sizes.maximum(-self.left, 0), width) as column:
                    element(column)
        with b.loop(b.max(b.select(inside, b.value(self.left + width), self.left), 0), self.pitch) as column:
            append(column, fill)

    def _mask(self, channel: Instr, count: int) -> Instr | None:
        if isinstance(self.channels, int):
            return None
        return self.b.iota(count, dt.int32) < (self.channels - channel).cast(dt.int32)

    def _from_source(
        self,
        source: Dense,
        line: Instr,
        row: Instr,
        channel: Instr,
        count: int,
        element: Callable[[Instr, Instr], None],
    ) -> None:
        b, width, pixels = self.b, source.width, self.tile.pixels

        def tiles(start: Size, stop: Size, pixels: int) -> None:
            if start == stop:
                return
            with b.loop(start, stop, pixels) as first:
                columns = [first + i for i in range(pixels)]
                per_line = sizes.ceil_div(width, self.tile.pixels)
                turn = Turn(
                    line * per_line + first // self.tile.pixels,
                    self.lines * per_line,
                    source.height * per_line,
                )
                totals = source.tile([(row, column) for column in columns], channel, count, turn)
                for column, total in zip(columns, totals, strict=True):
                    element(column, total)

        rest = width % pixels
        tiles(0, width - rest, pixels)
        tiles(width - rest, width, rest if isinstance(rest, int) else 1)

    def _slide(self, first_line: Instr, channel: Instr, count: int) -> None:
        b, spec, words = self.b, self.spec, self.words
        assert spec.weights.view is not None
        vectors = -(-count // self.lanes)
        lanes, weights = vectors * self.lanes, b.buffer_of(spec.weights.attr, spec.weights.dtype)
        taps_start = Point(b, self.image).position(spec.weights.view) + channel * words.depth
        at_once = self._columns_at_once(vectors)
        with b.loop(0, self.width, at_once) as first:
            if sizes.at_most(at_once, self.width):
                columns = [b.min(first, self.width - at_once) + i for i in range(at_once)]
            else:
                columns = [b.min(first + i, self.width - 1) for i in range(at_once)]
            bias = bias_at(b, self.bias, channel, count)
            initial = widened(b.const(0, words.sum_type) if bias is None else bias, lanes)
            # A variable for each register: LLVM carries one of three registers around a loop lane by lane.
            parts = [slice(start, start + self.lanes) for start in range(0, lanes, self.lanes)]
            totals = [[b.var(initial[part]) for part in parts] for _ in columns]

            def add_taps(tap_row: Operand, tap_words: Sequence[Operand]) -> None:
                line = first_line + b.value(tap_row) * spec.dilations[0]
                loaded: dict[Instr, Instr] = {}  # neighbouring columns share words
                for word in map(b.value, tap_words):
                    tap = (b.value(tap_row) * self.row_words + word) * (_padded(self.channels) * words.depth)
                    w = b.load(weights, taps_start + tap, lanes, dtype=words.dtype)
                    offset = word * (self.word_taps * spec.dilations[1]) + (self.word_taps - 1)
                    for column, sums in zip(columns, totals, strict=True):
                        position = self._ring_at(line, column * spec.strides[1] + offset)
                        if position not in loaded:
                            loaded[position] = b.load(self.ring, position, lanes)
                        for total, part in zip(sums, parts, strict=True):
                            x = loaded[position][part]
                            total.set(settled(words.multiply_add(total.get(), x, w[part])))

            # Taps that share words come together, so that fewer words wait in registers.
            in_turn = sorted(range(self.row_words), key=lambda word: word * self.word_taps % spec.strides[1])
            if spec.taps[0] * self.row_words <= _MOST_UNROLLED_TAPS:
                for tap_row in range(spec.taps[0]):
                    add_taps(tap_row, in_turn)
            elif self.row_words <= _MOST_UNROLLED_TAPS:
                with b.loop(0, spec.taps[0]) as tap:
                    add_taps(tap, in_turn)
            else:
                with b.loop(0, spec.taps[0]) as tap, b.loop(0, self.row_words) as word:
                    add_taps(tap, [word])
            row = self.first_row + first_line // spec.strides[0]
            places = [[*self.image, row, column, channel] for column in columns]
            results = [b.join([total.get() for total in sums])[:count] for sums in totals]
            store_tile(b, self.job, places, results)

    def _columns_at_once(self, vectors: int) -> int:
        """Enough independent sums to hide their latency, with little of the row computed twice."""
        width = max(sizes.guess(self.width), 1)
        # Neighbouring columns share loaded words, and only x86 can leave those in memory.
        spare = 2 if self.b.target.multiplies_by_lane and self.word_taps == 1 else 0
        most = min((self.b.target.registers - spare) // 2 // vectors, 8, width)
        return min(range(most, 0, -1), key=lambda count: -(-width // count) * (count + 1))

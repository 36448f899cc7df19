"""Depthwise convolution.

A task takes a band of rows and a share of the channels. For each block of channels, padded input rows pass
through a ring that stays in the first cache, and the filter slides over that. Narrow integers are stored as
words of neighbouring columns, so that one dot product serves several taps. A word begins at every second
column, and a window that begins between two has weights that are shifted to match.

If a dense contraction makes the input, its tiles go straight into the ring: in an inverted residual block,
the widest tensor never exists.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import THREADS, Size
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir.intrinsics import narrow_saturating, settled
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.cpu import excess
from kernlet.kernels.cpu.band import thread_scratch
from kernlet.kernels.cpu.dense import Dense, fewest_shares, store_tile
from kernlet.kernels.cpu.tiles import Turn, bias_at, choose_tile, for_blocks, lanes_of, widened, without_bias
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.terms import Contraction, Job, Term
from kernlet.kernels.words import Words, permute_last, retyped, split_axis

_MOST_UNROLLED_TAPS = 9
_MOST_COLUMNS = 8  # at once
_OPEN_TAIL = 4  # pixels in the last tiles of a row of unknown length; fewer would only wait for their sums
_CHANNEL_PADDING = 64  # a block's last vector may overhang the channels


def _word_taps(words: Words, dilations: Sequence[int]) -> int:
    return words.depth if dilations[1] == 1 else 1


def _group(word_taps: int) -> int:
    """The columns from one word of the ring to the next."""
    return min(word_taps, 2)


def pack_weights(node: Value, target: Target) -> tuple[Value, excess.Layers | None]:
    """To [..., rows, a window's first column in its group, words of a row, channels, elements of a word]."""
    x, w = node.inputs[:2]
    layers = None
    if x.dtype.size < w.dtype.size and (numbers := fold.known_numbers(w)) is not None:
        filters, layers = excess.in_layers(numbers)
        w = p.constant(filters)
    words = Words.on(target, x.dtype, w.dtype)
    taps, zero = _word_taps(words, node.attrs["dilations"]), p.literal(0, w.dtype)
    w, group = p.reshape(w, (*w.shape[:-3], 1, w.shape[-3], w.shape[-1])), _group(taps)
    shifted = [p.pad(w, [*[(0, 0)] * (w.rank - 2), (i, group - 1 - i), (0, 0)], zero) for i in range(group)]
    w = split_axis(p.concat(shifted, w.rank - 3), -2, taps)
    padding = [(0, words.depth - taps), (0, _padded(w.shape[-1]) - w.shape[-1])]
    return permute_last(p.pad(w, [(0, 0)] * (w.rank - 2) + padding, zero), (1, 0)), layers


def _padded(channels: Size) -> Size:
    return sizes.round_up(channels, 16) + (0 if isinstance(channels, int) else _CHANNEL_PADDING)


def build(job: Job, target: Target) -> Built:
    return _Nest(job, target).build()


def _before_packing(x: Term) -> Term:
    """The int32 that a narrow integer is packed from: the ring packs several columns of those at once."""
    return x.args[0] if x.op == "apply" and x.attr in ("narrow", "narrow_saturating") else x


class _Nest:
    def __init__(self, job: Job, target: Target) -> None:
        self.b = Emitter(target)
        epilogue, self.bias = without_bias(job.term, job.shape)
        self.job = replace(job, term=epilogue)
        self.spec: Contraction = job.anchor
        spec = self.spec
        self.words = Words.on(target, spec.x.dtype, spec.weights.dtype)
        self.x = spec.x
        *self.leading, self.height, self.width, self.channels = job.shape
        self.word_taps = _word_taps(self.words, spec.dilations)
        self.group = _group(self.word_taps)
        self.row_words = -(-(spec.taps[1] + self.group - 1) // self.word_taps)
        self.reach_y = (spec.taps[0] - 1) * spec.dilations[0] + 1
        (self.top, _), (left, _) = spec.padding
        # Groups begin at the image's first column, so the first window may begin inside one.
        self.left, self.shift = sizes.ceil_div(left, self.group), -left % self.group

        self.lanes = lanes_of(self.words, target)
        self.source = spec.source and Dense(self.b, spec.source, spec.x_shape, self.x)
        if self.source:
            self.x = self.source.epilogue
            widths = (1, 2) if target.registers < 32 else (1, 2, 3)
            self.tile = choose_tile(
                self.source.width, self.channels, self.source.words, target, widths, self.group
            )
            self.block = self.tile.vectors * self.lanes
        else:  # a cache line of floats, or enough integers to pack their results well
            self.block = max(16, self.lanes * (2 if self.words.depth > 1 else 1))
        self.blocks = sizes.ceil_div(self.channels, self.block)
        last = self._word_of(self.width - 1, self.row_words - 1)
        start, stop, pixels = self._stretches()[-1]
        self.groups = sizes.ceil_div(start + sizes.round_up(stop - start, pixels), self.group)  # in a row
        self.pitch = sizes.maximum(last + 1, self.left + self.groups + (self.word_taps > self.group))

    def _word_of(self, column: Size, word: int) -> Size:
        """Where in a line the result's column finds that word of its window."""
        first = (column * self.spec.strides[1] + self.shift) // self.group
        return first + (word * self.spec.dilations[1] + 1) * (self.word_taps // self.group) - 1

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
        overhang = _MOST_COLUMNS * spec.strides[1]  # columns past a row's end are computed too
        ring, self.ring_start = thread_scratch(b, (self.reach_y * self.pitch + overhang) * self.block, word)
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
        b, spec, group = self.b, self.spec, self.group
        lanes, (height, width) = -(-count // self.lanes) * self.lanes, spec.x_shape[-3:-1]
        row, x = self.first_row * spec.strides[0] + line - self.top, _before_packing(self.x)
        fill = b.value(Point(b, []).evaluate(spec.fill).cast(x.dtype), lanes=lanes)
        blank = self._words([fill] * self.word_taps)
        earlier = [self._variables(fill) for _ in range(self.word_taps - group)]

        def append(first: Instr, values: list[Instr]) -> None:
            """From a group's first column on. The word of a group ends with that group."""
            values = [b.join([part.get() for part in parts]) for parts in earlier] + values
            values += [fill] * (-len(values) % group)
            for number, start in enumerate(range(0, len(values) - len(earlier), group)):
                at = self._ring_at(line, first // group + self.left + number)
                b.store(self.ring, at, self._words(values[start : start + self.word_taps]))
            for parts, value in zip(earlier, values[len(values) - len(earlier) :], strict=True):
                for part, register in zip(parts, self._registers(value), strict=True):
                    part.set(register)

        def element(column: Instr, product: Instr | None) -> Instr:
            point = Point(b, [*self.image, row, column, channel], -1, count, self._mask(channel, count))
            if product is not None:
                point.values[terms.product_in(x)] = product
            else:  # each pixel is in another cache line, too far apart for the hardware to foresee
                for load in terms.loads(x):
                    if load.is_plain_load and load.view and load.strides[-2] != 0:
                        ahead = point.position(load.view) + max(self.block, 64 // load.dtype.size)
                        b.prefetch(b.buffer_of(load.attr, load.dtype), ahead, level=2)
            return widened(point.evaluate(x), lanes)

        def blanks(start: Operand, stop: Size) -> None:
            with b.loop(start, stop) as position:
                b.store(self.ring, self._ring_at(line, position), blank)

        inside, end = (row >= 0) & (row < height), self.groups + len(earlier) // group
        blanks(0, self.left)
        with b.when(inside):
            for start, stop, pixels in (loop for loop in self._stretches() if loop[0] != loop[1]):
                with b.loop(start, stop, pixels) as first:
                    inside_row = pixels if sizes.divides(pixels, stop - start) else 1
                    columns = [
                        first + i if i < inside_row else b.min(first + i, width - 1) for i in range(pixels)
                    ]
                    values = list(map(element, columns, self._products(line, row, columns, channel, count)))
                    for i in range(inside_row, pixels):
                        values[i] = b.select(first + i < width, values[i], fill)
                    append(first, values)
            if earlier:
                append(b.value(self.groups * group), [fill])
        blanks(b.max(b.select(inside, b.value(self.left + end), self.left), 0), self.pitch)

    def _stretches(self) -> list[tuple[Size, Size, int]]:
        """Two loops over the image's columns: each one's bounds, and its columns in an iteration."""
        width = self.spec.x_shape[-2]
        start = 0 if self.source else sizes.maximum(-self.left, 0) * self.group
        pixels = self.tile.pixels if self.source else self.group
        whole = sizes.maximum(width - width % pixels, start)
        rest = width - whole
        last = max(rest, 1) if isinstance(rest, int) else min(pixels, _OPEN_TAIL)
        return [(start, whole, pixels), (whole, sizes.maximum(width, whole), last)]

    def _registers(self, value: Instr) -> list[Instr]:
        return [value[start : start + self.lanes] for start in range(0, value.lanes, self.lanes)]

    def _variables(self, initial: Instr) -> list[Instr]:
        """One for each register: LLVM carries a variable of three registers around a loop lane by lane."""
        return [self.b.var(register) for register in self._registers(initial)]

    def _words(self, columns: Sequence[Instr]) -> Instr:
        """For each channel, a word of those columns."""
        b, dtype, lanes = self.b, self.x.dtype, self.lanes
        words = []
        for registers in zip(*map(self._registers, columns), strict=True):
            joined = b.join(registers)
            if joined.dtype.size > dtype.size:
                joined = narrow_saturating(joined, dtype)
            if len(columns) == 1:
                words.append(joined.cast(self.words.dtype))
            else:
                order = [column * lanes + lane for lane in range(lanes) for column in range(len(columns))]
                words.append(retyped(b.shuffle([joined], order), self.words.dtype))
        return b.join(words)

    def _mask(self, channel: Instr, count: int) -> Instr | None:
        if isinstance(self.channels, int):
            return None
        return self.b.iota(count, dt.int32) < (self.channels - channel).cast(dt.int32)

    def _products(
        self, line: Instr, row: Instr, columns: Sequence[Instr], channel: Instr, count: int
    ) -> Sequence[Instr | None]:
        if not (source := self.source):
            return [None] * len(columns)
        per_line = sizes.ceil_div(source.width, self.tile.pixels)
        number = line * per_line + columns[0] // self.tile.pixels
        turn = Turn(number, self.lines * per_line, source.height * per_line)
        return source.tile([(row, column) for column in columns], channel, count, turn)

    def _slide(self, first_line: Instr, channel: Instr, count: int) -> None:
        b, spec, words = self.b, self.spec, self.words
        assert spec.weights.view is not None
        vectors = -(-count // self.lanes)
        lanes, weights = vectors * self.lanes, b.buffer_of(spec.weights.attr, spec.weights.dtype)
        taps_start = Point(b, self.image).position(spec.weights.view) + channel * words.depth
        at_once, stride = self._columns_at_once(vectors), spec.strides[1]
        layers = spec.tile.needed(b, channel, channel + count) if spec.tile else 1
        with b.loop(0, self.width, at_once) as first:
            bias = bias_at(b, self.bias, channel, count)
            initial = widened(b.const(0, words.sum_type) if bias is None else bias, lanes)
            totals = [self._variables(initial) for _ in range(at_once)]
            word_step = self._word_of(0, 1) - self._word_of(0, 0)

            def add_taps(layer: Instr, tap_row: Operand, tap_words: Sequence[Operand]) -> None:
                line = first_line + b.value(tap_row) * spec.dilations[0]
                origin = first * stride // self.group

                @functools.cache
                def loaded(position: Instr) -> list[Instr]:  # neighbouring columns share words
                    return self._registers(b.load(self.ring, self._ring_at(line, position), lanes))

                @functools.cache
                def taps(shift: Size, word: Instr) -> list[Instr]:
                    number = ((layer * spec.taps[0] + tap_row) * self.group + shift) * self.row_words + word
                    at = taps_start + number * (_padded(self.channels) * words.depth)
                    return self._registers(b.load(weights, at, lanes, dtype=words.dtype))

                for word in map(b.value, tap_words):
                    for i in sorted(
                        range(at_once), key=lambda i: i * stride % self.group
                    ):  # by their weights
                        ws = taps((i * stride + self.shift) % self.group, word)
                        xs = loaded(origin + self._word_of(i, 0) + word * word_step)
                        for total, x, w in zip(totals[i], xs, ws, strict=True):
                            total.set(settled(words.multiply_add(total.get(), x, w)))

            # Taps that share words come together, so that fewer words wait in registers.
            in_turn = sorted(range(self.row_words), key=lambda word: word * self.word_taps % stride)
            with b.loop(0, layers) as layer:
                if spec.taps[0] * self.row_words <= _MOST_UNROLLED_TAPS:
                    for tap_row in range(spec.taps[0]):
                        add_taps(layer, tap_row, in_turn)
                elif self.row_words <= _MOST_UNROLLED_TAPS:
                    with b.loop(0, spec.taps[0]) as tap:
                        add_taps(layer, tap, in_turn)
                else:
                    with b.loop(0, spec.taps[0]) as tap, b.loop(0, self.row_words) as word:
                        add_taps(layer, tap, [word])
            row = self.first_row + first_line // spec.strides[0]
            rest = self.width % at_once
            inside = (rest or at_once) if isinstance(rest, int) else 1
            columns = [first + i if i < inside else b.min(first + i, self.width - 1) for i in range(at_once)]
            places = [[*self.image, row, column, channel] for column in columns]
            results = [b.join([total.get() for total in sums])[:count] for sums in totals]
            # What lies past the row's end goes to its last column, and is then overwritten.
            order = [*range(at_once - 1, inside - 1, -1), *range(inside)]
            store_tile(b, self.job, [places[i] for i in order], [results[i] for i in order])

    def _columns_at_once(self, vectors: int) -> int:
        """Enough independent sums to hide their latency, with few of them past the end of the row."""
        width = max(sizes.guess(self.width), 1)
        # Neighbouring columns share loaded words, and only x86 can leave those in memory.
        spare = 2 if self.b.target.multiplies_by_lane and self.word_taps == 1 else 0
        most = min((self.b.target.registers - spare) // 2 // vectors, _MOST_COLUMNS)
        counts = [
            count
            for count in range(max(most, 2), 0, -1)
            if count * self.spec.strides[1] % self.group == 0 or sizes.at_most(self.width, count)
        ]
        return min(counts, key=lambda count: -(-width // count) * (count + 1))

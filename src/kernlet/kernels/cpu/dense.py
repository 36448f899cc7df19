"""Convolutions and matrix products, in register tiles of a few pixels by a few vectors of output channels.

A task takes a band of consecutive pixels and a share of the channels. If the input needs padding or
arithmetic, the task first writes what its band needs to scratch memory, so the inner loop has no conditions
and nothing is unfolded.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kernlet.backends.device import ARENA
from kernlet.core import sizes
from kernlet.core.sizes import THREADS, Size
from kernlet.core.strided import Strided
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.cpu.sweep import first_lanes, lanes_for, sweep
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.terms import Contraction, Job, Storage, Term
from kernlet.kernels.words import Words, permute_last, split_axis

_TASKS_PER_THREAD = 4
_FMA_LATENCY = 4


class Tile(NamedTuple):
    pixels: int
    vectors: int
    lanes: int

    @property
    def channels(self) -> int:
        return self.vectors * self.lanes


def _choose_tile(pixels: Size, channels: Size, words: Words, target: Target) -> Tile:
    """The tile with the fewest cycles, if two loads and two multiply-adds issue in each."""
    lanes = target.vector_bytes // words.dtype.size
    # One register holds the broadcast input; without a fused dot product another holds the products.
    spare = 1 + (words.depth == 2 or (words.depth == 1 and not words.dtype.is_float))
    latency = _FMA_LATENCY if spare == 1 else 1
    rows, vectors = max(sizes.guess(pixels), 1), max(sizes.guess(sizes.ceil_div(channels, lanes)), 1)

    def step_cycles(height: int, width: int) -> float:
        return max(height * width / 2, (height + width) / 2, latency) + (height + width) / 8 + 0.25

    def cycles(tile: Tile) -> float:
        whole, rest = divmod(vectors, tile.vectors)
        across = whole * step_cycles(tile.pixels, tile.vectors) + (
            step_cycles(tile.pixels, rest) + 0.5 if rest else 0
        )
        return across * (-(-rows // tile.pixels) if isinstance(pixels, int) else rows / tile.pixels)

    tiles = (Tile(height, width, lanes) for height in range(1, 9) for width in range(1, min(vectors, 8) + 1))
    held = lambda tile: tile.pixels * tile.vectors + (tile.vectors if tile.pixels > 1 else 0)  # noqa: E731
    return min((tile for tile in tiles if held(tile) + spare <= target.registers), key=cycles)


def pack_weights(node: Value, target: Target) -> tuple[Value, Tile]:
    """To [..., channel blocks, runs, words of a run, channels of a block, elements of a word].

    A run is what lies together in the input: a row of taps, or one tap if they are dilated.
    """
    x, w = node.inputs[:2]
    words = Words(x.dtype, w.dtype)
    *leading, height, width, depth, channels = w.shape
    shares_weights = height == width == 1 and all(size == 1 for size in leading)
    tile = _choose_tile(sizes.product(node.shape[0 if shares_weights else -3 : -1]), channels, words, target)
    runs = (height, width * depth) if node.attrs["dilations"][1] == 1 else (height * width, depth)
    w = split_axis(split_axis(p.reshape(w, (*leading, *runs, channels)), -2, words.depth), -1, tile.channels)
    return permute_last(w, (3, 0, 1, 4, 2)), tile


def build(job: Job, target: Target) -> Built:
    return _Nest(job, target).build()


class _Nest:
    def __init__(self, job: Job, target: Target) -> None:
        self.b = Emitter(target)
        self.job = job
        self.spec: Contraction = job.anchor
        spec = self.spec
        self.tile: Tile = spec.tile
        self.words = Words(spec.x.dtype, spec.weights.dtype)
        *self.leading, self.height, self.width, self.channels = job.shape
        self.pixels = self.height * self.width
        self.depth = spec.x_shape[-1]
        self.run_taps = spec.taps[1] if spec.dilations[1] == 1 else 1
        self.runs = (spec.taps[0], spec.taps[1] // self.run_taps)
        self.run_words = sizes.ceil_div(self.run_taps * self.depth, self.words.depth)
        self.steps = self.runs[0] * self.runs[1] * self.run_words
        self.blocks = sizes.ceil_div(self.channels, self.tile.channels)
        self.weight_bytes = self.steps * self.blocks * self.tile.channels * self.words.dtype.size
        self.reads_in_place = (
            spec.x.is_plain_load
            and not spec.is_padded
            and (spec.x.strides[-1] == 1 or self.depth == 1)
            and (self.run_taps == 1 or spec.x.strides[-2] == self.depth)
            and sizes.divides(self.words.depth, self.run_taps * self.depth)
        )
        # A tile that would pass the last pixel moves back instead, if its pixels then stay evenly spaced.
        self.moves_back = self.height == 1 and sizes.at_most(self.tile.pixels, self.width)

    def _partition(self) -> tuple[Size, Size]:
        """The pixels of a band, and the number of shares of the channels."""
        spec, target, rows = self.spec, self.b.target, self.tile.pixels
        images = sizes.maximum(sizes.product(self.leading), 1)
        tiles = sizes.maximum(sizes.ceil_div(self.pixels, rows), 1)
        wanted = THREADS * _TASKS_PER_THREAD
        tile_bytes = (
            sizes.maximum(self.depth, 1) * spec.x.dtype.size * rows * spec.strides[0] * spec.strides[1]
        )
        fitting = sizes.maximum(target.l2_bytes // 4 // tile_bytes, 4)
        bands = sizes.ceil_div(tiles, fitting)
        # Each band reads all of the weights, and each share all of the input: split the larger.
        by_pixels = sizes.less(self.weight_bytes, tiles * tile_bytes * 2 + target.l2_bytes // 8)
        # Bands overlap by the rows of taps, which thin bands would copy many times over.
        thinnest = sizes.ceil_div(self.width * 2, rows) if spec.taps[0] > 1 and not self.reads_in_place else 2
        most_bands = sizes.maximum(tiles // sizes.maximum(thinnest, 1) // THREADS, 1) * THREADS
        bands = sizes.maximum(bands, by_pixels * sizes.minimum(sizes.ceil_div(wanted, images), most_bands))
        band = sizes.ceil_div(tiles, bands)
        tasks = images * sizes.ceil_div(tiles, band)
        # Every share copies the band again.
        shares = sizes.ceil_div(wanted if self.reads_in_place else THREADS, tasks)
        return band * rows, sizes.clamp(
            sizes.select(by_pixels * sizes.less(THREADS - 1, tasks), 1, shares),
            1,
            sizes.maximum(self.blocks, 1),
        )

    def build(self) -> Built:
        b, tile = self.b, self.tile
        band, shares = self._partition()
        extents = [*self.leading, sizes.ceil_div(self.pixels, band), shares]
        with b.work_items(sizes.product(extents)) as task:
            *self.image, number, share = b.unravel(task, extents)
            start, stop = number * band, b.min((number + 1) * band, self.pixels)
            if self.moves_back:
                start = b.min(start, self.pixels - tile.pixels)
            self.source = self._in_place() if self.reads_in_place else self._copy_band(start, stop, band)
            first, last = share * self.blocks // shares, (share + 1) * self.blocks // shares
            if sizes.at_most(self.weight_bytes, b.target.l1_bytes // 2):
                with b.loop(start, stop, tile.pixels) as pixel:
                    self._for_blocks(first, last, lambda block, channels: self._tile(pixel, block, channels))
            else:

                def down_the_band(block: Instr, channels: int) -> None:
                    with b.loop(start, stop, tile.pixels) as pixel:
                        self._tile(pixel, block, channels)

                self._for_blocks(first, last, down_the_band)
        vectors = sizes.product(self.job.shape[:-1]) * sizes.ceil_div(self.channels, tile.lanes)
        return b.built(f"dense {self.spec.taps} {self.depth} to {self.job.shape} tile {tile[:2]}", vectors * (self.steps + terms.cost(self.job.term) + 2) // 2 + self.weight_bytes // 16
        )

    def _for_blocks(self, first: Instr, last: Instr, body: Callable[[Instr, int], None]) -> None:
        b, width = self.b, self.tile.channels
        whole, rest = divmod(self.channels, width) if isinstance(self.channels, int) else (self.blocks, 0)
        if whole != 0:
            with b.loop(first, b.min(last, whole)) as block:
                body(block, width)
        if rest:
            with b.when(last > whole):
                body(b.value(whole), rest)

    # The input, as a load over [row, column, channel] of the padded image, and where its corner is

    def _in_place(self) -> tuple[Term, Instr]:
        x = self.spec.x
        assert x.view is not None
        return x, Point(self.b, self.image).position(x.view)

    def _copy_band(self, start: Instr, stop: Instr, band: Size) -> tuple[Term, Instr]:
        b, spec = self.b, self.spec
        (stride_y, stride_x), (top, left) = spec.strides, (amounts[0] for amounts in spec.padding)
        reach_y, reach_x = (
            (taps - 1) * step + 1 for taps, step in zip(spec.taps, spec.dilations, strict=True)
        )
        first_row, first_column = b.value(0), b.value(0)
        most_rows: Size
        rows: Operand
        columns: Operand
        if self.height == 1:
            most_rows = rows = reach_y
            pitch = (band + self.tile.pixels - 1) * stride_x + reach_x
            first_column, columns = start * stride_x, (stop - 1 - start) * stride_x + reach_x
        else:
            most_rows = sizes.ceil_div(band, sizes.maximum(self.width, 1)) * stride_y + reach_y
            pitch = columns = (self.width - 1) * stride_x + reach_x
            first_row = start // self.width * stride_y
            rows = (stop - 1) // self.width * stride_y + reach_y - first_row
        length = sizes.round_up(most_rows * pitch * self.depth + 64, 64)  # a run's last word may overhang
        view = Strided((), (*[0] * len(self.leading), pitch * self.depth, self.depth, 1))
        scratch = Storage(ARENA, THREADS * length * spec.x.dtype.size)
        corner = b.id("thread") * length - first_row * view.strides[-3] - first_column * self.depth

        # The image's own columns among the band's.
        low = b.clamp(left, first_column, first_column + columns)
        high = b.clamp(left + spec.x_shape[-2], low, first_column + columns)
        with b.loop(first_row, first_row + rows) as row:
            line = corner + row * view.strides[-3]
            inside = (row >= top) & (row < top + spec.x_shape[-3])
            end = b.select(inside, high, low) if spec.is_padded else high
            if spec.is_padded:
                self._fill(scratch, line, first_column, low)
            self._copy_line(scratch, line, row - top, low, end)
            if spec.is_padded:
                self._fill(scratch, line, end, first_column + columns)
        return Term("load", spec.x.dtype, attr=scratch, view=view), corner

    def _fill(self, scratch: Storage, line: Instr, start: Instr, stop: Instr) -> None:
        """It may overshoot by less than a vector, into what is written next."""
        b, dtype = self.b, self.spec.x.dtype
        lanes = b.target.vector_bytes // dtype.size
        with b.loop(start * self.depth, stop * self.depth, lanes) as i:
            b.store(b.buffer_of(scratch, dtype), line + i, b.value(Point(b, []).evaluate(self.spec.fill), lanes=lanes))

    def _copy_line(self, scratch: Storage, line: Instr, row: Instr, start: Instr, stop: Instr) -> None:
        b, x, left = self.b, self.spec.x, self.spec.padding[1][0]
        rank = len(self.spec.x_shape)
        # The destination is a further axis, which x's own views do not have.
        x = terms.viewed(
            x, self.spec.x_shape, lambda view: Strided((1, *view.shape), (0, *view.strides), view.offset)
        )
        out = Term("load", x.dtype, attr=scratch, view=Strided((), (1, *[0] * (rank - 2), self.depth, 1)))
        origin, lanes = [line + left * self.depth, *self.image, row], lanes_for(b.target, x, out)
        if all(view.strides[rank - 1] == view.strides[rank] * self.depth for view in terms.views(x)):
            count = (stop - start) * self.depth
            sweep(b, count, lanes, lambda i, *rest: Point(b, [*origin, start - left, i], -1, *rest), x, out)
            return
        with b.loop(start - left, stop - left) as column:
            sweep(b, self.depth, lanes, lambda i, *rest: Point(b, [*origin, column, i], -1, *rest), x, out)

    # One tile

    def _places(self, pixel: Instr) -> list[tuple[Instr, Instr]]:
        """The row and column of each of the tile's pixels. Those past the end repeat earlier ones."""
        b, count = self.b, self.tile.pixels
        if self.moves_back or sizes.divides(count, self.width):
            pixel = b.min(pixel, self.pixels - count) if self.moves_back else pixel
            row, column = b.unravel(pixel, (self.height, self.width))
            return [(row, column + i) for i in range(count)]
        last = self.pixels - 1
        places = (
            b.unravel(b.min(pixel + i, last) if i else pixel, (self.height, self.width)) for i in range(count)
        )
        return [(row, column) for row, column in places]

    def _tile(self, pixel: Instr, block: Instr, channels: int) -> None:
        b, tile = self.b, self.tile
        places = self._places(pixel)
        totals = self._multiply(places, block, -(-channels // tile.lanes))
        (product,) = (term for term in terms.walk(self.job.term) if term.op == "product")

        def finish(mask: Instr | None) -> None:
            for place, row in zip(places, totals, strict=True):
                given = {product: b.join([total.get() for total in row])[:channels]}
                point = Point(b, [*self.image, *place, block * tile.channels], -1, channels, mask, given)
                point.store(self.job.out, point.evaluate(self.job.term))

        if isinstance(self.channels, int) or sizes.divides(channels, self.channels):
            finish(None)
            return
        left = self.channels - block * channels
        with b.when(left >= channels):
            finish(None)
        with b.otherwise():
            finish(first_lanes(b, left, channels))

    def _multiply(self, places: list[tuple[Instr, Instr]], block: Instr, vectors: int) -> list[list[Instr]]:
        b, spec, tile, words = self.b, self.spec, self.tile, self.words
        (x, corner), weights = self.source, spec.weights
        assert weights.view is not None
        row_stride, column_stride = x.strides[-3:-1]
        starts = [
            corner + row * (row_stride * spec.strides[0]) + column * (column_stride * spec.strides[1])
            for row, column in places
        ]
        x_buffer, w_buffer = b.buffer_of(x.attr, x.dtype), b.buffer_of(weights.attr, weights.dtype)
        step_elements = tile.channels * words.depth
        panel = Point(b, self.image).position(weights.view) + block * (self.steps * step_elements)
        totals = [[b.var(b.const(0, words.dtype, tile.lanes)) for _ in range(vectors)] for _ in places]
        unroll = 1
        if isinstance(self.run_words, int) and self.run_words:
            unroll = max(
                n for n in range(1, 6) if self.run_words % n == 0 and (n <= 2 or n == self.run_words)
            )
        with b.loop(0, self.runs[0] * self.runs[1]) as run:
            tap_row, tap_column = b.unravel(run, self.runs)
            offset = tap_row * (row_stride * spec.dilations[0]) + tap_column * (
                column_stride * spec.dilations[1]
            )
            with b.loop(0, self.run_words, unroll) as first_word:
                for word in (first_word + i for i in range(unroll)):
                    at = panel + run * (self.run_words * step_elements) + word * step_elements
                    w = [
                        b.load(w_buffer, at + v * tile.lanes * words.depth, tile.lanes, dtype=words.dtype)
                        for v in range(vectors)
                    ]
                    for start, row in zip(starts, totals, strict=True):
                        value = b.load(x_buffer, start + offset + word * words.depth, dtype=words.dtype)
                        for total, column in zip(row, w, strict=True):
                            total.set(words.multiply_add(total.get(), value, column))
        return totals

"""Convolutions and matrix products. A work-item sums a few pixels by a few channels in registers.

Where that alone would leave the device idle, a team of work-items shares each sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Shape, Size
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir.intrinsics import dot_name, pack
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.gpu import budget, depthwise
from kernlet.kernels.gpu.operands import CHANNELS, as_product, finish, input_point, weights_vector
from kernlet.kernels.gpu.tiles import Tile
from kernlet.kernels.terms import Contraction, Job
from kernlet.kernels.words import Words, permute_last, split_axis

_STEP_WORDS = 4  # of the input's depth, in one step


def _words(x_type: dt.DType, w_type: dt.DType, target: Target) -> Words:
    """Without an instruction for their dot product, narrow integers are multiplied one by one."""
    is_packed = x_type.size >= 4 or dot_name(x_type, w_type) in target.intrinsics
    return Words(x_type, w_type) if is_packed else Words(dt.int32, dt.int32)


def _step_words(depth: Size, words: Words) -> int:
    """As many as one load can bring, but never so many that an even depth loses its alignment."""
    count = sizes.ceil_div(depth, words.depth)
    if not isinstance(count, int):
        return _STEP_WORDS
    return count if count <= _STEP_WORDS else 2 if count % _STEP_WORDS == 2 else _STEP_WORDS


def has_whole_steps(spec: Contraction, target: Target) -> bool:
    """Whether the depth divides into steps of the usual length."""
    words = _words(spec.x.dtype, spec.weights.dtype, target)
    return sizes.divides(_STEP_WORDS * words.depth, spec.x_shape[-1])


def pack_weights(node: Value, target: Target) -> Value:
    """To [..., taps, words of the depth, channels, elements of a word], in whole steps and vectors."""
    x, w = node.inputs[:2]
    words = _words(x.dtype, w.dtype, target)
    *leading, height, width, depth, channels = w.shape
    step_words = _step_words(depth, words)
    w = p.reshape(w, (*leading, height * width, depth, channels))
    w = split_axis(split_axis(w, -2, step_words * words.depth), -1, CHANNELS)
    *_, steps, _, vectors, _ = w.shape
    shape = (*leading, height * width, steps * step_words, words.depth, vectors * CHANNELS)
    return permute_last(p.reshape(w, shape), (1, 0))


class Product:
    """A contraction as matrices: for each image, pixels by steps times steps by vectors of channels."""

    def __init__(self, job: Job, target: Target, source_pixels: Shape) -> None:
        self.job = job
        self.source_pixels = source_pixels  # the axes of the pixels before any were merged
        self.spec: Contraction = job.anchor
        spec = self.spec
        self.words = _words(spec.x.dtype, spec.weights.dtype, target)
        self.step_words = _step_words(spec.x_shape[-1], self.words)
        self.step_elements = self.step_words * self.words.depth
        self.depth_steps = sizes.ceil_div(spec.x_shape[-1], self.step_elements)
        self.steps = spec.taps[0] * spec.taps[1] * self.depth_steps
        # Leading axes that share their weights count as further pixels.
        own = max((axis + 1 for axis, stride in enumerate(spec.weights.strides) if stride != 0), default=0)
        self.image_shape, self.pixel_shape = job.shape[:own], job.shape[own:-1]
        self.images, self.pixels = sizes.product(self.image_shape), sizes.product(self.pixel_shape)
        self.vectors = sizes.ceil_div(job.shape[-1], CHANNELS)


class Nest:
    """Reads the operands straight from global memory, and leaves their reuse to the caches."""

    def __init__(self, product: Product, tile: Tile, target: Target) -> None:
        self.b = b = Emitter(target)
        self.product = product
        self.tile = tile
        rows, columns = tile.rows, tile.columns
        extents = [sizes.ceil_div(product.pixels, rows), sizes.ceil_div(product.vectors, columns)]
        b.kernel.group_size, b.kernel.tasks = tile.group_size, product.images * sizes.product(extents)
        *self.image, row, column = b.unravel(b.id("group"), [*product.image_shape, *extents])
        self.first_pixel, self.first_vector = row * rows, column * columns
        self.member, self.down, self.across = b.unravel(
            b.id("item"), (tile.team_size, tile.down, tile.across)
        )
        if tile.shared_words:
            self.shared = b.array(product.words.dtype, tile.shared_words, "shared")
        zero = b.const(0, product.words.dtype, CHANNELS)
        self.totals = [[b.var(zero) for _ in range(tile.vectors)] for _ in range(tile.pixels)]

    def build(self, condition: Size) -> Built:
        b, tile, product, job = self.b, self.tile, self.product, self.product.job
        b.kernel.tasks *= condition
        steps = sizes.ceil_div(product.steps, tile.team_size)
        steps *= 1 + 2 * bool(tile.staged_steps) + tile.pixels * budget.window_steps(product.spec.x)
        steps += tile.pixels * tile.vectors * budget.window_steps(job.term)
        budget.require_steps(b.target, steps * condition)
        self._sum()
        totals = [total.get() for row in self.totals for total in row]
        if tile.team_size == 1:
            for part, total in enumerate(totals):
                self._finish(part, total)
        else:
            self._merge(totals)
        kind = "depthwise, dense" if product.spec.source else "dense"
        name = f"{kind} {product.spec.taps} {product.spec.x_shape[-1]} to {job.shape} tile {tuple(tile)}"
        return b.built(name, sizes.product(job.shape) * (product.steps + terms.cost(job.term)))

    def _row(self, row: Operand) -> Instr:
        """Among the group's pixels."""
        return self.down + self.b.value(row) * self.tile.down

    def _column(self, column: Operand) -> Instr:
        return self.across + self.b.value(column) * self.tile.across

    def _sum(self) -> None:
        b, tile, steps = self.b, self.tile, self.product.steps
        # Every member makes the same number of trips, which lets the driver unroll them.
        with b.loop(0, sizes.ceil_div(steps, tile.team_size)) as trip:
            step = trip * tile.team_size + self.member
            live = None if sizes.divides(tile.team_size, steps) else step < steps
            self._add_step(
                lambda row: self._input(row, step, live),
                lambda word, column: self._weights(step * self.product.step_words + word, column, live),
            )

    def _add_step(self, inputs: Callable[[Instr], Instr], weights: Callable[[int, Instr], Instr]) -> None:
        words = self.product.words
        rows = [inputs(self._row(pixel)) for pixel in range(self.tile.pixels)]
        sums = [[total.get() for total in totals] for totals in self.totals]
        for word in range(self.product.step_words):
            vectors = [weights(word, self._column(column)) for column in range(self.tile.vectors)]
            for x, row in zip(rows, sums, strict=True):
                row[:] = [
                    words.multiply_add(total, x[word], w) for total, w in zip(row, vectors, strict=True)
                ]
        for variable, total in zip(chain(*self.totals), chain(*sums), strict=True):
            variable.set(total)

    # Operands in global memory. Past the end, rows and columns repeat; steps that are not `live` are 0.

    def _clamped(self, position: Instr, count: Size, multiple: int) -> Instr:
        return position if sizes.divides(multiple, count) else self.b.min(position, count - 1)

    def _input(self, row: Instr, step: Instr, live: Instr | None) -> Instr:
        b, product, spec = self.b, self.product, self.product.spec
        row = self._clamped(self.first_pixel + row, product.pixels, self.tile.rows)
        pixel = [*self.image, *b.unravel(row, product.pixel_shape)]
        *tap, depth_step = b.unravel(step, (*spec.taps, sizes.maximum(product.depth_steps, 1)))
        lanes = product.step_elements
        point, inside = input_point(b, spec, pixel, tap, depth_step * lanes, lanes, live)
        if spec.source:
            place = b.unravel(row, product.source_pixels)
            point.values |= as_product(spec.x, depthwise.sums(b, spec.source, place, depth_step, lanes, live))
        x = point.vector(spec.x)
        x = self._as_words(x if point.mask is None else b.select(point.mask, x, 0))
        if inside is not None:
            x = b.select(inside, x, self._as_words(b.value(Point(b, []).evaluate(spec.fill), lanes=lanes)))
        return x if live is None else b.select(live, x, 0)

    def _weights(self, word: Instr, column: Instr, live: Instr | None) -> Instr:
        product = self.product
        vector = self._clamped(self.first_vector + column, product.vectors, self.tile.columns)
        lanes = CHANNELS * product.words.depth
        at = word * product.vectors + vector
        return self._as_words(weights_vector(self.b, product.spec, self.image, at, lanes, live))

    def _as_words(self, x: Instr) -> Instr:
        words = self.product.words
        return x.cast(words.dtype) if words.depth == 1 else pack(x)

    # Results

    def _merge(self, totals: Sequence[Instr]) -> None:
        """Each member adds up, and finishes, some of the team's vectors."""
        b, tile, item = self.b, self.tile, self.b.id("item")
        for part, total in enumerate(totals):
            b.store(self.shared, (item + part * tile.group_size) * CHANNELS, total, aligned=CHANNELS)
        b.barrier()
        teams = tile.down * tile.across
        with b.loop(self.member, len(totals), tile.team_size) as own:
            total = b.var(b.const(0, self.shared.dtype, CHANNELS))
            with b.loop(0, tile.group_size, teams) as other:
                at = (own * tile.group_size + item % teams + other) * CHANNELS
                total.set(total.get() + b.load(self.shared, at, CHANNELS, aligned=CHANNELS))
            self._finish(own, total.get())

    def _finish(self, part: Operand, total: Instr) -> None:
        b, product = self.b, self.product
        row, column = b.unravel(b.value(part), self.tile[:2])
        pixel, vector = self.first_pixel + self._row(row), self.first_vector + self._column(column)
        with b.when((pixel < product.pixels) & (vector < product.vectors)):
            place = [*self.image, *b.unravel(pixel, product.pixel_shape)]
            finish(b, product.job, place, vector * CHANNELS, total)

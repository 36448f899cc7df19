"""Convolutions and matrix products. A work-item sums a tile of a few pixels by a few channels in registers.

Where the tiles alone would leave the device idle, a team of work-items shares each tile's sum.
"""

from __future__ import annotations

from typing import NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir.intrinsics import dot_name
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.rewrites.packing import pack
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.gpu import budget
from kernlet.kernels.gpu.operands import CHANNELS, finish, input_point, input_vector
from kernlet.kernels.terms import Contraction, Job
from kernlet.kernels.words import Words, permute_last, split_axis

_STEP_WORDS = 4  # of the input's depth, in one loop step


class Tile(NamedTuple):
    pixels: int
    vectors: int
    team_size: int
    group_size: int


def _words(x_type: dt.DType, w_type: dt.DType, target: Target) -> Words:
    """Without an instruction for their dot product, narrow integers are multiplied one by one."""
    is_packed = x_type.size >= 4 or dot_name(x_type, w_type) in target.intrinsics
    return Words(x_type, w_type) if is_packed else Words(dt.int32, dt.int32)


def _step_words(depth: Size, words: Words) -> int:
    """As many as one load can bring, unless much of that would be padding."""
    count = sizes.ceil_div(depth, words.depth)
    if not isinstance(count, int) or count > 4 * _STEP_WORDS and count % 2:
        return _STEP_WORDS
    return count if count <= _STEP_WORDS else _STEP_WORDS if count % _STEP_WORDS in (0, 3) else 2


def pack_weights(node: Value, target: Target) -> Value:
    """To [..., taps, words of the depth, channels, elements of a word], in whole steps and vectors."""
    x, w = node.inputs[:2]
    words = _words(x.dtype, w.dtype, target)
    *leading, height, width, depth, channels = w.shape
    step = _step_words(depth, words) * words.depth
    w = split_axis(
        split_axis(p.reshape(w, (*leading, height * width, depth, channels)), -2, step), -1, CHANNELS
    )
    *_, steps, _, vectors, _ = w.shape
    shape = (*leading, height * width, steps * (step // words.depth), words.depth, vectors * CHANNELS)
    return permute_last(p.reshape(w, shape), (1, 0))


def choose_tile(images: int, pixels: int, vectors: int, steps: int, word_bytes: int, target: Target) -> Tile:
    """The largest tile that keeps the device busy, with the help of teams."""
    wanted = budget.busy_items(target) // 4
    group_size = budget.power_below(min(128, target.max_group_size))
    for height, width in ((4, 2), (4, 1), (2, 1), (1, 1)):
        if height > pixels or width > vectors or (width > 1 and target.compute_units < 16):
            continue
        tiles = images * -(-pixels // height) * -(-vectors // width)
        fits = group_size * height * width * CHANNELS * word_bytes <= target.shared_bytes
        team_size = budget.power_below(min(2 * wanted // tiles, steps // 2, group_size // 4 if fits else 1))
        if tiles * team_size >= wanted:
            break
    return Tile(height, width, team_size, group_size)


def build(job: Job, target: Target) -> Built:
    return _Nest(job, target).build()


class _Nest:
    def __init__(self, job: Job, target: Target) -> None:
        self.b = Emitter(target)
        self.job = job
        self.spec: Contraction = job.anchor
        spec = self.spec
        self.words = _words(spec.x.dtype, spec.weights.dtype, target)
        self.step_words = _step_words(spec.x_shape[-1], self.words)
        self.depth_steps = sizes.ceil_div(spec.x_shape[-1], self.step_words * self.words.depth)
        self.steps = spec.taps[0] * spec.taps[1] * self.depth_steps
        # A tile's pixels share their weights, so it may span the images that do.
        own = max((axis + 1 for axis, stride in enumerate(spec.weights.strides) if stride != 0), default=0)
        self.image_shape, self.pixel_shape = job.shape[:own], job.shape[own:-1]
        self.pixels = sizes.product(self.pixel_shape)
        self.vectors = sizes.ceil_div(job.shape[-1], CHANNELS)
        extents = (sizes.product(self.image_shape), self.pixels, self.vectors, self.steps)
        self.tile = choose_tile(*(max(sizes.guess(n), 1) for n in extents), self.words.dtype.size, target)
        # Neighbouring work-items take neighbouring vectors, and then further pixels.
        columns = sizes.ceil_div(self.vectors, self.tile.vectors)
        self.across = 8 if not isinstance(columns, int) else min(range(8, 3, -1), key=lambda n: -columns % n)
        self.across = min(self.across, columns) if isinstance(columns, int) else self.across
        self.extents = [
            *self.image_shape,
            sizes.ceil_div(columns, self.across),
            sizes.ceil_div(self.pixels, self.tile.pixels),
            self.across,
        ]

    def build(self) -> Built:
        b, tile, job = self.b, self.tile, self.job
        steps = sizes.ceil_div(self.steps, tile.team_size) * (
            1 + tile.pixels * budget.window_steps(self.spec.x)
        )
        budget.require_steps(b.target, steps + tile.pixels * tile.vectors * budget.window_steps(job.term))
        if tile.team_size == 1:
            with b.work_items(sizes.product(self.extents), tile.group_size) as number:
                for part, total in enumerate(self._multiply(number, 0)):
                    self._finish(number, part, total)
        else:
            self._in_teams()
        name = f"dense {self.spec.taps} {self.spec.x_shape[-1]} to {job.shape} tile {tuple(tile)}"
        return b.built(name, sizes.product(job.shape) * (self.steps * self.step_words + terms.cost(job.term)))

    def _in_teams(self) -> None:
        b, tile, count = self.b, self.tile, sizes.product(self.extents)
        teams, parts = tile.group_size // tile.team_size, tile.pixels * tile.vectors
        b.kernel.group_size, b.kernel.tasks = tile.group_size, sizes.ceil_div(count, teams)
        member, team = b.unravel(b.id("item"), (tile.team_size, teams))
        number = b.id("group") * teams + team
        shared = b.array(self.words.dtype, parts * tile.group_size * CHANNELS, "shared")
        for part, total in enumerate(self._multiply(b.min(number, count - 1), member)):
            b.store(shared, (b.id("item") + part * tile.group_size) * CHANNELS, total, aligned=CHANNELS)
        b.barrier()
        with b.when(number < count), b.loop(member, parts, tile.team_size) as own:
            total = b.var(b.const(0, self.words.dtype, CHANNELS))
            with b.loop(0, tile.team_size) as other:
                at = (own * tile.group_size + other * teams + team) * CHANNELS
                total.set(total.get() + b.load(shared, at, CHANNELS, aligned=CHANNELS))
            self._finish(number, own, total.get())

    def _place(self, number: Instr, row: Operand, column: Operand) -> tuple[list[Instr], Instr, Instr]:
        """The image, pixel and vector of a part of a tile. The last two may lie past the end."""
        *image, block, pixels, across = self.b.unravel(number, self.extents)
        vector = (block * self.tile.vectors + column) * self.across + across
        return image, pixels * self.tile.pixels + row, vector

    def _multiply(self, number: Instr, first_step: Operand) -> list[Instr]:
        b, spec, tile, words = self.b, self.spec, self.tile, self.words
        assert spec.weights.view is not None
        image = self._place(number, 0, 0)[0]
        rows = [b.min(self._place(number, row, 0)[1], self.pixels - 1) for row in range(tile.pixels)]
        pixels = [[*image, *b.unravel(row, self.pixel_shape)] for row in rows]
        vectors = [b.min(self._place(number, 0, v)[2], self.vectors - 1) for v in range(tile.vectors)]
        weights = b.buffer_of(spec.weights.attr, spec.weights.dtype)
        panel, vector_elements = Point(b, image).position(spec.weights.view), CHANNELS * words.depth
        totals = [[b.var(b.const(0, words.dtype, CHANNELS)) for _ in vectors] for _ in pixels]
        with b.loop(first_step, self.steps, tile.team_size) as step:
            *tap, depth_step = b.unravel(step, (*spec.taps, self.depth_steps))
            inputs = [self._input_words(pixel, tap, depth_step) for pixel in pixels]
            for word in range(self.step_words):
                line = panel + (step * self.step_words + word) * (self.vectors * vector_elements)
                for column, vector in enumerate(vectors):
                    w = b.load(
                        weights,
                        line + vector * vector_elements,
                        CHANNELS,
                        dtype=words.dtype if words.depth > 1 else None,
                        aligned=vector_elements,
                    ).cast(words.dtype)
                    for x, row in zip(inputs, totals, strict=True):
                        row[column].set(words.multiply_add(row[column].get(), x[word], w))
        return [total.get() for row in totals for total in row]

    def _input_words(self, pixel: list[Instr], tap: list[Instr], depth_step: Instr) -> Instr:
        b, depth = self.b, self.words.depth
        lanes = self.step_words * depth
        x = input_vector(self.spec, *input_point(b, self.spec, pixel, tap, depth_step * lanes, lanes))
        return (x if depth == 1 else pack([x[lane] for lane in range(lanes)])).cast(self.words.dtype)

    def _finish(self, number: Instr, part: Operand, total: Instr) -> None:
        b = self.b
        image, pixel, vector = self._place(number, *b.unravel(b.value(part), self.tile[:2]))
        with b.when((pixel < self.pixels) & (vector < self.vectors)):
            finish(b, self.job, [*image, *b.unravel(pixel, self.pixel_shape)], vector * CHANNELS, total)

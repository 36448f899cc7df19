"""Picks the loop nests for a contraction: one, or where sizes are open a few for the host to choose from."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import Any

from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.kernels import choices, normalize
from kernlet.kernels.emitter import Built
from kernlet.kernels.gpu import budget, dense, depthwise, multiples, tiles
from kernlet.kernels.gpu.operands import CHANNELS
from kernlet.kernels.gpu.staged import StagedNest
from kernlet.kernels.terms import Contraction, Job
from kernlet.runtime import size_table

_MOST_CHAINED = 4  # depthwise results for each busy work-item
_SCALES = (1, 8, 64)  # of open sizes, from the smallest that is likely


def pack_weights(node: Value, target: Target) -> tuple[Value, Any]:
    """The weights of a contract node in the order that its kernel reads them, which suits every tile."""
    return (depthwise if node.attrs["depthwise"] else dense).pack_weights(node, target), None


def can_chain(source: Contraction, spec: Contraction, target: Target) -> bool:
    """Whether a pointwise kernel should compute the depthwise one before it as it reads its input.

    Each column of groups repeats that work, which pays where a launch takes longer.
    """
    leading = len(spec.x_shape) - 3
    return (
        budget.is_large(target)
        and target.max_allocations >= 16
        and source.depthwise
        and depthwise.is_unrolled(source)
        and source.x.is_plain_load
        and spec.is_pointwise
        and not spec.depthwise
        and all(stride == 0 for stride in spec.weights.strides[:leading])
        and dense.has_whole_steps(spec, target)
        and sizes.at_most(sizes.product(spec.x_shape), _MOST_CHAINED * budget.busy_items(target))
    )


def contract_kernels(job: Job, target: Target) -> list[Built]:
    source_pixels, job = job.shape[:-1], normalize.contract_job(job)
    if job.anchor.depthwise:
        return [depthwise.build(job, target)]
    product = dense.Product(job, target, source_pixels)
    largest: dict[tiles.Tile, tiles.Problem] = {}  # that each tile ranks first for
    scales = _SCALES if budget.is_large(target) else _SCALES[1:2]
    for problem in dict.fromkeys(_likely(product, scale) for scale in scales):
        largest[tiles.ranked(problem, target)[0]] = problem
    results = {problem: problem.images * problem.pixels * problem.vectors for problem in largest.values()}
    ladder = sorted(results, key=results.__getitem__)
    count = product.images * product.pixels * product.vectors
    borders = (math.isqrt(results[a] * results[b]) for a, b in itertools.pairwise(ladder))
    reached = [1, *(sizes.less(border, count) for border in borders), 0]
    variants = [(job, problem, reached[n] - reached[n + 1]) for n, problem in enumerate(ladder)]
    if len(variants) > 1:
        aligned, whole_steps = multiples.assuming(job, job.anchor.x_shape[-1], product.step_elements)
        aligned, whole_vectors = multiples.assuming(aligned, aligned.shape[-1], CHANNELS)
        _, problem, is_largest = variants.pop()
        is_aligned = whole_steps * whole_vectors
        variants += [
            (aligned, problem, is_largest * is_aligned),
            (job, problem, is_largest * (1 - is_aligned)),
        ]

    def variant(job: Job, problem: tiles.Problem, on: Size) -> list[Built]:
        def build(tile: tiles.Tile) -> list[Built]:
            nest = StagedNest if tile.staged_steps else dense.Nest
            return [nest(dense.Product(job, target, source_pixels), tile, target).build(on)]

        return choices.best(job, problem, tiles.ranked(problem, target), build)

    return [built for job, problem, on in variants if on != 0 for built in variant(job, problem, on)]


def _likely(product: dense.Product, scale: int) -> tiles.Problem:
    def likely(size: Size, least: int, scale: int) -> int:
        if isinstance(size, int):
            return max(size, 1)
        table = size_table.SizeTable()
        position = table.add(size)
        return max(size_table.evaluate(table.entries, defaultdict(lambda: 1))[position], least) * scale

    return tiles.Problem(
        likely(product.images, 1, 1),
        likely(product.pixels, 48, scale),
        likely(product.vectors, 16, scale),
        likely(product.steps, 16, scale),
        product.step_words,
        product.words.dtype.size,
        product.spec.taps != (1, 1),
        math.prod(product.spec.source.taps) if product.spec.source else 0,
    )

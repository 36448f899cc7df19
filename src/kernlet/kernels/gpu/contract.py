"""Picks the loop nests for a contraction."""

from __future__ import annotations

import math
from typing import Any

from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.kernels import normalize, terms
from kernlet.kernels.emitter import Built
from kernlet.kernels.gpu import budget, chain, dense, depthwise, ladder, tiles
from kernlet.kernels.gpu.operands import CHANNELS
from kernlet.kernels.gpu.staged import StagedNest
from kernlet.kernels.terms import Contraction, Job

_MOST_CHAINED = 4  # depthwise results for each busy work-item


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
        and terms.cost(source.x) <= 2
        and spec.is_pointwise
        and not spec.depthwise
        and all(stride == 0 for stride in spec.weights.strides[:leading])
        and dense.has_whole_steps(spec, target)
        and sizes.at_most(sizes.product(spec.x_shape), _MOST_CHAINED * budget.busy_items(target))
    )


def contract_kernels(job: Job, target: Target) -> list[Built]:
    if job.earlier:
        return chain.chain_kernels(job, target)
    source_pixels, job = job.shape[:-1], normalize.contract_job(job)
    if job.anchor.depthwise:
        return [depthwise.build(job, target)]
    product = dense.Product(job, target, source_pixels)

    def build(job: Job, tile: tiles.Tile, condition: Size) -> Built:
        nest = StagedNest if tile.staged_steps else dense.Nest
        return nest(dense.Product(job, target, source_pixels), tile, target).build(condition)

    count, alignments = product.images * product.pixels * product.vectors, (product.step_elements, CHANNELS)
    return ladder.kernels(
        job, target, count, alignments, lambda scale: _likely(product, scale), tiles.ranked, build
    )


def _likely(product: dense.Product, scale: int) -> tiles.Problem:
    return tiles.Problem(
        ladder.likely(product.images, 1, 1),
        ladder.likely(product.pixels, 48, scale),
        ladder.likely(product.vectors, 16, scale),
        ladder.likely(product.steps, 16, scale),
        product.step_words,
        product.words.dtype.size,
        product.spec.taps != (1, 1),
        math.prod(product.spec.source.taps) if product.spec.source else 0,
    )

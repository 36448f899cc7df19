"""Picks the loop nest for a contraction."""

from __future__ import annotations

from typing import Any

from kernlet.core import sizes
from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.kernels import normalize
from kernlet.kernels.emitter import Built
from kernlet.kernels.gpu import dense, depthwise, tiles
from kernlet.kernels.gpu.staged import StagedNest
from kernlet.kernels.terms import Job


def pack_weights(node: Value, target: Target) -> tuple[Value, Any]:
    """The weights of a contract node in the order that its kernel reads them, which suits every tile."""
    return (depthwise if node.attrs["depthwise"] else dense).pack_weights(node, target), None


def contract_kernels(job: Job, target: Target) -> list[Built]:
    job = normalize.contract_job(job)
    if job.anchor.depthwise:
        return [depthwise.build(job, target)]
    product = dense.Product(job, target)
    extents = (product.images, product.pixels, product.vectors, product.steps)
    problem = tiles.Problem(
        *(max(sizes.guess(n), 1) for n in extents), product.step_words, product.words.dtype.size
    )
    tile = tiles.choose(problem, target)
    return [(StagedNest if tile.staged_steps else dense.Nest)(product, tile, target).build(1)]

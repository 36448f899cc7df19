"""Picks the contractions that matrix instructions serve, and their loop nests."""

from __future__ import annotations

import math
from typing import Any

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.ir.warps import matrix_name
from kernlet.kernels import gpu, terms
from kernlet.kernels.emitter import Built, Emitter
from kernlet.kernels.gpu import ladder
from kernlet.kernels.terms import UNPACKED, Contraction, Job
from kernlet.kernels.warps import attention, tiles
from kernlet.kernels.warps.direct import Sums
from kernlet.kernels.warps.product import UNIT_BYTES, Product, packed
from kernlet.kernels.warps.staged import StagedSums

_MOST_ROWS_UNPACKED = 512  # more repay a kernel that packs weights which are not constant
_MOST_SOURCE_TAPS = 9
_MOST_CHAINED_CHANNELS = 320  # each further group of channels computes the source again
_FEW_INPUTS = 1 << 18  # with no more, a launch takes longer than that


def _multiplies(w_type: dt.DType, x_type: dt.DType, target: Target) -> bool:
    return matrix_name(w_type, x_type) in target.intrinsics


def _is_served(spec: Contraction, target: Target) -> bool:
    return not spec.depthwise and _multiplies(spec.weights.dtype, spec.x.dtype, target)


def pack_weights(node: Value, target: Target) -> tuple[Value, Any]:
    x, w = node.inputs[:2]
    if node.attrs["depthwise"] or not _multiplies(w.dtype, x.dtype, target):
        return gpu.pack_weights(node, target)
    own_rows = (size for size, count in zip(node.shape, w.shape[:-4], strict=False) if count == 1)
    rows = sizes.product([*own_rows, *node.shape[-3:-1]])
    if not w.is_constant and w.shape[-4:-2] == (1, 1) and sizes.at_most(rows, _MOST_ROWS_UNPACKED):
        return w, UNPACKED
    return packed(w), None


def can_chain(source: Contraction, spec: Contraction, target: Target) -> bool:
    """Whether a pointwise kernel should compute the depthwise one before it as it reads its input."""
    if not _is_served(spec, target):
        return not _is_served(source, target) and gpu.can_chain(source, spec, target)
    leading = len(spec.x_shape) - 3
    return (
        spec.tile != UNPACKED
        and spec.weights.view is not None
        and source.depthwise
        and source.source is None
        and math.prod(source.taps) <= _MOST_SOURCE_TAPS
        and terms.cost(source.x) <= 2
        and spec.is_pointwise
        and all(stride == 0 for one in (source, spec) for stride in one.weights.strides[:leading])
        and sizes.divides(UNIT_BYTES // spec.x.dtype.size, spec.x_shape[-1])
        and (
            sizes.at_most(2 * spec.weights.view.shape[leading + 2], _MOST_CHAINED_CHANNELS)
            or sizes.at_most(sizes.product(spec.x_shape), _FEW_INPUTS)
        )
    )


def contract_kernels(job: Job, target: Target) -> list[Built]:
    if not _is_served(job.anchor, target):
        return gpu.contract_kernels(job, target)
    if job.earlier:
        return [attention.kernel(job, target)]
    product = Product(job)
    return ladder.kernels(
        job,
        target,
        product.images * product.pixels * sizes.ceil_div(product.channels, tiles.FILTERS),
        (product.lanes, 8),
        lambda scale: _likely(product, scale),
        tiles.ranked,
        lambda job, tile, on: _build(Product(job), tile, target, on),
    )


def _likely(product: Product, scale: int) -> tiles.Problem:
    spec, job = product.spec, product.job
    operands = [load for load in terms.loads(job.term) if any(step != 0 for step in load.strides[:-1])]
    return tiles.Problem(
        ladder.likely(product.images, 1, 1),
        ladder.likely(product.pixels, 48, scale),
        ladder.likely(sizes.ceil_div(product.channels, tiles.FILTERS), 4, scale),
        ladder.likely(product.steps, 4, scale),
        math.prod(spec.taps),
        math.prod(spec.source.taps) if spec.source else product.lanes if product.gathers else 1,
        math.gcd(sizes.common_factor(product.source_pixels[-1]), 4) if spec.source else 0,
        product.is_packed and not spec.source,
        product.copies_input,
        terms.cost(job.term),
        sum(term.dtype.size for term in (job.out, *operands)),
    )


def _build(product: Product, tile: tiles.Tile, target: Target, condition: Size) -> Built:
    b, job, spec = Emitter(target), product.job, product.spec
    extents = [sizes.ceil_div(product.pixels, tile.rows), sizes.ceil_div(product.channels, tile.columns)]
    b.kernel.group_size, b.kernel.tasks = tile.group_size, product.images * sizes.product(extents) * condition
    *image, row, column = b.unravel(b.id("group"), [*product.image_shape, *extents])
    (StagedSums if tile.stages else Sums)(b, product, tile, image, row, column).finish()
    kind = "depthwise, matrices" if spec.source else "matrices"
    name = f"{kind} {spec.taps} {product.depth} to {job.shape} tile {tuple(tile)}"
    return b.built(name, sizes.product(job.shape) * (product.steps + terms.cost(job.term)))

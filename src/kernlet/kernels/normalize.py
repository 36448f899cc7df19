"""Brings jobs to the few shapes of loop nest that the skeletons know, on any target."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from kernlet.core.sizes import Shape, Size
from kernlet.core.strided import Strided
from kernlet.kernels import terms
from kernlet.kernels.terms import Contraction, Job

_UNIT_AXIS: tuple[Size, int | None] = (1, None)


def _strides(job: Job) -> list[Shape]:
    return [view.strides for view in terms.views(job.term, job.out)]


def map_job(job: Job) -> Job:
    """As few axes as possible, but at least one, in the order of the result's memory."""
    order = terms.memory_order(Strided(job.shape, job.out.strides), range(len(job.shape)))
    return terms.rearranged(job, terms.merge_axes(job.shape, order, _strides(job)) or [_UNIT_AXIS])


def transposed_axis(job: Job) -> int | None:
    """Of a `map_job`: the axis that is innermost in its source, if that is not the result's."""
    strides = terms.main_view(job.shape, job.term).strides
    return strides.index(1) if strides[-1] not in (0, 1) and 1 in strides else None


class Reduction(NamedTuple):
    job: Job  # over the kept axes and then the reduced ones
    kept: Shape  # at least one
    reduced: Shape  # at least one
    spreads: bool  # whether the result has the reduced axes too, as softmax's does
    along_reduced: bool  # whether the input's innermost axis is the last reduced one, not the last kept one
    folds: list[terms.Term]  # in the order in which they need each other


def reduce_job(job: Job) -> Reduction:
    shape, axes = job.anchor
    spreads = any(job.shape[axis] != 1 for axis in axes)
    job = replace(job, shape=shape)
    folds = [term for term in terms.walk(job.term) if term.op == "fold"]
    order = terms.memory_order(terms.main_view(shape, *folds), range(len(shape)))
    order = [axis for axis in order if shape[axis] != 1]
    counts_positions = any(fold.attr.startswith("arg") for fold in folds)
    kept = terms.merge_axes(shape, [axis for axis in order if axis not in axes], _strides(job)) or [
        _UNIT_AXIS
    ]
    reduced = terms.merge_axes(
        shape, axes if counts_positions else [a for a in order if a in axes], _strides(job)
    )
    job = terms.rearranged(job, [*kept, *reduced])
    folds = [term for term in terms.walk(job.term) if term.op == "fold"]
    return Reduction(job, job.shape[: len(kept)], job.shape[len(kept) :], spreads, order[-1] in axes, folds)


def contract_job(job: Job) -> Job:
    """Merges the leading axes, and for a pointwise contraction the rows and columns of pixels with them.

    The shapes stay [..., H, W, channels]. The weights' view is cut down to those leading axes.
    """
    spec: Contraction = job.anchor
    leading = len(job.shape) - 3
    x_shape = (*job.shape[:leading], *spec.x_shape[leading:])
    assert spec.weights.view is not None
    weights = replace(
        spec.weights,
        view=Strided(job.shape, (*spec.weights.strides[:leading], 0, 0, 0), spec.weights.view.offset),
    )
    strides = [*_strides(job), *(view.strides for view in terms.views(spec.x, weights))]
    axes: list[tuple[Size, int | None]]
    if spec.is_pointwise:
        axes = [*terms.merge_axes(job.shape, range(leading + 2), strides)]
        pixels: list[tuple[Size, int | None]] = []
        while axes and len(pixels) < 2 and weights.strides[axes[-1][1] or 0] == 0:
            pixels.insert(0, axes.pop())
        axes += [_UNIT_AXIS] * (2 - len(pixels)) + pixels
        x_axes = [*axes, (x_shape[-1], leading + 2)]
    else:
        axes = [*terms.merge_axes(job.shape, range(leading), strides)]
        x_axes = [*axes, *((x_shape[axis], axis) for axis in range(leading, leading + 3))]
        axes += [(job.shape[axis], axis) for axis in (leading, leading + 1)]
    spec = replace(
        spec,
        x=terms.on_axes(spec.x, x_shape, x_axes),
        x_shape=tuple(extent for extent, _ in x_axes),
        weights=terms.on_axes(weights, job.shape, axes[:-2]),
    )
    return replace(terms.rearranged(job, [*axes, (job.shape[-1], leading + 2)]), anchor=spec)

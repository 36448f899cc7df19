"""Softmax, layer normalisation and the like on short rows, which stay in the registers of a warp."""

from __future__ import annotations

import functools
import math

from kernlet.core import sizes
from kernlet.ir import warps
from kernlet.ir.nodes import Instr
from kernlet.ir.target import Target
from kernlet.ir.warps import WARP
from kernlet.kernels import gpu, normalize, terms
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.gpu import budget
from kernlet.kernels.gpu.operands import below, both, clamped
from kernlet.kernels.normalize import Reduction
from kernlet.kernels.reducers import Reducer
from kernlet.kernels.terms import Job

_MOST_HELD = 32  # elements of a work-item
_MOST_CODE = 2048  # in units of `terms.cost`
_GROUP_SIZE = 128


def fits(reduction: Reduction, team_size: int) -> bool:
    length, *others = reduction.reduced
    if others or not isinstance(length, int) or not (reduction.spreads and reduction.along_reduced):
        return False
    held = -(-length // team_size)
    return (
        held <= _MOST_HELD
        and held * terms.cost(reduction.job.term) <= _MOST_CODE
        and all(fold.args[0].dtype.size == 4 and not fold.attr.startswith("arg") for fold in reduction.folds)
    )


def reduce_kernels(job: Job, target: Target) -> list[Built]:
    reduction = normalize.reduce_job(job)
    if not fits(reduction, WARP):
        return gpu.reduce_kernels(job, target)
    b, count, length = Emitter(target), sizes.product(reduction.kept), sizes.guess(reduction.reduced[0])
    team_size = min(budget.power_below(length // 4), WARP)
    is_few = sizes.at_most(count * team_size, target.compute_units * _GROUP_SIZE)
    b.kernel.group_size = WARP if is_few else budget.power_below(min(_GROUP_SIZE, target.max_group_size))
    teams = b.kernel.group_size // team_size
    b.kernel.tasks = sizes.ceil_div(count, teams)
    row = b.id("group") * teams + b.id("item") // team_size
    whole_row(b, reduction, team_size, clamped(row, count, teams), below(row, count, teams))
    return [b.built(f"rows of {length} to {job.shape}", sizes.product(job.shape) * terms.cost(job.term))]


def whole_row(b: Emitter, reduction: Reduction, team_size: int, row: Instr, exists: Instr | None) -> None:
    """A team is so many consecutive work-items. The row is read in any case, and written if it `exists`."""
    job, length = reduction.job, sizes.guess(reduction.reduced[0])
    lanes = math.gcd(length, 4, budget.power_below(length // team_size))
    vectors, place = length // lanes, b.unravel(row, reduction.kept)
    numbers = [b.id("item") % team_size + first for first in range(0, vectors, team_size)]
    insides = [None] * (len(numbers) - 1) + [below(numbers[-1], vectors, team_size)]
    numbers[-1] = clamped(numbers[-1], vectors, team_size)
    points = [Point(b, [*place, number * lanes], -1, lanes, aligned=lanes) for number in numbers]
    for fold in reduction.folds:
        (body,) = fold.args
        reducer = Reducer(b, fold.attr, body.dtype)
        states = (
            reducer.element(point.vector(body), lambda: row, inside)
            for point, inside in zip(points, insides, strict=True)
        )
        (total,) = reducer.narrowed(functools.reduce(reducer.merge, states))
        for level in range(team_size.bit_length() - 1):
            (total,) = reducer.merge((total,), (warps.exchange(total, 1 << level),))
        for point in points:
            point.values[fold] = total
    values = [point.evaluate(job.term) for point in points]
    for point, inside, value in zip(points, insides, values, strict=True):
        point.mask = both(exists, inside)
        point.store(job.out, value)

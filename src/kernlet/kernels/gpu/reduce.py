"""Reductions, and the maps that spread their results back over the reduced axes.

A team of work-items shares each result and merges through shared memory, and a group holds one or more
teams. Where that leaves the device idle, teams take shares of the axes and a second kernel merges them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.ir import intrinsics
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels import normalize, terms
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.gpu import budget, narrow
from kernlet.kernels.gpu.teams import Team
from kernlet.kernels.normalize import Reduction
from kernlet.kernels.reducers import Reducer, State
from kernlet.kernels.stages import Partials
from kernlet.kernels.terms import Job, Term

_GROUP_SIZE = 128
_NEIGHBOURS = 32  # work-items whose loads should lie side by side
_LOADS_AT_ONCE = 4
_WAVES = 4  # of groups, so that the last, which leaves part of the device idle, is brief
_MOST_TRIPS = 256  # a float sum of so many stays accurate in one loop, which takes fewer registers than three
_STEPS_PER_SHARE = 32  # that repay a second kernel


class _Split(NamedTuple):
    group_size: int
    team_size: Size
    shares: Size
    is_brief: bool  # whether a work-item makes at most _MOST_TRIPS


def reduce_kernels(job: Job, target: Target) -> list[Built]:
    reduction = normalize.reduce_job(job)
    lanes = _lanes(reduction, target)
    has_vectors = sizes.less(lanes - 1, _vector_extent(reduction)) if lanes > 1 else 1
    may_share = len(reduction.folds) == 1 and not reduction.spreads
    split = _split(reduction, target, lanes, sizes.select(has_vectors, lanes, 1), may_share)
    partials = Partials(reduction, split.shares) if split.shares != 1 else None
    variants = [(lanes, has_vectors), (1, 1 - has_vectors)]
    built = [_Nest(reduction, target, split, n, partials).build(on) for n, on in variants if on != 0]
    if partials:
        merge = reduction._replace(reduced=(split.shares,), along_reduced=False)
        split = _split(merge, target, 1, 1, may_share=False)
        built.append(_Merge(merge, target, split, 1, partials).build(partials.needed))
    return built


def _most_in_int32(reduction: Reduction) -> int:
    """For a lone 64-bit sum of narrow integers, how many of them a share can add up in 32 bits. Else 0."""
    fold, *others = reduction.folds
    source = narrow.source_of(fold.args[0]).dtype
    widens = fold.dtype.is_integer and fold.dtype.size == 8 and source.is_integer and source.size < 4
    return (
        2**31 >> source.bits if widens and fold.attr == "sum" and not others and not reduction.spreads else 0
    )


def _has_keys(fold: Term) -> bool:
    return fold.attr.startswith("arg") and narrow.ranked(fold.args[0]) is not None


def _vector_extent(reduction: Reduction) -> Size:
    """The length of the input's innermost axis."""
    return (reduction.reduced if reduction.along_reduced else reduction.kept)[-1]


def _lanes(reduction: Reduction, target: Target) -> int:
    job, extent = reduction.job, _vector_extent(reduction)
    if sizes.at_most(sizes.product(job.shape), budget.busy_items(target)):
        return 1
    repeated = reduction.folds if reduction.along_reduced and not reduction.spreads else [job.term]
    widest = budget.lanes_for(target, *reduction.folds)
    lanes = min(widest, budget.copies(target, *repeated))
    if not reduction.along_reduced and not sizes.divides(lanes, extent):
        # Such a vector is loaded word by word, and neighbouring work-items had better share lines.
        lanes = min(lanes, widest // 2) if widest > 4 else 1
    while sizes.at_most(extent, lanes - 1) and lanes > 1:
        lanes //= 2
    return lanes


def _extents(reduction: Reduction, lanes: Size) -> tuple[list[Size], list[Size]]:
    """The kept and the reduced ones, in vectors."""
    kept, reduced = list(reduction.kept), list(reduction.reduced)
    extents = reduced if reduction.along_reduced else kept
    extents[-1] = sizes.ceil_div(extents[-1], lanes)
    return kept, reduced


def _split(reduction: Reduction, target: Target, widest: int, lanes: Size, may_share: bool) -> _Split:
    kept, reduced = _extents(reduction, lanes)
    results, steps = sizes.maximum(sizes.product(kept), 1), sizes.product(reduced)
    state_bytes = sum(max(f.args[0].dtype.size, 4) + 4 * f.attr.startswith("arg") for f in reduction.folds)
    fitting = target.shared_bytes // (state_bytes * (1 if reduction.along_reduced else widest))
    # NVIDIA's compiler saves registers for larger groups, by waiting for one vector before it loads the next.
    largest = (
        _NEIGHBOURS
        if reduction.along_reduced and may_share and _has_keys(reduction.folds[0])
        else _GROUP_SIZE
    )
    group_size = budget.power_below(min(largest, target.max_group_size, fitting))
    passes = (len(reduction.folds) + reduction.spreads) * (1 + budget.window_steps(reduction.job.term))
    fewest = sizes.ceil_div(steps, max(target.max_loop_steps // (2 * passes), 1))  # work-items for a result
    wanted = sizes.ceil_div(budget.busy_items(target), results)

    # Merging costs a team more for each lane.
    waves = _WAVES if widest < 8 or reduction.along_reduced else _WAVES // 2
    team_size = sizes.minimum(waves * wanted, steps // _LOADS_AT_ONCE)
    if reduction.along_reduced:
        team_size = sizes.maximum(team_size, sizes.ceil_div(steps, _LOADS_AT_ONCE))
    else:
        team_size = sizes.minimum(team_size, group_size // sizes.minimum(results, _NEIGHBOURS))
    shares: Size = 1
    if may_share:
        fewest = sizes.maximum(fewest, sizes.ceil_div(steps, _MOST_TRIPS))
        team_size = group_size // (group_size // sizes.clamp(team_size, 1, group_size))
        shares = sizes.minimum(wanted, steps // _STEPS_PER_SHARE) // team_size
        shares = sizes.maximum(sizes.maximum(shares, sizes.ceil_div(fewest, team_size)), 1)
        if most := _most_in_int32(reduction):
            shares = sizes.maximum(shares, sizes.ceil_div(steps, most // widest))
    else:
        team_size = group_size // (group_size // sizes.clamp(sizes.maximum(team_size, fewest), 1, group_size))
    budget.require_steps(target, sizes.ceil_div(steps, team_size * shares) * passes)
    return _Split(group_size, team_size, shares, may_share)


class _Nest:
    """Vectors lie along the input's innermost axis. The last one moves back, so that all are whole."""

    def __init__(
        self, reduction: Reduction, target: Target, split: _Split, lanes: int, partials: Partials | None
    ) -> None:
        self.b = Emitter(target)
        self.reduction = reduction
        self.split = split
        self.lanes = lanes
        self.partials = partials
        self.kept, self.reduced = _extents(reduction, lanes)
        self.overlaps = not sizes.divides(lanes, _vector_extent(reduction))
        self.given: dict[Term, Instr] = {}

    def build(self, condition: Size) -> Built:
        b, reduction, (group_size, team_size, shares, _) = self.b, self.reduction, self.split
        self.team = Team(b, group_size, team_size, is_contiguous=reduction.along_reduced)
        results, steps = sizes.product(self.kept), sizes.product(self.reduced)
        groups = sizes.ceil_div(results, self.team.count)
        b.kernel.tasks = shares * groups * condition
        self.share, group = b.unravel(b.id("group"), (shares, groups))
        # Teams without a result repeat the last one, since barriers need every work-item.
        result = group * self.team.count + self.team.number
        self.place = b.unravel(b.min(result, results - 1), self.kept)
        self.fresh = None if reduction.along_reduced else self._fresh(self.place[-1])
        if not reduction.along_reduced:
            self.place[-1] = self._first_lane(self.place[-1])
        self.steps = sizes.ceil_div(steps, shares)
        self.start = self.share * self.steps
        self.stop = b.min(self.start + self.steps, steps) if shares != 1 else b.value(steps)

        for fold in reduction.folds:
            state = self._fold(fold)
            self.given[fold] = state[-1]
        with b.when((result < results) & self.team.is_whole):
            if reduction.spreads:
                with b.loop(self.team.member, steps, team_size) as step:
                    vector = b.unravel(step, self.reduced)
                    fresh = self._fresh(vector[-1]) if reduction.along_reduced else self.fresh
                    self._write(self._at(vector), fresh)
            else:
                with b.when(self.team.member.eq(0)):
                    self._finish(state)
        return b.built(self._name(), results * steps * self.lanes * (terms.cost(reduction.job.term) + 1))

    def _name(self) -> str:
        return f"reduce {self.reduction.reduced} to {self.reduction.kept}"

    def _first_lane(self, vector: Instr) -> Instr:
        first = vector * self.lanes
        return self.b.min(first, _vector_extent(self.reduction) - self.lanes) if self.overlaps else first

    def _repeated(self, vector: Instr) -> Instr:
        """How many of its lanes the vector before it has too."""
        return vector * self.lanes - self._first_lane(vector) if self.overlaps else self.b.value(0)

    def _fresh(self, vector: Instr) -> Instr:
        return self.b.iota(self.lanes) >= self._repeated(vector)

    def _point(self, reduced: Sequence[Operand], axis: int, lanes: int, guard: Instr | None) -> Point:
        aligned = 1 if self.overlaps else lanes
        return Point(self.b, [*self.place, *reduced], axis, lanes, None, self.given, aligned, guard)

    def _at_result(self, *more: Operand, guard: Instr | None = None) -> Point:
        return self._point(
            more, len(self.place) - 1, 1 if self.reduction.along_reduced else self.lanes, guard
        )

    def _at(self, vector: list[Instr], guard: Instr | None = None) -> Point:
        if self.reduction.along_reduced:
            return self._point([*vector[:-1], self._first_lane(vector[-1])], -1, self.lanes, guard)
        return self._at_result(*vector, guard=guard)

    def _position(self, step: Instr) -> Instr:
        """Of a vector's first lane, among the reduced elements."""
        if not self.reduction.along_reduced:
            return step
        *outer, vector = self.b.unravel(step, self.reduced)
        line = step // self.reduced[-1] if outer else self.b.value(0)
        return line * self.reduction.reduced[-1] + self._first_lane(vector)

    def _element(self, reducer: Reducer, body: Term, step: Instr, inside: Instr | None) -> State:
        """The state of one vector, which counts for nothing unless it is `inside`."""
        b, along, source = self.b, self.reduction.along_reduced, narrow.source_of(body)
        in_words = reducer.op == "sum" and narrow.sums_in_words(body, self.lanes)
        has_dot = intrinsics.dot_name(source.dtype, source.dtype) in b.target.intrinsics
        by_dots = in_words and has_dot and not along
        # Switching a load off gives a sum's identity, which saves a select for each narrow lane.
        is_narrow_sum = reducer.op == "sum" and source.is_plain_load and source.dtype.size < 4
        guard = inside if is_narrow_sum and not by_dots else None
        if inside is not None and guard is None:
            step = b.min(step, self.stop - 1)
        vector = b.unravel(step, self.reduced)
        point, counts = self._at(vector, guard), inside if guard is None else None
        if by_dots:
            return (narrow.lanes_by_dots(point.vector(source), inside),)
        if in_words and along:
            return (narrow.word_sums(point.vector(source), self._repeated(vector[-1])),)
        if along:
            counts = self._fresh(vector[-1]) & (True if counts is None else counts)
        lanes = b.iota(self.lanes if along else 1)
        return reducer.element(point.vector(body), lambda: self._position(step) + lanes, counts)

    def _body(self, fold: Term) -> Term:
        (body,) = fold.args
        return replace(body, dtype=dt.int32) if _most_in_int32(self.reduction) else body

    def _fold(self, fold: Term) -> State:
        b, team, body = self.b, self.team, self._body(fold)
        reducer = Reducer(b, fold.attr, body.dtype)
        own_steps = sizes.ceil_div(self.steps, team.size)
        at_once = _LOADS_AT_ONCE * (2 if reducer.finds_position and not self.reduction.along_reduced else 1)
        unroll = min(at_once, max(budget.copies(b.target, fold) // self.lanes, 1))
        unroll = min(unroll, max(own_steps, 1)) if isinstance(own_steps, int) else unroll
        trips = sizes.ceil_div(own_steps, unroll)
        if reducer.finds_position and self.split.is_brief and (numbers := narrow.ranked(body)):
            own = self._by_keys(reducer, numbers, trips, unroll)
        else:
            own = self._by_states(reducer, body, trips, unroll)
        value, *position = team.merged(reducer, own, self.reduction.spreads or len(self.reduction.folds) > 1)
        return value.cast(fold.args[0].dtype), *position

    def _step(self, turn: Instr) -> Instr:
        """Past its share, a work-item meets the last vector again."""
        return self.b.min(self.start + self.team.member + turn * self.team.size, self.stop - 1)

    def _by_states(self, reducer: Reducer, body: Term, trips: Size, unroll: int) -> State:
        b, along = self.b, self.reduction.along_reduced
        lanes = 1 if along else self.lanes

        def over(first: Operand, last: Operand, is_exact: bool) -> State:
            def elements(trip: Instr) -> State:
                step = self.start + self.team.member + trip * span
                steps = [step + self.team.size * ahead for ahead in range(unroll)]
                states = [
                    self._element(reducer, body, at, None if is_exact else at < self.stop) for at in steps
                ]
                return reducer.narrowed(
                    tuple(b.value(part, lanes=lanes) for part in reduce(in_order, states)), lanes
                )

            return reducer.over(
                first, last, 1, elements, lanes, _MOST_TRIPS if self.split.is_brief else trips
            )

        in_order, span = partial(reducer.merge, in_order=True), self.team.size * unroll
        if self.overlaps and along and self.kept == [1] and len(self.reduced) == 1:
            # The vectors of a lone row are aligned, but for the last.
            whole = b.max(self.stop - 1 - self.start, 0) // span
            self.overlaps = False
            bulk = over(0, whole, True)
            self.overlaps = True
            return in_order(bulk, over(whole, trips, False))
        return over(0, trips, self.split.shares == 1 and sizes.divides(span, self.steps))

    def _by_keys(self, reducer: Reducer, numbers: Term, trips: Size, unroll: int) -> State:
        """A narrow number and its place among the work-item's elements are compared as one word."""
        b, width = self.b, self.lanes if self.reduction.along_reduced else 1
        best = b.var(b.const(0, dt.int32, self.lanes // width))
        with b.loop(0, trips * unroll, unroll) as first:
            found = []
            for ahead in range(unroll):
                point = self._at(b.unravel(self._step(first + ahead), self.reduced))
                order = b.iota(width) + ahead * width
                keys = narrow.keys(point.vector(numbers), numbers.dtype, reducer.op, order)
                found += [keys[lane] for lane in range(width)] if width > 1 else [keys]
            best.set(b.max(best.get(), reduce(intrinsics.larger, found) - first * width))
        value, order = narrow.from_keys(best.get(), reducer.dtype, reducer.op)
        turns = [order[lane] // width for lane in range(order.lanes)]
        firsts = b.join([self._position(self._step(turn)) for turn in turns])
        return value, firsts + (order & width - 1)

    def _write(self, point: Point, fresh: Instr | None) -> None:
        value = point.evaluate(self.reduction.job.term)
        point.mask = fresh
        point.store(self.reduction.job.out, value)

    def _finish(self, state: State) -> None:
        if self.partials is None:
            self._write(self._at_result(), self.fresh)
            return
        with self.b.when(self.b.size(self.partials.needed).eq(1)):
            point = self._at_result(self.share)
            point.mask = self.fresh
            self.partials.store(point, state)
        if self.partials.needed != 1:
            with self.b.otherwise():
                self._write(self._at_result(), self.fresh)


class _Merge(_Nest):
    """The second kernel, whose elements are the states that the first has left."""

    def _name(self) -> str:
        return f"merge to {self.reduction.kept}"

    def _body(self, fold: Term) -> Term:
        return fold.args[0]

    def _element(self, reducer: Reducer, body: Term, step: Instr, inside: Instr | None) -> State:
        assert self.partials is not None
        point, (value, *position) = self._at_result(step, guard=inside), self.partials.parts
        return reducer.element(point.evaluate(value), lambda: point.evaluate(*position), inside)

    def _finish(self, state: State) -> None:
        self._write(self._at_result(), self.fresh)

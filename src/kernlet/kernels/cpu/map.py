"""Element-wise work, copies, gathers and windows."""

from __future__ import annotations

import functools
from dataclasses import replace

from kernlet.core import sizes
from kernlet.core.sizes import Shape, Size
from kernlet.ir.nodes import Instr
from kernlet.ir.target import Target
from kernlet.kernels import normalize, terms
from kernlet.kernels.cpu.sweep import lanes_for, register_lanes, sweep
from kernlet.kernels.cpu.transpose import interleaved, transposed
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.terms import Job, Term

_TASK_ELEMENTS = 4096
_TRANSPOSED_COST = 24  # of a term that is written out once for each row of a square
_TRANSPOSED_SIDE = 64  # a square of this side keeps both its source and its result in the first cache


def map_kernels(job: Job, target: Target) -> list[Built]:
    job = normalize.map_job(job)
    job, transposes = _with_rows(job)
    *outer, rows, columns = job.shape
    b = Emitter(target)
    varying, shared = _split_by_row(job.term)
    lanes, side = lanes_for(target, varying, job.out), min(register_lanes(target, varying, job.out), 8)

    # A task is a block of short rows, or a piece of a long one.
    piece = _TRANSPOSED_SIDE if transposes else _TASK_ELEMENTS
    pieces = sizes.maximum(columns // piece, 1)  # the last one takes what is left over
    block = sizes.maximum(_TASK_ELEMENTS // sizes.minimum(sizes.maximum(columns, 1), piece), 1)
    extents = [*outer, sizes.ceil_div(rows, block), pieces]
    with b.work_items(sizes.product(extents)) as task:
        *coordinates, row_block, column_piece = b.unravel(task, extents)
        start = column_piece * piece
        count: Size | Instr = columns
        if pieces != 1:
            is_last = column_piece.eq(pieces - 1)
            count = (
                piece
                if sizes.divides(piece, columns) and isinstance(columns, int)
                else b.select(is_last, columns - start, piece)
            )
        first_row, last_row = (
            row_block * block,
            b.min((row_block + 1) * block, rows) if rows != 1 else b.value(1),
        )
        # A result whose rows are short and lie end to end takes several of them in one store.
        is_narrow = isinstance(columns, int) and columns < side and job.out.strides[-2] == columns
        width = sizes.guess(columns) if is_narrow else side
        is_light = terms.cost(job.term) <= _TRANSPOSED_COST and job.out.strides[-1] == 1
        if (
            transposes
            and is_light
            and not (sizes.at_most(rows, side - 1) or sizes.at_most(columns, width - 1))
        ):
            fits = (b.value(count) >= width) & (b.size(rows) >= side)
            # The side whose lines lie further apart is walked along them: across, they evict each other.
            apart = sizes.guess(terms.main_view(job.shape, job.term).strides[-1])
            order = -1 if apart > max(sizes.guess(job.out.strides[-2]), 4 * _TRANSPOSED_SIDE) else 1
            loops = [b.loop(first_row, last_row, side), b.loop(0, count, width)][::order]
            with b.when(fits), loops[0] as outer_step, loops[1] as inner_step:
                row, column = (outer_step, inner_step)[::order]
                # Blocks at the edges move back, and write some elements twice.
                top, left = b.min(row, rows - side), start + b.min(column, b.value(count) - width)
                strips = [
                    Point(b, [*coordinates, top, left + i], -2, side).vector(job.term) for i in range(width)
                ]
                for i, strip in enumerate([interleaved(strips)] if is_narrow else transposed(strips)):
                    Point(b, [*coordinates, top + i, left], -1, strip.lanes).store(job.out, strip)
            always = sizes.at_most(side, rows) and sizes.at_most(width, columns)
            last_row = first_row if always else b.select(fits, first_row, last_row)
        if last_row is not first_row:
            with b.loop(first_row, last_row) as row:
                once = Point(b, [*coordinates, row, 0])
                given = {stand_in: once.evaluate(part) for stand_in, part in shared.items()}

                def at(column: Instr, lanes: int, mask: Instr | None) -> Point:
                    return Point(b, [*coordinates, row, start + column], -1, lanes, mask, given)

                before, after = _edge_columns(varying, job.shape) if pieces == 1 else (0, 0)
                inner = count - (before + after)
                if before + after:  # one lane outside would send a whole vector down the slow road
                    with b.loop(0, before + after) as edge:
                        point = at(b.select(edge < before, edge, edge + inner), 1, None)
                        point.store(job.out, point.evaluate(varying))
                sweep(b, inner, lanes, lambda column, *rest: at(column + before, *rest), varying, job.out)
    per_vector = terms.cost(job.term) + (8 if transposes else 2)
    vectors = sizes.product(job.shape[:-1]) * sizes.ceil_div(
        columns, register_lanes(target, job.term, job.out)
    )
    return [b.built(f"map {job.shape}", vectors * per_vector // 2)]


def _split_by_row(root: Term) -> tuple[Term, dict[Term, Term]]:
    """The term with stand-ins for its parts that are the same along a row, and the part for each of those."""
    shared: dict[Term, Term] = {}

    @functools.cache
    def split(term: Term) -> Term:
        if term.op not in ("apply", "load"):  # what lies under a guard may not be read ahead of it
            return term
        is_plain = all(part.op not in ("window", "fold") for part in terms.walk(term))
        if is_plain and term is not root and all(view.strides[-1] == 0 for view in terms.views(term)):
            shared[stand_in := Term("literal", term.dtype)] = term
            return stand_in
        if term.attr == "look_up":  # its second operand only names a table
            return replace(term, args=(split(term.args[0]), term.args[1]))
        return replace(term, args=tuple(map(split, term.args)))

    return split(root), shared


def _edge_columns(root: Term, shape: Shape) -> tuple[int, int]:
    """How many columns at each end have a window that passes the row's end, if they are known to be few."""
    rank = len(shape)
    for margin in (term for term in terms.walk(root) if term.op == "margin"):
        for view, limit in zip(terms.views(*margin.args[2:]), margin.attr, strict=True):
            if sizes.at_most(1, step := view.strides[rank - 1]):
                reach = sum((n - 1) * s for n, s in zip(view.shape[rank:], view.strides[rank:], strict=True))
                before = sizes.maximum(sizes.ceil_div(-view.offset, step), 0)
                after = sizes.maximum(shape[-1] - 1 - (limit - 1 - view.offset - reach) // step, 0)
                are_few = sizes.at_most(before + after, sizes.minimum(shape[-1] // 8, 4))
                if isinstance(before, int) and isinstance(after, int) and are_few:
                    return before, after
    return 0, 0


def _with_rows(job: Job) -> tuple[Job, bool]:
    """The job with at least two axes. If it transposes, the rows are the source's innermost axis."""
    axes: list[tuple[Size, int | None]] = [(size, axis) for axis, size in enumerate(job.shape)]
    if (inner := normalize.transposed_axis(job)) is not None:
        axes.insert(-1, axes.pop(inner))
    return terms.rearranged(job, [(1, None), *axes] if len(axes) == 1 else axes), inner is not None

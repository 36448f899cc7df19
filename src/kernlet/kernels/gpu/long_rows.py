"""Joins the rows of a map in bundles, so that vectors stay aligned in a row that it broadcasts."""

from __future__ import annotations

from dataclasses import replace

from kernlet.backends.device import ARENA
from kernlet.core.sizes import Size
from kernlet.core.strided import Strided
from kernlet.kernels import terms
from kernlet.kernels.gpu.wrapping import is_flat
from kernlet.kernels.terms import Job, Storage, Term


def repeats_a_row(job: Job) -> bool:
    """Whether all that keeps its two axes apart is plain loads that are the same in every row."""
    return len(job.shape) == 2 and all(
        term.view is None or (term.is_plain_load and (_is_row(term) or is_flat(term.view, job.shape)))
        for term in terms.walk(job.term, job.out)
    )


def _is_row(term: Term) -> bool:
    return term.view is not None and term.strides[0] == 0 and term.strides[1] != 0


def bundled(job: Job, bundle: int, count: Size) -> tuple[list[Job], Job]:
    """Jobs for `count` bundles of rows, which first repeat each broadcast row, and a job for the rest."""
    (rows, columns), jobs = job.shape, []
    shape, copies = (count, bundle * columns), Strided.dense((bundle, columns))

    def rule(term: Term) -> Term:
        if term.view is None:
            return term
        if not _is_row(term):
            return replace(
                term, view=Strided(shape, (term.strides[0] * bundle, term.strides[1]), term.view.offset)
            )
        scratch = replace(term, attr=Storage(ARENA, bundle * columns * term.dtype.size), view=copies)
        jobs.append(Job(copies.shape, term, scratch))
        return replace(scratch, view=Strided(shape, (0, 1)))

    term, out = (terms.rewritten(root, rule) for root in (job.term, job.out))
    assert term and out
    done = count * bundle
    rest = (rows - done, columns)
    term_left, out_left = (
        terms.viewed(root, job.shape, lambda v: v.slice((done, 0), rest, (1, 1)))
        for root in (job.term, job.out)
    )
    return [*jobs, Job(shape, term, out)], Job(rest, term_left, out_left)

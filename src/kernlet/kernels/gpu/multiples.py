"""Kernels for when an open size turns out to be a multiple, so that vectors align."""

from __future__ import annotations

from dataclasses import replace

from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.core.strided import Strided
from kernlet.kernels import terms
from kernlet.kernels.terms import Job, Term


def assuming(job: Job, size: Size, multiple: int) -> tuple[Job, Size]:
    """The job with `size` written as a multiple, and the condition under which that is the same job."""
    if isinstance(size, int) or sizes.divides(multiple, size):
        return job, 1
    rounded = size // multiple * multiple

    def written(length: Size) -> Size:
        times = sizes.quotient(length, size)
        return length if times is None else times * rounded

    def rule(term: Term) -> Term:
        view = term.view
        return replace(
            term, view=view and Strided(view.shape, (*map(written, view.strides),), written(view.offset))
        )

    def rewritten(root: Term) -> Term:
        return terms.rewritten(root, rule) or root

    anchor = job.anchor
    if isinstance(anchor, terms.Contraction):
        x_shape = (*anchor.x_shape[:-1], written(anchor.x_shape[-1]))
        anchor = replace(anchor, x=rewritten(anchor.x), x_shape=x_shape)
    shape = (*job.shape[:-1], written(job.shape[-1]))
    return replace(
        job, shape=shape, term=rewritten(job.term), out=rewritten(job.out), anchor=anchor
    ), sizes.equal(size, rounded)

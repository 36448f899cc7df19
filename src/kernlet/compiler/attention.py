"""Finds attention among the jobs, however the model spelled it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from kernlet.backends.device import ARENA
from kernlet.compiler import lower
from kernlet.core import sizes
from kernlet.core.sizes import Shape
from kernlet.core.strided import Strided
from kernlet.kernels import terms
from kernlet.kernels.terms import Contraction, Job, Rows, Storage, Term


def is_product(job: Job) -> bool:
    return isinstance(job.anchor, Contraction) and job.anchor.is_pointwise and not job.anchor.depthwise


def goes_through(root: Term, shape: Shape, storage: Storage) -> bool:
    """Whether the term reads or writes all of the storage, in row-major order."""
    uses = [load for load in terms.loads(root) if load.attr is storage]
    return bool(uses) and all(load.is_plain_load and load.view == Strided.dense(shape) for load in uses)


def joined(jobs: list[Job], can_join: Callable[[Job, Job, Job], bool]) -> list[Job]:
    """A product, a function of its rows and a product of those become one job, if nothing else reads them."""
    readers = lower.readers(jobs)
    writers: dict[Storage, set[int]] = defaultdict(set)
    for position, job in enumerate(jobs):
        writers[job.out.attr].add(position)

    def only_reader(job: Job) -> int | None:
        storage = job.out.attr
        is_private = storage.slot == ARENA and len(readers[storage]) == len(writers[storage]) == 1
        return min(readers[storage]) if is_private and goes_through(job.out, job.shape, storage) else None

    result: dict[int, Job] = dict(enumerate(jobs))
    for first, scores in enumerate(jobs):
        if (
            result.get(first) is not scores
            or not is_product(scores)
            or (second := only_reader(scores)) is None
        ):
            continue
        rows = jobs[second]
        if rows.anchor != Rows(rows.shape, (len(rows.shape) - 1,)) or (third := only_reader(rows)) is None:
            continue
        mixing = jobs[third]
        if (
            is_product(mixing)
            and result[third] is mixing
            and scores.shape[-1] == rows.shape[-1] == mixing.anchor.x_shape[-1]
            and goes_through(rows.term, rows.shape, scores.out.attr)
            and goes_through(mixing.anchor.x, mixing.anchor.x_shape, rows.out.attr)
            and all(
                load.attr is not rows.out.attr for load in terms.loads(mixing.term, mixing.anchor.weights)
            )
            and sizes.product(scores.shape)
            == sizes.product(rows.shape)
            == sizes.product(mixing.anchor.x_shape)
            and can_join(scores, rows, mixing)
        ):
            del result[first], result[second]
            result[third] = replace(mixing, earlier=(scores, rows))
    return list(result.values())

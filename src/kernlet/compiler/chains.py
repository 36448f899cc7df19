"""Joins runs of pointwise layers, which a large GPU does in one launch."""

from __future__ import annotations

from dataclasses import replace

from kernlet.backends.device import ARENA
from kernlet.compiler import lower
from kernlet.compiler.attention import goes_through, is_product
from kernlet.core import sizes
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.gpu.chain import can_chain_layers
from kernlet.kernels.terms import Job


def _continues(chain: list[Job], job: Job, target: Target) -> bool:
    """Whether the job is a layer on the last one's result, and needs nothing else from the chain."""
    last, jobs = chain[-1], [*chain, job]
    if not all(is_product(one) and not one.earlier and one.repeats is None for one in (last, job)):
        return False
    spec, storage = job.anchor, last.out.attr
    others = terms.loads(job.term, spec.weights) + [x for x in terms.loads(spec.x) if x.attr is not storage]
    slots = {load.attr.slot for one in jobs for load in (*lower.reads(one), one.out)}
    return (
        storage.slot == ARENA
        and goes_through(last.out, last.shape, storage)
        and goes_through(spec.x, spec.x_shape, storage)
        and spec.x_shape[-1] == last.shape[-1]
        and sizes.product(spec.x_shape) == sizes.product(last.shape)
        and storage.nbytes == sizes.product(last.shape) * last.out.dtype.size
        and {load.attr for load in others}.isdisjoint(one.out.attr for one in chain)
        and len(slots) <= target.max_allocations
        and can_chain_layers(jobs, target)
    )


def joined(jobs: list[Job], target: Target) -> list[Job]:
    readers = lower.readers(jobs)
    chains: list[list[Job]] = []
    for job in jobs:
        if chains and _continues(chains[-1], job, target):
            chains[-1].append(job)
        else:
            chains.append([job])
    return [
        replace(
            last, earlier=tuple(replace(job, is_shared=len(readers[job.out.attr]) > 1) for job in earlier)
        )
        if earlier
        else last
        for *earlier, last in chains
    ]

"""Connects the nodes of `graph.ordered` and `graph.suppression` to their skeletons."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.kernels import regions, scan, scatter, sort
from kernlet.kernels.cpu import sort as cpu_sort
from kernlet.kernels.cpu.suppress import suppress
from kernlet.kernels.emitter import Built
from kernlet.kernels.terms import Job

_SKELETONS: dict[str, Callable[..., Built]] = {
    "scan": scan.scan,
    "sort": cpu_sort.sort,
    "suppress": suppress,
    "merge": sort.merge,
    "search": scatter.search,
    "combine": scatter.combine,
    "scatter": scatter.in_turn,
    "regions": regions.regions,
}


class Ordered(NamedTuple):
    """The anchor of a job whose term only lists the node's operands, each over its own shape."""

    node: Value

    def kernels(self, job: Job, target: Target) -> list[Built]:
        return [_SKELETONS[self.node.op](target, self.node, job.out, *job.term.args)]

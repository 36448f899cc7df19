"""Choice points: a skeleton ranks ways to do a job, and gets the first unless the tuner knows better."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from kernlet.graph.tracing import Graph, current_graph
from kernlet.kernels.emitter import Built
from kernlet.kernels.terms import Job

Option = TypeVar("Option")


class Choice(NamedTuple):
    key: str  # equal for jobs that the same option suits
    job: Job
    graph: Graph  # whose checks its sizes must pass
    ranked: Sequence[Any]
    build: Callable[[Any], list[Built]]


_tuned: ContextVar[tuple[Mapping[str, int], list[Choice]]] = ContextVar("tuned")


def best(
    job: Job, problem: Any, ranked: Sequence[Option], build: Callable[[Option], list[Built]]
) -> list[Built]:
    """The kernels of one option. Those of any option do the whole job, and `build` may be called later.

    The text of `problem` tells what else than the job's shape matters. Equal problems have equal options.
    """
    winners, met = _tuned.get(({}, []))
    choice = Choice(repr((problem, job.shape, len(ranked))), job, current_graph(), ranked, build)
    met.append(choice)
    return build(ranked[winners.get(choice.key, 0)])


def met() -> list[Choice]:
    """The list that `preferring` gives."""
    return _tuned.get(({}, []))[1]


@contextmanager
def preferring(winners: Mapping[str, int]) -> Iterator[list[Choice]]:
    """Within it, a choice gets the rank that `winners` has for its key. It gives the choices that are met."""
    met: list[Choice] = []
    token = _tuned.set((winners, met))
    try:
        yield met
    finally:
        _tuned.reset(token)

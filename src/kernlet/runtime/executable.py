"""A Plan on a device."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from kernlet.backends.device import ARENA, ArraySpec, Device, Launch, Runner, Schedule
from kernlet.core import dtypes, limits
from kernlet.core.errors import ValidationError
from kernlet.core.sizes import STEP, THREADS
from kernlet.runtime import arena, size_table
from kernlet.runtime.plan import Plan, Port, Step

T = TypeVar("T")

_modules: weakref.WeakValueDictionary[tuple[Device, bytes], _Module] = weakref.WeakValueDictionary()


class _Module:
    """Plans with the same code share it, since a driver can take long to load it."""

    def __init__(self, device: Device, code: bytes) -> None:
        self.loaded = device.load(code) if code else None


class Bound:
    """An Executable with all sizes known. What only a second call or a profile needs is made on demand."""

    def __init__(self, plan: Plan, sizes: list[int], run: Runner, schedule: Schedule, specs: Any) -> None:
        self._plan, self._sizes, self.run, self.schedule = plan, sizes, run, schedule
        self._inputs: list[ArraySpec] = specs[0]
        self.results: list[ArraySpec] = specs[1]
        self.was_called = False

    @cached_property
    def shortcut(self) -> Callable[..., Any] | None:
        """See `Runner`."""
        make = getattr(self.run, "shortcut", None)
        return make and make(self._inputs, self.results, self._plan.in_place)

    @cached_property
    def demands(self) -> list[tuple[Step, int, int]]:
        """For each launch: its step, operations and traffic."""
        sizes = list(self._sizes)
        order = _Order(self._plan, self._plan.steps).for_sizes(sizes)
        return [(step, sizes[step.operations], sizes[step.traffic]) for step in order]

    @property
    def steps(self) -> list[tuple[str, int, int]]:
        """The same with the steps' names."""
        return [(step.name, operations, traffic) for step, operations, traffic in self.demands]


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: tuple([items[position] for position in positions])


class Executable:
    def __init__(self, plan: Plan, device: Device, threads: int | None = None) -> None:
        self.device = device
        self.threads = threads or device.default_threads()
        key = device, plan.code
        self._module = _modules.get(key) or _modules.setdefault(key, _Module(*key))
        self.constants = device.upload(plan.constants)
        self.plan = plan._replace(constants=np.empty(0, np.uint8), stages=())  # a GPU has its own copy
        own = str(THREADS), str(STEP)
        self.names = [entry for entry in plan.sizes if isinstance(entry, str) and entry not in own]

    @property
    def module(self) -> Any:
        return self._module.loaded

    @cached_property
    def _pickers(self) -> tuple[_Order[Any], list[tuple[int, int]]]:
        """The steps with functions in place of their lists, and the places that follow the temporaries'."""
        fixed: dict[tuple[int, int], int] = {}

        def position(slot: int, place: int) -> int:
            return (
                place
                if slot == ARENA
                else fixed.setdefault((slot, place), len(self.plan.temporaries) + len(fixed))
            )

        steps = [
            (
                step.kernel,
                step.tasks,
                step.group_size,
                step.work,
                *map(_picker, ([position(*one) for one in step.buffers], step.sizes, step.extents)),
            )
            for step in self.plan.steps
        ]
        return _Order(self.plan, steps), list(fixed)

    def bind(self, symbols: Mapping[str, int]) -> Bound:
        """Compiles nothing. Generating text takes this road for every token, so it is kept short."""
        plan = self.plan
        sizes = size_table.evaluate(plan.sizes, {**symbols, str(THREADS): self.threads, str(STEP): 0})

        def shown(detail: Any) -> Any:
            if isinstance(detail, list):
                return tuple(map(shown, detail))
            return detail if isinstance(detail, str) else sizes[detail]

        for check in plan.checks:
            if not sizes[check.condition]:
                raise ValidationError(check.message.format(*shown(check.details)))

        def spec(port: Port) -> ArraySpec:
            return tuple([sizes[size] for size in port.sizes]), dtypes.BY_NAME[port.dtype].numpy

        def nbytes(specs: list[ArraySpec]) -> tuple[int, ...]:
            return tuple([math.prod(shape) * dtype.itemsize for shape, dtype in specs])

        inputs, results = list(map(spec, plan.inputs)), list(map(spec, plan.outputs))
        offsets, arena_bytes = arena.place(plan.temporaries, sizes)
        steps, fixed = self._pickers
        places = [(ARENA, offset) for offset in offsets] + fixed
        launches = [
            Launch(
                kernel, sizes[tasks], group_size, sizes[work], buffers(places), numbers(sizes), extents(sizes)
            )
            for kernel, tasks, group_size, work, buffers, numbers, extents in steps.for_sizes(sizes)
        ]
        schedule = Schedule(
            launches, arena_bytes, nbytes(inputs), nbytes(results), self.threads, tuple(plan.faults)
        )
        run = self.device.prepare(self.module, self.constants, schedule) if launches else _nothing
        return Bound(plan, sizes, run, schedule, (inputs, results))


class _Order(Generic[T]):
    """An item for each step, in the order in which the steps run."""

    def __init__(self, plan: Plan, items: Iterable[T]) -> None:
        groups = itertools.groupby(zip(plan.steps, items, strict=True), lambda pair: pair[0].repeats)
        self._groups = [(repeats, [(step.tasks, item) for step, item in group]) for repeats, group in groups]
        self._varying = size_table.depending_on(plan.sizes, str(STEP)) if str(STEP) in plan.sizes else []

    def for_sizes(self, sizes: list[int]) -> Iterator[T]:
        """Of the steps that have work, with loops written out. `sizes` follow the one yielded."""
        for repeats, body in self._groups:
            count = 1 if repeats is None else sizes[repeats]
            if count > 1:
                limits.require_at_most(count * len(body), limits.MAX_LAUNCHES, "launches in a loop")
            for number in range(count):
                if count > 1:
                    size_table.update(sizes, self._varying, {str(STEP): number})
                yield from [item for tasks, item in body if sizes[tasks] > 0]
            if count > 1:
                size_table.update(sizes, self._varying, {str(STEP): 0})


def _nothing(operands: tuple[Any, ...]) -> None:
    """The run of a Program whose results are all empty."""

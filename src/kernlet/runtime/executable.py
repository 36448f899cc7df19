"""A Plan on a device."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kernlet.backends.device import ARENA, ArraySpec, Device, Launch, Runner, Schedule
from kernlet.core import dtypes
from kernlet.core.errors import ValidationError
from kernlet.core.sizes import STEP, THREADS
from kernlet.runtime import arena, size_table
from kernlet.runtime.plan import Plan, Port, Step

_modules: weakref.WeakValueDictionary[tuple[Device, bytes], _Module] = weakref.WeakValueDictionary()


class _Module:
    """Plans with the same code share it, since a driver can take long to load it."""

    def __init__(self, device: Device, code: bytes) -> None:
        self.loaded = device.load(code) if code else None


class Bound(NamedTuple):
    """An Executable with all sizes known."""

    run: Runner
    results: list[ArraySpec]
    shortcut: Callable[..., Any] | None  # see `Runner`
    schedule: Schedule
    steps: list[tuple[str, int, int]]  # for each launch: its name, operations and traffic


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

    def bind(self, symbols: Mapping[str, int]) -> Bound:
        """Compiles nothing."""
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
            return tuple(sizes[size] for size in port.sizes), dtypes.BY_NAME[port.dtype].numpy

        def nbytes(specs: list[ArraySpec]) -> tuple[int, ...]:
            return tuple(math.prod(shape) * dtype.itemsize for shape, dtype in specs)

        inputs, results = list(map(spec, plan.inputs)), list(map(spec, plan.outputs))
        offsets, arena_bytes = arena.place(plan.temporaries, sizes)
        steps, launches = [], []
        for step in _in_running_order(plan, sizes):
            steps.append(step)
            launches.append(
                Launch(
                    step.kernel,
                    sizes[step.tasks],
                    step.group_size,
                    sizes[step.work],
                    tuple(
                        [(slot, offsets[place] if slot == ARENA else place) for slot, place in step.buffers]
                    ),
                    tuple([sizes[size] for size in step.sizes]),
                    tuple([sizes[size] for size in step.extents]),
                )
            )
        schedule = Schedule(launches, arena_bytes, nbytes(inputs), nbytes(results), self.threads)
        run = self.device.prepare(self.module, self.constants, schedule) if launches else _nothing
        shortcut = run.shortcut(inputs, results, plan.in_place) if hasattr(run, "shortcut") else None
        return Bound(
            run,
            results,
            shortcut,
            schedule,
            [(step.name, sizes[step.operations], sizes[step.traffic]) for step in steps],
        )


def _in_running_order(plan: Plan, sizes: list[int]) -> Iterator[Step]:
    """The steps that have work, with loops written out. While it yields one, `sizes` are those for it."""
    for repeats, group in itertools.groupby(plan.steps, lambda step: step.repeats):
        body = list(group)
        varying = [] if repeats is None else size_table.depending_on(plan.sizes, str(STEP))
        for number in range(1 if repeats is None else sizes[repeats]):
            size_table.update(sizes, varying, {str(STEP): number})
            yield from (step for step in body if sizes[step.tasks] > 0)


def _nothing(operands: tuple[Any, ...]) -> None:
    """The run of a Program whose results are all empty."""

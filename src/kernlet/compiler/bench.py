"""Runs the kernels of one job on their own, on random operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from kernlet.backends.device import CONSTANTS, FIRST_OPERAND, Device, Launch, Region, Runner, Schedule
from kernlet.compiler import lower
from kernlet.core.sizes import STEP, THREADS, Size
from kernlet.kernels.emitter import Built
from kernlet.kernels.terms import Job, Storage
from kernlet.runtime import size_table, trials
from kernlet.runtime.plan import ALIGNMENT

_LAP = 5e-4  # seconds; a brief kernel is repeated for so long, since waiting for a GPU takes time too
_MOST_REPEATS = 32
_RACE = 0.005  # seconds for each contestant

# A module, and the kernels that have tasks, with their numbers in it.
Compiled: TypeAlias = tuple[Any, list[tuple[int, Built]]]


class Bench:
    """A device, and the values of the open sizes."""

    def __init__(self, device: Device, threads: int | None, symbols: Mapping[str, int]) -> None:
        self.device = device
        self.threads = threads or device.default_threads()
        self._symbols = {**symbols, str(THREADS): self.threads, str(STEP): 0}

    def size(self, size: Size) -> int:
        """Raises KeyError for one that does not follow from the inputs' shapes."""
        table = size_table.SizeTable()
        position = table.add(size)
        return size_table.evaluate(table.entries, self._symbols)[position]

    def operands(self, job: Job) -> dict[Storage, np.ndarray]:
        """What its memory holds at first, apart from constants."""
        dtypes = {
            load.attr: load.dtype for load in (*lower.reads(job), job.out) if load.attr.slot != CONSTANTS
        }
        return {
            storage: trials.sample([self.size(storage.nbytes) // dtype.size], dtype.numpy, seed)
            for seed, (storage, dtype) in enumerate(dtypes.items())
        }

    def compiled(self, ways: Sequence[list[Built]]) -> list[Compiled]:
        sources: dict[str, int] = {}
        numbered = [
            [
                (sources.setdefault(self.device.generate(built.kernel), len(sources)), built)
                for built in way
                if self.size(built.kernel.tasks) > 0
            ]
            for way in ways
        ]
        module = self.device.load(self.device.compile(list(sources)))
        return [(module, kernels) for kernels in numbered]


class Trial:
    """One way to do a job, with memory of its own. It has run once."""

    def __init__(
        self,
        bench: Bench,
        job: Job,
        operands: Mapping[Storage, np.ndarray],
        module: Any,
        kernels: list[tuple[int, Built]],
    ) -> None:
        self._device = device = bench.device
        self._module = module
        # Storages that share a slot in a Program share one here too, which is an operand.
        slots: dict[int, int] = {}
        ends: dict[int, int] = defaultdict(int)
        places: dict[Storage, tuple[int, int]] = {}
        for storage in dict.fromkeys(storage for _, built in kernels for storage in built.storages):
            slot, nbytes = (
                slots.setdefault(storage.slot, FIRST_OPERAND + len(slots)),
                bench.size(storage.nbytes),
            )
            places[storage] = slot, ends[slot]
            ends[slot] += nbytes + -nbytes % ALIGNMENT
        memories = {slot: device.allocate(end + ALIGNMENT) for slot, end in ends.items()}
        for storage, (slot, offset) in places.items():
            if (contents := operands.get(storage, storage.contents)) is not None:
                device.write(memories[slot], offset, contents)
        launches = [
            Launch(
                number,
                bench.size(built.kernel.tasks),
                built.kernel.group_size,
                bench.size(built.work),
                tuple(places[storage] for storage in built.storages),
                tuple(map(bench.size, built.kernel.sizes)),
                tuple(bench.size(storage.nbytes) for storage in built.storages),
            )
            for number, built in kernels
        ]
        self._schedule = Schedule(launches, 0, (), tuple(ends.values()), bench.threads)
        self._operands = tuple(m if device.shares_host_arrays else Region(m) for m in memories.values())
        self._constants = device.allocate(0)
        self.repeat(1)
        self.run()
        slot, offset = places[job.out.attr]
        self.result = np.empty_like(operands[job.out.attr])
        device.read(memories[slot], offset, self.result)

    def repeat(self, count: int) -> None:
        """From now on, a run does the job so many times."""
        schedule = self._schedule._replace(launches=self._schedule.launches * count)
        self._runner: Runner = self._device.prepare(self._module, self._constants, schedule)

    def run(self) -> None:
        self._runner(self._operands)
        self._device.synchronize()


def seconds_each(contestants: Sequence[Trial], device: Device, warming: float) -> list[float]:
    """Of doing the job once. The first sets the number of repeats."""
    trials.warm(device, contestants[0].run, warming)
    count = max(min(int(_LAP / trials.seconds(contestants[0].run)), _MOST_REPEATS), 1)
    for trial in contestants:
        trial.repeat(count)
    return [
        time / count for time in trials.race([trial.run for trial in contestants], _RACE * len(contestants))
    ]

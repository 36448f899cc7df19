"""What each launch of a Program demands, and how long it takes."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernlet.api.program import Program
from kernlet.backends.device import Device, Launch, Region
from kernlet.runtime import trials
from kernlet.runtime.executable import Bound, Executable
from kernlet.runtime.plan import Step
from kernlet.runtime.stages import Run

_LEAST_ROUNDS = 5
_LAP, _MOST_REPEATS = 2e-3, 100  # on a GPU a launch is repeated for so many seconds, since waiting takes time


class Stage(NamedTuple):
    executable: Executable
    bound: Bound
    operands: tuple[Any, ...]

    def runner(self, launches: list[Launch]) -> Any:
        schedule, executable = self.bound.schedule._replace(launches=launches), self.executable
        return executable.device.prepare(executable.module, executable.constants, schedule)


class Timed(NamedTuple):
    step: Step
    operations: int
    traffic: int  # bytes
    seconds: float


class _Recording(Run):
    launched: list[Stage]
    takes_shortcuts = False

    def launch(self, executable: Executable, bound: Bound, operands: tuple[Any, ...]) -> None:
        self.launched.append(Stage(executable, bound, operands))
        super().launch(executable, bound, operands)


def kind_of(step: Step) -> str:
    """The type that it multiplies. Kernels widen 8-bit integers where the processor gains from that."""
    return "int8" if step.multiplies in ("uint8", "int8", "int16") else step.multiplies


def stages_of(program: Program, arrays: Sequence[np.ndarray]) -> list[Stage]:
    """Those that a call runs. Only a Program of several is run to find out."""
    arrays = [np.asarray(array, order="C") for array in arrays]
    if not program.stages:
        bound = program.bind(arrays)
        return [Stage(program.executable, bound, (*arrays, *(np.empty(*spec) for spec in bound.results)))]
    recording = _Recording(program.stages, arrays, program.symbols(arrays))
    recording.launched = []
    recording.results()
    return recording.launched


def timed(program: Program, arrays: Sequence[np.ndarray], seconds: float = 1.0) -> list[Timed]:
    stages = stages_of(program, arrays)
    demands = [one for stage in stages for one in stage.bound.demands]
    if not demands:
        return []
    device = program.device
    times = _in_order(stages, seconds) if device.shares_host_arrays else _apart(stages, device)
    return [Timed(*one, taken) for one, taken in zip(demands, times, strict=True)]


def _in_order(stages: Sequence[Stage], seconds: float) -> list[float]:
    """The lower quartile of each. Caches are as a real run leaves them."""
    runs = [(one.runner([launch]), one.operands) for one in stages for launch in one.bound.schedule.launches]
    rounds: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(rounds) < _LEAST_ROUNDS:
        stamps = [time.perf_counter()]
        for run, operands in runs:
            run(operands)
            stamps.append(time.perf_counter())
        rounds.append(np.diff(stamps))
    return np.quantile(rounds, 0.25, axis=0).tolist()


def _apart(stages: Sequence[Stage], device: Device) -> list[float]:
    """Each launch is repeated on its own, so its operands are in cache and its time includes launching it."""

    def finish(run: Any, operands: tuple[Any, ...]) -> None:
        run(operands)
        device.synchronize()

    times = []
    for number, stage in enumerate(stages):
        operands = tuple(x if isinstance(x, Region) else Region(device.upload(x)) for x in stage.operands)
        trials.warm(device, functools.partial(finish, stage.bound.run, operands), share=number == 0)
        for launch in stage.bound.schedule.launches:
            (once,) = trials.race([functools.partial(finish, stage.runner([launch]), operands)], 0)
            count = min(int(_LAP / once) + 1, _MOST_REPEATS)
            (lap,) = trials.race([functools.partial(finish, stage.runner([launch] * count), operands)], 0)
            times.append(lap / count)
    return times

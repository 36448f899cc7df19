"""Times the options of choice points on a device, and keeps the winners in the cache."""

from __future__ import annotations

import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from kernlet.backends.device import Device
from kernlet.compiler.bench import Bench, Compiled, Trial, seconds_each
from kernlet.core import cache, debug
from kernlet.core.errors import Error
from kernlet.graph.tracing import Graph, tracing
from kernlet.kernels.choices import Choice
from kernlet.kernels.emitter import Built
from kernlet.runtime import trials

_HEAT = 6  # options that are compiled together, and race the best so far
_CLEARLY = 0.97  # of the best time so far; a smaller gain may be noise
_TOLERANCE = 1e-4  # options add in different orders
_REWARMING = 0.05  # of a whole warming, after the pause for compiling


def winners(device: Device) -> dict[str, int]:
    """The ranks that earlier searches found, by the keys of their choices."""
    return json.loads(bytes(cache.read(cache.key("winners", device.fingerprint)) or b"{}"))


def remember(device: Device, found: Mapping[str, int]) -> None:
    merged = {**winners(device), **found}
    cache.write(cache.key("winners", device.fingerprint), [json.dumps(merged).encode()])


class _Contest:
    """The search at one choice point, which a Program meets `uses` times."""

    def __init__(self, bench: Bench, choice: Choice, uses: int, best: int) -> None:
        self.bench, self.choice, self.uses, self.best = bench, choice, uses, best
        # Mostly in the skeleton's order, but on a device that it does not know, a far one may be the best.
        luck = random.Random(0)
        others = [rank for rank in range(len(choice.ranked)) if rank != best]
        self.waiting = sorted(others, key=lambda rank: rank * luck.random())
        self.heats = 0
        self.seconds = 0.0
        self.kernels = self._built(best)

    def _built(self, rank: int) -> list[Built]:
        """No kernels if the option is beyond the device's limits, or does not run at the bench's sizes."""
        try:
            with tracing(Graph()) as graph:
                kernels = self.choice.build(self.choice.ranked[rank])
            has_tasks = sum(self.bench.size(built.kernel.tasks) for built in kernels) > 0
            for size in (size for built in kernels for size in built.kernel.sizes):
                self.bench.size(size)
            checks = [*graph.checks, *self.choice.graph.checks]
            return kernels if has_tasks and all(map(self.bench.size, checks)) else []
        except (Error, KeyError):
            return []

    def start(self, compiled: Compiled, warming: float) -> None:
        """Times the option that the Program has now, whose result all others must give."""
        self.compiled = compiled
        trial = Trial(self.bench, self.choice.job, self.bench.operands(self.choice.job), *compiled)
        self.expected = trial.result
        (self.seconds,) = seconds_each([trial], self.bench.device, warming)

    @property
    def promise(self) -> float:
        return self.uses * self.seconds / (1 + self.heats)

    def heat(self) -> None:
        job, ranks, self.waiting = self.choice.job, self.waiting[:_HEAT], self.waiting[_HEAT:]
        self.heats += 1
        operands = self.bench.operands(job)
        field = {self.best: (self.compiled, Trial(self.bench, job, operands, *self.compiled))}
        for rank, compiled in self._compiled({rank: way for rank in ranks if (way := self._built(rank))}):
            try:
                trial = Trial(self.bench, job, operands, *compiled)
            except Error:  # a driver may refuse to launch what it has compiled
                continue
            if trials.agrees(trial.result, self.expected, _TOLERANCE):
                field[rank] = compiled, trial
        times = seconds_each([trial for _, trial in field.values()], self.bench.device, _REWARMING)
        least, rank = min(zip(times, field, strict=True))
        if least < _CLEARLY * times[0]:
            self.best, self.compiled, self.seconds = rank, field[rank][0], least
        debug.show(lambda: f"{self.choice.key}: seconds by rank {dict(zip(field, times, strict=True))}")

    def _compiled(self, ways: dict[int, list[Built]]) -> list[tuple[int, Compiled]]:
        """Without those that the driver refuses."""
        try:
            return list(zip(ways, self.bench.compiled(list(ways.values())), strict=True)) if ways else []
        except Error:
            alone = [{rank: way} for rank, way in ways.items()] if len(ways) > 1 else []
            return [found for one in alone for found in self._compiled(one)]


def search(
    met: Iterable[Choice], bench: Bench, deadline: float, on_progress: Callable[[], None]
) -> dict[str, int]:
    """The best rank for each choice that it could time. It starts nothing once the monotonic clock says so.

    The choices whose jobs take longest get most of the time.
    """
    met, known = list(met), winners(bench.device)
    uses = Counter(choice.key for choice in met)
    distinct = {choice.key: choice for choice in met if len(choice.ranked) > 1}
    contests = [_Contest(bench, choice, uses[key], known.get(key, 0)) for key, choice in distinct.items()]
    contests = [contest for contest in contests if contest.kernels]
    compiled = bench.compiled([contest.kernels for contest in contests]) if contests else []
    for number, contest in enumerate(contests):
        if time.monotonic() < deadline:
            contest.start(compiled[number], warming=number == 0)
            on_progress()
    while time.monotonic() < deadline and (unsettled := [one for one in contests if one.waiting]):
        max(unsettled, key=lambda contest: contest.promise).heat()
        on_progress()
    return {contest.choice.key: contest.best for contest in contests if contest.heats}

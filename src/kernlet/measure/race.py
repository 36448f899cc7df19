"""Times libraries against each other: each in a process of its own, in alternating rounds."""

from __future__ import annotations

import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from kernlet.measure.libraries import NotApplicable

Call: TypeAlias = Callable[[], Any]

ROUNDS = 5
ROUND_SECONDS = 0.2
_SETTLE_SECONDS = 0.1  # for the last library's threads to stop spinning


def samples(call: Call, seconds: float, least_lap: float = 0) -> list[float]:
    """The seconds of each call, after a quarter as long to warm up. A lap of brief calls is one sample."""
    deadline, calls = time.perf_counter() + seconds / 4, 0
    while time.perf_counter() < deadline:
        call()
        calls += 1
    lap = range(max(int(calls / (seconds / 4) * least_lap), 1))
    found: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(found) < 3:
        for _ in lap:
            call()
        found.append((time.perf_counter() - start) / len(lap))
    return found


def median_seconds(call: Call, seconds: float = ROUND_SECONDS) -> float:
    """Brief calls are timed in laps, so that reading the clock does not count."""
    return statistics.median(samples(call, seconds, 50e-6))


def _serve(connection: Any) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the peers' logs
    os.dup2(1, 2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    call = None
    while True:
        request = connection.recv()
        if isinstance(request, tuple):
            measure, seconds = request
            connection.send(measure(call, seconds))
            continue
        try:
            call = request()
            made = call()
            connection.send([np.asarray(x) for x in (made if isinstance(made, tuple | list) else [made])])
        except NotApplicable:
            connection.send(None)
        except Exception as error:
            connection.send(f"{type(error).__name__}: {str(error).strip()[:200]}")


class Workers:
    """A process for each library, which ends with this object or with this process."""

    def __init__(self) -> None:
        self._connections: dict[str, Any] = {}

    def _ask(self, library: str, request: Any) -> Any:
        if library not in self._connections:
            ours, theirs = multiprocessing.Pipe()
            multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,), daemon=True).start()
            theirs.close()
            self._connections[library] = ours
        self._connections[library].send(request)
        return self._connections[library].recv()

    def enter(self, library: str, build: Callable[[], Call]) -> list[np.ndarray] | str | None:
        """The results of the call that `build` gives there, or why it failed; None for NotApplicable."""
        try:
            return self._ask(library, build)
        except (EOFError, OSError):
            del self._connections[library]
            return "its process ended"

    def rounds(
        self, libraries: Iterable[str], measure: Callable[[Call, float], Any], count: int, seconds: float
    ) -> Iterator[tuple[str, Any]]:
        """What `measure` gives for each library's call in turn."""
        for library in list(libraries) * count:
            time.sleep(_SETTLE_SECONDS)
            yield library, self._ask(library, (measure, seconds))

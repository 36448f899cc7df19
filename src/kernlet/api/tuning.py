"""Compiles a graph with the tuner's winners, after a search for more if the caller asks for one."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping

from kernlet.api.program import Program
from kernlet.api.samples import sample_inputs, sample_sizes
from kernlet.backends.device import Device
from kernlet.compiler import planner, tuner
from kernlet.compiler.bench import Bench
from kernlet.core import cache
from kernlet.core.dtypes import DType
from kernlet.graph.tracing import Graph
from kernlet.kernels import choices
from kernlet.runtime import trials
from kernlet.runtime.plan import Plan

_FINAL_SHARE = 0.1  # of the budget, for the race between the whole Programs


def plan(graph: Graph, device: Device, half: DType | None, threads: int | None, budget: float) -> Plan:
    """`budget` is the seconds that a search may take. None is made twice, unless the budget has grown."""

    def planned(winners: Mapping[str, int]) -> tuple[Plan, list[choices.Choice]]:
        with choices.preferring(winners) as met:
            return planner.plan(graph, device, half=half), met

    known = tuner.winners(device)
    usual, met = planned(known)
    if not budget or not met:
        return usual
    searched = cache.key("searched", device.fingerprint, *(choice.key for choice in met))
    if float(bytes(cache.read(searched) or b"0")) >= budget:
        return usual

    program = Program(usual, device, threads, "tuning")
    inputs = sample_inputs(program)
    found = _search(met, Bench(device, threads, sample_sizes(program)), budget)
    best = usual
    if any(rank != known.get(key, 0) for key, rank in found.items()):
        # Alone, a kernel has the caches to itself. So the winners must also win as a whole.
        tuned, _ = planned({**known, **found})
        runs = [functools.partial(one, *inputs) for one in (program, Program(tuned, device, threads))]
        trials.warm(device, runs[1])
        before, after = trials.race(runs, budget * _FINAL_SHARE)
        if after < before:
            tuner.remember(device, found)
            best = tuned
    cache.write(searched, [str(budget).encode()])
    return best


def _search(met: list[choices.Choice], bench: Bench, budget: float) -> dict[str, int]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console, start = Console(stderr=True), time.monotonic()
    is_watched = console.is_terminal or console.is_jupyter
    with Progress(console=console, transient=True, auto_refresh=False, disable=not is_watched) as bar:
        task = bar.add_task(escape(f"Tuning for {bench.device.name}"), total=budget)
        return tuner.search(
            met,
            bench,
            start + budget * (1 - _FINAL_SHARE),
            lambda: bar.update(task, completed=time.monotonic() - start, refresh=True),
        )

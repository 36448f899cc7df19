"""`kernlet bench`."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import typer

from kernlet.backends import registry
from kernlet.cli import feeds, options
from kernlet.cli.terminal import as_bytes, as_seconds, note, progress, say, show_json, show_table
from kernlet.core.errors import Error
from kernlet.measure import libraries

_PERCENTILES = (50, 90, 99)


def bench(
    model: options.Model,
    sample: options.Sample = None,
    seconds: options.Seconds = 3,
    alone: Annotated[bool, typer.Option("--alone", help="Leave out the other runtimes.")] = False,
    cold: Annotated[bool, typer.Option("--cold", help="Time Kernlet's start with an empty cache.")] = False,
    device: options.DeviceName = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = None,
    shape: options.Shapes = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure latency, start-up and memory, beside any of ONNX Runtime, LiteRT and OpenVINO."""
    threads = threads or registry.device("cpu").default_threads()
    ours = options.load_options(device, threads, precision, shape)
    program = options.loaded(model, ours)
    arrays = feeds.sample(program, sample)
    theirs = {"path": str(model), "threads": threads, "precision": None}
    entrants = {"kernlet": theirs | ours} | dict.fromkeys(
        [] if alone else libraries.installed_peers(), theirs
    )
    rows = _measured(entrants, arrays, seconds, cold)
    for row in rows:
        row["device"] = program.device.kind if row["library"] == "kernlet" else "cpu"
    if as_json:
        show_json({"model": str(model), "threads": threads, "cold": cold, "libraries": rows})
    else:
        _show(rows)
        state = "an empty" if cold else "a warm"
        say(f"\nThreads: {threads}. Start is import, load and first result, with {state} cache.")


def _call(library: str, keywords: dict[str, Any], arrays: list[np.ndarray]) -> Callable[[], Any]:
    # An array that came through a pipe has a type object of its own, which keeps a call off its shortcut.
    arrays = [x.astype(x.dtype.name) for x in arrays]
    like = None if library == "kernlet" else arrays  # Kernlet has its shapes from --shape alone
    return functools.partial(libraries.MODEL_RUNNERS[library](arrays=like, **keywords), arrays)


def _measured(
    entrants: dict[str, dict[str, Any]], arrays: list[np.ndarray], seconds: float, cold: bool
) -> list[dict[str, Any]]:
    from kernlet.measure import race, start

    workers, results = race.Workers(), {}
    with progress("Loading", len(entrants)) as advance:
        for library, keywords in entrants.items():
            found = workers.enter(library, functools.partial(_call, library, keywords, arrays))
            if isinstance(found, list):
                results[library] = found
            elif library == "kernlet":
                raise Error(f"the model failed in a process of its own: {found}")
            elif found:
                note(f"passing over {library}, which failed: {found}")
            advance()
    rows = []
    times: dict[str, list[float]] = {library: [] for library in results}
    with progress("Timing", (race.ROUNDS + 1) * len(results), is_timing=True) as advance:
        for library, samples in workers.rounds(results, race.samples, race.ROUNDS, seconds / race.ROUNDS):
            times[library] += samples
            advance()
        for library, samples in times.items():
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
                environment = {"KERNLET_CACHE_DIR": empty} if cold else {}
                started, peak = start.first_result(library, arrays, environment, **entrants[library])
            rows.append(
                {
                    "library": library,
                    "calls": len(samples),
                    "seconds": {f"p{share}": np.percentile(samples, share).item() for share in _PERCENTILES},
                    "start_seconds": started,
                    "peak_bytes": peak,
                    **_difference(results[library], results["kernlet"]),
                }
            )
            advance()
    return rows


def _difference(results: Sequence[np.ndarray], ours: Sequence[np.ndarray]) -> dict[str, float]:
    """Of the stored numbers, and infinite where the shapes differ or only one side is NaN."""
    largest = max((np.abs(x, dtype=float).max(initial=0, where=np.isfinite(x)) for x in ours), default=0)
    found = 0.0 if [x.shape for x in results] == [x.shape for x in ours] else math.inf
    for a, b in () if found else zip(results, ours, strict=True):
        differs = (a != b) & ((a == a) | (b == b))
        gaps = np.abs(a[differs].astype(float) - b[differs].astype(float))
        found = max(found, np.where(np.isnan(gaps), math.inf, gaps).max(initial=0))
    return {"difference": float(found), "largest_result": float(largest)}


def _show(rows: list[dict[str, Any]]) -> None:
    show_table(
        (
            [
                row["library"],
                row["device"],
                *map(as_seconds, [*row["seconds"].values(), row["start_seconds"]]),
                as_bytes(row["peak_bytes"]),
                "" if row is rows[0] else f"{row['difference']:.3g} of {row['largest_result']:.3g}",
            ]
            for row in rows
        ),
        ["Library", "Device", ">Median", ">90%", ">99%", ">Start", ">Memory", ">Difference"],
    )

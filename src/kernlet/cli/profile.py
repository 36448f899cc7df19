"""`kernlet profile`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from kernlet.api.program import Program
from kernlet.cli import feeds, options
from kernlet.cli.terminal import as_count, as_nodes, as_seconds, progress, say, show_json, show_table
from kernlet.measure import launches
from kernlet.runtime import trials


def profile(
    model: options.Model,
    sample: options.Sample = None,
    trace: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write a trace for Perfetto to this JSON file.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write a page with a timeline and a roofline.")
    ] = None,
    seconds: options.Seconds = 1,
    device: options.DeviceName = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = None,
    shape: options.Shapes = None,
    as_json: options.AsJson = False,
) -> None:
    """Time each kernel of a model against the limits of the device."""
    options.check_destinations([trace, html], [model, sample])
    program = options.loaded(model, options.load_options(device, threads, precision, shape))
    arrays = feeds.sample(program, sample)
    report = {"model": model.name, **_measured(program, arrays, seconds)}
    if trace:
        trace.write_text(json.dumps(_trace(report)))
    if html:
        from kernlet.cli.page import page

        html.write_text(page(report), "utf-8", errors="replace")
    show_json(report) if as_json else _show(report)


def _measured(program: Program, arrays: list[np.ndarray], seconds: float) -> dict[str, Any]:
    from kernlet.measure import limits

    with progress("Timing the kernels, then the device", 2, is_timing=True) as advance:
        timed = launches.timed(program, arrays, seconds)
        (whole,) = trials.race([lambda: program(*arrays)], seconds / 4)
        advance()
        found = limits.measured(program.device, program.executable.threads)
    kernels, start = [], 0.0
    for launch in timed:
        floors = found.floors(launch)
        bound = max(floors, key=floors.__getitem__)
        kernels.append(
            {
                "name": launch.step.name,
                "nodes": launch.step.origins,
                "start": start,
                "seconds": launch.seconds,
                "operations": launch.operations,
                "bytes": launch.traffic,
                "multiplies": launches.kind_of(launch.step),
                "bound": bound,
                "floor_seconds": floors[bound],
            }
        )
        start += launch.seconds
    return {
        "device": program.device.name,
        "threads": program.executable.threads if program.device.kind == "cpu" else None,
        "call_seconds": whole,
        "kernel_seconds": start,
        "limits": {
            "operations_per_second": found.operations,
            "bytes_per_second": found.bandwidth,
            "cached_bytes_per_second": max(np.divide(found.traffic, found.seconds).tolist()),
        },
        "kernels": kernels,
    }


def _trace(report: dict[str, Any]) -> dict[str, Any]:
    """In the trace event format, whose times are microseconds. Whole nanoseconds keep neighbours apart."""
    place = {"pid": 1, "tid": 1}
    names = {"process_name": report["model"], "thread_name": report["device"]}
    events = [{"ph": "M", "name": key, **place, "args": {"name": name}} for key, name in names.items()]
    for kernel in report["kernels"]:
        start, end = (round(time * 1e9) for time in (kernel["start"], kernel["start"] + kernel["seconds"]))
        times = {"ts": start / 1000, "dur": max(end - start - 1, 0) / 1000}
        details = {key: kernel[key] for key in ("nodes", "operations", "bytes", "floor_seconds")}
        events.append(
            {"ph": "X", "name": kernel["name"], "cat": kernel["bound"], **place, **times, "args": details}
        )
    return {"traceEvents": events}


HEADINGS = [">Time", ">Share", ">GOP/s", ">GB/s", ">Of limit", "Limit", "~Kernel", "~Nodes"]


def cells(kernel: dict[str, Any], total: float) -> list[str]:
    seconds = kernel["seconds"]
    return [
        as_seconds(seconds),
        f"{seconds / total:.1%}",
        f"{kernel['operations'] / seconds / 1e9:.1f}" if kernel["operations"] else "",
        f"{kernel['bytes'] / seconds / 1e9:.1f}",
        f"{kernel['floor_seconds'] / seconds:.0%}",
        kernel["bound"],
        kernel["name"],
    ]


def summary(report: dict[str, Any]) -> list[str]:
    limits, floor = report["limits"], sum(kernel["floor_seconds"] for kernel in report["kernels"])
    peaks = ", ".join(
        f"{as_count(rate)}OP/s in {kind}" for kind, rate in limits["operations_per_second"].items()
    )
    return [
        f"{len(report['kernels'])} launches take {as_seconds(report['kernel_seconds'])}, and would take "
        f"{as_seconds(floor)} at the limits. A whole call takes {as_seconds(report['call_seconds'])}.",
        report["device"] + f" on {report['threads']} threads" * bool(report["threads"]) + f": {peaks}; "
        f"{as_count(limits['bytes_per_second'])}B/s from memory, "
        f"{as_count(limits['cached_bytes_per_second'])}B/s from its caches.",
    ]


def _show(report: dict[str, Any]) -> None:
    """The launches of a loop share a row."""
    rows: dict[Any, dict[str, Any]] = {}
    for kernel in report["kernels"]:
        row = rows.setdefault((kernel["name"], *kernel["nodes"]), kernel | {"count": 0})
        for key in ("seconds", "operations", "bytes", "floor_seconds") if row["count"] else ():
            row[key] += kernel[key]
        row["count"] += 1
    for row in (row for row in rows.values() if row["count"] > 1):
        row["name"] = f"{row['count']} x {row['name']}"
    show_table(
        ([*cells(row, report["kernel_seconds"]), as_nodes(row["nodes"])] for row in rows.values()),
        HEADINGS,
    )
    say("\n".join(["", *summary(report)]))

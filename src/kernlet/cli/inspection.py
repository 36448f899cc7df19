"""`kernlet inspect`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer

from kernlet.api.outlines import format_of, outline
from kernlet.api.program import Program
from kernlet.cli import feeds, options
from kernlet.cli.terminal import as_bytes, as_count, as_nodes, as_shape, say, show_json, show_table
from kernlet.core.errors import ModelError, UnsupportedError
from kernlet.core.files import File
from kernlet.core.info import TensorInfo
from kernlet.measure import launches


def inspect(
    model: options.Model,
    sample: options.Sample = None,
    device: options.DeviceName = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = None,
    shape: options.Shapes = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a model's inputs, outputs, arithmetic, memory and fused kernels, or what is not supported."""
    try:
        program = options.loaded(model, options.load_options(device, threads, precision, shape))
    except UnsupportedError as error:
        heading, *reasons = str(error).split("\n  ")
        try:
            report = _declared(model) | {"unsupported": reasons or [heading]}
        except ModelError:  # the format itself is not supported
            raise error from None
    else:
        arrays = feeds.sample(program, sample, lambda *given: launches.stages_of(program, given))
        report = _compiled(program, arrays)
    show_json(report) if as_json else _show(report)
    if report["unsupported"]:
        raise typer.Exit(1)


def _declared(model: Path) -> dict[str, Any]:
    file = File(model)
    found, ends = outline(format_of(file), file), ("inputs", "outputs")
    if format_of(file) == "onnx":
        return {end: [_port(name, found["types"][name], shape) for name, shape in found[end]] for end in ends}
    main = found["subgraphs"][0]
    tensors = {end: [main["tensors"][index] for index in main[end]] for end in ends}
    return {end: [_port(one["name"], one["dtype"], one["shape"]) for one in tensors[end]] for end in ends}


def _port(name: str, dtype: str, shape: Sequence[Any] | None, quant: Any = None) -> dict[str, Any]:
    return {"name": name, "dtype": dtype, "shape": shape, "quant": quant and dataclasses.asdict(quant)}


def _ports(infos: Mapping[str, TensorInfo]) -> list[dict[str, Any]]:
    return [_port(name, info.dtype.name, info.shape, info.quant) for name, info in infos.items()]


def _compiled(program: Program, arrays: list[np.ndarray]) -> dict[str, Any]:
    stages = launches.stages_of(program, arrays)
    demands = [one for stage in stages for one in stage.bound.demands]
    operations, counts = Counter[str](), Counter[int]()
    kernels: dict[int, dict[str, Any]] = {}  # a loop's launches share their steps
    for step, count, traffic in demands:
        operations[launches.kind_of(step)] += count
        counts.update([id(step)])
        kernel = kernels.setdefault(id(step), {"name": step.name, "operations": 0, "bytes": 0})
        kernel["operations"] += count
        kernel["bytes"] += traffic
        kernel |= {"launches": counts[id(step)], "nodes": step.origins}
    executables = (
        [one.executable for one in program.stages.stages] if program.stages else [program.executable]
    )
    return {
        "inputs": _ports(program.inputs),
        "outputs": _ports(program.outputs),
        "unsupported": [],
        "device": program.device.name,
        "operations": dict(+operations),
        "weight_bytes": sum(one.constants.nbytes for one in executables),
        "scratch_bytes": max((stage.bound.schedule.arena_bytes for stage in stages), default=0),
        "host_steps": program.host_steps,
        "kernels": list(kernels.values()),
    }


def _quant(quant: dict[str, Any] | None) -> str:
    if quant and quant["axis"] is not None:
        return f"a scale for each position on axis {quant['axis']}"
    return f"scale {quant['scale']:.6g}, zero point {quant['zero_point']}" if quant else ""


def _show(report: dict[str, Any]) -> None:
    show_table(
        [role, one["name"], one["dtype"] + as_shape(one["shape"] or ()), _quant(one["quant"])]
        for role in ("Input", "Output")
        for one in report[f"{role.lower()}s"]
    )
    say()
    if report["unsupported"]:
        say("\n  ".join(["Not supported:", *report["unsupported"]]))
        return
    arithmetic = ", ".join(f"{as_count(count)} in {kind}" for kind, count in report["operations"].items())
    weights, scratch = as_bytes(report["weight_bytes"]), as_bytes(report["scratch_bytes"])
    memory = f"{weights} of packed weights, {scratch} of scratch"
    rows = [["Device", report["device"]], ["Operations", arithmetic or "no products"], ["Memory", memory]]
    if report["host_steps"]:
        rows.append(["On the host", ", ".join(dict.fromkeys(report["host_steps"]))])
    show_table(rows)
    say()
    show_table(
        (
            [as_count(one["operations"]), as_bytes(one["bytes"]), one["name"], as_nodes(one["nodes"])]
            for one in report["kernels"]
        ),
        [">Operations", ">Traffic", "~Kernel", "~Nodes"],
    )

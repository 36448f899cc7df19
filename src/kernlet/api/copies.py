"""Copies between views of GPU memory that kernels cannot take as they are."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kernlet.api.tensor import Tensor
from kernlet.backends.device import FIRST_OPERAND, Device, Region, Runner
from kernlet.compiler import planner
from kernlet.core import dtypes as dt
from kernlet.core.sizes import symbol
from kernlet.core.strided import Strided
from kernlet.graph import primitives as p
from kernlet.graph.tracing import Graph
from kernlet.runtime.executable import Executable


@functools.lru_cache(64)
def _executable(device: Device, rank: int, element_bytes: int) -> Executable:
    shape = tuple(symbol(f"size{axis}") for axis in range(rank))
    source = p.placeholder(shape, dt.integer(element_bytes, signed=False))
    views = {
        side: Strided(
            shape, tuple(symbol(f"stride{side}_{axis}") for axis in range(rank)), symbol(f"offset{side}")
        )
        for side in (0, 1)
    }
    return Executable(planner.plan(Graph({"source": source}, {"copy": source}), device, views), device)


class _Layout(NamedTuple):
    offset: int
    strides: tuple[int, ...]
    nbytes: int  # from the start of its Region to the end of its last element


@functools.lru_cache(256)
def _runner(device: Device, element_bytes: int, shape: tuple[int, ...], *layouts: _Layout) -> Runner:
    symbols = {f"size{axis}": size for axis, size in enumerate(shape)}
    for side, (offset, strides, _) in enumerate(layouts):
        symbols |= {
            f"offset{side}": offset,
            **{f"stride{side}_{axis}": step for axis, step in enumerate(strides)},
        }
    executable = _executable(device, len(shape), element_bytes)
    schedule = executable.bind(symbols).schedule
    # A view reaches further than the bytes that it has.
    launches = [
        launch._replace(extents=tuple(layouts[slot - FIRST_OPERAND].nbytes for slot, _ in launch.buffers))
        for launch in schedule.launches
    ]
    read, written = (layouts[0].nbytes,), (layouts[1].nbytes,)
    schedule = schedule._replace(launches=launches, input_bytes=read, output_bytes=written)
    return device.prepare(executable.module, executable.constants, schedule)


def strided_copy(source: Tensor, destination: Tensor) -> None:
    size, regions, layouts = source.dtype.itemsize, [], []
    for tensor in (source, destination):
        start, end = (byte - tensor.device.locate(tensor.memory)[1] for byte in tensor.span)
        start &= -16
        regions.append(Region(tensor.memory, start))
        layouts.append(_Layout(tensor.offset - start // size, tensor.strides, end - start))
    _runner(destination.device, size, source.shape, *layouts)(tuple(regions))

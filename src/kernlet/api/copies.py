"""Copies between views of GPU memory that kernels cannot take as they are."""

from __future__ import annotations

import functools

from kernlet.api.tensor import Tensor
from kernlet.backends.device import Device, Region
from kernlet.compiler import planner
from kernlet.core import dtypes as dt
from kernlet.core.sizes import symbol
from kernlet.core.strided import Strided
from kernlet.graph import primitives as p
from kernlet.graph.tracing import Graph
from kernlet.runtime.executable import Bound, Executable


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


@functools.lru_cache(256)
def _bound(
    device: Device, element_bytes: int, shape: tuple[int, ...], *layouts: tuple[int, tuple[int, ...]]
) -> Bound:
    symbols = {f"size{axis}": size for axis, size in enumerate(shape)}
    for side, (offset, strides) in enumerate(layouts):
        symbols |= {
            f"offset{side}": offset,
            **{f"stride{side}_{axis}": step for axis, step in enumerate(strides)},
        }
    return _executable(device, len(shape), element_bytes).bind(symbols)


def strided_copy(source: Tensor, destination: Tensor) -> None:
    layouts = ((tensor.offset, tensor.strides) for tensor in (source, destination))
    bound = _bound(destination.device, source.dtype.itemsize, source.shape, *layouts)
    bound.run((Region(source.memory), Region(destination.memory)))

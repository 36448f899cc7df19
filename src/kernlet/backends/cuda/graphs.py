"""A Schedule's launches as one CUDA graph."""

from __future__ import annotations

import ctypes
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kernlet.backends.cuda.api import Context, check, cu
from kernlet.backends.cuda.modules import Function, Module
from kernlet.backends.device import Launch, Region
from kernlet.backends.gpu.device import LaunchList


class _Node:
    """A kernel takes an address for each buffer, its first group and its sizes. Each has a word here."""

    def __init__(self, function: Function, launch: Launch) -> None:
        self.handle: Any = None
        self._buffers = launch.buffers
        count = len(launch.buffers) + 1 + len(launch.sizes)
        self._values = (ctypes.c_int64 * count)(*[0] * len(launch.buffers), launch.first, *launch.sizes)
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self.parameters = parameters = cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.sharedMemBytes = function
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.tasks, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.group_size, 1, 1
        parameters.kernelParams = ctypes.addressof(self._pointers)

    def point_at(self, starts: Sequence[int]) -> None:
        self._values[: len(self._buffers)] = [starts[slot] + offset for slot, offset in self._buffers]


class Graph(LaunchList):
    """With `overlaps`, each kernel starts while the one before it runs, and waits for that one itself."""

    def __init__(
        self, context: Context, stream: Any, module: Module, launches: list[Launch], overlaps: bool
    ) -> None:
        self._context = context
        self._stream = stream
        self._module = module  # which stays loaded
        self._overlaps = overlaps
        self._nodes = [_Node(module.functions[launch.kernel], launch) for launch in launches]
        self._users: dict[int, set[_Node]] = defaultdict(set)  # by slot
        for node, launch in zip(self._nodes, launches, strict=True):
            for slot, _ in launch.buffers:
                self._users[slot].add(node)
        self._starts: dict[int, int] = {}  # the address of each slot, as the graph has it
        self._executable: Any = None

    def bind(self, regions: Sequence[Region], changed: set[int]) -> None:
        starts = [memory.handle + offset for memory, offset in regions]
        if self._executable is None:
            self._executable = self._instantiate(starts)
        else:
            moved = [slot for slot in changed if self._starts.pop(slot, None) != starts[slot]]
            for node in set().union(*[self._users[slot] for slot in moved]):
                node.point_at(starts)
                update = cu.cuGraphExecKernelNodeSetParams(self._executable, node.handle, node.parameters)
                check(update, "set a kernel's arguments")
        self._starts = dict(enumerate(starts))

    def _instantiate(self, starts: Sequence[int]) -> Any:
        graph, doing = check(cu.cuGraphCreate(0), "make a graph"), "add a kernel to a graph"
        self._context.release_with(self, cu.cuGraphDestroy, graph)
        for node in self._nodes:
            node.point_at(starts)
            node.handle = check(cu.cuGraphAddKernelNode(graph, None, 0, node.parameters), doing)
        edge = cu.CUgraphEdgeData()
        if self._overlaps:
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        for before, after in itertools.pairwise(self._nodes):
            check(cu.cuGraphAddDependencies(graph, [before.handle], [after.handle], [edge], 1), doing)
        executable = check(cu.cuGraphInstantiate(graph, 0), "prepare a graph")
        self._context.release_with(self, cu.cuGraphExecDestroy, executable)  # a running one ends first
        return executable

    def enqueue(self) -> None:
        check(cu.cuGraphLaunch(self._executable, self._stream), "launch a graph")

"""The road from a graph to a Plan."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from kernlet.backends.device import ARENA, CONSTANTS, FIRST_OPERAND, Device
from kernlet.compiler import (
    attention,
    chains,
    decoding,
    faults,
    integers,
    lower,
    margins,
    narrowing,
    portions,
    precision,
    relax,
    repeats,
    requantize,
    scales,
    siblings,
    tables,
)
from kernlet.compiler.fuse import Fusion
from kernlet.compiler.staging import Staging
from kernlet.core import cache, debug, limits, sizes
from kernlet.core.dtypes import DType
from kernlet.core.sizes import Expr, Size
from kernlet.core.strided import Strided
from kernlet.graph.tracing import Allowance, Graph, require, tracing
from kernlet.graph.value import Value
from kernlet.ir.outline import outline
from kernlet.ir.target import Target
from kernlet.kernels.emitter import Built
from kernlet.kernels.terms import Contraction, Job, Storage
from kernlet.runtime.plan import ALIGNMENT, Check, Plan, Port, Step, Temporary
from kernlet.runtime.size_table import SizeTable

Rule = Callable[[Value], Value | None]


def passes(target: Target) -> dict[str, Rule]:
    """Rewrites that change speed, and results only by rounding. They run in this order."""
    return {
        "unsigned": integers.to_unsigned(target),
        "narrowing": narrowing.move_through,
        "tables": tables.to_look_ups(),
        "margins": margins.merge_padding,
        "integer contractions": integers.to_integer_contraction,
        "scales": scales.fold_into_weights,
        "native dots": integers.to_native_dots(target),
        "requantize": requantize.fold_into_quantize,
        "cheaper arithmetic": relax.after_contractions(),
        "halves": precision.of_halves(target),
        "portions": portions.within_reach(target),
    }


def _unless_empty(rule: Rule) -> Rule:
    """An empty value costs nothing, and rules that look at numbers would find none."""
    return lambda node: None if 0 in node.shape else rule(node)


def schedule(
    graph: Graph,
    target: Target,
    views: dict[int, Strided] | None = None,
    without: Collection[str] = (),
    half: DType | None = None,
) -> list[tuple[Job, list[Built]]]:
    """The jobs in order, with their kernels. `without` names passes, "fusion" or "attention", to leave out.

    `half` is a half-precision type that contractions may round their operands to.
    """
    if graph.actions:
        return [
            job
            for stage in Staging(graph, not target.work_groups).graphs
            for job in schedule(stage, target, None, without, half)
        ]
    graph, _ = faults.reported(graph)
    graph.allowance = Allowance()
    with tracing(graph):
        for name, rule in passes(target).items():
            if name not in without:
                graph = graph.rewritten(_unless_empty(rule))
        if target.has_warps and "siblings" not in without:
            graph = siblings.joined(graph)
        if not target.work_groups and "attention" not in without:
            graph = graph.rewritten(_unless_empty(decoding.with_few_queries))
        graph = precision.lowered(graph, target, half)
        graph = graph.rewritten(lambda node: lower.for_target(node, target))
        jobs = (fusion := Fusion(graph, target, views or {}, "fusion" not in without)).jobs
        if (target.has_warps or not target.work_groups) and "attention" not in without:
            jobs = attention.joined(jobs, lower.skeletons(target).can_join)
        if target.work_groups and "chains" not in without:
            jobs = chains.joined(jobs, target)
        for job in jobs:
            count = sizes.product(job.anchor.shape if hasattr(job.anchor, "shape") else job.shape)
            most, place = (2**31, "a GPU") if target.work_groups else (limits.MAX_ELEMENTS, "a CPU")
            message = "got a tensor of {} elements, expected fewer than {} on {}"
            require(sizes.less(count, most), message, count, most, place)
        return [
            (job, [built._replace(origins=fusion.origins(job)) for built in kernels])
            for job, kernels in zip(jobs, repeats.kernels(jobs, target), strict=True)
        ]


def plan(
    graph: Graph,
    device: Device,
    views: dict[int, Strided] | None = None,
    without: Collection[str] = (),
    half: DType | None = None,
) -> Plan:
    if graph.actions:
        staging = Staging(graph, not device.target.work_groups)
        debug.show(lambda: "\n".join(map(str, staging.script)))
        return plan(Graph(graph.inputs), device)._replace(
            outputs=[_port(name, value, []) for name, value in graph.outputs.items()],
            script=staging.script,
            stages=[plan(stage, device, None, without, half) for stage in staging.graphs],
        )
    start = time.perf_counter()
    whole, messages = faults.reported(graph)
    scheduled = schedule(whole, device.target, views, without, half)
    table, constants = SizeTable(), _Constants()
    sources: dict[str, int] = {}
    numbers: dict[object, int] = {}
    temporaries: dict[Storage, Temporary] = {}
    needed: dict[Storage, Size] = {}
    positions: dict[Storage, int] = {}
    steps: list[Step] = []
    for job, built, (operations, traffic) in _launched(scheduled):
        buffers = []
        for storage in built.storages:
            if storage.slot == ARENA:
                first = temporaries[storage].first if storage in temporaries else len(steps)
                # What only a loop of no steps would use takes no memory.
                runs = 1 if job.repeats is None else sizes.less(0, job.repeats)
                needed[storage] = sizes.either(needed.get(storage, runs), runs)
                temporaries[storage] = Temporary(
                    table.add(storage.nbytes * needed[storage]), first, len(steps)
                )
                buffers.append((ARENA, positions.setdefault(storage, len(positions))))
            else:
                buffers.append((storage.slot, constants.place(storage) if storage.slot == CONSTANTS else 0))
        kernel = built.kernel
        if id(kernel) not in numbers:
            key = outline(kernel) if device.target.work_groups else id(kernel)  # a CPU's printer is as quick
            if key not in numbers:
                numbers[key] = sources.setdefault(device.generate(kernel), len(sources))
            numbers[id(kernel)] = numbers[key]
        references = [table.add(size) for size in kernel.sizes]
        steps.append(
            Step(
                built.name,
                numbers[id(kernel)],
                table.add(kernel.tasks),
                kernel.group_size,
                table.add(built.work),
                buffers,
                references,
                [table.add(storage.nbytes) for storage in built.storages],
                table.add(operations),
                table.add(traffic),
                None if job.repeats is None else table.add(job.repeats),
                job.anchor.x.dtype.name if isinstance(job.anchor, Contraction) else "",
                built.origins,
            )
        )

    generated = time.perf_counter()
    code = (
        cache.remembered(
            cache.key("code", device.fingerprint, *sources), lambda: device.compile(list(sources))
        )
        if sources
        else b""
    )
    debug.show(
        lambda: (
            "\n\n".join(sources) + f"\n{len(steps)} launches of {len(sources)} kernels: planned in "
            f"{generated - start:.3f} s, compiled in {time.perf_counter() - generated:.3f} s"
        )
    )

    def port(name: str, value: Value) -> Port:
        return _port(name, value, [table.add(size) for size in value.shape])

    def detail(item: Any) -> Any:
        if isinstance(item, tuple | list):
            return [detail(part) for part in item]
        return table.add(item) if isinstance(item, int | Expr) else str(item)

    in_place = _in_place([job for job, _ in scheduled], len(whole.inputs), len(whole.outputs))
    return Plan(
        inputs=[port(*item) for item in graph.inputs.items()],
        outputs=[port(*item) for item in graph.outputs.items()],
        checks=[
            Check(table.add(condition), check.message, detail(check.details))
            for condition, check in graph.checks.items()
        ],
        steps=steps,
        temporaries=_kept_through_loops(list(temporaries.values()), steps),
        in_place=[(i, o) for i, o in in_place if i < len(graph.inputs) and o < len(graph.outputs)],
        sizes=table.entries,
        faults=messages,
        code=code,
        constants=constants.joined(),
    )


def _port(name: str, value: Value, positions: list[int]) -> Port:
    quant = value.quant and (value.quant.scale, value.quant.zero_point, value.quant.axis)
    shown = [size if isinstance(size, int) else repr(size) for size in value.shape]
    return Port(name, shown, positions, value.dtype.name, quant)


def _kept_through_loops(temporaries: list[Temporary], steps: list[Step]) -> list[Temporary]:
    """What a loop's body reads from outside, its next step reads again."""
    end = 0
    for count, body in itertools.groupby(steps, lambda step: step.repeats):
        start, end = end, end + len(list(body))
        if count is not None:
            temporaries = [
                t._replace(last=end - 1) if t.first < start <= t.last < end else t for t in temporaries
            ]
    return temporaries


def _launched(scheduled: list[tuple[Job, list[Built]]]) -> Iterator[tuple[Job, Built, list[Size]]]:
    """The kernels that may have tasks. The last of a job's that runs is credited with the job's demands."""
    for job, kernels in scheduled:
        for position, built in enumerate(kernels):
            is_last = sizes.product(sizes.equal(later.kernel.tasks, 0) for later in kernels[position + 1 :])
            if built.kernel.tasks != 0:
                yield job, built, [amount * is_last for amount in lower.demands(job)]


class _Constants:
    def __init__(self) -> None:
        self._offsets: dict[Storage, int] = {}
        self._end = 0

    def place(self, storage: Storage) -> int:
        if storage not in self._offsets:
            assert storage.contents is not None
            self._offsets[storage] = self._end
            self._end += storage.contents.nbytes + -storage.contents.nbytes % ALIGNMENT
        return self._offsets[storage]

    def joined(self) -> np.ndarray:
        limits.require_memory(self._end, "the weights")
        memory = np.zeros(self._end + 2 * ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % ALIGNMENT :][: self._end + ALIGNMENT]
        for storage, offset in self._offsets.items():
            assert storage.contents is not None
            memory[offset : offset + storage.contents.nbytes] = storage.contents.reshape(-1).view(np.uint8)
        return memory


def _in_place(jobs: list[Job], inputs: int, outputs: int) -> list[tuple[int, int]]:
    """The inputs and outputs that may be the same memory: no element is read after it is overwritten."""
    first_write: dict[int, int] = {}  # by slot: the position of a job
    free_from: dict[int, int] = {}  # and that of the first job which may write over it
    for position, job in enumerate(jobs):
        first_write.setdefault(job.out.attr.slot, position)
        for load in lower.reads(job):
            same_element = (
                job.anchor is None
                and not load.args
                and load.view == job.out.view
                and load.dtype.size == job.out.dtype.size
            )
            free_from[load.attr.slot] = max(free_from.get(load.attr.slot, 0), position + (not same_element))
    return [
        (i, o)
        for i, o in itertools.product(range(inputs), range(outputs))
        if free_from.get(FIRST_OPERAND + i, 0) <= first_write.get(FIRST_OPERAND + inputs + o, len(jobs))
    ]

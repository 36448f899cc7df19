"""Cuts a graph that has Actions into graphs that have none, and writes the script that joins them.

A value is computed as late as it can be: by the stage before the first Action that needs it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernlet.core import sizes
from kernlet.core.dtypes import DType
from kernlet.core.sizes import Expr, Size
from kernlet.graph import primitives as p
from kernlet.graph.tracing import Action, Check, Graph, tracing
from kernlet.graph.value import VIEWS, Value, in_order
from kernlet.runtime.size_table import formula
from kernlet.runtime.stages import JOINED_SIZES


@dataclass
class _Stage:
    checks: dict[Size, Check]
    inputs: dict[Value, int] = field(default_factory=dict)  # with their registers
    outputs: dict[Value, int] = field(default_factory=dict)  # later stages add what they need

    def graph(self) -> Graph:
        new = {x: p.placeholder(x.shape, x.dtype) for x in self.inputs}
        for x in in_order(self.outputs, stop=self.inputs.__contains__):
            if x not in new:
                new[x] = x.with_inputs([new[source] for source in x.inputs])
        inputs, outputs = ({str(at): new[x] for x, at in end.items()} for end in (self.inputs, self.outputs))
        return Graph(inputs, outputs, dict(self.checks))


class Staging:
    """`script` is what `runtime.stages` runs, and refers to `graphs` by position."""

    def __init__(self, graph: Graph, on_cpu: bool) -> None:
        self.graphs: list[Graph] = []
        self._on_cpu = on_cpu
        self._given = {x: register for register, x in enumerate(graph.inputs.values())}
        self._registers = len(graph.inputs) + len(graph.outputs)
        self._makers: dict[Value, _Stage] = {}
        self._reads_data: dict[Value, bool] = {}
        self._joiner = functools.cache(self._new_joiner)
        outputs = [[register, []] for register in range(len(graph.inputs), self._registers)]
        self.script = self._finished(self._block(graph, outputs))

    def _block(self, graph: Graph, targets: list[Any]) -> list[Any]:
        script: list[Any] = []
        for action in graph.actions:
            if self._on_cpu and action.details.get("on_cpu"):
                step, operands = action.details["on_cpu"]
                action = replace(action, inputs=operands, details={**action.details, "step": step})
            captured = [x for body in action.bodies for x in self._captured(body)]
            inputs = self._computed([*action.inputs, *captured], action.checks, script)
            script += getattr(self, f"_{action.kind}")(action, inputs[: len(action.inputs)])
        results = self._computed(list(graph.outputs.values()), graph.checks, script)
        return [*script, ["move", results, targets]]

    def _finished(self, script: list[Any]) -> list[Any]:
        """With the stages as instructions, now that all their outputs are known."""
        for position, item in enumerate(script):
            if isinstance(item, _Stage):
                script[position] = [
                    "run",
                    len(self.graphs),
                    [*item.inputs.values()],
                    [*item.outputs.values()],
                ]
                self.graphs.append(item.graph())
            elif item[0] in ("branch", "repeat"):
                for block in item[1]:
                    self._finished(block)
        return script

    # Values

    def _new_register(self) -> int:
        self._registers += 1
        return self._registers - 1

    def _is_repeated(self, x: Value) -> bool:
        """Whether each stage that needs it computes it again, so that it can fold or fuse there."""
        for node in in_order([x], stop=self._reads_data.__contains__):
            if node not in self._reads_data:
                self._reads_data[node] = node.op == "input" or any(map(self._reads_data.get, node.inputs))
        return x.op in VIEWS or x.attrs.get("function") == "dequantize" or not self._reads_data[x]

    def _is_ready(self, x: Value) -> bool:
        return x.op == "input" or x in self._makers

    def _register(self, x: Value, stage: _Stage) -> int:
        if x.op == "input":
            return self._given[x]
        outputs = self._makers.get(x, stage).outputs
        return outputs[x] if x in outputs else outputs.setdefault(x, self._new_register())

    def _computed(self, wanted: Sequence[Value], checks: dict[Size, Check], script: list[Any]) -> list[int]:
        """The registers of the values, after a stage for those that no earlier one has computed."""
        stage = _Stage(checks)
        for x in in_order([x for x in wanted if not self._is_ready(x)], stop=self._is_ready):
            if self._is_ready(x):
                stage.inputs[x] = self._register(x, stage)
            elif not self._is_repeated(x):
                self._makers[x] = stage
        registers = [self._register(x, stage) for x in wanted]
        if stage.outputs or checks:
            script.append(stage)
        return registers

    def _captured(self, body: Graph) -> list[Value]:
        """What the body needs of the work that was asked for before it."""

        def is_outer(x: Value) -> bool:
            return x.serial < body.serial and not self._is_repeated(x)

        return [x for x in in_order(_needs(body), stop=is_outer) if is_outer(x) and x.op != "input"]

    def _targets(self, results: Iterable[Value]) -> list[Any]:
        """For each placeholder a register, and the symbols that its shape tells."""
        return [
            [
                self._given.setdefault(x, self._new_register()),
                [
                    [axis, size.name]
                    for axis, size in enumerate(x.shape)
                    if isinstance(size, Expr) and size.name
                ],
            ]
            for x in results
        ]

    # The instructions for each kind of Action

    def _measure(self, action: Action, inputs: list[int]) -> list[Any]:
        return [["measure", *inputs, action.details["names"]]]

    def _host(self, action: Action, inputs: list[int]) -> list[Any]:
        details = action.details
        return [["host", details["step"], details["options"], inputs, self._targets(action.results)]]

    def _branch(self, action: Action, inputs: list[int]) -> list[Any]:
        targets = self._targets(action.results)
        blocks = [self._block(body, targets) for body in action.bodies]
        return [["branch", blocks, formula([action.details["condition"]])]]

    def _repeat(self, action: Action, inputs: list[int]) -> list[Any]:
        count, condition, shapes = (action.details[key] for key in ("count", "condition", "entries"))
        states, stacked = self._targets(action.results[: len(inputs)]), action.results[len(inputs) :]
        entries = [[self._new_register(), []] for _ in stacked]
        block = self._block(action.bodies[0], states + entries)
        stacks = [
            [entry, target, None if self._on_cpu else self._joiner(x.dtype), x.dtype.name, formula(shape)]
            for (entry, _), target, x, shape in zip(
                entries, self._targets(stacked), stacked, shapes, strict=True
            )
        ]
        limits = (
            None if count is None else formula([count]),
            None if condition is None else states[condition][0],
        )
        return [["move", inputs, states], ["repeat", [block], *limits, stacks]]

    def _new_joiner(self, dtype: DType) -> int:
        """A graph that joins two vectors."""
        with tracing(Graph()) as graph:
            graph.inputs = {name: p.placeholder([sizes.symbol(name)], dtype) for name in JOINED_SIZES}
            graph.outputs = {"both": p.concat(list(graph.inputs.values()), 0)}
        self.graphs.append(graph)
        return len(self.graphs) - 1


def _needs(graph: Graph) -> Iterator[Value]:
    yield from graph.outputs.values()
    for action in graph.actions:
        yield from action.inputs
        for body in action.bodies:
            yield from _needs(body)

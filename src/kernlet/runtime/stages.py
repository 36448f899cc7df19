"""Runs a Plan of several stages, by its script.

A script is a list of instructions: the name of a method of `Run`, and its arguments. They pass tensors in
numbered registers, of which the first are the Program's inputs and then its outputs, and sizes by name.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernlet.backends.device import Device, Region
from kernlet.core import dtypes
from kernlet.core.errors import ValidationError
from kernlet.runtime import host
from kernlet.runtime.executable import Bound, Executable
from kernlet.runtime.plan import Plan
from kernlet.runtime.size_table import solved

JOINED_SIZES = (" first", " second")
_SHAPES_KEPT = 64
_BRIEF = 1 << 20  # bytes of results, below which a stage's call costs more than their memory
_SENT_WITH_A_RUN = 4096  # bytes; a larger array goes to a GPU once


class OnGpu(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    region: Region


Held: TypeAlias = np.ndarray | OnGpu  # dense, and never written again
Target: TypeAlias = tuple[int, list[tuple[int, str]]]  # a register, and the names of sizes by their axes


class _Stage:
    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.names = names = executable.names
        self.bind = functools.lru_cache(_SHAPES_KEPT)(
            lambda *numbers: executable.bind(dict(zip(names, numbers, strict=True)))
        )


class Stages:
    """`empty` gives memory on the host for a shape and a type."""

    def __init__(
        self, plan: Plan, device: Device, threads: int | None, empty: Callable[..., np.ndarray]
    ) -> None:
        self.device, self.script, self.empty = device, plan.script, empty
        self.outputs = range(len(plan.inputs), len(plan.inputs) + len(plan.outputs))
        self.stages = [_Stage(Executable(stage, device, threads)) for stage in plan.stages]
        hosted = [one for one in _instructions(plan.script) if one[0] == "host"]
        self.host_steps = [step for _, step, *_ in hosted]
        self.functions = {id(options): host.function(step, **options) for _, step, options, *_ in hosted}

    def shortcut(self, symbols: dict[str, int], inputs: int) -> Callable[..., Any] | None:
        """For a script that is one stage and a selection of its results: `Bound.shortcut` for all of it."""
        if [name for name, *_ in self.script] != ["run", "host", "move"]:
            return None
        (_, _, given, made), (_, _, options, taken, targets), (_, results, _) = self.script
        stage, select = self.stages[0], self.functions[id(options)]
        first = stage.bind(*[symbols[name] for name in stage.names]).shortcut
        is_chain = sorted(given) == list(range(inputs)) and made == taken and results == [targets[0][0]]
        if first is None or not is_chain:
            return None

        def call(*arrays: Any) -> Any:
            parts = first(*[arrays[at] for at in given]) if len(arrays) == inputs else None
            return None if parts is None else select(*(parts if len(made) > 1 else [parts]))[0]

        return call

    def on_host(self, x: Held) -> np.ndarray:
        if isinstance(x, np.ndarray):
            return x
        array = self.empty(x.shape, x.dtype)
        self.device.read(*x.region, array)
        return array


def _instructions(script: Sequence[Any]) -> Iterator[Any]:
    for instruction in script:
        yield instruction
        for block in instruction[1] if instruction[0] in ("branch", "repeat") else ():
            yield from _instructions(block)


class Run:
    """One call of a Program."""

    takes_shortcuts = True  # past `launch`

    def __init__(self, stages: Stages, inputs: Sequence[Held], symbols: dict[str, int]) -> None:
        self._stages, self._registers, self._symbols = stages, dict(enumerate(inputs)), symbols

    def results(self) -> list[Held]:
        """They may include an input, or one tensor twice."""
        self._follow(self._stages.script)
        return [self._registers[register] for register in self._stages.outputs]

    def launch(self, executable: Executable, bound: Bound, operands: tuple[Any, ...]) -> None:
        bound.run(operands)

    def _follow(self, script: Sequence[Any]) -> None:
        for name, *arguments in script:
            getattr(self, name)(*arguments)

    def _set(self, values: Sequence[Held], targets: Sequence[Target]) -> None:
        for x, (register, names) in zip(values, targets, strict=True):
            self._registers[register] = x
            for axis, name in names:
                self._symbols[name] = x.shape[axis]

    def _computed(self, number: int, inputs: Sequence[Held], symbols: dict[str, int]) -> Sequence[Held]:
        stage, device = self._stages.stages[number], self._stages.device
        bound = stage.bind(*[symbols[name] for name in stage.names])
        if device.shares_host_arrays:
            is_brief = bound.was_called and self.takes_shortcuts and sum(bound.schedule.output_bytes) < _BRIEF
            if is_brief and bound.shortcut and (results := bound.shortcut(*inputs)) is not None:
                return results if type(results) is tuple else (results,)
            bound.was_called = True
            arrays = [self._stages.empty(*spec) for spec in bound.results]
            self.launch(stage.executable, bound, (*inputs, *arrays))
            return arrays
        made = [
            OnGpu(*spec, Region(device.allocate(nbytes)))
            for spec, nbytes in zip(bound.results, bound.schedule.output_bytes, strict=True)
        ]
        operands = tuple([x.region if isinstance(x, OnGpu) else x for x in (*inputs, *made)])
        self.launch(stage.executable, bound, operands)
        return made

    def _read(self, register: int) -> np.ndarray:
        return self._stages.on_host(self._registers[register])

    # The instructions

    def run(self, stage: int, inputs: list[int], outputs: list[int]) -> None:
        registers, device = self._registers, self._stages.device
        for register in () if device.shares_host_arrays else inputs:
            if isinstance(x := registers[register], np.ndarray) and x.nbytes > _SENT_WITH_A_RUN:
                registers[register] = OnGpu(x.shape, x.dtype, Region(device.upload(x)))
        made = self._computed(stage, [registers[register] for register in inputs], self._symbols)
        registers.update(zip(outputs, made, strict=True))

    def move(self, sources: list[int], targets: list[Target]) -> None:
        self._set(list(map(self._registers.__getitem__, sources)), targets)

    def measure(self, register: int, names: list[str]) -> None:
        self._symbols.update(zip(names, map(int, self._read(register).flat), strict=True))

    def host(self, step: str, options: dict[str, Any], inputs: list[int], targets: list[Target]) -> None:
        results = self._stages.functions[id(options)](*map(self._read, inputs))
        self._set([np.asarray(x, order="C") for x in results], targets)

    def branch(self, blocks: list[Any], condition: Any) -> None:
        self._follow(blocks[0 if solved(condition, self._symbols)[0] else 1])

    def repeat(self, blocks: list[Any], count: Any, condition: int | None, stacks: list[Any]) -> None:
        """A stack is the register of its entries, a target, a GPU's joining stage, a type and a shape."""
        registers = self._registers
        piles: dict[int, list[Held]] = {entry: [] for entry, *_ in stacks}
        for _ in itertools.count() if count is None else range(*solved(count, self._symbols)):
            if condition is not None and not self._read(condition).item():
                break
            self._follow(blocks[0])
            for entry, pile in piles.items():
                pile.append(registers[entry])
        for entry, target, joiner, dtype, shape in stacks:
            none = np.empty((0, *solved(shape, self._symbols)), dtypes.BY_NAME[dtype].numpy)
            self._set([self._stacked(piles[entry], joiner) if piles[entry] else none], [target])

    def _stacked(self, parts: list[Any], joiner: int | None) -> Held:
        if len(shapes := list(dict.fromkeys(x.shape for x in parts))) > 1:
            raise ValidationError(
                f"got the shapes {shapes[0]} and {shapes[1]} from a loop's steps, expected one"
            )
        if joiner is None:
            return np.array(parts, parts[0].dtype)

        def joined(*pair: Held) -> Held:
            symbols = {name: math.prod(x.shape) for name, x in zip(JOINED_SIZES, pair, strict=False)}
            return self._computed(joiner, pair, symbols)[0] if pair[1:] else pair[0]

        shape = (len(parts), *shapes[0])
        while len(parts) > 1:  # in pairs, so that few sizes occur and an entry is copied few times
            parts = [joined(*parts[at : at + 2]) for at in range(0, len(parts), 2)]
        return parts[0].reshape(shape) if isinstance(parts[0], np.ndarray) else parts[0]._replace(shape=shape)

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
        self._set([self._registers[register] for register in sources], targets)

    def measure(self, register: int, names: list[str]) -> None:
        self._symbols.update(zip(names, map(int, self._read(register).flat), strict=True))

    def host(self, step: str, options: dict[str, Any], inputs: list[int], targets: list[Target]) -> None:
        results = self._stages.functions[id(options)](*map(self._read, inputs))
        self._set([np.asarray(x, order="C") for x in results], targets)

    def branch(self, blocks: list[Any], condition: Any) -> None:
        self._follow(blocks[0 if solved(condition, self._symbols)[0] else 1])

    def repeat(self, blocks: list[Any], count: Any, condition: int | None, stacks: list[Any]) -> None:
        """A stack has the register of each step's entry, a target, a joining stage, a type and a shape."""
        piles: list[list[tuple[int, Held]]] = [[] for _ in stacks]  # runs of entries, with their lengths
        for _ in itertools.count() if count is None else range(*solved(count, self._symbols)):
            if condition is not None and not self._read(condition).item():
                break
            self._follow(blocks[0])
            for pile, (entry, _, joiner, *_) in zip(piles, stacks, strict=True):
                pile.append((1, self._registers[entry]))
                # Only equal runs are joined, so that few sizes occur and an entry is copied few times.
                while len(pile) > 1 and pile[-2][0] == pile[-1][0]:
                    self._join_last(pile, joiner)
        for pile, (_, target, joiner, dtype, shape) in zip(piles, stacks, strict=True):
            while len(pile) > 1:
                self._join_last(pile, joiner)
            if not pile:
                self._set(
                    [np.empty((0, *solved(shape, self._symbols)), dtypes.BY_NAME[dtype].numpy)], [target]
                )
            else:
                ((length, x),) = pile
                self._set([_reshaped(x, (1, *x.shape)) if length == 1 else x], [target])

    def _join_last(self, pile: list[tuple[int, Held]], joiner: int) -> None:
        """A run of one entry has the entry's own shape."""
        lengths, parts = zip(*pile[-2:], strict=True)
        first, second = (x.shape[length > 1 :] for length, x in pile[-2:])
        if first != second:
            raise ValidationError(f"got the shapes {first} and {second} from a loop's steps, expected one")
        symbols = {name: math.prod(x.shape) for name, x in zip(JOINED_SIZES, parts, strict=True)}
        (both,) = self._computed(joiner, parts, symbols)
        pile[-2:] = [(sum(lengths), _reshaped(both, (sum(lengths), *first)))]


def _reshaped(x: Held, shape: tuple[int, ...]) -> Held:
    return x.reshape(shape) if isinstance(x, np.ndarray) else x._replace(shape=shape)

"""Prints scalar IR in a language like C. A dialect spells types, memory and the function around the body."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from kernlet.core import dtypes as dt
from kernlet.ir.nodes import Instr, Kernel
from kernlet.ir.rewrites.replay import LOADS, STATEMENTS, STORES, walk

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "shl": "<<", "shr": ">>"},
    **{"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_ON_ANY = {
    **{op: f"{{0}} {operator} {{1}}" for op, operator in _OPERATORS.items()},
    "neg": "-{0}",
    "not": "~{0}",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "select": "{0} ? {1} : {2}",
    "sqrt": "sqrt({0})",
    "floor": "floor({0})",
    "fma": "{0} * {1} + {2}",
    "var": "{0}",
    "get": "{0}",
}
_ON_BOOLS = {"and": "{0} && {1}", "or": "{0} || {1}", "xor": "{0} != {1}", "not": "!{0}"}
_ON_FLOATS = {"min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}"}  # the built-ins differ on NaN
_SUFFIXES = {dt.uint32: "u", dt.int64: "L", dt.uint64: "UL", dt.float32: "f"}
_EFFECTS = STORES | {"set", "loop", "if", "barrier"} | STATEMENTS
COMPONENTS = "xyzw"


class Printer(ABC):
    types: Mapping[dt.DType, str]
    barrier: str

    def __init__(self, kernel: Kernel, templates: Mapping[str, str]) -> None:
        """`templates` spell the dialect's ops, with {0} for the first argument and so on."""
        self.kernel = kernel
        self._templates = {**_ON_ANY, **templates}
        self._names: dict[Instr, str] = {}
        self._numbered = 0
        self.needed: list[Instr] = []  # last first
        used: set[Instr] = set()
        for instr in reversed(list(walk(kernel.body))):
            if instr in used or instr.op in _EFFECTS:
                self.needed.append(instr)
                used.update(instr.args)
        self._needed = set(self.needed)

    @abstractmethod
    def source(self) -> str: ...

    @abstractmethod
    def cast(self, text: str, dtype: dt.DType) -> str: ...

    @abstractmethod
    def bitcast(self, text: str, source: dt.DType, dtype: dt.DType) -> str: ...

    @abstractmethod
    def words(self, lanes: int) -> str:
        """The type of a vector of uint32, the only kind that is left."""

    @abstractmethod
    def join(self, parts: list[str], lanes: int) -> str: ...

    @abstractmethod
    def number(self, position: int) -> str:
        """One of a launch's int32 parameters, in the order of `launch_numbers`."""

    @abstractmethod
    def load(self, instr: Instr) -> str: ...

    @abstractmethod
    def store(self, instr: Instr) -> str: ...

    def masked_load(self, instr: Instr, mask: str, zero: str) -> str:
        return f"{mask} ? {self.load(instr)} : {zero}"

    def type(self, dtype: dt.DType, lanes: int = 1) -> str:
        return self.types[dtype] if lanes == 1 else self.words(lanes)

    def declaration(self, instr: Instr) -> str:
        return self.type(instr.dtype, instr.lanes)

    def name(self, instr: Instr) -> str:
        if instr not in self._names:
            self._names[instr] = self._constant(instr.attr, instr.dtype, instr.lanes)
        return self._names[instr]

    def template(self, instr: Instr) -> str:
        special = _ON_BOOLS if instr.dtype is dt.bool_ else _ON_FLOATS if instr.dtype.is_float else {}
        return special.get(instr.op) or self._templates[instr.op]

    def expression(self, instr: Instr) -> str:
        args = [self.name(arg) for arg in instr.args]
        if instr.op in LOADS:
            if len(args) == 1:
                return self.load(instr)
            return self.masked_load(instr, args[1], self._constant(0, instr.dtype, instr.lanes))
        match instr.op:
            case "id":
                return instr.attr
            case "size":
                return self.number(1 + len(self.kernel.buffers) + instr.attr)
            case "cast":
                return self.cast(args[0], instr.dtype)
            case "bitcast":
                return self.bitcast(args[0], instr.args[0].dtype, instr.dtype)
            case "shuffle":
                lanes = [
                    name if arg.lanes == 1 else f"{name}.{COMPONENTS[lane]}"
                    for arg, name in zip(instr.args, args, strict=True)
                    for lane in range(arg.lanes)
                ]
                picked = [lanes[lane] for lane in instr.attr]
                return picked[0] if instr.lanes == 1 else self.join(picked, instr.lanes)
        return self.template(instr).format(*args)

    def statements(self, body: list[Instr], indent: str = "  ") -> Iterator[str]:
        for instr in filter(self._needed.__contains__, body):
            if instr.op in STORES:
                yield indent + self.store(instr)
            elif instr.op == "set":
                yield "{}{} = {};".format(indent, *map(self.name, instr.args))
            elif instr.op == "barrier":
                yield indent + self.barrier
            elif instr.op in STATEMENTS:
                yield f"{indent}{self.expression(instr)};"
            elif instr.op == "loop":
                i, (start, stop, step) = self._new_name(instr), map(self.name, instr.args)
                yield f"{indent}for (int {i} = {start}; {i} < {stop}; {i} += {step}) {{"
                yield from self.statements(instr.body, indent + "  ")
                yield indent + "}"
            elif instr.op == "if":
                yield f"{indent}if ({self.name(instr.args[0])}) {{"
                yield from self.statements(instr.body, indent + "  ")
                if instr.orelse:
                    yield indent + "} else {"
                    yield from self.statements(instr.orelse, indent + "  ")
                yield indent + "}"
            else:
                yield f"{indent}{self.declaration(instr)} {self._new_name(instr)} = {self.expression(instr)};"

    def _new_name(self, instr: Instr) -> str:
        self._numbered += 1
        self._names[instr] = f"v{self._numbered}"
        return self._names[instr]

    def _constant(self, value: Any, dtype: dt.DType, lanes: int = 1) -> str:
        if lanes > 1:
            values = value if isinstance(value, tuple) else (value,) * lanes
            return self.join([self._constant(item, dtype) for item in values], lanes)
        if dtype is dt.bool_:
            return "true" if value else "false"
        if dtype.is_float:
            value = float(value)
            # A parser may drop the sign of zero and flush tiny numbers, and knows no infinity or NaN.
            if not 2.0**-126 <= abs(value) < math.inf and repr(value) != "0.0":
                unsigned = dt.integer(dtype.size, signed=False)
                bits = int(dtype.numpy.type(value).view(unsigned.numpy))
                return self.bitcast(self._constant(bits, unsigned), unsigned, dtype)
        elif dtype.is_signed and value == dtype.lowest:  # its magnitude does not fit the type
            return f"({self._constant(value + 1, dtype)} - 1)"
        text = f"{value!r}{_SUFFIXES.get(dtype, '')}"
        return f"({text})" if value < 0 else text

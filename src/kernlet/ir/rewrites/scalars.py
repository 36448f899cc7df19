"""Splits vectors into scalars, which is how a GPU computes.

Only wide memory accesses stay: up to four uint32 words, aligned to their whole size, with the shuffles that
join and split them. A load keeps at most one scalar mask, and a masked store becomes an `if`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

from kernlet.core import dtypes as dt
from kernlet.ir.builder import number
from kernlet.ir.nodes import Access, Instr
from kernlet.ir.rewrites.packing import pack, unpack
from kernlet.ir.rewrites.replay import Rewrite

Lanes = Instr | list[Instr]


def _each(value: Lanes) -> list[Instr]:
    return value if isinstance(value, list) else [value]


def _lanes(scalars: list[Instr]) -> Lanes:
    return scalars if len(scalars) > 1 else scalars[0]


class SplitVectors(Rewrite):
    def concerns(self, instr: Instr) -> bool:
        return instr.lanes > 1 or instr.op in ("shuffle", "load", "store", "prefetch")

    def constant(self, instr: Instr) -> Lanes:
        if isinstance(instr.attr, tuple):
            return [self.b.const(value, instr.dtype) for value in instr.attr]
        return _lanes([self.b.const(instr.attr, instr.dtype)] * instr.lanes)

    def replace(self, instr: Instr, *args: Any) -> Lanes | None:
        scalars = [_each(arg) for arg in args]
        match instr.op:
            case "prefetch":  # a GPU hides latency by running other work-items
                return None
            case "shuffle":
                joined = [scalar for vector in scalars for scalar in vector]
                return _lanes([joined[lane] for lane in instr.attr])
            case "load":
                return _lanes(self._load(instr, *scalars))
            case "store":
                self._store(instr, *scalars)
                return None
        return [self.copy(instr, *lane, lanes=1) for lane in zip(*scalars, strict=True)]

    def _pieces(self, instr: Instr, index: list[Instr]) -> Iterator[tuple[slice, list[Instr]]]:
        """Runs of lanes that one access can serve, with the index of each lane."""
        buffer, aligned = instr.attr
        size = instr.dtype.size
        widest = math.gcd(aligned * buffer.dtype.size, self.b.target.vector_bytes)
        # Wide accesses would keep a private array out of registers.
        most = 1 if len(index) > 1 or buffer.space == "private" else max(widest // size, 1)
        index = [at.cast(self.b.index) for at in index]
        if len(index) == 1:
            index = [index[0] + lane * (size // buffer.dtype.size) for lane in range(instr.lanes)]
        start = 0
        while start < instr.lanes:
            count = min(most, 1 << (instr.lanes - start).bit_length() - 1)
            piece = slice(start, start + (count if count * size >= 4 else 1))
            yield piece, index[piece]
            start = piece.stop

    def _load(self, instr: Instr, index: list[Instr], mask: list[Instr] | None = None) -> list[Instr]:
        b, dtype = self.b, instr.dtype
        mask = mask or [b.const(True, dt.bool_)] * instr.lanes

        def load(at: Instr, wanted: Instr, dtype: dt.DType, lanes: int = 1) -> Instr:
            if number(wanted) is False:
                return b.const(0, dtype, lanes)
            args = (at,) if number(wanted) else (at, wanted)
            return b.emit("load", dtype, lanes, args, _access(instr, dtype.size * lanes))

        values = []
        for piece, ats in self._pieces(instr, index):
            whole = _all(mask[piece])
            if len(ats) == 1:
                values.append(load(ats[0], whole, dtype))
                continue
            loaded = unpack(load(ats[0], whole, dt.uint32, len(ats) * dtype.size // 4), dtype)
            if len(set(mask[piece])) > 1:
                variables = [b.var(value) for value in loaded]
                with b.when(~whole):
                    for variable, at, wanted in zip(variables, ats, mask[piece], strict=True):
                        variable.set(load(at, wanted, dtype))
                loaded = [variable.get() for variable in variables]
            values += loaded
        return values

    def _store(
        self, instr: Instr, index: list[Instr], values: list[Instr], mask: list[Instr] | None = None
    ) -> None:
        b = self.b
        mask = mask or [b.const(True, dt.bool_)] * instr.lanes

        def store(at: Instr, value: Instr, wanted: Instr) -> None:
            if number(wanted) is not False:
                access = _access(instr, value.dtype.size * value.lanes)
                with contextlib.nullcontext() if number(wanted) else b.when(wanted):
                    b.emit("store", value.dtype, value.lanes, (at, value), access)

        for piece, ats in self._pieces(instr, index):
            whole = _all(mask[piece])
            store(ats[0], pack(values[piece]) if len(ats) > 1 else values[piece.start], whole)
            if len(set(mask[piece])) > 1:
                with b.when(~whole):
                    for at, value, wanted in zip(ats, values[piece], mask[piece], strict=True):
                        store(at, value, wanted)


def _all(conditions: list[Instr]) -> Instr:
    return functools.reduce(operator.and_, dict.fromkeys(conditions))


def _access(instr: Instr, nbytes: int) -> Access:
    return Access(instr.attr.buffer, nbytes // instr.attr.buffer.dtype.size)

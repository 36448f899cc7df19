"""A Plan is everything that a Program needs, as plain data. A size in it is a position in `Plan.sizes`."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernlet.core import cache

ALIGNMENT = cache.ALIGNMENT  # of constants and temporaries


class Port(NamedTuple):
    name: str
    shape: list[int | str]  # for users: a number, a symbol's name, or a formula
    sizes: list[int]
    dtype: str
    quant: Any  # the arguments of a Quant, or None


class Check(NamedTuple):
    condition: int
    message: str
    details: list[Any]  # text, sizes, and lists of them


class Step(NamedTuple):
    name: str
    kernel: int
    tasks: int
    group_size: int
    work: int
    buffers: list[tuple[int, int]]  # a slot and a byte offset; in the arena, a position among the temporaries
    sizes: list[int]
    extents: list[int]  # the bytes of each buffer
    operations: int  # for profiles: the arithmetic and the bytes that its job cannot do without
    traffic: int
    repeats: int | None  # neighbours that have a count are the body of a loop
    multiplies: str  # for profiles: the type of a contraction's operands
    origins: Sequence[str]  # and the operators or nodes whose work it does


class Temporary(NamedTuple):
    nbytes: int
    first: int  # the steps between which it lives
    last: int


class Plan(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    checks: list[Check]
    steps: list[Step]
    temporaries: list[Temporary]  # in the order of their first steps
    in_place: list[tuple[int, int]]  # an input and an output that may be the same memory
    sizes: list[Any]  # see `SizeTable`
    faults: list[str]  # see `backends.faults`
    code: bytes
    constants: np.ndarray
    # A Plan of several stages has only its ports, without the sizes of outputs, and these two.
    script: Sequence[Any] = ()  # see `runtime.stages`
    stages: Sequence[Plan] = ()


_RECORDS: tuple[Any, ...] = (Port, Port, Check, Step, Temporary, lambda *pair: pair)
_LENGTH = struct.Struct("<Q")


def save(name: str, plan: Plan) -> None:
    plans = [plan, *plan.stages]
    described = [[*one[:-4], len(one.code), one.constants.nbytes, one.script] for one in plans]
    description = json.dumps(described).encode()
    pieces: list[Any] = [_LENGTH.pack(len(description)) + description]
    pieces += [piece for one in plans for piece in (one.code, one.constants.data)]
    cache.write(name, [part for piece in pieces for part in (piece, bytes(-len(piece) % ALIGNMENT))])


def load(name: str) -> Plan | None:
    """The constants stay in the mapped file."""
    if (entry := cache.read(name)) is None:
        return None
    start = 0

    def piece(length: int) -> memoryview:
        nonlocal start
        taken, start = entry[start : start + length], start + length + -length % ALIGNMENT
        return taken

    description = piece(_LENGTH.size + _LENGTH.unpack_from(entry)[0])[_LENGTH.size :]
    plans = []
    for *lists, sizes, faults, code, constants, script in json.loads(bytes(description)):
        fields: list[Any] = [
            [record(*item) for item in items] for record, items in zip(_RECORDS, lists, strict=True)
        ]
        fields += [sizes, faults, bytes(piece(code)), np.frombuffer(piece(constants), np.uint8), script]
        plans.append(Plan(*fields))
    return plans[0]._replace(stages=plans[1:])

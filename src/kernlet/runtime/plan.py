"""A Plan is everything that a Program needs, as plain data. A size in it is a position in `Plan.sizes`."""

from __future__ import annotations

import json
import struct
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
    code: bytes
    constants: np.ndarray


_RECORDS: tuple[Any, ...] = (Port, Port, Check, Step, Temporary, lambda *pair: pair)
_LENGTHS = struct.Struct("<QQ")


def save(name: str, plan: Plan) -> None:
    description = json.dumps(plan[:-2]).encode()
    head = _LENGTHS.pack(len(description), len(plan.code)) + description + plan.code
    cache.write(name, [head, bytes(-len(head) % ALIGNMENT), plan.constants.data])


def load(name: str) -> Plan | None:
    """The constants stay in the mapped file."""
    if (entry := cache.read(name)) is None:
        return None
    description_length, code_length = _LENGTHS.unpack_from(entry)
    code = _LENGTHS.size + description_length
    end = code + code_length
    *lists, sizes = json.loads(bytes(entry[_LENGTHS.size : code]))
    fields: list[Any] = [
        [record(*item) for item in items] for record, items in zip(_RECORDS, lists, strict=True)
    ]
    fields += [sizes, bytes(entry[code:end]), np.frombuffer(entry, np.uint8, offset=end + -end % ALIGNMENT)]
    return Plan(*fields)

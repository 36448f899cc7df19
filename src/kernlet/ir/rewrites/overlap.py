"""For a device that starts a kernel while earlier ones still run: what it can do before it waits for them."""

from __future__ import annotations

import dataclasses

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.ir.builder import Builder
from kernlet.ir.nodes import Instr, Kernel
from kernlet.ir.rewrites.replay import LOADS, ORDERED, STORES, walk
from kernlet.ir.target import Target

_FEW_WORDS = 8


def _must_wait(statement: Instr) -> bool:
    accesses = [i.attr[0] if i.op == "copy" else i.attr for i in walk([statement]) if _is_access(i)]
    return any(buffer.space == "global" and not buffer.is_constant for buffer, _ in accesses)


def _is_access(instr: Instr) -> bool:
    return instr.op in LOADS or instr.op in STORES or instr.op == "copy"


def with_wait(kernel: Kernel, target: Target) -> Kernel:
    """Puts `await_earlier` before the first use of memory that changes, and work that needs none before it.

    That work is arithmetic up to the next loop or barrier, and as many loads of constants as the registers
    hold with all groups running at once.
    """
    body = kernel.body
    first = next((n for n, statement in enumerate(body) if _must_wait(statement)), len(body))
    groups = max(sizes.guess(sizes.ceil_div(kernel.tasks, target.compute_units)), 1)
    registers = min(target.registers, target.unit_registers // (groups * kernel.group_size))
    room = max(registers * 5 // 8, _FEW_WORDS)
    late: set[Instr] = set()
    movable: list[Instr] = []
    early: set[Instr] = set()
    fetched: set[object] = set()
    is_straight = True
    for instr in body[first:]:
        is_straight &= instr.op not in ("loop", "if", "barrier")
        reads_constant = instr.op == "load" and instr.attr.buffer.is_constant
        is_free = reads_constant or (instr.op not in ORDERED and instr.op not in ("loop", "if"))
        key = instr.attr, instr.args
        words = instr.lanes if reads_constant and key not in fetched else 0
        if not is_free or words > room or not late.isdisjoint(instr.args):
            late.add(instr)
            continue
        room -= words
        movable.append(instr)
        if reads_constant:
            fetched.add(key)
        if reads_constant or is_straight:
            early.add(instr)
    for instr in reversed(movable):
        if instr in early:
            early.update(instr.args)
    rest = sorted(body[first:], key=lambda instr: instr not in early)
    rest.insert(sum(instr in early for instr in rest), Builder(target).emit("await_earlier", dt.bool_, 1))
    return dataclasses.replace(kernel, body=[*body[:first], *rest])

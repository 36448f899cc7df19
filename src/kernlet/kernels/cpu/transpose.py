"""Transposes in registers."""

from __future__ import annotations

from collections.abc import Sequence

from kernlet.ir.nodes import Instr


def transposed(rows: Sequence[Instr]) -> list[Instr]:
    """As many vectors as each has lanes, a power of two. Each round swaps blocks across the diagonal."""
    b, side, rows = rows[0].builder, len(rows), list(rows)
    for block in (1 << bit for bit in range(side.bit_length() - 1)):
        for upper in (row for row in range(side) if not row & block):
            pair = rows[upper], rows[upper + block]
            rows[upper] = b.shuffle(pair, (side + i - block if i & block else i for i in range(side)))
            rows[upper + block] = b.shuffle(pair, (side + i if i & block else i + block for i in range(side)))
    return rows


def interleaved(rows: Sequence[Instr]) -> Instr:
    """A few vectors as one: the first lane of each, then the second of each, and so on."""
    lanes = rows[0].lanes
    return rows[0].builder.shuffle(
        rows, (row * lanes + lane for lane in range(lanes) for row in range(len(rows)))
    )

"""For memory that holds nothing but 32-bit words. Follows `SplitVectors`.

| op | args | meaning |
|---|---|---|
| load_words | position[, mask] | 1, 2 or 4 uint32 lanes; the position counts accesses of that width |
| store_words | position, value | likewise |
| store_bits | position, kept, bits | `word = word & kept | bits`, while others may write the kept bits |
"""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.ir.builder import number
from kernlet.ir.nodes import Instr
from kernlet.ir.rewrites.packing import pack, unpack
from kernlet.ir.rewrites.replay import Rewrite


class AccessWords(Rewrite):
    def concerns(self, instr: Instr) -> bool:
        return instr.op in ("load", "store")

    def replace(self, instr: Instr, *args: Instr) -> Instr:
        nbytes = instr.dtype.size * instr.lanes
        if nbytes < 4:
            return self._part_of_word(instr, *args)
        index, *rest = args
        position = _divide_exactly(index, nbytes // instr.attr.buffer.dtype.size)
        if instr.op == "store":
            words = rest[0] if instr.lanes > 1 else pack(rest)
            return self.b.emit("store_words", dt.uint32, words.lanes, (position, words), instr.attr)
        words = self.b.emit("load_words", dt.uint32, nbytes // 4, (position, *rest), instr.attr)
        return words if instr.lanes > 1 else unpack(words, instr.dtype)[0]

    def _part_of_word(self, instr: Instr, index: Instr, *rest: Instr) -> Instr:
        def emit(op: str, *args: Instr) -> Instr:
            return self.b.emit(op, dt.uint32, 1, (position, *args), instr.attr)

        buffer = instr.attr.buffer
        per_word = 4 // buffer.dtype.size
        position = index >> per_word.bit_length() - 1
        shift = (index & per_word - 1).cast(dt.uint32) * buffer.dtype.bits
        if instr.op == "load":
            return (emit("load_words", *rest) >> shift).cast(instr.dtype)
        kept = ~(self.b.const((1 << instr.dtype.bits) - 1, dt.uint32) << shift)
        bits = pack(rest) << shift
        if buffer.space == "private":
            return emit("store_words", emit("load_words") & kept | bits)
        return emit("store_bits", kept, bits)


def _divide_exactly(index: Instr, divisor: int) -> Instr:
    """Divides term by term where it can, so that constants stay displacements. The divisor is 2**n."""
    if divisor == 1:
        return index
    if index.op == "add" and any(_is_multiple(term, divisor) for term in index.args):
        return _divide_exactly(index.args[0], divisor) + _divide_exactly(index.args[1], divisor)
    if index.op == "mul" and (factor := number(index.args[1])) is not None and factor % divisor == 0:
        return index.args[0] * (factor // divisor)
    return index >> divisor.bit_length() - 1


def _is_multiple(index: Instr, divisor: int) -> bool:
    factor = number(index.args[1] if index.op == "mul" else index)
    return factor is not None and factor % divisor == 0

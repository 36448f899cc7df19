"""Where there is no float64, holds it as uint64 bits: enough to move it, as the mean of integers needs."""

from __future__ import annotations

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core.errors import UnsupportedError
from kernlet.ir.nodes import Instr
from kernlet.ir.rewrites.replay import Rewrite

_MOVES = frozenset({"load", "store", "select", "shuffle", "var", "get", "set"})


class MoveFloat64AsBits(Rewrite):
    def concerns(self, instr: Instr) -> bool:
        return not self.b.target.has_float64 and any(x.dtype is dt.float64 for x in (instr, *instr.args))

    def constant(self, instr: Instr) -> Instr:
        if instr.dtype is not dt.float64:
            return super().constant(instr)
        return self.b.const(np.array(instr.attr).view(np.uint64).tolist(), dt.uint64, instr.lanes)

    def replace(self, instr: Instr, *args: Instr) -> Instr:
        if instr.op == "bitcast":
            return args[0].cast(dt.uint64 if instr.dtype is dt.float64 else instr.dtype)
        if instr.op not in _MOVES or (instr.op in ("load", "store") and instr.attr.buffer.space != "global"):
            raise UnsupportedError("got float64, expected float32 or narrower: this device does not have it")
        return self.copy(instr, *args, dtype=dt.uint64)

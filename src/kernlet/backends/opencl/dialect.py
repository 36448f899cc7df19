"""OpenCL C 1.2."""

from __future__ import annotations

from kernlet.backends.gpu.device import WIDEST_ACCESS
from kernlet.backends.gpu.printer import Printer
from kernlet.backends.opencl.features import Features
from kernlet.backends.opencl.launches import KERNEL_NAME, NUMBERS_PER_ARGUMENT
from kernlet.core import dtypes as dt
from kernlet.ir.nodes import Buffer, Instr, Kernel
from kernlet.ir.rewrites.float64 import MoveFloat64AsBits
from kernlet.ir.rewrites.narrow import WidenNarrowIntegers
from kernlet.ir.rewrites.replay import lower
from kernlet.ir.rewrites.scalars import SplitVectors
from kernlet.ir.target import Target

_TYPES = {
    **{dt.int8: "char", dt.int16: "short", dt.int32: "int", dt.int64: "long"},
    **{dt.uint8: "uchar", dt.uint16: "ushort", dt.uint32: "uint", dt.uint64: "ulong"},
    **{dt.bool_: "bool", dt.float32: "float", dt.float64: "double"},
}
_SPACES = {"global": "__global", "shared": "__local", "private": "__private"}
_MAY_OVERFLOW = ("add", "sub", "mul", "neg", "shl")


def generate(kernel: Kernel, target: Target, features: Features) -> str:
    return _OpenCLC(
        lower(kernel, target, [MoveFloat64AsBits, SplitVectors, WidenNarrowIntegers]), features
    ).source()


def _unsigned(dtype: dt.DType) -> dt.DType:
    return dt.integer(dtype.size, signed=False)


def _stored(buffer: Buffer) -> dt.DType:
    """Types that a device may lack are stored as their bits."""
    return buffer.dtype if buffer.dtype.is_integer or buffer.dtype is dt.float32 else _unsigned(buffer.dtype)


class _OpenCLC(Printer):
    types = _TYPES
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"

    def __init__(self, kernel: Kernel, features: Features) -> None:
        templates = {"abs": "fabs({0})", "rint": "rint({0})", **features.intrinsics}
        if features.has_fma:
            templates["fma"] = "fma({0}, {1}, {2})"
        super().__init__(kernel, templates)
        self._by_type = features.templates
        self._buffers = {buffer: f"b{n}" for n, buffer in enumerate(kernel.buffers + kernel.arrays)}
        # Signed overflow is undefined, so sums are made unsigned. Those that only form addresses never
        # overflow, and left signed they let the compiler step pointers and fold displacements.
        self._wrapping: set[Instr] = set()
        for instr in self.needed:
            if instr.op in ("load", "store"):
                self._wrapping.update(instr.args[1:])
            elif instr.op not in ("add", "sub", "mul") or instr in self._wrapping:
                self._wrapping.update(instr.args)

    def source(self) -> str:
        kernel = self.kernel
        numbers = 1 + len(kernel.buffers) + len(kernel.sizes)
        allocations = list(dict.fromkeys(buffer.allocation for buffer in kernel.buffers))
        parameters = [f"__global uchar* m{n}" for n in range(len(allocations))]
        parameters += [f"int{NUMBERS_PER_ARGUMENT} n{n}" for n in range(-(-numbers // NUMBERS_PER_ARGUMENT))]
        lines = [
            f"__kernel __attribute__((reqd_work_group_size({kernel.group_size}, 1, 1)))",
            f"void {KERNEL_NAME}({', '.join(parameters)}) {{",
            f"  int group = {self.number(0)} - (int)get_num_groups(0) + (int)get_group_id(0);",
            "  int item = (int)get_local_id(0);",
        ]
        for n, buffer in enumerate(kernel.buffers):
            pointer = f"__global {self.type(_stored(buffer))}*"
            start = (
                f"m{allocations.index(buffer.allocation)} + (size_t){self.number(1 + n)} * {WIDEST_ACCESS}"
            )
            lines.append(f"  {pointer} {self._buffers[buffer]} = ({pointer})({start});")
        for array in kernel.arrays:
            declared = f"{self.type(_stored(array))} {self._buffers[array]}[{max(array.length, 1)}]"
            lines.append(f"  {_SPACES[array.space]} {declared} __attribute__((aligned({WIDEST_ACCESS})));")
        return "\n".join([*lines, *self.statements(kernel.body), "}\n"])

    def template(self, instr: Instr) -> str:
        return self._by_type.get((instr.op, instr.dtype.name)) or super().template(instr)

    def expression(self, instr: Instr) -> str:
        if instr.op not in _MAY_OVERFLOW or not instr.dtype.is_signed or instr not in self._wrapping:
            return super().expression(instr)
        args = [self.cast(self.name(arg), _unsigned(instr.dtype)) for arg in instr.args]
        return self.bitcast(self.template(instr).format(*args), _unsigned(instr.dtype), instr.dtype)

    def cast(self, text: str, dtype: dt.DType) -> str:
        return f"({self.type(dtype)}){text}"

    def bitcast(self, text: str, source: dt.DType, dtype: dt.DType) -> str:
        return f"as_{self.type(dtype)}({text})"

    def words(self, lanes: int) -> str:
        return f"uint{lanes}"

    def join(self, parts: list[str], lanes: int) -> str:
        return f"(({self.words(lanes)})({', '.join(parts)}))"

    def number(self, position: int) -> str:
        return f"n{position // NUMBERS_PER_ARGUMENT}.s{position % NUMBERS_PER_ARGUMENT:x}"

    def load(self, instr: Instr) -> str:
        place, dtype = self._place(instr)
        return place if dtype is instr.dtype else self.bitcast(place, dtype, instr.dtype)

    def store(self, instr: Instr) -> str:
        (place, dtype), value = self._place(instr), self.name(instr.args[1])
        if dtype is not instr.dtype:  # the cast gives a narrow constant its width
            value = self.bitcast(self.cast(value, instr.dtype), instr.dtype, dtype)
        return f"{place} = {value};"

    def _place(self, instr: Instr) -> tuple[str, dt.DType]:
        """An lvalue and its type. Wide ones cast the pointer: NVIDIA splits vloadn into scalar loads."""
        buffer = instr.attr.buffer
        element = f"{self._buffers[buffer]}[{self.name(instr.args[0])}]"
        if instr.dtype.size * instr.lanes == buffer.dtype.size and instr.lanes == 1:
            return element, _stored(buffer)
        dtype = _unsigned(instr.dtype)
        return f"*({_SPACES[buffer.space]} any_{self.type(dtype, instr.lanes)}*)&{element}", dtype

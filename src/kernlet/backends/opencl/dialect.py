"""OpenCL C 1.2."""

from __future__ import annotations

from kernlet.backends.gpu.device import WIDEST_ACCESS
from kernlet.backends.gpu.pointers import REWRITES, PointerPrinter
from kernlet.backends.opencl.features import Features
from kernlet.backends.opencl.launches import KERNEL_NAME, NUMBERS_PER_ARGUMENT
from kernlet.core import dtypes as dt
from kernlet.ir.nodes import Buffer, Kernel
from kernlet.ir.rewrites.exact import DivideFloatsExactly
from kernlet.ir.rewrites.replay import lower
from kernlet.ir.target import Target

_TYPES = {
    **{dt.int8: "char", dt.int16: "short", dt.int32: "int", dt.int64: "long"},
    **{dt.uint8: "uchar", dt.uint16: "ushort", dt.uint32: "uint", dt.uint64: "ulong"},
    **{dt.bool_: "bool", dt.float32: "float", dt.float64: "double"},
}
_SPACES = {"global": "__global", "shared": "__local", "private": "__private"}


def generate(kernel: Kernel, target: Target, features: Features) -> str:
    rewrites = REWRITES if features.divides_exactly else (*REWRITES, DivideFloatsExactly)
    return _OpenCLC(lower(kernel, target, rewrites), features).source()


class _OpenCLC(PointerPrinter):
    types = _TYPES
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"

    def __init__(self, kernel: Kernel, features: Features) -> None:
        templates = {"abs": "fabs({0})", "rint": "rint({0})", **features.intrinsics}
        if features.has_fma:
            templates["fma"] = "fma({0}, {1}, {2})"
        super().__init__(kernel, templates, features.templates)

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
            pointer = f"__global {self.type(self.stored(buffer))}*"
            start = (
                f"m{allocations.index(buffer.allocation)} + (size_t){self.number(1 + n)} * {WIDEST_ACCESS}"
            )
            lines.append(f"  {pointer} {self.buffers[buffer]} = ({pointer})({start});")
        for array in kernel.arrays:
            declared = f"{self.type(self.stored(array))} {self.buffers[array]}[{max(array.length, 1)}]"
            lines.append(f"  {_SPACES[array.space]} {declared} __attribute__((aligned({WIDEST_ACCESS})));")
        return "\n".join([*lines, *self.statements(kernel.body), "}\n"])

    def pointer(self, buffer: Buffer, pointee: str) -> str:
        return f"{_SPACES[buffer.space]} any_{pointee}*"

    def bitcast(self, text: str, source: dt.DType, dtype: dt.DType) -> str:
        return f"as_{self.type(dtype)}({text})"

    def join(self, parts: list[str], lanes: int) -> str:
        return f"(({self.words(lanes)})({', '.join(parts)}))"

    def number(self, position: int) -> str:
        return f"n{position // NUMBERS_PER_ARGUMENT}.s{position % NUMBERS_PER_ARGUMENT:x}"

"""GLSL ES 3.10."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from kernlet.backends.gles.programs import BINDINGS, NUMBERS
from kernlet.backends.gpu.printer import COMPONENTS, Printer
from kernlet.core import dtypes as dt
from kernlet.core.errors import UnsupportedError
from kernlet.ir.builder import number
from kernlet.ir.nodes import Buffer, Instr, Kernel
from kernlet.ir.rewrites.exact import CompareNaNByBits, DivideExactly
from kernlet.ir.rewrites.float64 import MoveFloat64AsBits
from kernlet.ir.rewrites.int64 import SplitLongIntegers
from kernlet.ir.rewrites.narrow import WidenNarrowIntegers
from kernlet.ir.rewrites.packing import rounded_pair, unpacked_half
from kernlet.ir.rewrites.replay import LOADS, STORES, lower
from kernlet.ir.rewrites.scalars import SplitVectors
from kernlet.ir.rewrites.words import AccessWords
from kernlet.ir.target import Target

_SHUFFLES = "GL_KHR_shader_subgroup_shuffle"
_TYPES = {dt.bool_: "bool", dt.int32: "int", dt.uint32: "uint", dt.float32: "float"}
_MULTIPLY_HIGH = "uint multiply_high(uint a, uint b) { uint h, l; umulExtended(a, b, h, l); return h; }"
_OPAQUE = "float opaque(float x) {{ return intBitsToFloat(floatBitsToInt(x) ^ {zero}); }}"
_REWRITES = (
    MoveFloat64AsBits,
    SplitVectors,
    AccessWords,
    WidenNarrowIntegers,
    DivideExactly,
    CompareNaNByBits,
    SplitLongIntegers,
)


def generate(
    kernel: Kernel, target: Target, shader5: str | None, intrinsics: Mapping[str, str], has_small_blocks: bool
) -> str:
    """`shader5` names the extension that offers `precise` and `fma`, if there is one."""
    # Buffers that share a block must lie close together, and sharing saves calls to bind them.
    apart = has_small_blocks and len(kernel.buffers) <= target.max_allocations
    blocks = [n if apart else buffer.allocation for n, buffer in enumerate(kernel.buffers)]
    return _GLSL(
        lower(kernel, target, _REWRITES), blocks, target.max_allocations, shader5, intrinsics
    ).source()


class _GLSL(Printer):
    """GLSL has no pointers: memory is declared as arrays of uint, uvec2 or uvec4, called views here."""

    types = _TYPES

    def __init__(
        self,
        kernel: Kernel,
        blocks: list[int],
        max_blocks: int,
        shader5: str | None,
        intrinsics: Mapping[str, str],
    ) -> None:
        templates = {"abs": "abs({0})", "rint": "roundEven({0})", **intrinsics}
        # NVIDIA's compiler loses a sign in max(max(-a, -b), -c).
        templates |= {"min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}"}
        if shader5:
            templates["fma"] = "fma({0}, {1}, {2})"
        super().__init__(kernel, templates)
        self._shader5 = shader5
        self.barrier = intrinsics.get("barrier", "memoryBarrierShared(); barrier();")
        exchanges = any(instr.op == "exchange" for instr in self.needed)
        self._extensions = [name for name in (shader5, exchanges and _SHUFFLES) if name]
        allocations = list(dict.fromkeys(blocks))
        if len(allocations) > max_blocks:
            raise UnsupportedError(
                f"got a kernel on {len(allocations)} buffers, expected at most {max_blocks}"
            )
        self._bindings = dict(zip(kernel.buffers, map(allocations.index, blocks), strict=True))
        self._memories = {buffer: f"m{binding}" for buffer, binding in self._bindings.items()}
        self._memories |= {array: f"a{n}" for n, array in enumerate(kernel.arrays)}
        self._views = self._choose_views(max_blocks)

    def _choose_views(self, max_blocks: int) -> dict[str, list[int]]:
        """The widths, in words, at which each memory is declared.

        The narrowest can serve every access. An allocation gets its wider ones too while blocks are left.
        """
        widths = defaultdict(set)
        for instr in self.needed:
            if instr.op in LOADS or instr.op in STORES:
                widths[self._memories[instr.attr.buffer]].add(instr.lanes)
        views = {memory: [min(used)] for memory, used in widths.items()}
        blocks = sorted({self._memories[buffer] for buffer in self.kernel.buffers} & set(views))
        wider = [(m, width) for width in (4, 2) for m in blocks if width in widths[m] - set(views[m])]
        for memory, width in wider[: max_blocks - len(blocks)]:
            views[memory].append(width)
        return views

    def source(self) -> str:
        kernel = self.kernel
        numbers = 1 + len(kernel.buffers) + len(kernel.sizes)
        lines = [
            "#version 310 es",
            " ".join([BINDINGS, *map(str, self._bindings.values())]),
            *(f"#extension {name} : require" for name in self._extensions),
            "precision highp float;",
            "precision highp int;",
            f"layout(local_size_x = {kernel.group_size}) in;",
            f"uniform ivec4 {NUMBERS}[{-(-numbers // 4)}];",
        ]
        written = {self._bindings[buffer] for buffer in kernel.buffers if buffer.written}
        for binding in sorted(set(self._bindings.values())):
            block = f"layout(std430, binding = {binding}) {'' if binding in written else 'readonly '}buffer"
            for width in self._views.get(f"m{binding}", ()):
                view = f"m{binding}_{width}"
                lines.append(f"{block} block_{view} {{ {self.type(dt.uint32, width)} {view}[]; }};")
        for array in kernel.arrays:
            memory = self._memories[array]
            for width in self._views.get(memory, ()):
                length = max(-(-array.length * array.dtype.size // (4 * width)), 1)
                space = "shared " if array.space == "shared" else ""
                lines.append(f"{space}{self.type(dt.uint32, width)} {memory}_{width}[{length}];")
        return "\n".join(
            [
                *lines,
                _MULTIPLY_HIGH,
                _OPAQUE.format(zero=f"({self.number(0)} >> 31)"),
                "void main() {",
                f"  int group = max({self.number(0)} - int(gl_NumWorkGroups.x * gl_NumWorkGroups.y), 0);",
                "  group += int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x);",
                "  int item = int(gl_LocalInvocationID.x);",
                f"  if (group >= {self.number(0)}) return;",  # rows of groups may overshoot
                *self.statements(kernel.body),
                "}\n",
            ]
        )

    def declaration(self, instr: Instr) -> str:
        return ("precise " if self._shader5 and instr.dtype.is_float else "") + super().declaration(instr)

    def expression(self, instr: Instr) -> str:
        if pair := rounded_pair(instr):
            return f"packHalf2x16(vec2({', '.join(self.name(half.args[0]) for half in pair)}))"
        if instr.op == "widen_float16":
            word, half = unpacked_half(instr.args[0])
            return f"unpackHalf2x16({self.name(word)}).{COMPONENTS[half]}"
        return self._guarded(instr)

    def _guarded(self, instr: Instr) -> str:
        """Without `precise`, compilers take x - x and x * 0 for 0, and x / x for 1, unless one is hidden."""
        if self._shader5 or not instr.dtype.is_float or instr.op not in ("sub", "div", "neg", "mul", "fma"):
            return super().expression(instr)
        if instr.op in ("mul", "fma"):
            hidden = [number(arg) == 0 for arg in instr.args]
        else:
            hidden = [False] * (len(instr.args) - 1) + [all(number(arg) is None for arg in instr.args)]
        names = map(self.name, instr.args)
        args = (f"opaque({name})" if hides else name for name, hides in zip(names, hidden, strict=True))
        return self.template(instr).format(*args)

    def cast(self, text: str, dtype: dt.DType) -> str:
        return f"{self.type(dtype)}({text})"

    def bitcast(self, text: str, source: dt.DType, dtype: dt.DType) -> str:
        if source.is_integer and dtype.is_integer:
            return self.cast(text, dtype)
        return f"{self.type(source)}BitsTo{self.type(dtype).title()}({text})"

    def words(self, lanes: int) -> str:
        return f"uvec{lanes}"

    def join(self, parts: list[str], lanes: int) -> str:
        return f"{self.words(lanes)}({', '.join(parts)})"

    def number(self, position: int) -> str:
        return f"{NUMBERS}[{position // 4}].{COMPONENTS[position % 4]}"

    def load(self, instr: Instr) -> str:
        places = self._places(instr)
        return places[0] if len(places) == 1 else self.join(places, instr.lanes)

    def masked_load(self, instr: Instr, mask: str, zero: str) -> str:
        """Without a branch, behind which each load would wait for the one before."""
        return (
            f"mix({zero}, {self.load(instr)}, {mask if instr.lanes == 1 else f'bvec{instr.lanes}({mask})'})"
        )

    def store(self, instr: Instr) -> str:
        places, value = self._places(instr), self.name(instr.args[-1])
        if instr.op == "store_bits":
            return f"atomicAnd({places[0]}, {self.name(instr.args[1])}); atomicOr({places[0]}, {value});"
        if len(places) == 1:
            return f"{places[0]} = {value};"
        width = instr.lanes // len(places)
        return " ".join(f"{at} = {value}.{COMPONENTS[n * width :][:width]};" for n, at in enumerate(places))

    def _places(self, instr: Instr) -> list[str]:
        """The elements that an access covers, in the widest view that can serve it."""
        buffer: Buffer = instr.attr.buffer
        memory = self._memories[buffer]
        width = max(width for width in self._views[memory] if width <= instr.lanes)
        count = instr.lanes // width
        first = self.name(instr.args[0]) + (f" * {count}" if count > 1 else "")
        if buffer.space == "global":
            start = self.number(1 + self.kernel.buffers.index(buffer))
            first = f"{start} * {4 // width} + {first}"
        if instr.op in LOADS and len(instr.args) > 1:
            first = f"mix(0, {first}, {self.name(instr.args[1])})"
        return [f"{memory}_{width}[{first}{f' + {n}' if n else ''}]" for n in range(count)]

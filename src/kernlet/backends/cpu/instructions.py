"""Which of the IR's intrinsics a processor has, and LLVM's text for each."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernlet.backends.cpu.printer import Printer, Typed
    from kernlet.ir.nodes import Instr


def vector_bytes(features: Collection[str]) -> int:
    return 64 if "avx512" in features else 32 if "avx2" in features else 16


def intrinsics(features: Collection[str]) -> dict[str, Callable[..., Typed]]:
    """Each takes the Printer, the Instr and its printed operands."""
    table: dict[str, Callable[..., Typed]] = {
        "is_nan": lambda out, instr, x: out.assign(out.type(instr), f"fcmp uno {x}, {x.name}"),
        "add_saturating": partial(_saturating, "add"),
        "subtract_saturating": partial(_saturating, "sub"),
    }
    if "f16c" in features or "neon" in features:
        table["widen_float16"] = lambda out, _, x: out.convert("fpext", out.bitcast(x, "half"), "float")
        table["round_to_float16"] = lambda out, _, x: out.bitcast(out.convert("fptrunc", x, "half"), "i16")
    if "neon" in features:
        table["round_to_int"] = _by_register(_arm_round)
        table["dot_int16_int16"] = _by_register(_arm_pair_dot)
        if "dotprod" in features:
            table["dot_int8_int8"] = _by_register(partial(_arm_dot, "sdot.v4i32.v16i8", "i8", 16))
        if "i8mm" in features:
            table["dot_uint8_int8"] = _by_register(partial(_arm_dot, "usdot.v4i32.v16i8", "i8", 16))
        return table
    table["settled"] = _by_register(
        lambda out, x: out.assign(x.type, f'call {x.type} asm sideeffect "", "=v,0"({x})')
    )
    table["round_to_int"] = _by_register(_x86_round)
    table["narrow_saturating"] = _x86_narrow
    table["dot_int16_int16"] = _by_register(_x86_pair_dot)
    if "vnni" in features:
        table["dot_uint8_int8"] = _by_register(partial(_x86_dot, "vpdpbusd", "i8", 4))
        table["dot_int16_int16"] = _by_register(partial(_x86_dot, "vpdpwssd", "i16", 2))
    return table


def _saturating(op: str, out: Printer, instr: Instr, a: Typed, b: Typed) -> Typed:
    return out.call(a.type, f"llvm.{'s' if instr.dtype.is_signed else 'u'}{op}.sat", a, b, overloaded=True)


def _by_register(emit: Callable[..., Typed]) -> Callable[..., Typed]:
    """Machine intrinsics take whole registers of 32-bit lanes, while IR vectors have any length."""

    def split(out: Printer, _: Instr, *args: Typed) -> Typed:
        lanes = args[0].type.lanes
        width = min(out.vector_bytes // 4, max(4, 1 << (lanes - 1).bit_length()))
        pieces = [
            emit(out, *[out.part(arg, start, width) for arg in args]) for start in range(0, lanes, width)
        ]
        return out.part(out.join(pieces), 0, lanes)

    return split


def _x86_name(x: Typed, sse: str, avx: str, avx512: str) -> str:
    return "llvm.x86." + {4: sse, 8: avx, 16: avx512}[x.type.lanes]


def _x86_round(out: Printer, x: Typed) -> Typed:
    name = _x86_name(x, "sse2.cvtps2dq", "avx.cvt.ps2dq.256", "avx512.mask.cvtps2dq.512")
    result = x.type._replace(element="i32")
    unmasked = [f"{result} zeroinitializer", "i16 -1", "i32 4"] if x.type.lanes == 16 else []
    return out.call(result, name, x, *unmasked)


def _x86_pair_dot(out: Printer, total: Typed, a: Typed, b: Typed) -> Typed:
    name = _x86_name(total, "sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512")
    pairs = out.call(total.type, name, *[out.bitcast(x, "i16", 2 * x.type.lanes) for x in (a, b)])
    return out.assign(total.type, f"add {total}, {pairs.name}")


def _x86_dot(name: str, element: str, depth: int, out: Printer, total: Typed, a: Typed, b: Typed) -> Typed:
    fields = [out.bitcast(x, element, depth * x.type.lanes) for x in (a, b)]
    return out.call(total.type, f"llvm.x86.avx512.{name}.{32 * total.type.lanes}", total, *fields)


def _x86_narrow(out: Printer, instr: Instr, x: Typed) -> Typed:
    """Packs registers in pairs. Each 128-bit part packs on its own, so one shuffle restores the order."""
    dtype, lanes = instr.dtype, x.type.lanes
    width = min(out.vector_bytes // 4, max(4, 1 << (lanes - 1).bit_length()))
    sse, family = {4: "sse2", 8: "avx2", 16: "avx512"}[width], 4 // dtype.size

    def pack(a: Typed, b: Typed, is_last: bool) -> Typed:
        bits = int(a.type.element[1:])
        kind = ("us" if is_last and not dtype.is_signed else "ss") + ("dw" if bits == 32 else "wb")
        name = f"{sse}.pack{kind}" + {4: ".128", 8: "", 16: ".512"}[width]
        result = a.type._replace(element=f"i{bits // 2}", lanes=2 * a.type.lanes)
        return out.call(result, "llvm.x86." + name.replace("sse2.packusdw.128", "sse41.packusdw"), a, b)

    pieces = []
    for start in range(0, lanes, family * width):
        registers = [out.part(x, at, width) for at in range(start, min(start + family * width, lanes), width)]
        count = len(registers)
        for step in range(family // 2, 0, -1):
            registers = [
                pack(a, b, step == 1)
                for a, b in zip(registers[::2], [*registers[1::2], registers[-1]], strict=False)
            ]
        order = [
            part * 4 * family + 4 * register + i
            for register in range(count)
            for part in range(width // 4)
            for i in range(4)
        ]
        pieces.append(out.shuffle(registers[0], [*order, *[None] * (family * width - len(order))]))
    return out.part(out.join(pieces), 0, lanes)


def _arm_round(out: Printer, x: Typed) -> Typed:
    return out.call(x.type._replace(element="i32"), "llvm.aarch64.neon.fcvtns.v4i32.v4f32", x)


def _arm_dot(name: str, element: str, fields: int, out: Printer, total: Typed, a: Typed, b: Typed) -> Typed:
    return out.call(
        total.type, f"llvm.aarch64.neon.{name}", total, *[out.bitcast(x, element, fields) for x in (a, b)]
    )


def _arm_pair_dot(out: Printer, total: Typed, a: Typed, b: Typed) -> Typed:
    """Two widening multiply-adds: one for the first of each pair, one for the second."""
    for first in (0, 1):
        x, y = (
            out.convert("sext", out.shuffle(out.bitcast(words, "i16", 8), range(first, 8, 2)), "i32")
            for words in (a, b)
        )
        total = out.assign(total.type, f"add {total}, {out.assign(total.type, f'mul {x}, {y.name}').name}")
    return total

"""Links an ELF object into an image that runs at any page, and maps it without LLVM."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from kernlet.backends.cpu.system import Code
from kernlet.core.errors import DeviceError

_ALLOCATED, _SYMBOLS, _RELOCATIONS = 2, 2, 4  # SHF_ALLOC, SHT_SYMTAB, SHT_RELA
_AARCH64_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # ADD and LDSTn: the operand's scale


def link(elf: bytes, entries: Sequence[str]) -> bytes:
    """The code and its constants, then the entries' offsets, then their count."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * i) for i in range(count)]
    contents = [elf[section[4] : section[4] + section[5]] for section in sections]
    image, starts = bytearray(), {}
    for i, (_, _, flags, *_, alignment, _) in enumerate(sections):
        if flags & _ALLOCATED:
            image += bytes(-len(image) % max(alignment, 1))
            starts[i] = len(image)
            image += contents[i]
    symbol_table = next(i for i, section in enumerate(sections) if section[1] == _SYMBOLS)
    strings = contents[sections[symbol_table][6]]
    symbols = [
        (
            strings[name : strings.index(0, name)].decode(),
            starts[section] + value if section in starts else None,
        )
        for name, _, _, section, value, _ in struct.iter_unpack("<IBBHQQ", contents[symbol_table])
    ]
    for section, records in zip(sections, contents, strict=True):
        if section[1] == _RELOCATIONS and section[7] in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", records):
                name, address = symbols[symbol]
                if address is None:
                    raise DeviceError(f"the generated code needs {name}, which this processor lacks")
                _relocate(image, starts[section[7]] + offset, kind, address + addend)
    addresses = dict(symbols)
    return bytes(image) + struct.pack(f"<{len(entries) + 1}I", *map(addresses.get, entries), len(entries))


def _relocate(image: bytearray, place: int, kind: int, address: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in (2, 4):  # x86-64 PC32 and PLT32
        word = (address - place) & 0xFFFFFFFF
    elif kind == 275:  # AArch64 ADR_PREL_PG_HI21
        pages = (address >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _AARCH64_LOW_BITS:
        word |= (address & 0xFFF) >> _AARCH64_LOW_BITS[kind] << 10
    elif kind in (282, 283):  # AArch64 JUMP26 and CALL26
        word |= (address - place) >> 2 & 0x3FFFFFF
    else:
        raise DeviceError(f"the generated code has a relocation of the unknown type {kind}")
    struct.pack_into("<I", image, place, word)


class Image:
    """Linked code in executable memory, which is unmapped with this object."""

    def __init__(self, linked: bytes) -> None:
        self._code = Code(linked)
        (count,) = struct.unpack("<I", linked[-4:])
        offsets = struct.unpack(f"<{count}I", linked[-4 - 4 * count : -4])
        self.entries = [self._code.start + offset for offset in offsets]

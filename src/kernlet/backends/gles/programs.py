"""Links shaders, and turns them into bytes and back. The context is current throughout."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_uint
from typing import Any

from kernlet.backends.gles import api
from kernlet.backends.gles.api import check, gl
from kernlet.backends.gles.context import Context, integer
from kernlet.core.errors import DeviceError

NUMBERS = "numbers"  # the uniform array of ivec4 that holds `launch_numbers`
BINDINGS = "// bindings:"  # starts a source's second line, which lists the binding point of each buffer

_HEADER = struct.Struct("<III")  # the binary's format, then the lengths of source and binary


class Program:
    def __init__(self, context: Context, source: bytes) -> None:
        self.name = gl.glCreateProgram()
        context.delete_with(self, gl.glDeleteProgram, self.name)
        self.bindings = [int(word) for word in source.split(b"\n", 2)[1][len(BINDINGS) :].split()]
        self.numbers_location = -1
        self.source = source
        self.variants: dict[Any, Program] = {}  # for buffers larger than a storage block

    def integer(self, name: int) -> int:
        value = c_int()
        gl.glGetProgramiv(self.name, name, byref(value))
        return value.value


def compile_all(context: Context, sources: Sequence[bytes]) -> bytes:
    programs = [Program(context, source) for source in sources]
    _link(list(zip(programs, sources, strict=True)))
    has_binaries = integer(api.GL_NUM_PROGRAM_BINARY_FORMATS) > 0
    parts = []
    for program, source in zip(programs, sources, strict=True):
        kind, length = c_uint(), c_int()
        binary = ctypes.create_string_buffer(program.integer(api.GL_PROGRAM_BINARY_LENGTH))
        if has_binaries and len(binary):
            gl.glGetProgramBinary(program.name, len(binary), byref(length), byref(kind), binary)
        parts += [_HEADER.pack(kind.value, len(source), length.value), source, binary.raw[: length.value]]
    check("give a program's binary")
    return b"".join(parts)


def load_all(context: Context, code: bytes) -> list[Program]:
    programs, refused = [], []
    for kind, source, binary in _entries(code):
        program = Program(context, source)
        programs.append(program)
        if binary:
            gl.glProgramBinary(program.name, kind, binary, len(binary))
        # A driver may refuse its own binary at any time: after an update, for one.
        if gl.glGetError() or not program.integer(api.GL_LINK_STATUS):
            refused.append((program, source))
    _link(refused)
    for program in programs:
        program.numbers_location = gl.glGetUniformLocation(program.name, NUMBERS.encode())
    return programs


def _entries(code: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    end = 0
    while end < len(code):
        kind, source_length, binary_length = _HEADER.unpack_from(code, end)
        middle = end + _HEADER.size + source_length
        end = middle + binary_length
        yield kind, code[middle - source_length : middle], code[middle:end]


def _link(programs: list[tuple[Program, bytes]]) -> None:
    """Starts them all before asking after any, which lets a driver work on several at once."""
    shaders = [gl.glCreateShader(api.GL_COMPUTE_SHADER) for _ in programs]
    try:
        for (program, source), shader in zip(programs, shaders, strict=True):
            gl.glShaderSource(shader, 1, byref(c_char_p(source)), None)
            gl.glCompileShader(shader)
            gl.glAttachShader(program.name, shader)
            gl.glProgramParameteri(program.name, api.GL_PROGRAM_BINARY_RETRIEVABLE_HINT, 1)
            gl.glLinkProgram(program.name)
        for (program, _), shader in zip(programs, shaders, strict=True):
            if not program.integer(api.GL_LINK_STATUS):
                log = _log(gl.glGetShaderInfoLog, shader) + _log(gl.glGetProgramInfoLog, program.name)
                raise DeviceError(f"OpenGL ES failed to build a shader: {log}")
            gl.glDetachShader(program.name, shader)
    finally:
        for shader in shaders:
            gl.glDeleteShader(shader)


def _log(get: Any, name: int) -> str:
    text = ctypes.create_string_buffer(4096)
    get(name, len(text), None, text)
    return text.value.decode(errors="replace")

"""Kernels from source to machine code, which takes no GPU, and from there into the driver."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from kernlet.backends.cuda.api import EXTRA_ADVICE, Context, check, cu
from kernlet.core.errors import DeviceError

KERNEL_NAME = "kernel"
SHARED_NOTE = "// shared bytes, and percent of the cache for them: "  # starts a source
_HEADER = struct.Struct("<iii")  # before each kernel's code: its length, and those two
_OPTIONS = (b"--fmad=false", b"--device-as-default-execution-space", b"--disable-warnings")


def compiled(sources: Sequence[str], prelude: str, capability: int) -> bytes:
    """NVRTC lets go of the GIL, so each core takes a kernel."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return b"".join(threads.map(functools.partial(_compiled, prelude, capability), sources))


def _compiled(prelude: str, capability: int, source: str) -> bytes:
    from cuda.bindings import nvrtc

    try:
        created = nvrtc.nvrtcCreateProgram((prelude + source).encode(), b"kernel.cu", 0, [], [])
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC could not be loaded ({error}): {EXTRA_ADVICE}") from error
    program = check(created, "read a kernel")
    try:
        options = [f"--gpu-architecture=sm_{capability}".encode(), *_OPTIONS]
        if (outcome := nvrtc.nvrtcCompileProgram(program, len(options), options))[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            check(
                outcome, f"build a kernel for sm_{capability} ({log[:-1].decode(errors='replace').strip()})"
            )
        code = bytearray(check(nvrtc.nvrtcGetCUBINSize(program), "give a kernel's code"))
        check(nvrtc.nvrtcGetCUBIN(program, code), "give a kernel's code")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    shared = source.partition("\n")[0].removeprefix(SHARED_NOTE).split()
    return _HEADER.pack(len(code), *map(int, shared)) + code


class Function(NamedTuple):
    handle: Any
    shared_bytes: int


class Module:
    """The kernels that were compiled together, in order."""

    def __init__(self, context: Context, code: bytes) -> None:
        self.functions: list[Function] = []
        end = 0
        while end < len(code):
            length, shared_bytes, percent = _HEADER.unpack_from(code, end)
            end += _HEADER.size + length
            module = check(cu.cuModuleLoadData(bytes(code[end - length : end])), "load a kernel")
            context.release_with(self, _unload, module)
            handle = check(cu.cuModuleGetFunction(module, KERNEL_NAME.encode()), "load a kernel")
            for name, value in (
                ("MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes),
                ("PREFERRED_SHARED_MEMORY_CARVEOUT", percent),
            ):
                attribute = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                check(cu.cuFuncSetAttribute(handle, attribute, value), "give a kernel its shared memory")
            self.functions.append(Function(handle, shared_bytes))


def _unload(module: Any) -> None:
    cu.cuCtxSynchronize()  # its kernels may still be queued
    cu.cuModuleUnload(module)

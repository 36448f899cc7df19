"""An OpenGL ES device: one context of its own."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from kernlet.backends.device import Device, Launch
from kernlet.backends.gles import api, displays
from kernlet.backends.gles.api import check, gl
from kernlet.backends.gles.context import Context, integer
from kernlet.backends.gles.launches import CallList
from kernlet.backends.gles.programs import Program, compile_all, load_all
from kernlet.backends.gpu.device import STAGING_BYTES, WIDEST_ACCESS, GpuDevice, Memory
from kernlet.backends.gpu.limits import Limits, registers
from kernlet.core.errors import DeviceError
from kernlet.ir.target import Target

if TYPE_CHECKING:
    from kernlet.ir.nodes import Kernel

_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader")
# llvmpipe silently stops an invocation after 65,535 passes through loops, and leaving a loop takes one.
_LLVMPIPE_LOOP_STEPS = 65535 // 2
_INTRINSICS = {"multiply_high": "multiply_high({0}, {1})"}
# The standard allows these to round otherwise, and to mistreat infinities and tiny numbers.
_NVIDIA_INTRINSICS = {
    "widen_float16": "unpackHalf2x16({0}).x",
    "round_to_float16": "packHalf2x16(vec2({0}, 0.0))",
    "positive_power": "exp2(log2({0}) * {1})",
}


class GLESDevice(GpuDevice):
    kind = "gles"

    def __init__(self, display: int) -> None:
        self._context = Context(display)
        with self._context:
            self.name, version, extensions = (
                gl.glGetString(name).decode() for name in (api.GL_RENDERER, api.GL_VERSION, api.GL_EXTENSIONS)
            )
            if (integer(api.GL_MAJOR_VERSION), integer(api.GL_MINOR_VERSION)) < (3, 1):
                raise DeviceError(f"{self.name} has {version}, expected 3.1 or later")
            super().__init__(self._context, _limits(), version)
        self.is_gpu = not any(name in self.name.lower() for name in _SOFTWARE)
        offered = extensions.split() if self.limits.extensions else []
        self._shader5 = next((e for e in ("GL_EXT_gpu_shader5", "GL_OES_gpu_shader5") if e in offered), None)
        self._has_buffer_storage = "GL_EXT_buffer_storage" in offered
        self._mapped: tuple[Memory, int] | None = None  # the host's staging memory, and its address
        self._intrinsics = _INTRINSICS | (_NVIDIA_INTRINSICS if "NVIDIA" in version and offered else {})

    @cached_property
    def target(self) -> Target:
        # OpenGL ES does not tell the number of compute units, so it is guessed: a large card or a small GPU.
        is_nvidia = "NVIDIA" in self._driver
        units = 128 if is_nvidia else 8 if self.is_gpu else 4
        return Target(
            work_groups=True,
            vector_bytes=WIDEST_ACCESS,
            intrinsics=frozenset(self._intrinsics),
            has_float64=False,
            registers=registers(is_nvidia),
            compute_units=units,
            max_group_size=self.limits.group_size,
            shared_bytes=self.limits.shared_bytes,
            unit_shared_bytes=self.limits.shared_bytes,
            max_allocations=self.limits.allocations,
            max_kernel_bytes=self.limits.allocation_bytes,
            # With shorter ones, NVIDIA's driver streams three buffers a third slower.
            stretch_bytes=256 << 10 if is_nvidia else 0,
            max_loop_steps=_LLVMPIPE_LOOP_STEPS if "llvmpipe" in self.name else Target.max_loop_steps,
        )

    def generate(self, kernel: Kernel) -> str:
        from kernlet.backends.gles.dialect import generate

        has_small_blocks = self.limits.allocation_bytes < 1 << 30
        return generate(kernel, self.target, self._shader5, self._intrinsics, has_small_blocks)

    def compile(self, sources: Sequence[str]) -> bytes:
        with self._context:
            return compile_all(self._context, [source.encode() for source in sources])

    def load(self, code: bytes) -> list[Program]:
        with self._context:
            return load_all(self._context, bytes(code))

    def _check_own_allocation(self, nbytes: int) -> None:
        """The limit is on what one binding shows, and launches bind parts of the weights and the arena."""

    def _new_buffer(self, nbytes: int) -> Memory:
        """It is bound for writing, and has no storage yet."""
        name = c_uint()
        gl.glGenBuffers(1, byref(name))
        memory = Memory(name.value, nbytes, self)
        self._context.delete_with(memory, _delete_buffer, name.value, soon=nbytes >= STAGING_BYTES)
        gl.glBindBuffer(api.GL_COPY_WRITE_BUFFER, name)
        return memory

    def _create(self, nbytes: int, usage: int = api.GL_STATIC_DRAW) -> Memory:
        memory = self._new_buffer(nbytes)
        gl.glBufferData(api.GL_COPY_WRITE_BUFFER, nbytes, None, usage)
        check(f"allocate {nbytes} bytes")
        return memory

    def _host_staging(self) -> np.ndarray:
        """A buffer that stays mapped, where the driver has those."""
        if not self._has_buffer_storage:
            return super()._host_staging()
        memory = self._new_buffer(STAGING_BYTES)
        address = api.map_for_ever(api.GL_COPY_WRITE_BUFFER, STAGING_BYTES)
        self._mapped = memory, address
        return np.ctypeslib.as_array((ctypes.c_uint8 * STAGING_BYTES).from_address(address))

    def _send(self, memory: Memory, offset: int, data: np.ndarray, wait: bool = True) -> None:
        source, destination = api.GL_COPY_READ_BUFFER, api.GL_COPY_WRITE_BUFFER
        gl.glBindBuffer(destination, memory.handle)
        if self._mapped and not wait and data.ctypes.data == self._mapped[1]:
            gl.glBindBuffer(source, self._mapped[0].handle)
            gl.glCopyBufferSubData(source, destination, 0, offset, data.size)
        else:
            gl.glBufferSubData(destination, offset, data.size, data.ctypes.data)
        check("copy memory")

    @cached_property
    def _readback(self) -> Memory:
        """Reads pass through this, since a driver may move a buffer that is mapped into host memory."""
        return self._create(STAGING_BYTES, api.GL_STREAM_READ)

    def _receive(self, memory: Memory, offset: int, data: np.ndarray) -> None:
        source, readback = api.GL_COPY_READ_BUFFER, api.GL_COPY_WRITE_BUFFER
        gl.glBindBuffer(readback, self._readback.handle)
        gl.glBindBuffer(source, memory.handle)
        for start in range(0, data.size, STAGING_BYTES):
            nbytes = min(STAGING_BYTES, data.size - start)
            gl.glCopyBufferSubData(source, readback, offset + start, 0, nbytes)
            try:
                if mapped := gl.glMapBufferRange(readback, 0, nbytes, api.GL_MAP_READ_BIT):
                    ctypes.memmove(data.ctypes.data + start, mapped, nbytes)
            finally:
                intact = gl.glUnmapBuffer(readback)
            check("read memory")
            if not intact:
                raise DeviceError("OpenGL ES lost the contents of a buffer while it was read")

    def _finish(self) -> None:
        gl.glFinish()
        check("finish its work")

    def _launch_list(self, module: list[Program], launches: list[Launch]) -> CallList:
        return CallList(module, launches, self.limits.allocation_bytes & -WIDEST_ACCESS)


def _delete_buffer(name: int) -> None:
    gl.glDeleteBuffers(1, byref(c_uint(name)))


def _limits() -> Limits:
    first_axis = c_int()
    gl.glGetIntegeri_v(api.GL_MAX_COMPUTE_WORK_GROUP_SIZE, 0, byref(first_axis))
    blocks = (api.GL_MAX_COMPUTE_SHADER_STORAGE_BLOCKS, api.GL_MAX_SHADER_STORAGE_BUFFER_BINDINGS)
    return Limits(
        group_size=min(first_axis.value, integer(api.GL_MAX_COMPUTE_WORK_GROUP_INVOCATIONS), 1024),
        shared_bytes=integer(api.GL_MAX_COMPUTE_SHARED_MEMORY_SIZE),
        allocations=min(map(integer, blocks)),
        allocation_bytes=integer(api.GL_MAX_SHADER_STORAGE_BLOCK_SIZE),
    )


def discover() -> list[Device]:
    """The devices of the first route that leads to any."""
    problems = []
    for route in displays.routes():
        found: list[Device] = []
        for display in filter(None, route):
            try:
                found.append(GLESDevice(display))
            except DeviceError as error:
                problems.append(str(error))
        if found:
            return found
    reasons = "; ".join(dict.fromkeys(problems)) or "EGL has no display"
    raise DeviceError(f"found no OpenGL ES 3.1 device ({reasons}): {api.ADVICE}")

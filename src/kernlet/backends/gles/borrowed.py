"""The caller's own OpenGL ES context. Kernlet works in it, and leaves its bindings as they were."""

from __future__ import annotations

import ctypes
import secrets
from ctypes import byref, c_char_p, c_int64

from kernlet.backends.gles import api
from kernlet.backends.gles.api import egl, gl
from kernlet.backends.gles.context import Context, integer, require_compute
from kernlet.core.errors import DeviceError

_STORAGE = api.GL_SHADER_STORAGE_BUFFER
_TARGETS = {  # and the names that ask for their buffers
    _STORAGE: api.GL_SHADER_STORAGE_BUFFER_BINDING,
    api.GL_COPY_READ_BUFFER: api.GL_COPY_READ_BUFFER,
    api.GL_COPY_WRITE_BUFFER: api.GL_COPY_WRITE_BUFFER,
}
_MOST_POINTS = 16  # each is saved and restored around every call


class BorrowedContext(Context):
    """The one that is current now. It is never made current: only its owner knows when it is free."""

    def __init__(self) -> None:
        super().__init__()
        self.handle = egl.eglGetCurrentContext()
        if not self.handle:
            raise DeviceError("found no EGL context that is current on this thread, expected one to adopt")
        require_compute()
        self._points = min(super().binding_points, _MOST_POINTS)
        # A later context may get the same handle, but it will not have this shader.
        self._mark, self._marked = secrets.token_hex(8).encode(), gl.glCreateShader(api.GL_COMPUTE_SHADER)
        gl.glShaderSource(self._marked, 1, byref(c_char_p(self._mark)), None)

    @property
    def binding_points(self) -> int:
        return self._points

    @property
    def is_current(self) -> bool:
        if egl.eglGetCurrentContext() != self.handle or not gl.glIsShader(self._marked):
            return False
        text = ctypes.create_string_buffer(len(self._mark) + 2)
        gl.glGetShaderSource(self._marked, len(text), None, text)
        return text.value == self._mark

    def _arrive(self) -> None:
        if not self.is_current:
            raise DeviceError("got a call on an adopted EGL context that is not current on this thread")
        api.take_errors()  # the caller's, which would pass for ours
        self._program = integer(api.GL_CURRENT_PROGRAM)
        self._buffers = {target: integer(name) for target, name in _TARGETS.items()}
        self._ranges = [_range(point) for point in range(self.binding_points)]
        self._is_inside = True
        gl.glMemoryBarrier(api.GL_SHADER_STORAGE_BARRIER_BIT | api.GL_BUFFER_UPDATE_BARRIER_BIT)

    def _depart(self) -> None:
        gl.glMemoryBarrier(api.GL_ALL_BARRIER_BITS)  # the caller may use results in any way
        for point, (name, start, nbytes) in enumerate(self._ranges):
            if nbytes:
                gl.glBindBufferRange(_STORAGE, point, name, start, nbytes)
            else:
                gl.glBindBufferBase(_STORAGE, point, name)
        for target, name in self._buffers.items():
            gl.glBindBuffer(target, name)
        # A program that was deleted while in use is gone once another has been used.
        gl.glUseProgram(self._program if gl.glIsProgram(self._program) else 0)

    def _collect_now(self) -> None:
        """Nothing: the garbage collector may run in the middle of the caller's own drawing."""


def _range(point: int) -> tuple[int, int, int]:
    """The buffer at a binding point, and the start and length of its part, which are 0 for all of it."""

    def indexed(name: int) -> int:
        value = c_int64()
        gl.glGetInteger64i_v(name, point, byref(value))
        return value.value

    if not (buffer := indexed(api.GL_SHADER_STORAGE_BUFFER_BINDING)):
        return 0, 0, 0
    return buffer, indexed(api.GL_SHADER_STORAGE_BUFFER_START), indexed(api.GL_SHADER_STORAGE_BUFFER_SIZE)

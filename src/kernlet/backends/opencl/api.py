"""The OpenCL calls that build and run kernels, made on the library that pyopencl has loaded.

pyopencl finds devices and makes queues. Its own kernel objects take 0.2 ms each to make and use a disk cache,
and each of its launches makes an event.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import pyopencl

from kernlet.backends.gpu.library import bind
from kernlet.core.errors import DeviceError

_WAIT_LIST = (c_uint, c_void_p, c_void_p)
_TRANSFER = (c_int, c_void_p, c_void_p, c_uint, c_size_t, c_size_t, c_void_p, *_WAIT_LIST)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "clCreateBuffer": (c_void_p, c_void_p, c_uint64, c_size_t, c_void_p, c_void_p),
    "clReleaseMemObject": (c_int, c_void_p),
    "clEnqueueWriteBuffer": _TRANSFER,
    "clEnqueueReadBuffer": _TRANSFER,
    "clEnqueueMapBuffer": (c_void_p, *_TRANSFER[1:4], c_uint64, c_size_t, c_size_t, *_WAIT_LIST, c_void_p),
    "clEnqueueUnmapMemObject": (c_int, c_void_p, c_void_p, c_void_p, *_WAIT_LIST),
    "clCreateProgramWithSource": (c_void_p, c_void_p, c_uint, c_void_p, c_void_p, c_void_p),
    "clCreateProgramWithBinary": (c_void_p, c_void_p, c_uint, *[c_void_p] * 5),
    "clBuildProgram": (c_int, c_void_p, c_uint, c_void_p, c_char_p, c_void_p, c_void_p),
    "clReleaseProgram": (c_int, c_void_p),
    "clCreateKernel": (c_void_p, c_void_p, c_char_p, c_void_p),
    "clReleaseKernel": (c_int, c_void_p),
    "clSetKernelArg": (c_int, c_void_p, c_uint, c_size_t, c_void_p),
    "clEnqueueNDRangeKernel": (c_int, c_void_p, c_void_p, c_uint, c_void_p, c_void_p, c_void_p, *_WAIT_LIST),
    "clEnqueueBarrierWithWaitList": (c_int, c_void_p, *_WAIT_LIST),
    "clFlush": (c_int, c_void_p),
    "clFinish": (c_int, c_void_p),
}
_SLOW = ("clEnqueueWriteBuffer", "clEnqueueReadBuffer", "clEnqueueMapBuffer", "clBuildProgram", "clFinish")

# Except on Windows, looking a symbol up in a module also searches the libraries that it links to.
cl = bind("OpenCL" if sys.platform == "win32" else str(pyopencl._cl.__file__), _SIGNATURES, _SLOW)


def check(status: int, doing: str) -> None:
    if status:
        codes: Any = pyopencl.status_code
        raise DeviceError(f"OpenCL failed to {doing}: {codes.to_string(status, 'error %d')}")


def create(function: Any, *args: Any, doing: str) -> int:
    """Calls a function that returns a handle, and its status through a last argument."""
    status = c_int()
    handle = function(*args, ctypes.byref(status))
    check(status.value, doing)
    return handle

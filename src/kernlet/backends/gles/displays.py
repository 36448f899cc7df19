"""The ways to an EGL display that need no window."""

from __future__ import annotations

import ctypes
import glob
import os
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint, c_void_p
from typing import Any

from kernlet.backends.gles import api
from kernlet.backends.gles.api import egl
from kernlet.backends.gpu.library import bind


def routes() -> Iterator[list[int]]:
    """Lists of displays, best first. Different routes lead to the same GPUs."""
    extensions = set((egl.eglQueryString(None, api.EGL_EXTENSIONS) or b"").decode().split())
    if "EGL_EXT_platform_base" in extensions:
        get = _extension("eglGetPlatformDisplayEXT", c_void_p, c_uint, c_void_p, c_void_p)
        if extensions & {"EGL_EXT_device_enumeration", "EGL_EXT_device_base"}:
            yield [get(api.EGL_PLATFORM_DEVICE, device, None) for device in _enumerated_devices()]
        if "EGL_MESA_platform_surfaceless" in extensions:
            yield [get(api.EGL_PLATFORM_SURFACELESS, None, None)]
        if extensions & {"EGL_KHR_platform_gbm", "EGL_MESA_platform_gbm"}:
            yield [get(api.EGL_PLATFORM_GBM, device, None) for device in _gbm_devices()]
    yield [egl.eglGetDisplay(None)]


def _extension(name: str, *signature: Any) -> Any:
    return ctypes.CFUNCTYPE(*signature)(egl.eglGetProcAddress(name.encode()))


def _enumerated_devices() -> list[int | None]:
    devices, count = (c_void_p * 64)(), c_int()
    _extension("eglQueryDevicesEXT", c_uint, c_int, c_void_p, c_void_p)(len(devices), devices, byref(count))
    return devices[: count.value]


def _gbm_devices() -> Iterator[int]:
    try:
        gbm = bind("libgbm.so.1", {"gbm_create_device": (c_void_p, c_int)})
    except OSError:
        return
    for node in sorted(glob.glob("/dev/dri/renderD*")):
        try:
            descriptor = os.open(node, os.O_RDWR)
        except OSError:
            continue
        if device := gbm.gbm_create_device(descriptor):
            yield device
        else:
            os.close(descriptor)

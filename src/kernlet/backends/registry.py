"""Finds devices. A back end's driver is loaded only when one of its devices is asked for."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

from kernlet.backends.device import Device
from kernlet.core import forks
from kernlet.core.errors import DeviceError, ValidationError

KINDS = ("cpu", "opencl", "gles", "cuda")

_found: dict[str, list[Device]] = {}
_lock = forks.lock()


def _backend(kind: str) -> Any:
    return importlib.import_module(f"kernlet.backends.{kind}")


def _of_kind(kind: str) -> list[Device]:
    """GPUs first. A back end's `discover` raises a DeviceError that says what to install if it finds none."""
    if kind not in _found:
        with _lock:
            if kind not in _found:
                _found[kind] = sorted(_backend(kind).discover(), key=lambda found: not found.is_gpu)
    return _found[kind]


def devices() -> list[Device]:
    """Every usable device."""
    usable = []
    for kind in KINDS:
        with contextlib.suppress(DeviceError):
            usable += _of_kind(kind)
    return usable


def spec_of(found: Device) -> str:
    """What `device` takes to give it again."""
    if found not in _of_kind(found.kind):
        raise ValidationError(f"got {found} over this process's own queue, which no other can find")
    position = _of_kind(found.kind).index(found)
    return f"{found.kind}:{position}" if position else found.kind


def device(spec: Any = "cpu") -> Device:
    """The best device of a kind ("opencl"), a numbered one ("opencl:1"), or one over a queue or stream."""
    if isinstance(spec, Device):
        return spec
    if "pyopencl" in sys.modules and isinstance(spec, sys.modules["pyopencl"].CommandQueue):
        return _backend("opencl").adopt(spec)
    if hasattr(spec, "__cuda_stream__"):
        return _backend("cuda").adopt(spec, _of_kind("cuda"))
    if isinstance(spec, str) and spec == "gles:current":  # the thread's EGL context
        return _backend("gles").adopt_current()
    kind, colon, position = spec.partition(":") if isinstance(spec, str) else (None, "", "")
    if kind not in KINDS or (colon and not position.isdecimal()):
        raise ValidationError(
            f"got the device {spec!r}, expected one of {', '.join(KINDS)}, perhaps with a number "
            "as in 'opencl:1', 'gles:current', a pyopencl queue or a CUDA stream"
        )
    found = _of_kind(kind)
    if int(position or 0) >= len(found):
        raise DeviceError(f"got the device {spec!r}, expected a number below {len(found)}: found {found}")
    return found[int(position or 0)]

"""What the operating system says about the processor. Nothing here needs LLVM."""

from __future__ import annotations

import functools
import math
import os
import platform

from kernlet.core.errors import DeviceError, ValidationError

MAX_THREADS = 256


def _text(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:  # not Linux, or not shown to this process
        return ""


def architecture() -> str:
    machine = platform.machine().lower()
    known = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
    if machine not in known:
        raise DeviceError(f"got a {machine} processor, expected 64-bit x86 or Arm")
    return known[machine]


def requested_cpu() -> str:
    return os.environ.get("KERNLET_CPU", "")


@functools.cache
def _details() -> dict[str, str]:
    lines = (line.partition(":") for line in _text("/proc/cpuinfo").partition("\n\n")[0].splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def name() -> str:
    return _details().get("model name") or platform.processor() or architecture()


def identity() -> str:
    """Differs between processors that need different code."""
    fields = ("cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")
    described = [_details().get(field) for field in fields]
    return str((architecture(), requested_cpu() or (described if any(described) else platform.uname())))


def cache_bytes(level: int) -> int | None:
    """The size of a core's data cache."""
    for index in range(4):
        folder = f"/sys/devices/system/cpu/cpu0/cache/index{index}/"
        if _text(folder + "level").strip() == str(level) and _text(folder + "type").strip() != "Instruction":
            kilobytes = _text(folder + "size").strip().removesuffix("K")
            return int(kilobytes) << 10 if kilobytes.isdecimal() else None
    return None


def default_threads() -> int:
    """KERNLET_THREADS, or one for each core that this process may use."""
    if requested := os.environ.get("KERNLET_THREADS"):
        if not requested.isdecimal() or int(requested) < 1:
            raise ValidationError(f"got KERNLET_THREADS={requested}, expected a whole number from 1 up")
        return min(int(requested), MAX_THREADS)
    return _usable_cores()


@functools.cache
def _usable_cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Hardware threads of one core share its vector units.
    cores = len(
        {_text(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    )
    quota = _text("/sys/fs/cgroup/cpu.max").split() or [
        _text(f"/sys/fs/cgroup/cpu/cpu.cfs_{field}_us").strip() for field in ("quota", "period")
    ]
    if all(field.isdecimal() for field in quota):
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return min(cores, MAX_THREADS)

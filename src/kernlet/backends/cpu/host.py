"""What the operating system says about the processor. Nothing here needs LLVM."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
import sys

from kernlet.core.errors import DeviceError, ValidationError

MAX_THREADS = 256
_CPUS = "/sys/devices/system/cpu"
_LEAST_CAPACITY = 0.6  # of the fastest core's; the middle cores of a chip with three kinds reach it
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# LLVM's names, and each one's bit in those two words laid end to end.
_ARM_FEATURES = {"lse": 8, "dotprod": 20, "i8mm": 64 + 13, "bf16": 64 + 14}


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


def arm_features() -> list[str] | None:
    """The extensions that Linux finds on all of the cores. None on other systems and architectures."""
    if sys.platform != "linux" or architecture() != "aarch64":
        return None
    read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    word = read(_AT_HWCAP) | read(_AT_HWCAP2) << 64
    return [feature for feature, bit in _ARM_FEATURES.items() if word >> bit & 1]


def identity() -> str:
    """Differs between processors that need different code."""
    fields = ("cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")
    described = [_details().get(field) for field in fields]
    found = described if any(described) else platform.uname(), arm_features()
    return str((architecture(), requested_cpu() or found))


def cache_bytes(level: int) -> int | None:
    """The size of a fast core's data cache."""
    for index in range(4):
        folder = f"{_CPUS}/cpu{_fast_cpus()[0]}/cache/index{index}/"
        if _text(folder + "level").strip() == str(level) and _text(folder + "type").strip() != "Instruction":
            kilobytes = _text(folder + "size").strip().removesuffix("K")
            return int(kilobytes) << 10 if kilobytes.isdecimal() else None
    return None


def default_threads() -> int:
    """KERNLET_THREADS, or one for each fast core that this process may use."""
    if requested := os.environ.get("KERNLET_THREADS"):
        if not requested.isdecimal() or int(requested) < 1:
            raise ValidationError(f"got KERNLET_THREADS={requested}, expected a whole number from 1 up")
        return min(int(requested), MAX_THREADS)
    return _usable_cores()


@functools.cache
def _fast_cpus() -> list[int]:
    """Those that this process may use, without little cores: every layer would wait for their last tasks."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    capacities = {cpu: int(_text(f"{_CPUS}/cpu{cpu}/cpu_capacity") or 0) for cpu in sorted(allowed)}
    return [cpu for cpu in capacities if capacities[cpu] >= _LEAST_CAPACITY * max(capacities.values())]


@functools.cache
def _usable_cores() -> int:
    # Hardware threads of one core share its vector units.
    cores = len({_text(f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in _fast_cpus()})
    quota = _text("/sys/fs/cgroup/cpu.max").split() or [
        _text(f"/sys/fs/cgroup/cpu/cpu.cfs_{field}_us").strip() for field in ("quota", "period")
    ]
    if all(field.isdecimal() for field in quota):
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return min(cores, MAX_THREADS)

"""device="auto": times a Program once on each real device, and remembers the fastest."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Callable

import numpy as np

from kernlet.api.program import Program
from kernlet.api.samples import sample_inputs
from kernlet.backends import registry
from kernlet.backends.device import Device
from kernlet.core import cache
from kernlet.core.errors import DeviceError, UnsupportedError
from kernlet.runtime import trials

_TIMING = 0.2  # seconds on each device
_TOLERANCE, _HALF_TOLERANCE = 0.02, 0.1  # devices round differently, and a deep model compounds that


def fastest(work: str, program_on: Callable[[Device], Program], rounds_to_half: bool) -> Program:
    """`work` is a key for all that the times depend on, beside the devices."""
    cpu = registry.device("cpu")
    name = cache.key("fastest", cpu.fingerprint, work)
    if entry := cache.read(name):  # only that device's driver is loaded
        spec, fingerprint = json.loads(bytes(entry))
        with contextlib.suppress(DeviceError, UnsupportedError):
            if registry.device(spec).fingerprint == fingerprint:
                return program_on(registry.device(spec))

    best = program_on(cpu)
    gpus = [device for device in registry.devices() if device.is_gpu]
    if not gpus:  # nothing is remembered, so a driver that comes later gets its turn
        return best
    inputs = sample_inputs(best)
    expected, least = best.call(inputs), _seconds(best, inputs)
    tolerance = _HALF_TOLERANCE if rounds_to_half else _TOLERANCE
    is_settled = True
    for gpu in gpus:
        try:
            program = program_on(gpu)
            pairs = zip(program.call(inputs), expected, strict=True)
            if not all(trials.agrees(*pair, tolerance) for pair in pairs):
                _pass_over(gpu, "its results differ from the CPU's")
            elif (seconds := _seconds(program, inputs)) < least:
                best, least = program, seconds
        except UnsupportedError:
            pass
        except DeviceError as error:
            _pass_over(gpu, str(error))
            is_settled = False  # its memory may be free next time
    if is_settled:
        cache.write(name, [json.dumps([registry.spec_of(best.device), best.device.fingerprint]).encode()])
    return best


def _seconds(program: Program, inputs: list[np.ndarray]) -> float:
    """From host array to host array. Devices take no turns, since each would cool down in the others'."""
    trials.warm(program.device, lambda: program(*inputs))
    return trials.race([lambda: program(*inputs)], _TIMING)[0]


def _pass_over(device: Device, reason: str) -> None:
    warnings.warn(f"device='auto' passes over {device}: {reason}", RuntimeWarning, stacklevel=4)

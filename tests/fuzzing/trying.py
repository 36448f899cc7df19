"""Takes one file as far as it goes."""

import math
import resource
import traceback

import numpy as np
from differential.machines import fenced, machine

import kernlet as kl
from kernlet.api.load import _read
from kernlet.compiler import planner
from kernlet.core.files import ExternalFiles

_MOST_BYTES = 4 << 30  # of address space
_MOST_ELEMENTS = (
    1 << 20
)  # of a tensor, for the Program to be run: a valid model may ask for any amount of work
_MOST_WORK = 1 << 30


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))


def read(data):
    return _read(memoryview(data), ExternalFiles(None), None, None, None)


def _run(graph, random):
    program = kl.Program(planner.plan(graph, machine("host")), machine("host"), threads=1)
    open_size, inputs = random.choice((0, 1, 2, 5)), []
    for info in program.inputs.values():
        shape = [size if isinstance(size, int) else open_size for size in info.shape]
        if math.prod(max(size, 1) for size in shape) > _MOST_ELEMENTS:
            return "compiled"
        inputs.append(np.ndarray(shape, info.dtype, fenced(math.prod(shape) * info.dtype.itemsize, True)))
        inputs[-1].flat = np.array([random.choice((0, 1, 1, 2, -1, 100)) for _ in range(7)]).astype(
            info.dtype
        )
    if any(step[0] == "repeat" for step in program.executable.plan.script):  # it may be meant not to end
        return "compiled"
    if not program.stages:
        schedule = program.bind(inputs).schedule
        amounts = (schedule.arena_bytes, *schedule.output_bytes, *(one.work for one in schedule.launches))
        if max(amounts) > _MOST_WORK // 8:
            return "compiled"
    program(*inputs)
    return "ran"


def outcome(data, random, runs):
    """A word for a result or a kl.Error, and a traceback for anything else."""
    try:
        graph = read(data)
        return _run(graph, random) if runs else "read"
    except kl.Error:
        return "refused"
    except Exception:
        return traceback.format_exc(limit=-3)

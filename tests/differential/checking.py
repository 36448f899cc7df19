"""Runs a Case on a device, and says what is wrong."""

import faulthandler
import functools
import math
import os
import signal
import traceback
import warnings

import numpy as np

from differential.cases import Case, Data
from differential.machines import POISON, fenced, machine
from kernlet.api.configure import _graph
from kernlet.api.program import Program
from kernlet.compiler import planner

_SECONDS_FOR_A_HANG = 600


class Wrong(Exception):
    """A result that lies outside the reference's bounds."""


def _compare(case, results, values, label):
    for name, got in zip(case.outputs, results, strict=True):
        wanted = values[name]
        described = f"{name} {label}: got {got.dtype}{got.shape}"
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"{described}, not {wanted.shape}"
        with np.errstate(all="ignore"):
            wrong = np.argwhere(wanted.wrong(got))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            number = wanted.of(got, wanted.quant).value[at]
            raise Wrong(
                f"{described} with {len(wrong)} wrong, first at {at}: {number}, "
                f"expected {wanted.value[at]} within {wanted.error[at]:.3g}"
            )


def _fenced_array(shape, dtype, at_end):
    return np.ndarray(shape, dtype, fenced(math.prod(shape) * dtype.itemsize, at_end))


def _run_on_cpu(case, program, arrays, values, at_end, in_place=None):
    program.device.at_end = at_end
    program.device.pool.release()  # so that the arena is freshly poisoned, and no larger than asked for
    inputs = [_fenced_array(array.shape, array.dtype, at_end) for array in arrays]
    for copy, array in zip(inputs, arrays, strict=True):
        copy[...] = array
    bound = program.bind(inputs)
    outputs = [_fenced_array(*spec, at_end) for spec in bound.results]
    if in_place:
        source, position = in_place
        outputs[position] = np.ndarray(*bound.results[position], inputs[source])
    bound.run((*inputs, *outputs))
    label = f"for {[array.shape for array in arrays]} on {program.executable.threads} threads"
    _compare(case, outputs, values, label + (f", in place {in_place}" if in_place else ""))
    for position, (copy, array) in enumerate(zip(inputs, arrays, strict=True)):
        assert position in (in_place or ())[:1] or copy.tobytes() == array.tobytes(), "an input was written"


def _check(case, device):
    graph = _graph(case.traced, [data.info for data in case.inputs.values()], {})
    if device.kind == "cpu":
        device = machine(case.machine)
        plan = device.plan(graph, case.without)
        programs = [Program(plan, device, threads) for threads in case.threads]
    else:
        programs = [Program(planner.plan(graph, device, without=case.without), device)]
    for call in range(case.calls):
        values = case.expected(call)
        arrays = [data.array(name, call) for name, data in case.inputs.items()]
        if device.kind != "cpu":
            outputs = [np.empty(*spec) for spec in programs[0].bind(arrays).results]
            for output in outputs:
                output.reshape(-1).view(np.uint8)[:] = POISON
            _compare(case, programs[0].call(arrays, outputs), values, f"in call {call}")
            continue
        for program in programs:
            for at_end in (True, False):
                _run_on_cpu(case, program, arrays, values, at_end)
        for source, position in plan.in_place:
            result = values[case.outputs[position]]
            if arrays[source].nbytes == result.value.size * result.dtype.itemsize > 0:
                _run_on_cpu(case, programs[-1], arrays, values, True, (source, position))


def complaint(case, device):
    try:
        _check(case, device)
    except Wrong as error:
        return f"wrong result: {error}"
    except Exception:
        return traceback.format_exc(limit=-4)
    return None


@functools.cache
def warm_up(name):
    """Imports and generates once what each child would otherwise."""
    _check(Case({"v0": Data((2,)), "v1": "k.abs(v0)"}, ["v1"], machine=name, threads=(1,)), machine(name))


def fault(case, device):
    """A description, or None. On the CPU a child process runs the case, so that a crash is a result too."""
    if device.kind != "cpu":
        return complaint(case, device)
    warm_up(case.machine)
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            faulthandler.disable()
            signal.alarm(_SECONDS_FOR_A_HANG)
            os.write(writing, (complaint(case, device) or "").encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        found = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"the process ended with status {status}" if status else found or None

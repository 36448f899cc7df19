"""Runs hand-built IR on a Device."""

import numpy as np

from kernlet.backends.device import FIRST_OPERAND, Launch, Region, Schedule
from kernlet.core import dtypes as dt


def prepare(device, kernels, launches, inputs, outputs, arena_bytes=0, constants=b""):
    """A Runner for operands of the sizes of these arrays."""
    module = device.load(device.compile([device.generate(kernel) for kernel in kernels]))
    schedule = Schedule(
        launches, arena_bytes, *(tuple(a.nbytes for a in side) for side in (inputs, outputs)), 1
    )
    return device.prepare(module, device.upload(np.frombuffer(constants, np.uint8)), schedule)


def launch(kernel, buffers, position=0):
    return Launch(position, kernel.tasks, kernel.group_size, 1, tuple(buffers), ())


def run_in_arena(device, b, arrays):
    """Runs a kernel on one allocation that starts as a copy of `arrays`, and gives what became of them."""
    starts = np.cumsum([0, *(-(-array.nbytes // 64) * 64 for array in arrays)]).tolist()
    whole = np.zeros(starts[-1], np.uint8)
    views = [whole[start : start + a.nbytes].view(a.dtype) for start, a in zip(starts, arrays, strict=False)]
    for view, array in zip(views, arrays, strict=True):
        view[:] = array
    buffers = [(FIRST_OPERAND, start) for start in starts[:-1]]
    runner = prepare(device, [b.kernel], [launch(b.kernel, buffers)], [], [whole])
    if device.shares_host_arrays:
        runner((whole,))
    else:
        memory = device.upload(whole)
        runner((Region(memory),))
        device.read(memory, 0, whole)
    return views


def evaluate(device, b, functions, operands, lanes=1):
    """Applies each IR function to the arrays, element by element, all in one kernel. Bools come as uint8."""
    sources = [b.buffer(dt.parse(operand.dtype)) for operand in operands]
    results = []
    with b.work_items(len(operands[0]) // lanes) as item:
        values = [b.load(source, item * lanes, lanes, aligned=lanes) for source in sources]
        for function in functions:
            result = function(*values)
            result = result.cast(dt.uint8) if result.dtype is dt.bool_ else result
            b.store(b.buffer(result.dtype), item * lanes, result, aligned=lanes)
            results.append(np.zeros(len(operands[0]), result.dtype.numpy))
    return run_in_arena(device, b, [*operands, *results])[len(operands) :]

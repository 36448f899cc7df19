"""The processor's arithmetic limits, measured with a loop of independent multiply-adds in registers."""

import numpy as np
from race import median_seconds

import kernlet as kl
from kernlet.backends.device import FIRST_OPERAND, Launch, Schedule
from kernlet.core import dtypes as dt
from kernlet.ir.builder import Builder
from kernlet.ir.intrinsics import dot_name, settled
from kernlet.kernels.words import Words

STEPS, TASKS = 20_000, 64


def _peak(words, threads):
    device = kl.device("cpu")
    b, lanes, sums = (
        Builder(device.target),
        device.target.vector_bytes // 4,
        6 * (device.target.registers // 8),
    )
    memory = b.buffer(words.dtype)
    with b.work_items(TASKS) as task:
        totals = [b.var(b.load(memory, i * lanes, lanes, dtype=words.sum_type)) for i in range(sums)]
        with b.loop(0, STEPS) as step:
            columns = [b.load(memory, (step & lanes) + i * lanes, lanes) for i in range(sums // 6)]
            for row in range(6):
                x = b.load(memory, (step & lanes) + row)
                for total, column in zip(totals[row::6], columns, strict=True):
                    total.set(settled(words.multiply_add(total.get(), x, column)))
        for i, total in enumerate(totals):
            b.store(memory, ((task + 1) * 64 + i) * lanes, total.get())
    module = device.load(device.compile([device.generate(b.kernel)]))
    launch = Launch(0, TASKS, 1, 1 << 30, ((FIRST_OPERAND, 0),), ())
    data = device.allocate((TASKS + 1) * 64 * lanes * 4)
    data[:] = 0
    run = device.prepare(module, np.zeros(1, np.uint8), Schedule([launch], 0, (), (), threads))
    seconds = min(median_seconds(lambda: run((data,))) for _ in range(3))
    return 2 * words.depth * lanes * sums * STEPS * TASKS / seconds


def peak_operations(threads):
    """Multiplications and additions a second."""
    pairs = [(dt.uint8, dt.int8), (dt.int8, dt.int8), (dt.int16, dt.int16)]
    target = kl.device("cpu").target
    exact = next((pair for pair in pairs if dot_name(*pair) in target.intrinsics), pairs[-1])
    kinds = {"float32": (dt.float32, dt.float32), "int8": exact}
    if dot_name(dt.bfloat16, dt.bfloat16) in target.intrinsics:
        kinds["bfloat16"] = dt.bfloat16, dt.bfloat16
    return {kind: _peak(Words(*pair), threads) for kind, pair in kinds.items()}

"""A Schedule as a table for the generated scheduler, and the two ways to run it."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from kernlet.backends.cpu import layout
from kernlet.backends.cpu.linker import Image
from kernlet.backends.cpu.threads import ThreadPool, address_of, python_function
from kernlet.backends.device import ArraySpec, Schedule
from kernlet.backends.pool import Pool
from kernlet.core.cache import ALIGNMENT
from kernlet.core.errors import UnsupportedError

# In cycles.
_WORK_FOR_A_THREAD = 3_000  # handing work to a spinning thread and waiting for it costs about a third of this
_WORK_FOR_A_CHUNK = 12_000
_WORK_WORTH_THE_GIL = 100_000  # beside a busy Python thread, taking the GIL back costs about this

_NAME = ctypes.create_string_buffer(b"run")
_METH_FASTCALL = 0x80
_NEW_FROM_DESCR = 94  # in the table of NumPy's C interface


@functools.lru_cache(1024)
def _shares(threads: int, tasks: int, work: int) -> tuple[int, int]:
    """The threads for a launch, and the chunks that they take its tasks in."""
    count = min(threads, tasks, work // _WORK_FOR_A_THREAD) or 1
    return count, min(tasks, count * min(work // (count * _WORK_FOR_A_CHUNK) + 1, 64))


class CpuRunner:
    def __init__(
        self, threads: ThreadPool, pool: Pool, module: Image, constants: np.ndarray, schedule: Schedule
    ) -> None:
        words, most_threads, total_work = [threads.address], 1, 0
        for kernel, tasks, _, work, buffers, sizes, *_ in schedule.launches:
            count, chunks = _shares(schedule.threads, tasks, work)
            words += (module.entries[kernel], tasks, count, chunks, 5 + 2 * len(buffers) + len(sizes))
            for buffer in buffers:
                words += buffer
            words += sizes
            total_work += work
            if count > most_threads:
                most_threads = count
        threads.grow(most_threads)
        try:
            self._table = np.array(words + [0] * 5, np.int64)  # a launch of zeros ends it
        except OverflowError:
            raise UnsupportedError("got a size or a stride beyond 64 bits, expected a smaller one") from None
        self._address = self._table.ctypes.data
        self._is_brief = total_work < _WORK_WORTH_THE_GIL
        self._run = threads.run_holding_gil if self._is_brief else threads.run
        self._threads, self._pool, self._module, self._constants = threads, pool, module, constants
        # An arena of empty temporaries is only its padding.
        self._arena_bytes = schedule.arena_bytes if schedule.arena_bytes > ALIGNMENT else 0

    def __call__(self, operands: tuple[Any, ...]) -> None:
        if not self._arena_bytes:
            self._run(self._address, (self._constants, self._constants, *operands))
            return
        block = self._pool.borrow(self._arena_bytes)
        self._run(self._address, (self._constants, block.memory, *operands))
        self._pool.give_back(block)

    def shortcut(
        self, inputs: Sequence[ArraySpec], outputs: Sequence[ArraySpec], in_place: Collection[tuple[int, int]]
    ) -> Callable[..., Any]:
        specs = [*inputs, *outputs]
        nbytes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
        fields = {
            **_interpreter(),
            layout.TABLE: self._address,
            layout.CONSTANTS: self._constants.ctypes.data,
            layout.INPUTS: len(inputs),
            layout.COUNT: len(specs),
        }
        if self._is_brief:
            del fields[layout.RELEASE_GIL]
        for position, (shape, dtype) in enumerate(specs):
            start = layout.OPERANDS + position * layout.OPERAND_BYTES
            sources = (
                i
                for i, o in in_place
                if o == position - len(inputs) and i < 63 and nbytes[i] == nbytes[position]
            )
            fields |= {start + layout.SHAPE + 8 * axis: size for axis, size in enumerate(shape)}
            fields[start + layout.DTYPE], fields[start + layout.RANK] = id(dtype), len(shape)
            fields[start + layout.NBYTES], fields[start + layout.IN_PLACE] = (
                nbytes[position],
                sum(1 << i for i in sources),
            )
        record = np.zeros((layout.OPERANDS + len(specs) * layout.OPERAND_BYTES) // 8, np.int64)
        record[[offset // 8 for offset in fields]] = list(fields.values())
        native = _new_function()(_definition(self._threads), (record, self, specs), None)
        if not self._arena_bytes:
            return functools.partial(native, self._constants)
        borrow, give_back, arena_bytes = self._pool.borrow, self._pool.give_back, self._arena_bytes

        def call(*arrays: Any) -> Any:
            block = borrow(arena_bytes)
            result = native(block.memory, *arrays)
            give_back(block)
            return result

        return call


@functools.cache
def _new_function() -> Any:
    return python_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )


@functools.cache
def _definition(threads: ThreadPool) -> Any:
    """A PyMethodDef, which like the pool outlives every function made from it."""
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(_NAME), threads.call, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


@functools.cache
def _interpreter() -> dict[int, int]:
    table_of = python_function(
        "PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    return {
        layout.NONE: id(None),
        layout.ARRAY_TYPE: id(np.ndarray),
        layout.NEW_ARRAY: table_of(np._core.multiarray._ARRAY_API, None)[_NEW_FROM_DESCR],  # type: ignore[attr-defined]
        layout.NEW_TUPLE: address_of(ctypes.pythonapi.PyTuple_New),
        layout.INCREMENT: address_of(ctypes.pythonapi.Py_IncRef),
        layout.DECREMENT: address_of(ctypes.pythonapi.Py_DecRef),
        layout.RELEASE_GIL: address_of(ctypes.pythonapi.PyEval_SaveThread),
        layout.RESTORE_GIL: address_of(ctypes.pythonapi.PyEval_RestoreThread),
    }

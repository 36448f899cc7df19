"""Driver calls that are replayed again and again: a long list by a native loop, which is a fifth faster."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import c_int, c_void_p
from typing import Any

from kernlet.core import cache
from kernlet.core.errors import DeviceError

_MOST_ARGUMENTS = 9
_RECORD = 1 + _MOST_ARGUMENTS  # words: the function first
_LONG = 24  # calls; a shorter list does not repay compiling the loop


def _compile_loop() -> bytes:
    """Every function gets nine words. On 64-bit POSIX systems, one that takes fewer ignores the rest."""
    from kernlet.backends.cpu import machine

    loads = "\n".join(
        f"%at{n} = getelementptr ptr, ptr %record, i64 {n}\n%word{n} = load ptr, ptr %at{n}"
        for n in range(_RECORD)
    )
    source = f"""define i32 @replay(ptr %first, ptr %end, i32 %failures) #0 {{
        start:
            br label %call
        call:
            %record = phi ptr [%first, %start], [%next, %advance]
            {loads}
            %result = call i32 %word0({", ".join(f"ptr %word{n}" for n in range(1, _RECORD))})
            %status = and i32 %result, %failures
            %failed = icmp ne i32 %status, 0
            br i1 %failed, label %done, label %advance
        advance:
            %next = getelementptr ptr, ptr %record, i64 {_RECORD}
            %more = icmp ult ptr %next, %end
            br i1 %more, label %call, label %done
        done:
            ret i32 %status
        }}"""
    return machine.current().build(source, ["replay"])


@functools.cache
def _native_loop() -> Any:
    """None where generated code cannot run on the host."""
    if os.name != "posix":
        return None
    from kernlet.backends.cpu import host
    from kernlet.backends.cpu.linker import Image

    try:
        image = Image(cache.remembered(cache.key("replay", host.identity()), _compile_loop))
    except DeviceError:
        return None
    loop: Any = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_int)(image.entries[0])
    loop.image = image  # which stays mapped for as long as this lives
    return loop


_functions: dict[int, tuple[int, Any]] = {}


def _raw(function: Any) -> tuple[int, Any]:
    """Its address, and the same function without declared types, which is three times as quick to call."""
    if id(function) not in _functions:  # a driver's functions live as long as the process
        address = ctypes.cast(function, c_void_p).value or 0
        _functions[id(function)] = address, type(function)(address)
    return _functions[id(function)]


class Calls:
    """Arguments are whole numbers and addresses. If the calls `give_statuses`, any but 0 ends the list."""

    def __init__(self, count: int, give_statuses: bool) -> None:
        self._failures = -1 if give_statuses else 0
        self._loop = _native_loop() if count >= _LONG else None
        self._calls: list[Any] = [None] * count
        if self._loop:
            self._records = (c_void_p * (_RECORD * count))()
            self._first = ctypes.addressof(self._records)
            self._end = self._first + ctypes.sizeof(self._records)

    def put(self, position: int, function: Any, *args: int) -> None:
        address, untyped = _raw(function)
        if self._loop:
            self._records[_RECORD * position : _RECORD * position + 1 + len(args)] = [address, *args]
        else:
            self._calls[position] = untyped, tuple(map(c_void_p, args))

    def replay(self) -> int:
        if self._loop:
            return self._loop(self._first, self._end, self._failures)
        for function, args in self._calls:
            if status := function(*args) & self._failures:
                return status
        return 0

"""Calls into a driver's shared library."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any


def bind(path: str, signatures: Mapping[str, tuple[Any, ...]], slow: Collection[str] = ()) -> Any:
    """Functions by name, from their result and argument types. Raises OSError or AttributeError if absent.

    Only `slow` ones release the GIL: beside a busy thread, getting it back costs far more than a launch.
    """
    releasing, holding = ctypes.CDLL(path), ctypes.PyDLL(path)
    functions = SimpleNamespace()
    for name, (result, *arguments) in signatures.items():
        function = (releasing if name in slow else holding)[name]
        function.restype, function.argtypes = result, arguments
        setattr(functions, name, function)
    return functions


def release_with(owner: object, release: Callable[..., object], *args: Any, at_exit: bool = False) -> None:
    """Calls `release` when `owner` goes, but not in a forked child, which must leave the driver alone."""
    process = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == process and release(*args)).atexit = at_exit

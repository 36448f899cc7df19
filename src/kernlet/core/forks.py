"""A forked child has only the thread that forked. It must find no lock held by another."""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any


def lock() -> Any:
    """One that a fork waits for, so that the child finds it open and what it guards whole."""
    made: Any = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=made.acquire, after_in_parent=made.release, after_in_child=made._at_fork_reinit
        )
    return made


def _open_cached_properties() -> None:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("kernlet.")]
    for kind in {kind for module in modules for kind in vars(module).values() if isinstance(kind, type)}:
        for member in vars(kind).values():
            if isinstance(member, functools.cached_property):
                member.lock = threading.RLock()  # type: ignore[attr-defined]


if sys.version_info < (3, 12) and hasattr(os, "register_at_fork"):  # until then, each had a lock
    os.register_at_fork(after_in_child=_open_cached_properties)

"""`kernlet exec` puts this folder first on Python's path, so its modules hide the runtimes of their names."""

import sys
from types import ModuleType


def register(modules: dict[str, ModuleType]) -> None:
    """Makes each importable under its name, and an attribute of its parent, which comes before it."""
    for name, module in modules.items():
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)

"""The files that a model is made of."""

from __future__ import annotations

import mmap
import os
import stat

from kernlet.core.errors import ModelError


def mapped(path: str | os.PathLike[str]) -> memoryview:
    """A file's contents, mapped into memory."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a regular file")
        with open(path, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b"")
    except (OSError, ValueError) as error:  # ValueError: a null character in the path
        raise ModelError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', 0) or error}") from None


class ExternalFiles:
    """The files beside a model that hold its weights. `model` is None for a model given as bytes."""

    def __init__(self, model: str | os.PathLike[str] | None) -> None:
        self._model = None if model is None else os.fsdecode(model)
        self.opened: dict[str, memoryview] = {}

    def read(self, location: str) -> memoryview:
        if location not in self.opened:
            self.opened[location] = mapped(self._path(location))
        return self.opened[location]

    def _path(self, location: str) -> str:
        if self._model is None:
            raise ModelError(f"got the bytes of a model with weights in {location!r}, expected its path")
        folder = os.path.realpath(os.path.dirname(self._model))
        if "\0" not in location and not os.path.isabs(location):
            path = os.path.realpath(os.path.join(folder, location))
            # Download caches keep a model and its weights as links into one other folder.
            for home in (folder, os.path.dirname(os.path.realpath(self._model))):
                if path.startswith(os.path.join(home, "")):
                    return path
        raise ModelError(f"got external data at {location!r}, expected a file within the model's folder")

"""The files that a model is made of.

None is mapped into memory: a process ends with SIGBUS if such a file shrinks, as when it is copied over.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from kernlet.core.errors import ModelError

_PIECE = 1 << 17  # bytes; it stays in cache between reading and hashing


class File:
    """At a path, or in memory. `read` gives the contents that `digest` stands for, or raises."""

    def __init__(self, source: str | os.PathLike[str] | memoryview) -> None:
        self._source = source
        self._digest: str | None = None

    @property
    def digest(self) -> str:
        if self._digest is None and isinstance(self._source, memoryview):
            self._digest = xxhash.xxh3_128_hexdigest(self._source)
        elif self._digest is None:
            digest, piece = xxhash.xxh3_128(), memoryview(bytearray(_PIECE))
            with _opened(self._source, buffering=0) as file:
                while count := file.readinto(piece):
                    digest.update(piece[:count])
            self._digest = digest.hexdigest()
        return self._digest

    def read(self) -> memoryview:
        if not isinstance(self._source, memoryview):
            with _opened(self._source, buffering=-1) as file:
                contents = np.empty(os.fstat(file.fileno()).st_size, np.uint8).data
                contents = contents[: file.readinto(contents)].toreadonly()
            if self._digest not in (None, xxhash.xxh3_128_hexdigest(contents)):
                raise ModelError(f"{os.fspath(self._source)} changed while it was loaded: load it again")
            self._source = contents
        return self._source


@contextlib.contextmanager
def _opened(path: Any, buffering: int) -> Iterator[Any]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError("it is not a regular file")
        with open(path, "rb", buffering) as file:
            yield file
    except (OSError, ValueError, MemoryError) as error:  # ValueError: a null character in the path
        raise ModelError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', 0) or error}") from None


class ExternalFiles:
    """The files beside a model that hold its weights. `model` is None for a model given as bytes."""

    def __init__(self, model: str | os.PathLike[str] | None) -> None:
        self._model = None if model is None else os.fsdecode(model)
        self.opened: dict[str, File] = {}
        self._by_path: dict[str, File] = {}  # one file has endless spellings

    def file(self, location: str) -> File:
        if location not in self.opened:
            path = self._path(location)
            self.opened[location] = self._by_path.setdefault(path, File(path))
        return self.opened[location]

    def read(self, location: str) -> memoryview:
        return self.file(location).read()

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

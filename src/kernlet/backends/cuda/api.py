"""The driver, through NVIDIA's bindings, and the context that its calls need."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from kernlet.backends.gpu.library import release_with
from kernlet.backends.gpu.lock import DriverLock
from kernlet.core.errors import DeviceError

ADVICE = "install your GPU's driver from NVIDIA, version 580 or later"
EXTRA_ADVICE = 'install the extra, with pip install "kernlet[cuda]"'

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise DeviceError(f"CUDA's Python packages are missing ({error}): {EXTRA_ADVICE}") from error


def check(results: tuple[Any, ...], doing: str) -> Any:
    """What a call gives besides its status, if anything."""
    if results[0]:
        raise DeviceError(f"CUDA failed to {doing}: {results[0].name}")
    return results[-1]


class Context(DriverLock):
    """Makes a GPU's primary context, which other libraries use too, current while the lock is held."""

    def __init__(self, gpu: Any) -> None:
        super().__init__()
        self.gpu = gpu
        self._is_pushed = False

    @cached_property
    def _handle(self) -> Any:
        """Made on first use, since it takes hundreds of megabytes."""
        return check(cu.cuDevicePrimaryCtxRetain(self.gpu), "open the GPU")

    def _begin(self) -> None:
        check(cu.cuCtxPushCurrent(self._handle), "open the GPU")
        self._is_pushed = True

    def _end(self) -> None:
        if self._is_pushed:
            self._is_pushed = False
            cu.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[..., object], *args: Any) -> None:
        """The release takes no lock: the collector may run it in a thread that holds any other."""
        release_with(owner, self._within, release, *args)

    def _within(self, function: Callable[..., object], *args: Any) -> None:
        cu.cuCtxPushCurrent(self._handle)
        try:
            function(*args)
        finally:
            cu.cuCtxPopCurrent()

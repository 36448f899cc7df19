"""What every back end provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from kernlet.backends.pool import Pool
from kernlet.core.errors import ValidationError

if TYPE_CHECKING:
    from kernlet.ir.nodes import Kernel
    from kernlet.ir.target import Target

# A launch finds its memory in numbered slots: these two, then the Program's inputs, then its outputs.
CONSTANTS, ARENA, FIRST_OPERAND = 0, 1, 2


class Launch(NamedTuple):
    """A kernel with all of its parameters known."""

    kernel: int  # its position among the sources that were compiled together
    tasks: int  # at least 1
    group_size: int
    work: int  # roughly, in cycles of one CPU core
    buffers: tuple[tuple[int, int], ...]  # for each of `Kernel.buffers`, a slot and a byte offset in it
    sizes: tuple[int, ...]
    extents: tuple[int, ...] = ()  # the bytes of each buffer, for devices that see only a part of a slot
    first: int = 0  # the number of its first task, where a GPU has cut a long launch into pieces


class Schedule(NamedTuple):
    """All that one run does, for one set of shapes."""

    launches: list[Launch]
    arena_bytes: int
    input_bytes: tuple[int, ...]
    output_bytes: tuple[int, ...]
    threads: int
    faults: tuple[str, ...] = ()  # see `backends.faults`


class Region(NamedTuple):
    """Device memory from a byte offset on, which is a multiple of 16."""

    memory: Any
    offset: int = 0


# Takes the inputs and then the outputs. Each is a C-contiguous NumPy array, or on a GPU a Region. It
# returns once every array has been read or filled; work on Regions alone may still be running. Any thread
# may call it.
#
# It may have a method `shortcut(inputs, outputs, in_place)`, taking ArraySpecs and `Plan.in_place`. That
# gives a function of the input arrays, perhaps followed by the output arrays, which checks them itself, and
# returns the output or a tuple of them; or None, having done nothing, if they are not exactly as specified.
Runner: TypeAlias = Callable[[tuple[Any, ...]], None]
ArraySpec: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]


class Device(ABC):
    """A processor with its memory."""

    kind: str
    name: str
    is_gpu: bool
    shares_host_arrays = False  # whether its memory is NumPy arrays of bytes

    def __init__(self) -> None:
        self.pool = Pool(self.allocate)

    def __repr__(self) -> str:
        return f"<Device {self.kind}: {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from kernlet.backends import registry

        return registry.device, (registry.spec_of(self),)

    @property
    def address_space(self) -> object:
        """Equal for devices that can use each other's memory."""
        return self

    @property
    @abstractmethod
    def target(self) -> Target: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Everything outside Kernlet that compiled code depends on: hardware, driver, forced limits."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Uninitialised memory, freed with its last reference. `nbytes` may be 0."""

    @abstractmethod
    def write(self, memory: Any, offset: int, array: np.ndarray) -> None:
        """Copies a C-contiguous array to any byte offset. The array may change once this returns."""

    @abstractmethod
    def read(self, memory: Any, offset: int, array: np.ndarray) -> None:
        """Fills a C-contiguous array from any byte offset, after the work queued so far."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all work queued so far."""

    @abstractmethod
    def generate(self, kernel: Kernel) -> str:
        """Source text. Kernels that do the same give the same text, so they are compiled once."""

    @abstractmethod
    def compile(self, sources: Sequence[str]) -> bytes:
        """Code that `load` accepts in any process whose device has the same fingerprint."""

    @abstractmethod
    def load(self, code: bytes) -> Any:
        """A module for `prepare`."""

    @abstractmethod
    def prepare(self, module: Any, constants: Any, schedule: Schedule) -> Runner:
        """Does all that can be done before the operands are known. A run borrows its arena from `pool`."""

    def check_allocation(self, nbytes: int) -> None:  # noqa: B027
        """Raises UnsupportedError if the device has a limit on one allocation, and this is beyond it."""

    def check_kernel(self, extents: Sequence[int]) -> None:
        """The same for the bytes of all the buffers that one kernel uses."""
        for nbytes in extents:
            self.check_allocation(nbytes)

    def locate(self, memory: Any) -> tuple[object, int]:
        """A range of addresses, and where the memory starts in it. Only memory of one range can overlap."""
        return id(memory), 0

    def adopt(self, buffer: Any, events: Sequence[Any]) -> tuple[Any, int, int]:
        """The memory that holds a caller's buffer, and between which bytes. Work waits for the `events`."""
        raise ValidationError(
            f"adopt: got {self}, expected the device of a pyopencl queue, or 'gles:current'"
        )

    def default_threads(self) -> int:
        return 1

    def upload(self, data: np.ndarray) -> Any:
        """Memory that holds these bytes and is never written."""
        memory = self.allocate(data.nbytes)
        self.write(memory, 0, data)
        return memory

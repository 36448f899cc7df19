"""Arrays that live on a device."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kernlet.api import results
from kernlet.api.arithmetic import Arithmetic
from kernlet.backends import registry
from kernlet.backends.device import Device, Region
from kernlet.core.errors import UnsupportedError, ValidationError
from kernlet.core.info import TensorInfo
from kernlet.core.quant import Quant

_BYTES = np.dtype(np.uint8)


class Tensor(Arithmetic):
    """An array in a device's memory, perhaps quantized, as `kernlet.tensor` makes. Indexing gives a view."""

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        quant: Quant | None = None,
        memory: Any = None,
        strides: tuple[int, ...] | None = None,
        offset: int = 0,
    ) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.quant = quant
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        if strides is None and device.shares_host_arrays:  # `memory` may be a dense array to adopt
            self.__dict__["operand"] = array = results.empty(shape, dtype) if memory is None else memory
            memory = array.ravel().view(_BYTES)
        self.memory = device.allocate(self.nbytes) if memory is None else memory
        self.offset = offset if self.size else 0  # in elements, like the strides
        self.is_dense = (
            strides is None
            or not self.size
            or all(
                size == 1 or stride == dense
                for size, stride, dense in zip(shape, strides, dense_strides(shape), strict=True)
            )
        )
        self._strides = strides

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape) if self._strides is None else self._strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.shape, self.dtype, self.quant)

    def __repr__(self) -> str:
        quant = "" if self.quant is None else f", {self.quant}"
        return f"<Tensor {self.dtype}{list(self.shape)} on {self.device.kind}{quant}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor without axes has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.numpy())

    @cached_property
    def operand(self) -> np.ndarray | Region | None:
        """For a back end: on the CPU an array with its strides; on a GPU a Region, if one can hold it."""
        size = self.dtype.itemsize
        if self.device.shares_host_arrays:
            strides = None if self.is_dense else [stride * size for stride in self.strides]
            return np.ndarray(self.shape, self.dtype, self.memory, self.offset * size, strides)
        start = self.offset * size
        is_whole = start % 16 == 0 and start + self.nbytes <= self.memory.direct_bytes
        return Region(self.memory, start) if self.is_dense and is_whole else None

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that it lies between, in the range that `Device.locate` gives for its memory."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first = self.offset + sum(reach for reach in reaches if reach < 0)
        start = self.device.locate(self.memory)[1] + first * self.dtype.itemsize
        return start, start + (sum(map(abs, reaches)) + 1) * self.dtype.itemsize

    def numpy(self) -> np.ndarray:
        """A copy of the stored numbers. It waits for the device."""
        if isinstance(self.operand, np.ndarray):
            return self.operand.copy()
        array, source = np.empty(self.shape, self.dtype), self if self.is_dense else self.dense_copy()
        if self.size:
            self.device.read(source.memory, source.offset * self.dtype.itemsize, array)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(self.operand, np.ndarray):
            return np.array(self.operand.view(), dtype, copy=copy)
        if copy is False:
            raise ValidationError(f"got copy=False, expected to copy a Tensor from {self.device}")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.numpy(), self.device, self.quant)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        from kernlet.api import dlpack

        return dlpack.capsule(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        from kernlet.api import dlpack

        return dlpack.device_of(self)

    def dense_copy(self) -> Tensor:
        result = Tensor(self.device, self.shape, self.dtype, self.quant)
        result.assign(self)
        return result

    def assign(self, source: Tensor) -> None:
        """Copies a Tensor of the same shape, type and device that it does not overlap."""
        if isinstance(self.operand, np.ndarray):
            self.operand[...] = source.operand
        elif self.size:
            from kernlet.api.copies import strided_copy

            strided_copy(source, self)

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        items = _one_for_each_axis(key, self.shape)
        shape, strides, offset, quant, axis = [], [], self.offset, self.quant, 0
        for item in items:
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            picked = _picked(item, self.shape[axis])
            if self.quant and self.quant.axis is not None and self.quant.axis % self.ndim == axis:
                positions = picked if isinstance(picked, range) else [picked]
                scales, zeros = (
                    [values[i] for i in positions] for values in (self.quant.scale, self.quant.zero_point)
                )
                quant = Quant(scales, zeros, len(shape)) if scales else Quant(1)  # any suits no elements
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(picked.step * self.strides[axis])
            offset += (picked.start if isinstance(picked, range) else picked) * self.strides[axis]
            axis += 1
        return Tensor(self.device, tuple(shape), self.dtype, quant, self.memory, tuple(strides), offset)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _one_for_each_axis(key: Any, shape: tuple[int, ...]) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    missing = len(shape) - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise ValidationError(
            f"got the index {key} for the shape {shape}, expected at most one entry an axis"
        )
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _picked(item: Any, size: int) -> int | range:
    try:
        if isinstance(item, bool):
            raise TypeError
        return range(size)[item if isinstance(item, slice) else operator.index(item)]
    except (TypeError, IndexError, ValueError):
        raise ValidationError(
            f"got the index {item!r} for an axis of {size}, expected a slice or a position on it"
        ) from None


def as_array(data: Any) -> np.ndarray:
    """An array in this machine's byte order."""
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise ValidationError(
            f"got a {type(data).__name__}, expected an array of numbers ({error})"
        ) from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_operand(data: Any, device: Any = None) -> Any:
    """A Tensor or an array. Another library's is not copied, and on a GPU becomes a Tensor for `device`."""
    if isinstance(data, Tensor):
        return data
    if isinstance(data, np.ndarray | np.generic) or not hasattr(data, "__dlpack__"):
        return as_array(data)
    from kernlet.api import dlpack

    if data.__dlpack_device__()[0] == dlpack.CUDA:
        return dlpack.view_of(data, device)[0]
    try:
        return dlpack.view_of(data)[0].operand
    except (ValidationError, UnsupportedError):  # its library may still be able to copy it
        return as_array(data)


def tensor(data: Any, device: Any = None, quant: Quant | None = None) -> Tensor:
    """Copies an array to a device, by default the CPU. With `quant`, the array holds the stored integers."""
    if isinstance(data := as_operand(data), Tensor):
        device, quant = device or data.device, quant or data.quant
    array = np.asarray(as_array(data), order="C")
    info = TensorInfo(array.shape, array.dtype, quant)
    result = Tensor(registry.device("cpu" if device is None else device), array.shape, info.dtype, quant)
    if result.size:
        result.device.write(result.memory, 0, array)
    return result

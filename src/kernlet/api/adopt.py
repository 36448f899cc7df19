"""Tensors over an application's own GPU buffers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from kernlet.api.tensor import Tensor, dense_strides
from kernlet.backends import registry
from kernlet.core.errors import ValidationError
from kernlet.core.info import TensorInfo
from kernlet.core.quant import Quant


def adopt(
    buffer: Any,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    *,
    device: Any = None,
    offset: int = 0,
    quant: Quant | None = None,
) -> Tensor:
    """A Tensor over a pyopencl array or buffer, or over the OpenGL ES buffer of that name, without a copy.

    A buffer needs `shape`, `dtype` and `device`; its elements lie in row-major order from the byte `offset`.
    """
    strides, events = None, []
    if "pyopencl.array" in sys.modules and isinstance(buffer, sys.modules["pyopencl.array"].Array):
        if shape is not None or dtype is not None or offset:
            raise ValidationError(
                "adopt: got a shape, type or offset for an array, expected it to have its own"
            )
        shape, dtype, offset, strides = buffer.shape, buffer.dtype, buffer.offset, buffer.strides
        buffer, device, events = buffer.base_data, device or buffer.queue, buffer.events
    if shape is None or dtype is None or device is None:
        raise ValidationError(
            f"adopt: got a {type(buffer).__name__}, expected its shape, dtype and device too"
        )
    info, chosen = TensorInfo(shape, dtype, quant), registry.device(device)
    sizes, step = tuple(size for size in info.shape if isinstance(size, int)), info.dtype.itemsize
    if sizes != info.shape or not info.dtype.isnative:
        raise ValidationError(
            f"adopt: got {info}, expected sizes that are numbers, and the native byte order"
        )
    if not isinstance(offset, Integral) or offset < 0:
        raise ValidationError(f"adopt: got offset={offset!r}, expected a number of bytes")
    if 0 in sizes:
        return Tensor(chosen, sizes, info.dtype, quant)

    memory, start, end = chosen.adopt(buffer, events)
    first = start + int(offset)
    if any(nbytes % step for nbytes in (first, *(strides or ()))):
        raise ValidationError(f"adopt: got an offset or a stride that is no multiple of {step} bytes")
    steps = dense_strides(sizes) if strides is None else tuple(stride // step for stride in strides)
    result = Tensor(chosen, sizes, info.dtype, quant, memory, steps, first // step)
    if result.span[0] < start or result.span[1] > end:
        raise ValidationError(
            f"adopt: got {info.dtype}{list(sizes)} from byte {offset} on, "
            f"expected it to lie within the buffer's {end - start} usable bytes"
        )
    return result

"""Tensors that share their memory with other libraries' arrays, by the DLPack protocol."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernlet.api.tensor import Tensor, dense_strides, tensor
from kernlet.backends import registry
from kernlet.core import dtypes
from kernlet.core.errors import UnsupportedError, ValidationError
from kernlet.core.info import TensorInfo
from kernlet.core.quant import Quant

CPU, CUDA, _PINNED, _OPENCL, _OTHER = 1, 2, 3, 4, 12  # DLPack's types of device
_KINDS = {CPU: "cpu", _PINNED: "cpu", CUDA: "cuda"}
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_BFLOAT, _READ_ONLY, _NO_STREAM = 4, 1, -1


class _Description(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("description", _Description))


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> tuple[_Description, int]:
    """What it describes, and its flags."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Description.from_address(_address_in(capsule, name)), 0
    managed = _Versioned.from_address(_address_in(capsule, b"dltensor_versioned"))
    return managed.description, managed.flags


def _array_at(address: int, owner: object, shape: tuple[int, ...], dtype: Any, strides: Any = None) -> Any:
    """An array that keeps the owner of its memory alive."""
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def from_dlpack(data: Any, device: Any = None, quant: Quant | None = None) -> Tensor:
    """A Tensor in the memory of another library's array, on the CPU or on CUDA. A read-only one is copied.

    `device` names the CUDA stream that will use it. With `quant`, the array holds the stored integers.
    """
    shared, is_read_only = view_of(data, device, quant)
    return tensor(shared) if is_read_only else shared


def view_of(data: Any, device: Any = None, quant: Quant | None = None) -> tuple[Tensor, bool]:
    """The Tensor, and whether it must only be read."""
    if not hasattr(data, "__dlpack__"):
        raise ValidationError(f"got a {type(data).__name__}, expected an array that supports DLPack")
    device_type, number = data.__dlpack_device__()
    if (kind := _KINDS.get(device_type)) is None:
        raise UnsupportedError(f"got an array on DLPack's device {device_type}, expected the CPU or CUDA")
    home: Any = registry.device(f"cuda:{number}" if kind == "cuda" else kind)
    chosen: Any = home if device is None else registry.device(device)
    if chosen.address_space != home.address_space:
        raise ValidationError(f"got an array on {home}, expected one on {chosen}")
    capsule = _capsule_of(data, chosen.stream if kind == "cuda" else None)
    described, flags = _opened(capsule)

    name = _TYPE_CODES.get(described.code, "unknown ") + str(described.bits)
    dtype = dtypes.parse(name.replace("bool8", "bool") + f"x{described.lanes}" * (described.lanes > 1))
    shape = tuple(described.shape[: described.ndim])
    info = TensorInfo(shape, dtype, quant)
    if 0 in shape:
        return Tensor(chosen, shape, info.dtype, quant), False
    strides = described.strides[: len(shape)] if described.strides else dense_strides(shape)
    reaches = [(size - 1) * stride * dtype.size for size, stride in zip(shape, strides, strict=True)]
    first = described.data + described.byte_offset
    if first % dtype.size:
        raise ValidationError(f"got {dtype} numbers at the address {first:#x}, expected aligned ones")
    start = first + sum(reach for reach in reaches if reach < 0)
    end = first + sum(reach for reach in reaches if reach > 0) + dtype.size
    # A capsule that keeps its name gives the array back to its library when it goes.
    if kind == "cpu":
        memory = _array_at(start, capsule, (end - start,), "|u1")
    else:
        start -= start % 16
        memory = chosen.borrow(start, end - start, capsule)
    offset = (first - start) // dtype.size
    return Tensor(chosen, shape, info.dtype, quant, memory, tuple(strides), offset), bool(flags & _READ_ONLY)


def _capsule_of(data: Any, stream: int | None) -> Any:
    try:
        try:
            return data.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # as the protocol asks, for libraries from before its versions
            return data.__dlpack__(stream=stream)
    except BufferError as error:
        raise ValidationError(f"got a {type(data).__name__} that cannot be shared ({error})") from None


def device_of(x: Tensor) -> tuple[int, int]:
    device: Any = x.device
    if device.kind == "cuda":
        return CUDA, device.number
    return {"cpu": CPU, "opencl": _OPENCL}.get(device.kind, _OTHER), 0


def capsule(x: Tensor, stream: int | None, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    """NumPy makes it, for an array that it never reads, and so also frees it."""
    if dl_device is not None and tuple(dl_device) != device_of(x):
        if copy is False or dl_device[0] != CPU:
            raise BufferError(f"got a Tensor on {x.device}, expected one on DLPack's device {dl_device}")
        x, copy = tensor(x, "cpu"), None
    device: Any = x.device
    if device.kind not in ("cpu", "cuda"):
        raise BufferError(f"got a Tensor on {device}, expected one on the CPU or CUDA: copy it with .numpy()")
    x = x.dense_copy() if copy else x
    if device.kind == "cuda":
        device.lend(x.memory, None if stream == _NO_STREAM else stream or 1)
    start = x.memory.handle if device.kind == "cuda" else x.memory.ctypes.data
    size, is_bfloat = x.dtype.itemsize, x.dtype.name == "bfloat16"
    strides = tuple(stride * size for stride in x.strides)
    array = _array_at(start + x.offset * size, x, x.shape, "=u2" if is_bfloat else x.dtype.str, strides)
    made = array.__dlpack__(max_version=max_version)
    described, _ = _opened(made)
    described.device_type, described.device_id = device_of(x)
    if is_bfloat:
        described.code = _BFLOAT
    return made

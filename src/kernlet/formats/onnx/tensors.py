"""ONNX's element types, and the tensors that a file stores."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from kernlet.core import dtypes as dt
from kernlet.core.errors import ModelError, UnsupportedError
from kernlet.core.files import ExternalFiles
from kernlet.formats.reading import dense_zeros, unpacked
from kernlet.graph import primitives as p
from kernlet.graph.value import Value

# As the specification spells them in "tensor(float)".
TYPE_NAMES = {dtype: name for name, dtype in dt.BY_NAME.items()} | {dt.float32: "float", dt.float64: "double"}
TYPE_CODES = {dtype: TensorProto.DataType.Value(name.upper()) for dtype, name in TYPE_NAMES.items()}
_TYPES = {code: dtype for dtype, code in TYPE_CODES.items()}
_FOUR_BITS: dict[int, type] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}


def element_type(code: int) -> dt.DType:
    if code == TensorProto.UNDEFINED:
        raise ModelError("got a tensor without an element type")
    if code not in _TYPES:
        known = code in TensorProto.DataType.values()
        raise UnsupportedError(f"the type {TensorProto.DataType.Name(code).lower() if known else code}")
    return _TYPES[code]


def constant(tensor: TensorProto | SparseTensorProto, files: ExternalFiles) -> Value:
    if hasattr(tensor, "indices"):
        return p.constant(_scattered(tensor, files))
    return _widened(tensor, files) if tensor.data_type in _FOUR_BITS else p.constant(_array(tensor, files))


def has_four_bits(x: Any) -> bool:
    """Whether it is a stored tensor of four-bit integers. Its Value has a byte for each."""
    return isinstance(x, Value) and "four bits" in x.attrs


def _widened(tensor: Any, files: ExternalFiles) -> Value:
    shape, pairs = _shape(tensor.dims), TensorProto()
    pairs.CopyFrom(tensor)
    pairs.data_type, pairs.dims[:] = TensorProto.UINT8, [(math.prod(shape) + 1) // 2]
    octets: np.ndarray = _array(pairs, files).view(_FOUR_BITS[tensor.data_type])
    x = p.constant(unpacked(octets, math.prod(shape)).reshape(shape))
    return Value(x.op, (), x.shape, x.dtype, {**x.attrs, "four bits": True})


def _shape(dims: Any) -> tuple[int, ...]:
    if min(dims, default=0) < 0:
        raise ModelError(f"got a stored tensor of shape {tuple(dims)}, expected no negative size")
    return tuple(dims)


def _array(tensor: Any, files: ExternalFiles) -> np.ndarray:
    dtype, shape = element_type(tensor.data_type), _shape(tensor.dims)
    if tensor.data_location == TensorProto.EXTERNAL:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        start, length = int(fields.get("offset", 0)), int(fields.get("length", math.prod(shape) * dtype.size))
        if min(start, length) < 0:
            raise ModelError(
                f"got {length} bytes at offset {start} for {tensor.name!r}, expected neither < 0"
            )
        data = files.read(fields["location"])[start : start + length]
    elif tensor.HasField("raw_data"):
        data = tensor.raw_data
    else:
        return numpy_helper.to_array(tensor)
    if len(data) != math.prod(shape) * dtype.size:
        raise ModelError(
            f"got {len(data)} bytes for {tensor.name!r}, "
            f"expected {math.prod(shape) * dtype.size} for {dtype}{list(shape)}"
        )
    array = np.frombuffer(data, np.uint8) != 0 if dtype is dt.bool_ else np.frombuffer(data, dtype.numpy)
    return array.reshape(shape)


def _scattered(tensor: Any, files: ExternalFiles) -> np.ndarray:
    values, indices = _array(tensor.values, files), _array(tensor.indices, files)
    dense = dense_zeros(_shape(tensor.dims), values.dtype)
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
    return dense

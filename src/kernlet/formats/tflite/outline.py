"""What a TFLite file declares about its tensors and signatures, as plain data."""

from __future__ import annotations

from typing import Any

import numpy as np
import tflite

from kernlet.core.errors import ModelError, UnsupportedError
from kernlet.formats import reading
from kernlet.formats.tflite.reader import _entries, _Subgraph, _text
from kernlet.formats.tflite.tensors import Tensor, vector


def outline(data: bytes | memoryview) -> dict[str, Any]:
    if bytes(data[4:8]) != b"TFL3":
        raise ModelError(f"got a file marked {bytes(data[4:8])!r}, expected TFLite's mark b'TFL3'")
    with reading.damage_reported("the TFLite file"):
        model, start = tflite.Model.GetRootAs(data), np.frombuffer(data, np.uint8).ctypes.data
        subgraphs = [_Subgraph(model, index) for index in range(max(model.SubgraphsLength(), 1))]
        return {
            "subgraphs": [
                {
                    "tensors": [_described(tensor, start) for tensor in subgraph.tensors.values()],
                    "inputs": subgraph.inputs,
                    "outputs": subgraph.results,
                }
                for subgraph in subgraphs
            ],
            "signatures": {
                _text(one.SignatureKey()): [
                    one.SubgraphIndex(),
                    *subgraphs[one.SubgraphIndex()].named_ends(one),
                ]
                for one in _entries(model, "SignatureDefs")
            },
        }


def _described(tensor: Tensor, start: int) -> dict[str, Any]:
    """`start` is the file's address in memory, from which the places of vectors are counted."""
    record, quant = tensor._record, tensor._record.Quantization()
    try:
        dtype, contents = tensor.dtype.name, tensor._bytes
        is_plain = contents.size == np.prod(tensor.shape) * tensor.dtype.size and record.Sparsity() is None
    except UnsupportedError:
        dtype, is_plain = "complex64" if tensor.is_complex else "void", False
    return {
        "name": tensor.name,
        "shape": tensor.shape,
        "shape_at": vector(record.ShapeAsNumpy()).ctypes.data - start if tensor.shape else None,
        "contents_at": contents.ctypes.data - start if is_plain and contents.size else None,
        "varying_axes": tensor.varying_axes,
        "dtype": dtype,
        "scales": vector(quant.ScaleAsNumpy()).tolist() if quant else [],
        "zero_points": vector(quant.ZeroPointAsNumpy()).tolist() if quant else [],
        "quantized_dimension": quant.QuantizedDimension() if quant else 0,
    }

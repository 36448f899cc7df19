"""What a TFLite file declares about its tensors and signatures, as plain data."""

from __future__ import annotations

from typing import Any

import numpy as np
import tflite

from kernlet.core.errors import UnsupportedError
from kernlet.formats import reading
from kernlet.formats.tflite.reader import Subgraph, require_mark
from kernlet.formats.tflite.tensors import Tensor, entries, text, vector


def outline(data: bytes | memoryview) -> dict[str, Any]:
    require_mark(data)
    with reading.damage_reported("the TFLite file"):
        model, start = tflite.Model.GetRootAs(data), np.frombuffer(data, np.uint8).ctypes.data
        subgraphs = [Subgraph(model, index) for index in range(max(model.SubgraphsLength(), 1))]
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
                text(one.SignatureKey()): [
                    one.SubgraphIndex(),
                    *subgraphs[one.SubgraphIndex()].named_ends(one),
                ]
                for one in entries(model, "SignatureDefs")
            },
        }


def _described(tensor: Tensor, start: int) -> dict[str, Any]:
    """`start` is the file's address in memory, from which the places of vectors are counted."""
    record, quant = tensor.record, tensor.record.Quantization()
    try:
        dtype, contents = tensor.dtype.name, tensor.data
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

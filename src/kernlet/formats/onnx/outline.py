"""What an ONNX file declares about itself, as plain data."""

from __future__ import annotations

from typing import Any

import onnx

from kernlet.formats import reading
from kernlet.formats.onnx.reader import parsed


def outline(data: bytes | memoryview) -> dict[str, Any]:
    with reading.damage_reported("the ONNX file"):
        model = parsed(data)
        graph = model.graph
        stored = {one.name for one in (*graph.initializer, *(one.values for one in graph.sparse_initializer))}
        return {
            "inputs": [_port(one) for one in graph.input if one.name not in stored],
            "outputs": [_port(one) for one in graph.output],
            "types": {_text(one.name): _type(one.type) for one in (*graph.input, *graph.output)},
            "metadata": {
                "custom_metadata_map": {_text(one.key): _text(one.value) for one in model.metadata_props},
                "description": _text(model.doc_string),
                "domain": _text(model.domain),
                "graph_description": _text(graph.doc_string),
                "graph_name": _text(graph.name),
                "producer_name": _text(model.producer_name),
                "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
            },
        }


def _text(field: str | bytes) -> str:
    """Protocol buffers give bytes for a string that is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def _type(kind: onnx.TypeProto) -> str:
    if not kind.HasField("tensor_type"):
        return (kind.WhichOneof("value") or "unknown").removesuffix("_type")
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    names |= {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.DOUBLE: "float64"}
    return names.get(kind.tensor_type.elem_type, "unknown")


def _port(port: onnx.ValueInfoProto) -> tuple[str, list[int | str | None] | None]:
    """Its name, and a number, a name or None for each size. An unknown rank is None too."""
    tensor = port.type.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _text(dim.dim_param) or None
        for dim in tensor.shape.dim
    ]
    return _text(port.name), shape if tensor.HasField("shape") else None

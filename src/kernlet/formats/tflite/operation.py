"""What a converter knows about the operation that it converts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tflite
from flatbuffers import flexbuffers

from kernlet.core.errors import ModelError, UnsupportedError
from kernlet.formats.tflite.tensors import Tensor, enum_names, vector
from kernlet.graph.value import Value
from kernlet.ops.activations import Activation

_EMPTY_TABLE = (b"\x04\x00\x04\x00\x04\x00\x00\x00", 4)  # every field has its default
_ACTIVATION_NAMES = enum_names(tflite.ActivationFunctionType)
ACTIVATIONS: dict[str, Activation | None] = {
    "NONE": None,
    "RELU": Activation("relu"),
    "TANH": Activation("tanh"),
    "RELU6": Activation("clip", low=0, high=6),
    "RELU_N1_TO_1": Activation("clip", low=-1, high=1),
}


class Operation(NamedTuple):
    record: tflite.Operator
    outputs: Sequence[Tensor]
    call: Callable[[int, Sequence[Value]], list[Value]]  # converts another subgraph, given its inputs

    def options(self, kind: Any) -> Any:
        """The builtin options, as an instance of the schema's class `kind`."""
        record, options = self.record, kind()
        if hasattr(tflite.BuiltinOptions, kind.__name__):
            union, held, table = tflite.BuiltinOptions, record.BuiltinOptionsType(), record.BuiltinOptions()
        else:  # the first union is full
            union, held, table = (
                tflite.BuiltinOptions2,
                record.BuiltinOptions2Type(),
                record.BuiltinOptions2(),
            )
        given = table is not None and held == getattr(union, kind.__name__)
        options.Init(*((table.Bytes, table.Pos) if given else _EMPTY_TABLE))
        return options

    def custom_bytes(self) -> bytes:
        return vector(self.record.CustomOptionsAsNumpy()).tobytes()

    def custom_options(self) -> dict[str, Any]:
        return flexbuffers.Loads(self.custom_bytes())


def fused_activation(options: Any) -> Activation | None:
    code = options.FusedActivationFunction()
    name = _ACTIVATION_NAMES.get(code, code)
    if name not in ACTIVATIONS:
        raise UnsupportedError(f"the fused activation {name}")
    return ACTIVATIONS[name]


def padding_name(code: int) -> str:
    if code not in (tflite.Padding.SAME, tflite.Padding.VALID):
        raise ModelError(f"a node has the padding number {code}, expected SAME or VALID")
    return "same" if code == tflite.Padding.SAME else "valid"

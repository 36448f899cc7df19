from types import ModuleType

import kernlet.onnxruntime as ours
from kernlet.onnxruntime import errors
from kernlet.stand_ins import register

_state = ModuleType("onnxruntime.capi.onnxruntime_pybind11_state")
vars(_state).update({name: x for name, x in (vars(ours) | vars(errors)).items() if name[0] != "_"})
register(
    {
        "onnxruntime": ours,
        "onnxruntime.capi": ModuleType("onnxruntime.capi"),
        "onnxruntime.capi.onnxruntime_inference_collection": ours,
        "onnxruntime.capi.onnxruntime_pybind11_state": _state,
        "onnxruntime.capi._pybind_state": _state,
    }
)

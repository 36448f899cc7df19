import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType

import kernlet.onnxruntime as ours
from kernlet.onnxruntime import errors
from kernlet.stand_ins import register

# The original's tools, such as `onnxruntime.quantization`, are plain Python, and then run on Kernlet too.
_elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
if _original := PathFinder.find_spec("onnxruntime", _elsewhere):
    ours.__path__ += _original.submodule_search_locations or ()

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

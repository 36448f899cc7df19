"""How each runtime runs a model, for comparisons alone. Nothing here imports one before it is asked for.

Each function gives a callable from a list of arrays to the results. `arrays` are like those of every call, or
None if their shapes will change.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

Arrays: TypeAlias = Sequence[np.ndarray]
Run: TypeAlias = Callable[[Arrays], Any]

_MODULES = {
    "onnxruntime": ["onnxruntime"],
    "litert": ["ai_edge_litert", "tflite_runtime"],
    "openvino": ["openvino"],
}


class NotApplicable(Exception):
    """The library does not take this kind of model."""


def _installed(peer: str) -> str | None:
    return next((name for name in _MODULES[peer] if importlib.util.find_spec(name)), None)


def installed_peers() -> list[str]:
    return list(filter(_installed, _MODULES))


def _is_tflite(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(8)[4:] == b"TFL3"


def kernlet(path: str, threads: int, precision: str | None, arrays: Arrays | None, **options: Any) -> Run:
    import kernlet as kl

    model = kl.load(path, threads=threads, precision=precision, **options)
    shapes = {name: array.shape for name, array in zip(model.inputs, arrays or (), strict=False)}
    if any(model.inputs[name].shape != shape for name, shape in shapes.items()):
        options["shapes"] = shapes
        model = kl.load(path, threads=threads, precision=precision, **options)
    return lambda arrays: model(*arrays)


def onnxruntime(
    path: str, threads: int, precision: str | None, arrays: Arrays | None, exact: bool = False
) -> Run:
    if _is_tflite(path) or precision:
        raise NotApplicable
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # By default its 8-bit products saturate on x86 processors without VNNI, which is faster.
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def openvino(path: str, threads: int, precision: str | None, arrays: Arrays | None) -> Run:
    import openvino as ov

    # Left alone, it picks bfloat16 where the processor has it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "bf16" if precision else "f32"}
    core = ov.Core()
    model = core.read_model(path)
    if arrays:
        model.reshape({position: list(array.shape) for position, array in enumerate(arrays)})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True).to_tuple()


def litert(path: str, threads: int, precision: str | None, arrays: Arrays | None) -> Run:
    if not _is_tflite(path) or precision or not arrays:
        raise NotApplicable
    module = importlib.import_module(f"{_installed('litert') or 'ai_edge_litert'}.interpreter")
    interpreter = module.Interpreter(path, num_threads=threads)
    inputs = [details["index"] for details in interpreter.get_input_details()]
    outputs = [details["index"] for details in interpreter.get_output_details()]
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()

    def run(arrays: Arrays) -> list[np.ndarray]:
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


MODEL_RUNNERS: dict[str, Callable[..., Run]] = {
    "kernlet": kernlet,
    "onnxruntime": onnxruntime,
    "litert": litert,
    "openvino": openvino,
}

"""How each library runs a model.

Each function gives a callable from a list of arrays to the results. `arrays` are like those of every call, or
None if their shapes will change.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np


class NotApplicable(Exception):
    """The library does not take this kind of model."""


def kernlet(path, threads, precision, arrays):
    import kernlet as kl

    model = kl.load(path, threads=threads, precision=precision)
    shapes = arrays and {name: array.shape for name, array in zip(model.inputs, arrays, strict=True)}
    if shapes and any(info.shape != shapes[name] for name, info in model.inputs.items()):
        model = kl.load(path, threads=threads, precision=precision, shapes=shapes)
    return lambda arrays: model(*arrays)


def onnxruntime(path, threads, precision, arrays, exact=False):
    import onnxruntime as ort

    if not path.endswith(".onnx") or precision:
        raise NotApplicable
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # By default its 8-bit products saturate on x86 processors without VNNI, which is faster.
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def openvino(path, threads, precision, arrays):
    import openvino as ov

    # Left alone, it picks bfloat16 where the processor has it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "bf16" if precision else "f32"}
    core = ov.Core()
    model = core.read_model(path)
    if arrays:
        model.reshape({position: list(array.shape) for position, array in enumerate(arrays)})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True).to_tuple()


def litert(path, threads, precision, arrays):
    from ai_edge_litert.interpreter import Interpreter

    if not path.endswith(".tflite") or precision or not arrays:
        raise NotApplicable
    interpreter = Interpreter(path, num_threads=threads)
    inputs = [details["index"] for details in interpreter.get_input_details()]
    outputs = [details["index"] for details in interpreter.get_output_details()]
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()

    def run(arrays):
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def ncnn(path, threads, precision, arrays):
    import ncnn

    if not path.endswith(".onnx") or precision or not arrays or arrays[0].ndim != 4 or len(arrays[0]) != 1:
        raise NotApplicable
    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
        setattr(net.opt, f"use_{option}", False)
    converted = _converted_for_ncnn(Path(path).resolve(), arrays[0].shape)
    if net.load_param(f"{converted}.param") or net.load_model(f"{converted}.bin"):
        raise NotApplicable

    def run(arrays):
        extractor = net.create_extractor()
        extractor.input(net.input_names()[0], ncnn.Mat(arrays[0][0]))
        return [np.array(extractor.extract(name)[1]) for name in sorted(net.output_names())]

    return run


def _converted_for_ncnn(path, shape):
    folder = Path("build/ncnn").resolve() / path.stem
    if not folder.exists():
        folder.mkdir(parents=True)
        for file in path.parent.glob(f"{path.name}*"):  # with its external data
            (folder / file.name).symlink_to(file)
        outputs = ["ncnnparam=model.param", "ncnnbin=model.bin", "fp16=0"]
        command = [Path(sys.executable).with_name("pnnx"), path.name, f"inputshape={list(shape)}", *outputs]
        subprocess.run(command, cwd=folder, capture_output=True, check=False)
    if not (folder / "model.bin").exists():
        raise NotApplicable
    return folder / "model"


MODEL_RUNNERS = {runner.__name__: runner for runner in (kernlet, onnxruntime, litert, openvino, ncnn)}

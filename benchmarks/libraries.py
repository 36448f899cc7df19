"""The runtimes of `kernlet bench`, and ncnn, which needs its models converted first."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from kernlet.measure import libraries
from kernlet.measure.libraries import NotApplicable, kernlet, litert, onnxruntime, openvino

__all__ = ["MODEL_RUNNERS", "NotApplicable", "kernlet", "litert", "ncnn", "onnxruntime", "openvino"]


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


MODEL_RUNNERS = libraries.MODEL_RUNNERS | {"ncnn": ncnn}

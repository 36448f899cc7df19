"""Writes small ONNX files from ONNX's own text form, and runs files in ONNX Runtime."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import kernlet as kl
from kernlet.compiler import planner
from kernlet.formats.onnx import read
from kernlet.kernels.terms import Contraction

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
FLOAT_TOLERANCE = 1e-4  # of the largest output


def proto(text, opset=18, **weights):
    """`text` is a graph such as "(float[N, 3] x) => (y) { y = Add(x, w) }", and then any functions."""
    imports = f'["" : {opset}, "com.microsoft" : 1, "local" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> graph {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()
    )
    return model


def file(text, opset=18, **weights):
    return proto(text, opset, **weights).SerializeToString()


def light_graph(name):
    """One of the onnx package's, with random weights that keep the signal's size from layer to layer."""
    model, generator = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(0)
    shapes = {one.name: numpy_helper.to_array(one).tolist() for one in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        weights = generator.random(shape, np.float32) - 0.5
        fan_in = math.prod(shape[1:])
        weights = weights * math.sqrt(24 / fan_in) if fan_in > 1 else weights * 0.2 + 0.6
        model.graph.initializer.append(numpy_helper.from_array(weights, node.output[0]))
        model.graph.node.remove(node)
    model.ir_version = max(model.ir_version, 4)  # before that, weights must also be inputs
    # A softmax could hide all but the largest of its inputs.
    last = model.graph.node[-1]
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(last.input[0]))
    return model.SerializeToString()


def scheduled(model, device, without=()):
    """The jobs of a model's plan, each with its kernels."""
    return planner.schedule(read(model), device.target, without=without)


def contractions(model, device, without=()):
    return [job.anchor for job, _ in scheduled(model, device, without) if isinstance(job.anchor, Contraction)]


def session(model, optimised=False):
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    # Its 8-bit products saturate on x86 CPUs that lack VNNI. This asks the optimiser to prevent that.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model if isinstance(model, bytes) else os.fspath(model), options)


def assert_close(actual, expected, tolerance=FLOAT_TOLERANCE, steps=0):
    """Floats within `tolerance` of the largest expected, and integers within `steps`."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        allowed = tolerance * np.abs(theirs).max(initial=0) if ours.dtype.kind == "f" else steps
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=0, atol=allowed)


def assert_as_onnxruntime(model, device, *calls, **tolerances):
    """Each call is a list of inputs. Gives the Program, which served them all."""
    program, oracle = kl.load(model, device=device), session(model)
    for inputs in calls:
        feeds = dict(zip(program.inputs, inputs, strict=True))
        assert_close(program.run(feeds).values(), oracle.run(None, feeds), **tolerances)
    return program

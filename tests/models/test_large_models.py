"""The large models against ONNX Runtime. `make test-models` exports them first, with export.py."""

import functools
from pathlib import Path

import numpy as np
import onnx
import pytest
import skimage.data
from harness import floats, integers
from onnx import numpy_helper
from onnx_files import assert_as_onnxruntime, light_graph, session
from PIL import Image

import kernlet as kl

FOLDER = Path(__file__).parents[2] / "build" / "models"
CLASSIFIER_STEPS = 8  # runtimes' own sets of kernels differ by up to 7
BATCHES_AND_LENGTHS = [(1, 64), (1, 1), (3, 17), (2, 128), (8, 5)]


def photograph(name, height=224, width=224):
    image = Image.fromarray(getattr(skimage.data, name)()).resize((width, height), Image.Resampling.BILINEAR)
    return ((np.asarray(image, np.float32) / 255 - 0.45) / 0.225).transpose(2, 0, 1)[None]


def sentences(batch, length):
    """Tokens, a mask under which each sentence is shorter than the one before, and token types."""
    tokens = integers(batch, length, dtype="int64", low=1000, high=20000)
    mask = np.arange(length) < np.maximum(length - np.arange(batch), 1)[:, None]
    return [tokens, mask.astype(np.int64), np.zeros_like(tokens)]


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "mobilenetv2", "mobilenetv3_large", "efficientnet_b0", "vit"]
)
def test_a_classifier(name, device):
    assert_as_onnxruntime(FOLDER / f"{name}.onnx", device, [photograph("chelsea")])


@pytest.mark.parametrize("name", ["bvlc_alexnet", "inception_v1", "shufflenet", "densenet121"])
def test_a_light_graph(name, device):
    assert_as_onnxruntime(light_graph(name), device, [floats(1, 3, 224, 224)])


def test_detr(device):
    assert_as_onnxruntime(FOLDER / "detr.onnx", device, [photograph("astronaut", 320, 416)])


def test_whispers_encoder(device):
    assert_as_onnxruntime(FOLDER / "whisper_encoder.onnx", device, [floats(1, 80, 3000)])


@pytest.mark.parametrize("name", ["minilm", "fused/minilm"])
def test_minilm_at_several_shapes(name, device):
    calls = [sentences(*shape) for shape in BATCHES_AND_LENGTHS]
    assert_as_onnxruntime(FOLDER / f"{name}.onnx", device, *calls)


def test_quantized_minilm_at_several_shapes(device):
    """A last digit can change how a number is quantized, so ONNX Runtime's two paths set the tolerance."""
    path = FOLDER / "minilm_quantized.onnx"
    model = kl.load(path, device=device)
    calls = [dict(zip(model.inputs, sentences(*shape), strict=True)) for shape in BATCHES_AND_LENGTHS]
    plain, optimised = (
        [one.run(None, feeds)[0] for feeds in calls] for one in map(session, [path] * 2, [0, 1])
    )
    spread = max(np.abs(a - b).max() for a, b in zip(plain, optimised, strict=True))
    for feeds, expected in zip(calls, plain, strict=True):
        np.testing.assert_allclose(model(*feeds.values()), expected, rtol=0, atol=2 * spread)


@pytest.mark.parametrize("name", ["minilm", "minilm_quantized"])
def test_a_new_shape_compiles_nothing(name, device, compilations):
    model = kl.load(FOLDER / f"{name}.onnx", device=device)
    compilations.clear()
    for batch, length in [(1, 9), (4, 33), (2, 2)]:
        assert model(*sentences(batch, length)).shape == (batch, length, 384)
    assert not compilations


@functools.cache
def output_scale(path):
    graph = onnx.load(path).graph
    return next(numpy_helper.to_array(w) for w in graph.initializer if w.name == graph.node[-1].input[1])


@pytest.mark.parametrize(("name", "optimised"), [("resnet18_qdq", False), ("resnet18_qoperator", True)])
def test_a_quantized_classifier(name, optimised, device):
    """Each against the path on which ONNX Runtime's integers neither saturate nor overflow."""
    path = FOLDER / f"{name}.onnx"
    model, oracle = kl.load(path, device=device), session(path, optimised)
    for x in map(photograph, ["chelsea", "coffee"]):
        actual, (expected,) = model(x), oracle.run(None, {"input": x})
        assert np.rint(np.abs(actual - expected).max() / output_scale(path)) <= CLASSIFIER_STEPS
        assert actual.argmax() == expected.argmax()

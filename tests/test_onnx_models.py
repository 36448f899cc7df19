"""Whole networks against ONNX Runtime."""

from pathlib import Path

import numpy as np
import pytest
from harness import floats
from onnx_files import assert_as_onnxruntime, light_graph
from PIL import Image

MODELS = Path(__file__).parents[2] / "shared" / "models"


@pytest.mark.skipif(not MODELS.is_dir(), reason=f"{MODELS} does not exist")
def test_ultraface_finds_faces(device):
    picture = Image.open(MODELS / "samples" / "face.jpg").convert("RGB")
    pixels = np.asarray(picture.resize((320, 240), Image.Resampling.BILINEAR), np.float32)
    x = ((pixels - 127) / 128).transpose(2, 0, 1)[None]
    model = assert_as_onnxruntime(MODELS / "version-RFB-320.onnx", device, [x])
    assert list(model.inputs) == ["input"]  # the file lists its weights too
    assert (model.run({"input": x})["scores"][..., 1] > 0.7).sum() >= 4


def test_squeezenet(device):
    assert_as_onnxruntime(light_graph("squeezenet"), device, [floats(1, 3, 224, 224)])

"""GPT-2 with its cache, and a Piper voice, against ONNX Runtime."""

from pathlib import Path

import numpy as np
from generation import PROMPT, greedy_tokens, piper_inputs
from onnx_files import assert_as_onnxruntime, session

import kernlet as kl

FOLDER = Path(__file__).parents[2] / "build" / "models" / "generators"
AUDIO_TOLERANCE = 2**-10  # of the peak; ONNX Runtime's own two paths differ by a fifth of this


def test_gpt2_generates_the_same_tokens(device, compilations):
    model, oracle = (
        kl.load(FOLDER / "gpt2.onnx", device=device),
        session(FOLDER / "gpt2.onnx", optimised=True),
    )
    compilations.clear()
    count = 48 if device.kind == "cpu" or device.is_gpu else 6  # a software driver takes seconds for each
    expected = greedy_tokens(
        lambda inputs: oracle.run(None, dict(zip(model.inputs, inputs, strict=True))), PROMPT, count
    )
    assert greedy_tokens(lambda inputs: model(*inputs), PROMPT, count) == expected
    assert len(set(expected)) > count // 3
    assert not compilations


def test_piper_gives_the_same_audio(device, compilations):
    calls = [piper_inputs(count) for count in ((40, 7) if device.kind == "cpu" or device.is_gpu else (3,))]
    model = assert_as_onnxruntime(FOLDER / "piper.onnx", device, *calls, tolerance=AUDIO_TOLERANCE)
    compilations.clear()
    first, second = (model(*piper_inputs(2, noise=0.7)) for _ in range(2))
    assert np.isfinite(first).all() and not np.array_equal(first, second)
    assert not compilations

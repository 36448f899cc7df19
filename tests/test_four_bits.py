"""Weights of four bits."""

import numpy as np
from harness import Case, check, each, floats, integers, refused

import kernlet as kl
from kernlet.api.configure import _graph
from kernlet.compiler import planner

PACKED, SCALES = integers(19, 3, 8, dtype="uint8"), floats(19, 3) / 8
ZEROS, BIAS = integers(19, 3, dtype="uint8", high=15), floats(19)


def unpacked(weight, scales, zeros=8):
    steps = np.stack([weight & 15, weight >> 4], 3).reshape(*scales.shape, -1).astype(np.float32)
    return (
        ((steps - np.expand_dims(zeros, -1)) * scales[..., None]).reshape(len(weight), -1).astype(np.float32)
    )


CASES = [
    Case(
        "any number of rows, and a short last block",
        lambda x: kl.linear_4bit(x, PACKED, SCALES, ZEROS, BIAS, activation="relu"),
        [floats(1, 1, 45)],
        lambda x: np.maximum(x @ unpacked(PACKED, SCALES, ZEROS)[:, :45].T + BIAS, 0),
        atol=1e-5,
        again=[[floats(1, rows, 45)] for rows in (0, 3, 4, 33)],
    ),
    Case(
        "halves, with weights as inputs",
        kl.linear_4bit,
        [floats(2, 48, dtype="float16"), PACKED, SCALES.astype("float16")],
        lambda x, weight, scales: (x.astype(np.float32) @ unpacked(weight, scales).T).astype("float16"),
        rtol=1e-3,
        atol=1e-4,
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


def test_quantizing_loses_at_most_a_step():
    weight = floats(5, 70)
    weight[1] = 0
    packed, scales = kl.quantize_4bit(weight)
    assert packed.shape == (5, 3, 16)
    error = np.abs(unpacked(packed, scales) - np.pad(weight, [(0, 0), (0, 26)])).reshape(5, 3, 32)
    assert (error <= np.abs(scales)[..., None]).all() and np.median(error) < 1 / 32


def test_weights_stay_packed():
    weight, scales = integers(512, 8, 32, dtype="uint8"), floats(512, 8)
    graph = _graph(lambda x: kl.linear_4bit(x, weight, scales), [kl.TensorInfo(("rows", 512), "float32")], {})
    assert planner.plan(graph, kl.device("cpu")).constants.nbytes < weight.nbytes + scales.nbytes + 1024


def test_refusals():
    refused(kl.linear_4bit, floats(2, 32), PACKED, SCALES, match="32 inputs for 3 blocks of 16")
    refused(kl.linear_4bit, floats(2, 48), PACKED, SCALES[:, :2], match="scales of shape")

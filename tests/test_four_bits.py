"""Weights of four bits."""

import ml_dtypes
import numpy as np
import pytest
from harness import Case, check, each, floats, integers, refused
from onnx_files import assert_as_onnxruntime, file

import kernlet as kl
from kernlet.api.configure import _graph
from kernlet.compiler import planner
from kernlet.formats.onnx import read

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


def test_dequantizing():
    np.testing.assert_array_equal(kl.dequantize_4bit(PACKED, SCALES, ZEROS), unpacked(PACKED, SCALES, ZEROS))


NODES = {
    "MatMulNBits": "y = com.microsoft.MatMulNBits<K=45,N=19,block_size=16>(x, packed, scales, pairs)",
    "MatMul": "w = DequantizeLinear<axis=0, block_size=16>(columns, across) y = MatMul(x, w)",
    "Gemm": "w = DequantizeLinear<block_size=16>(rows,scales,zeros) y = Gemm<transB=1,alpha=2.0>(x,w,bias)",
    "Gather": "w = DequantizeLinear<block_size=16>(rows, scales, zeros) y = Gather(w, ids)",
    "GatherBlockQuantized": "y = com.microsoft.GatherBlockQuantized<block_size=16>(rows, ids, scales, zeros)",
    "a table of bytes": "y = com.microsoft.GatherBlockQuantized<block_size=16>(table, ids, scales, pairs)",
    "one scale for each row": "w = DequantizeLinear<axis=0>(rows, bias) y = Gather(w, ids)",
}


def onnx_file(nodes):
    return file(
        f"(float[N, 45] x, int64[2, 3] ids) => (y) {{ {nodes} }}",
        21,
        packed=PACKED,
        table=PACKED.reshape(19, 24),
        scales=SCALES,
        across=SCALES.T,
        bias=BIAS,
        pairs=integers(19, 2, dtype="uint8"),
        zeros=ZEROS.astype(ml_dtypes.uint4),
        rows=integers(19, 45, low=0, high=15).astype(ml_dtypes.uint4),
        columns=integers(45, 19, low=-8, high=7).astype(ml_dtypes.int4),
    )


@pytest.mark.parametrize("name", NODES)
def test_as_onnxruntime(name):
    model, ids = onnx_file(NODES[name]), integers(2, 3, dtype="int64", low=-19, high=18)
    assert_as_onnxruntime(model, "cpu", [floats(1, 45), ids], [floats(9, 45), ids])
    if name != "one scale for each row":
        assert planner.plan(read(model), kl.device("cpu")).constants.nbytes < 19 * 45 * 1.5


def test_other_uses_of_the_onnx_types_are_refused():
    with pytest.raises(kl.UnsupportedError, match="int4"):
        kl.load(onnx_file("y = QuantizeLinear<block_size=16>(x, scales, zeros)"))

"""The founding operators on the CPU, against NumPy, PyTorch, ONNX Runtime and OpenVINO.

python benchmarks/operators.py [--threads N] [--only TEXT] [--peers numpy torch ...]
"""

import argparse
import tempfile
from functools import partial

import libraries
import numpy as np
from race import Race, report, summarise, within

# From 1 KB to 100 MB of float32.
SHAPES = [(1, 8, 4, 8), (1, 24, 20, 33), (1, 96, 55, 55), (32, 96, 55, 55), (6, 250, 129, 129)]
QUANTS = [(0.1, 128), (0.07, 120), (0.2, 125)]  # of both operands and the result
NAMES = [
    "subtract relu",
    "subtract quantized",
    "bias_add",
    "lrn",
    "sum axis 1",
    "sum axis 3",
    "argmax axis 1",
]


def operands(name, shape):
    random = np.random.default_rng(0)
    if name == "subtract quantized":
        return [random.integers(0, 256, shape, np.uint8) for _ in range(2)]
    shapes = {"subtract relu": [shape, shape], "bias_add": [shape, shape[-1:]]}.get(name, [shape])
    return [random.random(one, np.float32) * 2 - 1 for one in shapes]


def with_kernlet(name, threads, a, b=None):
    import os

    os.environ["KERNLET_THREADS"] = str(threads)
    import kernlet as kl

    if name == "subtract quantized":
        *quants, quant = (kl.Quant(*quant) for quant in QUANTS)
        a, b = (kl.tensor(array, quant=one) for array, one in zip((a, b), quants, strict=True))
    return {
        "subtract relu": lambda: kl.subtract(a, b, activation="relu"),
        "subtract quantized": lambda: kl.subtract(a, b, quant=quant),
        "bias_add": lambda: kl.bias_add(a, b),
        "lrn": lambda: kl.lrn(a, size=5),
        "sum axis 1": lambda: kl.sum(a, axis=1),
        "sum axis 3": lambda: kl.sum(a, axis=3),
        "argmax axis 1": lambda: kl.argmax(a, axis=1),
    }[name]


def with_numpy(name, threads, a, b=None):
    def lrn():
        squares = np.pad(a * a, ((0, 0), (2, 2), (0, 0), (0, 0)))
        return a * (1 + 1e-4 / 5 * sum(squares[:, i : i + a.shape[1]] for i in range(5))) ** -0.75

    def subtract_quantized():
        (a_scale, a_zero), (b_scale, b_zero), (scale, zero) = QUANTS
        real = (a - np.float32(a_zero)) * np.float32(a_scale) - (b - np.float32(b_zero)) * np.float32(b_scale)
        return np.clip(np.rint(real / np.float32(scale)) + zero, 0, 255).astype(np.uint8)

    return {
        "subtract relu": lambda: np.maximum(a - b, 0),
        "subtract quantized": subtract_quantized,
        "bias_add": lambda: a + b,
        "lrn": lrn,
        "sum axis 1": lambda: a.sum(1),
        "sum axis 3": lambda: a.sum(3),
        "argmax axis 1": lambda: a.argmax(1),
    }[name]


def with_torch(name, threads, *arrays):
    import torch

    if name == "subtract quantized":
        raise libraries.NotApplicable
    torch.set_num_threads(threads)
    a, b = torch.from_numpy(arrays[0]), torch.from_numpy(arrays[-1])
    return {
        "subtract relu": lambda: (a - b).relu_(),
        "bias_add": lambda: a + b,
        "lrn": lambda: torch.nn.functional.local_response_norm(a, 5),
        "sum axis 1": lambda: a.sum(1),
        "sum axis 3": lambda: a.sum(3),
        "argmax axis 1": lambda: a.argmax(1),
    }[name]


def with_onnx(runner, name, threads, *arrays):
    import onnx

    constants = "".join(
        f"s{i} = Constant<value = float {{{scale}}}>() z{i} = Constant<value = uint8 {{{zero}}}>() "
        for i, (scale, zero) in enumerate(QUANTS)
    )
    result, body = {
        "subtract relu": ("float", "d = Sub(a, b) y = Relu(d)"),
        "subtract quantized": (
            "uint8",
            constants + "p = DequantizeLinear(a, s0, z0) q = DequantizeLinear(b, s1, z1) "
            "d = Sub(p, q) y = QuantizeLinear(d, s2, z2)",
        ),
        "bias_add": ("float", "y = Add(a, b)"),
        "lrn": ("float", "y = LRN<size = 5>(a)"),
        "sum axis 1": ("float", "y = ReduceSum<axes = [1]>(a)"),
        "sum axis 3": ("float", "y = ReduceSum<axes = [3]>(a)"),
        "argmax axis 1": ("int64", "y = ArgMax<axis = 1>(a)"),
    }[name]
    kind = "uint8" if result == "uint8" else "float"
    inputs = ", ".join(
        f"{kind}{list(array.shape)} {letter}" for array, letter in zip(arrays, "ab", strict=False)
    )
    text = f'<ir_version: 7, opset_import: ["": 12]> g ({inputs}) => ({result}[?,?,?,?] y) {{ {body} }}'
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(onnx.parser.parse_model(text), file.name)
        return partial(runner(file.name, threads, None, arrays), list(arrays))


BUILDERS = {
    "kernlet": with_kernlet,
    "numpy": with_numpy,
    "torch": with_torch,
    "onnxruntime": partial(with_onnx, libraries.onnxruntime),
    "openvino": partial(with_onnx, libraries.openvino),
}


def build(library, name, shape, threads):
    return BUILDERS[library](name, threads, *operands(name, shape))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="")
    parser.add_argument("--peers", nargs="+", default=list(BUILDERS)[1:])
    options = parser.parse_args()
    race, ratios = Race(), []
    for name, shape in ((name, shape) for name in NAMES for shape in SHAPES):
        if options.only in (label := f"{name} {shape}"):
            entrants = {
                one: partial(build, one, name, shape, options.threads) for one in ["kernlet", *options.peers]
            }
            ratios.append(report(label, race.run(entrants, within(2e-5, steps=int("quantized" in name)))))
    summarise(ratios)


if __name__ == "__main__":
    main()

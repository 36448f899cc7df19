"""Every call on the page for users of the Arm Compute Library, and the operators that only it needs."""

import re
from pathlib import Path

import numpy as np
import pytest
from harness import Case, Quantized, check, each, floats, integers, on_device, quantized, refused

import kernlet as kl

TYPES = {"F": ["float32", "float16"], "BF16": ["bfloat16"], "Q": ["Quint8", "Qint8"], "Q16": ["Qint16"]}
TYPES |= {"QU16": ["Quint16"], "U8": ["uint8"], "S8": ["int8"], "S16": ["int16"], "S32": ["int32"]}
TYPES["any"] = [one for several in TYPES.values() for one in several]
SHAPES = {
    **dict.fromkeys(["x", "y"], (1, 4, 6, 6)),
    **dict.fromkeys(["a", "b", "boxes"], (4, 4)),
    **dict.fromkeys(["bias", "mean", "variance", "gamma", "beta"], (4,)),
    **dict.fromkeys(["hidden", "cell"], (1, 4)),
    **dict.fromkeys(["factor", "addend"], (6,)),
    **{"v": (1, 4, 4, 4, 4), "w": (4, 4, 3, 3), "pairs": (4, 6, 2), "sequence": (1, 1, 4)},
    **{"gates": (16, 4), "norms": (16,)},
}
OTHERS = {"mask": integers(6, dtype="uint8", high=1), "images": np.zeros(4, np.int32), "sums": integers(5)}
PAGE = (Path(__file__).parents[1] / "docs" / "acl.md").read_text("utf-8")
ROWS = re.findall(r"^\| (.*?) \| (`kl\..*) \| (.*) \|$", PAGE, re.MULTILINE)


def operand(name, kind):
    if not kind.startswith("Q"):
        return floats(*SHAPES[name], low=1, high=3).astype(kl.TensorInfo((), kind).dtype)
    dtype = {"bias": "int32", "cell": "int16"}.get(name, kind[1:])
    return Quantized.of(floats(*SHAPES[name], low=1, high=3), kl.Quant(0.05), dtype)


def as_function(calls, kind):
    """The row's calls as one function with a list of results, and its inputs."""
    texts = re.findall(r"`(kl\.[^`]*)`", calls)
    inputs = {
        name: on_device(operand(name, kind), "cpu")
        for name in SHAPES
        if re.search(rf"\b{name}\b(?!=)", calls)
    }

    def function(*tensors):
        results = [
            eval(text, {"kl": kl, **OTHERS, **dict(zip(inputs, tensors, strict=True))}) for text in texts
        ]
        return [one for result in results for one in (result if isinstance(result, tuple) else [result])]

    return function, list(inputs.values())


def kinds(types):
    return [kind for word in types.split() for kind in TYPES[word]]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_a_row_takes_its_types_and_runs(row):
    for kind in kinds(row[2]):
        function, inputs = as_function(row[1], kind)
        assert kl.validate(function, *(x.info for x in inputs)).message == "", kind
    results = kl.configure(function, *(x.info for x in inputs))(*inputs)
    for result in results if isinstance(results, tuple) else [results]:
        assert np.prod(result.shape) > 0 and not np.isnan(np.asarray(result, np.float32)).any()


def test_the_page_lists_every_function():
    assert len({name for row in ROWS for name in row[0].split(", ")}) == 96


def unpooled(x):
    peaks = x.reshape(2, 3, 2, 2, 2, 3).max((2, 4)).repeat(2, 1).repeat(2, 2)
    return np.where(x == peaks, x, 0)


def folded(filters, offset, mean, variance, weight, bias):
    factor = weight / np.sqrt(variance + np.float32(1e-5))
    return filters * factor[:, None], (offset - mean) * factor + bias


CASES = [
    Case(
        "scaled_multiply",
        lambda a, b: (
            kl.scaled_multiply(a, b, 1 / 255, rounding="nearest", overflow="saturate"),
            kl.scaled_multiply(a, b, 1 / 8, dtype="int32"),
        ),
        [integers(70, dtype="int16"), integers(70, dtype="int16", low=-400, high=400)],
        lambda a, b: (
            np.rint(a * b.astype(float) / 255).clip(-32768, 32767).astype(np.int16),
            (a * b.astype(float) / 8).astype(np.int32),
        ),
    ),
    Case(
        "quantized products",
        lambda a, b, c: (kl.scaled_multiply(a, b, 0.25), *kl.add_multiply_add(a, b, c, b, activation="relu")),
        [quantized(40, dtype="int8", seed=seed) for seed in range(3)],
        lambda a, b, c: tuple(
            Quantized.of(x, a.quant, "int8")
            for x in (
                a.real * b.real / 4,
                a.real + b.real,
                np.maximum((a.real + b.real) * c.real + b.real, 0),
            )
        ),
    ),
    Case(
        "max_unpool",
        lambda x: kl.max_unpool(
            *kl.max_pool2d(x, 2, return_indices=True, layout="NHWC"), (6, 4), layout="NHWC"
        ),
        [floats(2, 6, 4, 3)],
        unpooled,
    ),
    Case(
        "fold_batch_norm",
        kl.fold_batch_norm,
        [floats(3, 5), *(floats(3, low=0.1, seed=i) for i in range(5))],
        folded,
        atol=1e-6,
    ),
    Case(
        "channel_shuffle",
        lambda x: kl.channel_shuffle(x, 2),
        [integers(2, 6, 5)],
        lambda x: x[:, [0, 3, 1, 4, 2, 5]],
    ),
    Case("full", lambda: kl.full((2, 3), -7, dtype="int16"), [], np.full((2, 3), -7, np.int16)),
    Case(
        "det",
        kl.det,
        [np.concatenate([floats(3, 7, 7), np.ones((1, 7, 7), np.float32)])],
        np.linalg.det,
        atol=1e-5,
    ),
]


@each(CASES)
def test_case(case):
    check(case, kl.device("cpu"))


def test_refusals():
    refused(lambda a: kl.scaled_multiply(a, a, 0.3), integers(3), match="1 over a whole number")
    refused(lambda a: kl.full(3, 300, dtype="uint8"), integers(3), match="value=300 for uint8")

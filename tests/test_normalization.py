"""Softmax and the normalisations."""

from functools import partial

import numpy as np
import pytest
from harness import LENGTHS, Case, Quantized, check, each, floats, integers, quantized, refused

import kernlet as kl


def in_float64(function):
    """Gives the result in the type of the first input."""

    def reference(*inputs):
        return function(*(x.astype(np.float64) for x in inputs)).astype(inputs[0].dtype)

    return reference


def lrn(x, axes, size=5, alpha=1e-4, beta=0.75, bias=1.0, scaled=True):
    total = x * x
    for axis in axes:
        padding = [((size - 1) // 2, size // 2) if other == axis else (0, 0) for other in range(x.ndim)]
        total = np.lib.stride_tricks.sliding_window_view(np.pad(total, padding), size, axis).sum(-1)
    return x / (bias + alpha / (size ** len(axes) if scaled else 1) * total) ** beta


def lrn_case(over, layout, axes, inputs, rtol=2e-6, **options):
    return Case(
        f"lrn over {over}, {layout}, {inputs[0].dtype}, {options}",
        partial(kl.lrn, over=over, layout=layout, **options),
        inputs[:1],
        in_float64(partial(lrn, axes=axes, **options)),
        rtol=rtol,
        again=[[x] for x in inputs[1:]],
    )


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def standardized(x, axis, epsilon=1e-5):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def case(name, function, inputs, reference, rtol=2e-6, atol=1e-6, **options):
    return Case(name, function, inputs, in_float64(reference), rtol=rtol, atol=atol, **options)


def channels(count, *, parameters):
    return [floats(count, low=0.5, high=2, seed=seed) for seed in range(parameters)]


IMAGES = [floats(2, c, h, w, low=-9, high=9) for c, h, w in [(7, 6, 19), (1, 1, 1), (3, 2, 33), (35, 3, 3)]]
HALVES = [image.astype(np.float16) for image in IMAGES[:1]]
EXTREMES = np.float32([1, np.nan, 1, 1, 1, 1e30, 1, 1, 0, 1e18]).reshape(1, 10)
WINDOWS = {
    "NCHW": {"channels": [1], "width": [3], "plane": [2, 3]},
    "NHWC": {"channels": [3], "width": [2], "plane": [1, 2]},
}
PROBABILITIES = kl.Quant(1 / 256, -128)

CASES = [
    *(
        lrn_case(over, layout, axes, IMAGES, alpha=0.3, beta=0.6, bias=1.5, scaled=layout == "NCHW")
        for layout, windows in WINDOWS.items()
        for over, axes in windows.items()
    ),
    lrn_case("channels", "NCHW", [1], IMAGES[:1]),
    lrn_case("channels", "NHWC", [3], IMAGES[:1], size=4, alpha=1),
    lrn_case("channels", "NCHW", [1], IMAGES[3:], size=21, alpha=1, bias=0),
    lrn_case("width", "NCHW", [3], IMAGES[:1], alpha=-1, beta=3, bias=-2),
    lrn_case("channels", "NCHW", [1], HALVES, rtol=1e-3, alpha=0.5),
    lrn_case("plane", "NHWC", [1, 2], HALVES, rtol=1e-3, size=3, alpha=0.5),
    Case(
        "lrn of NaN and of squares that overflow",
        partial(kl.lrn, size=3),
        [EXTREMES],
        partial(lrn, axes=[1], size=3),
        rtol=2e-5,
    ),
    Case(
        "lrn axis",
        partial(kl.lrn, size=3, alpha=3, beta=1, bias=1),
        [np.float32([1, 2, 3]).reshape(1, 3, 1, 1)],
        np.float32([1 / 6, 2 / 15, 3 / 14]).reshape(1, 3, 1, 1),
        rtol=2e-6,
    ),
    Case(
        "lrn of size 1",
        partial(kl.lrn, size=1, alpha=1, beta=1, bias=1),
        [np.full((1, 5, 1, 1), 2, np.float32)],
        np.full((1, 5, 1, 1), 0.4, np.float32),
        rtol=2e-6,
    ),
    case(
        "softmax",
        kl.softmax,
        [np.float32([[1000, 1001, 1002], [-np.inf, 0, 0]])],
        softmax,
        atol=0,
        again=[[floats(3, n, low=-5, high=5)] for n in (0, *LENGTHS, 5000)],
    ),
    case(
        "softmax over channels",
        partial(kl.softmax, axis=1, beta=-2),
        [floats(2, 5, 19)],
        lambda x: softmax(-2 * x, 1),
    ),
    case(
        "softmax over two axes",
        partial(kl.softmax, axis=(0, 2)),
        [floats(3, 4, 5)],
        lambda x: softmax(x, (0, 2)),
    ),
    case("softmax of halves", kl.softmax, [floats(2, 1001, dtype="float16")], softmax, rtol=1e-3, atol=0),
    case("log_softmax", kl.log_softmax, [floats(3, 37, low=-200, high=200)], log_softmax),
    Case(
        "quantized softmax",
        partial(kl.softmax, quant=PROBABILITIES),
        [quantized(4, 21, dtype="int8", scale=0.06, zero_point=11)],
        lambda x: Quantized.of(softmax(x.real), PROBABILITIES, "int8"),
    ),
    case(
        "layer_norm",
        kl.layer_norm,
        [floats(2, 3, 384), *channels(384, parameters=2)],
        lambda x, weight, bias: standardized(x, -1) * weight + bias,
        again=[[floats(2, 3, n), *channels(n, parameters=2)] for n in LENGTHS],
    ),
    case(
        "layer_norm over two axes",
        partial(kl.layer_norm, axis=(1, 2), epsilon=0.1),
        [floats(2, 3, 7), floats(3, 7)],
        lambda x, weight: standardized(x, (1, 2), 0.1) * weight,
    ),
    Case("half variance", kl.layer_norm, [np.float16([300, -300] * 64)], np.float16([1, -1] * 64)),
    case(
        "rms_norm",
        kl.rms_norm,
        [floats(3, 33), floats(33)],
        lambda x, weight: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * weight,
    ),
    case(
        "l2_normalize",
        partial(kl.l2_normalize, axis=0),
        [floats(7, 3) * np.float32([1, 0, 50])],
        lambda x: x / np.maximum(np.linalg.norm(x, axis=0), 1e-12),
    ),
    case(
        "batch_norm",
        kl.batch_norm,
        [floats(2, 5, 7), *channels(5, parameters=4)],
        lambda x, mean, variance, weight, bias: ((x.mT - mean) / np.sqrt(variance + 1e-5) * weight + bias).mT,
    ),
    case(
        "instance_norm",
        partial(kl.instance_norm, layout="NHWC"),
        [floats(2, 5, 7, 3), *channels(3, parameters=2)],
        lambda x, weight, bias: standardized(x, (1, 2)) * weight + bias,
    ),
    case(
        "group_norm",
        lambda x, weight, bias: kl.group_norm(x, 3, weight, bias),
        [floats(2, 6, 11), *channels(6, parameters=2)],
        lambda x, weight, bias: (standardized(x.reshape(2, 3, -1), 2).reshape(x.shape).mT * weight + bias).mT,
        again=[[floats(2, 12, 5), *channels(12, parameters=2)]],
    ),
    case(
        "group_norm, channels last",
        partial(kl.group_norm, groups=2, layout="NHWC"),
        [floats(2, 3, 3, 6)],
        lambda x: standardized(x.reshape(2, 9, 2, 3), (1, 3)).reshape(x.shape),
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (partial(kl.lrn, size=0), IMAGES[:1], "lrn: got size=0, expected at least 1"),
        (
            partial(kl.lrn, over="height"),
            IMAGES[:1],
            "got over='height', expected one of 'channels', 'width'",
        ),
        (partial(kl.lrn, size=10**12), IMAGES[:1], "got size=1000000000000, expected at most 32768"),
        (partial(kl.lrn, layout="CHWN"), IMAGES[:1], "got layout='CHWN'"),
        (partial(kl.lrn, beta=None), IMAGES[:1], "got beta=None, expected a number"),
        (partial(kl.lrn, over="plane"), [floats(1, 2, 3)], "for over='plane', expected at least 4 axes"),
        (kl.lrn, [integers(1, 2, 3, 4)], "got an input of type int32, expected floats or a quantized tensor"),
        (partial(kl.softmax, axis=1), [floats(3)], "softmax: got axis 1 for 1 axes"),
        (
            kl.layer_norm,
            [floats(3, 1), floats(4)],
            r"got a weight of shape \(4,\), expected one that broadcasts",
        ),
        (partial(kl.rms_norm, epsilon=-1), [floats(3)], "got epsilon=-1, expected 0 or more"),
        (kl.batch_norm, [floats(2, 3), floats(2), floats(3)], r"got a mean of shape \(2,\), expected \(3,\)"),
        (partial(kl.group_norm, groups=2), [floats(1, 3, 4)], "got 3 channels and 2 groups"),
    ],
)
def test_bad_input(function, inputs, message):
    refused(function, *inputs, match=message)

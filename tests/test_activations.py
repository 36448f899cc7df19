"""Activations, alone and fused."""

import math

import numpy as np
import pytest
from harness import LENGTHS, Case, Quantized, check, each, floats, integers, quantized, refused

import kernlet as kl

erf = np.vectorize(math.erf, otypes=[np.float64])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softplus(x):
    return np.logaddexp(x, 0)


ACL = {
    "identity": lambda x: x,
    kl.Activation("linear", a=0.5, b=-1): lambda x: 0.5 * x - 1,
    "relu": lambda x: np.maximum(x, 0),
    kl.Activation("bounded_relu", a=3): lambda x: np.clip(x, 0, 3),
    kl.Activation("lu_bounded_relu", a=3, b=-2): lambda x: np.clip(x, -2, 3),
    kl.Activation("leaky_relu", alpha=0.25): lambda x: np.where(x > 0, x, x / 4),
    "soft_relu": softplus,
    kl.Activation("elu", alpha=2): lambda x: np.where(x > 0, x, 2 * np.expm1(x)),
    "LOGISTIC": sigmoid,
    kl.Activation("tanh", a=2, b=0.5): lambda x: 2 * np.tanh(x / 2),
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    kl.Activation("swish", alpha=0.5): lambda x: x * sigmoid(x / 2),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
}

OPERATORS = [
    (kl.relu6, lambda x: np.clip(x, 0, 6)),
    (kl.hard_tanh, lambda x: np.clip(x, -1, 1)),
    (kl.leaky_relu, lambda x: np.where(x > 0, x, x / 100)),
    (kl.tanh, np.tanh),
    (kl.silu, lambda x: x * sigmoid(x)),
    (kl.log_sigmoid, lambda x: -softplus(-x)),
    (kl.mish, lambda x: x * np.tanh(softplus(x))),
    (kl.softsign, lambda x: x / (1 + np.abs(x))),
    (kl.hard_sigmoid, lambda x: np.clip(x / 5 + 0.5, 0, 1)),
    (kl.selu, lambda x: 1.050700987 * np.where(x > 0, x, 1.673263242 * np.expm1(x))),
    (lambda x: kl.celu(x, 2), lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2))),
    (lambda x: kl.thresholded_relu(x, alpha=2), lambda x: np.where(x <= 2, 0, x)),
    (lambda x: kl.shrink(x, 1.5, 1), lambda x: np.where(np.abs(x) <= 1.5, 0, x - np.sign(x))),
    (
        lambda x: kl.gelu(x, approximate="tanh"),
        lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    ),
]

WIDE = np.append(floats(200, low=-12, high=12), np.float32([0, 1e-20, -100, 100, -1e4, 1e4, np.nan]))
OUT = kl.Quant(0.04, 100)


def with_each_activation(a, b, **options):
    return tuple(kl.subtract(a, b, activation=activation, **options) for activation in ACL)


def each_formula(x, dtype):
    return tuple(formula(x.astype(np.float64)).astype(dtype) for formula in ACL.values())


def truncated(numbers):
    return np.clip(np.nan_to_num(numbers), -32768, 32767).astype(np.int16)


CASES = [
    Case(
        "the sixteen of ACL, float32",
        with_each_activation,
        [WIDE, np.float32([0])],
        lambda a, b: each_formula(a - b, np.float32),
        rtol=2e-6,
        atol=3e-7,
    ),
    Case(
        "the sixteen of ACL, float16",
        with_each_activation,
        [floats(67, dtype="float16", low=-6, high=6), floats(67, dtype="float16")],
        lambda a, b: each_formula(a.astype(np.float64) - b, np.float16),
        rtol=1e-3,
        atol=3e-7,
    ),
    Case(
        "the sixteen of ACL, quantized",
        lambda a, b: with_each_activation(a, b, quant=OUT),
        [quantized(259, scale=0.03, zero_point=128), quantized(259, scale=0.01, zero_point=7, seed=1)],
        lambda a, b: tuple(
            Quantized.of(np.nan_to_num(y, nan=-1e9), OUT, "uint8")
            for y in each_formula(a.real - b.real, "f8")
        ),
    ),
    Case(
        "on saturating integers",
        lambda a, b: tuple(
            kl.subtract(a, b, overflow="saturate", activation=name)
            for name in ("relu", "abs", "square", "sqrt", kl.Activation("clip", low=-1e9, high=7.5))
        ),
        [np.int16([-32768, -200, -3, 0, 5, 17, 32767]), np.int16([1])],
        lambda a, b: tuple(
            truncated(formula(np.maximum(a - 1.0, -32768)))
            for formula in (ACL["relu"], np.abs, np.square, np.sqrt, lambda x: np.minimum(x, 7.5))
        ),
    ),
    Case(
        "integers keep all their digits",
        lambda x: (kl.relu(x), kl.hard_tanh(x, -(2**60) - 1, 2**60 + 1), kl.abs(x), kl.square(x)),
        [integers(19, dtype="int64")],
        lambda x: (np.maximum(x, 0), np.clip(x, -(2**60) - 1, 2**60 + 1), np.abs(x), x * x),
    ),
    Case(
        "the other operators",
        lambda x: tuple(function(x) for function, _ in OPERATORS),
        [WIDE],
        lambda x: tuple(formula(x.astype(np.float64)).astype(np.float32) for _, formula in OPERATORS),
        rtol=2e-6,
        atol=1e-7,
    ),
    Case(
        "exp overflow",
        lambda x, y: (kl.gelu(x, approximate="tanh"), kl.sigmoid(y)),
        [np.float32([11, 20, -20, 100]), np.float32([-100, 100])],
        (np.float32([11, 20, 0, 100]), np.float32([0, 1])),
        atol=1e-37,
    ),
    Case(
        "prelu",
        kl.prelu,
        [floats(2, 5, 9), floats(5, 1)],
        lambda x, slope: np.where(x < 0, x * slope, x),
        again=[[floats(2, 5, n), floats(5, 1)] for n in LENGTHS],
    ),
    Case(
        "quantized sigmoid",
        lambda x: kl.sigmoid(x, quant=kl.Quant(1 / 256, -128)),
        [quantized(300, dtype="int8", scale=0.07, zero_point=-3)],
        lambda x: Quantized.of(sigmoid(x.real), kl.Quant(1 / 256, -128), "int8"),
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


def test_new_parameters_compile_nothing(device, compilations):
    def run(step):
        x = kl.lrn(kl.tensor(floats(2, 5), device), alpha=step, beta=step, bias=step)
        kl.add(x, step, activation=kl.Activation("clip", low=-step, high=step))
        kl.leaky_relu(x, step)

    run(0.3)
    compilations.clear()
    run(0.7)
    assert compilations == []


def test_an_activation_is_a_value():
    clip = kl.Activation("clip", low=0, high=6)
    assert len({clip, kl.Activation("bounded_relu"), kl.Activation("LU_BOUNDED_RELU", a=6.0, b=0.0)}) == 1
    assert clip != kl.Activation("clip", low=0, high=5)
    with pytest.raises(AttributeError):
        clip.name = "relu"


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("rleu", {}, "got activation='rleu', expected one of 'abs', "),
        ("relu", {"alpha": 1}, "got the parameter alpha for relu, expected none"),
        ("elu", {"alpha": "1"}, "got alpha='1', expected a number"),
        ("elu", {"alpha": math.nan}, "got alpha=nan"),
        ("clip", {"low": 2, "high": 1}, "got low=2 and high=1, expected low to be at most high"),
        ("gelu", {"approximate": "fast"}, "got approximate='fast', expected one of 'none', 'tanh'"),
    ],
)
def test_bad_activations(name, parameters, message):
    with pytest.raises(kl.ValidationError, match=f"Activation: {message}"):
        kl.Activation(name, **parameters)


def test_bad_calls():
    refused(lambda x: kl.add(x, x, activation=3), floats(3), match="add: got activation=3")
    refused(lambda x: kl.celu(x, 0), floats(3), match="celu: got alpha=0")
    refused(lambda x: kl.relu(x, quant=OUT), floats(3), match="relu: got quant= with a plain float32")

"""Activation functions. Each formula is a public operator, and can be fused into others by name."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core.quant import Quant
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require, subject
from kernlet.graph.value import Value
from kernlet.ops.operands import Operand, choice, number
from kernlet.ops.promotion import elementwise
from kernlet.ops.registry import operator


class _Formula(NamedTuple):
    function: Callable[..., Value]
    defaults: dict[str, Any]
    takes_integers: bool


_FORMULAS: dict[str, _Formula] = {}

# Other names, most of them ACL's, with the defaults that they change.
_ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "linear": ("affine", {}),
    "clip": ("hard_tanh", {"low": -math.inf, "high": math.inf}),
    "bounded_relu": ("hard_tanh", {"low": 0, "high": 6}),
    "lu_bounded_relu": ("hard_tanh", {"low": 0, "high": 6}),
    "soft_relu": ("softplus", {}),
    "logistic": ("sigmoid", {}),
    "prelu": ("leaky_relu", {"alpha": 0.25}),
    "gelu_tanh": ("gelu", {"approximate": "tanh"}),
}


@dataclass(frozen=True, init=False)
class Activation:
    """An activation function with its parameters, such as `Activation("clip", low=0, high=6)`.

    The parameters are those of the operator of that name. ACL's `a` and `b` are understood too.
    """

    name: str
    parameters: tuple[tuple[str, Any], ...]

    def __init__(self, name: str, **parameters: Any) -> None:
        with subject("Activation"):
            name = choice("activation", name.lower() if isinstance(name, str) else name, _names())
            formula, preset = _ALIASES.get(name, (name, {}))
            values = {**_FORMULAS[formula].defaults, **preset}
            letters = dict(zip("ba" if formula == "hard_tanh" else "ab", values, strict=False))
            for key, given in parameters.items():
                key, expected = letters.get(key, key), ", ".join(values) or "none"
                require(key in values, "got the parameter {} for {}, expected {}", key, name, expected)
                values[key] = given
            checked = tuple((key, _parameter(key, given)) for key, given in values.items())
            low, high = values.get("low", 0), values.get("high", 0)
            require(bool(low <= high), "got low={} and high={}, expected low to be at most high", low, high)
        self.__dict__.update(name=formula, parameters=checked)

    def __repr__(self) -> str:
        return f"Activation({self.name!r}{''.join(f', {key}={value!r}' for key, value in self.parameters)})"


def _names() -> list[str]:
    return sorted([*_FORMULAS, *_ALIASES])


def _parameter(key: str, given: Any) -> Any:
    if key == "approximate":
        return choice(key, given, ("none", "tanh"))
    require(not math.isnan(number(key, given)), "got {}=nan, expected a number", key)
    return given if isinstance(given, int) else float(given)  # a float cannot hold every int64 bound


def activate(x: Value, activation: str | Activation | None) -> Value:
    """Takes real numbers and keeps their type. Most functions take integers through float32, and truncate."""
    if activation is None:
        return x
    if not isinstance(activation, Activation):
        activation = Activation(activation)
    formula = _FORMULAS[activation.name]
    direct = not x.dtype.is_half if x.dtype.is_float else x.dtype.is_integer and formula.takes_integers
    return p.cast(
        formula.function(x if direct else p.cast(x, dt.float32), **dict(activation.parameters)), x.dtype
    )


def _activation(*, takes_integers: bool = False) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Records a formula on real numbers, and replaces it by an operator on any tensor, with `quant=`."""

    def record(function: Callable[..., Value]) -> Callable[..., Value]:
        signature = inspect.signature(function)
        defaults = {key: one.default for key, one in list(signature.parameters.items())[1:]}
        _FORMULAS[function.__name__] = _Formula(function, defaults, takes_integers)

        @functools.wraps(function)
        def on_tensors(x: Operand, *args: Any, quant: Quant | None = None, **kwargs: Any) -> Value:
            activation = Activation(function.__name__, **dict(zip(defaults, args, strict=False)), **kwargs)
            return elementwise(lambda v: activate(v, activation), x, quant=quant, floats=not takes_integers)

        parameters = [
            *signature.parameters.values(),
            inspect.signature(on_tensors, follow_wrapped=False).parameters["quant"],
        ]
        on_tensors.__dict__["__signature__"] = signature.replace(parameters=parameters)
        return operator()(on_tensors)

    return record


def _given(parameter: float, x: Value) -> Value:
    """A user's number, read from memory so that another one needs no new code."""
    if x.dtype.is_integer:
        parameter = int(min(max(parameter, x.dtype.lowest), x.dtype.highest))
    return p.constant(parameter, x.dtype)


def _times(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * _given(factor, x)


def _gated(x: Value | float, negated_gate: Value) -> Value:
    """x times the sigmoid of the gate. Where exp overflows, the quotient is the right 0."""
    return x / (p.apply("exp", negated_gate) + 1)


def _softplus(x: Value) -> Value:
    return p.apply("at_least", x, 0) + p.apply("log1p", p.apply("exp", -p.apply("abs", x)))


def _exponential_below_zero(x: Value, exponent: Value, alpha: float) -> Value:
    return p.where(x < 0, _times(p.apply("expm1", exponent), alpha), x)


def _leaky(x: Value, slope: Value) -> Value:
    return p.where(x < 0, x * slope, x)


@_activation(takes_integers=True)
def identity(x: Value) -> Value:
    """x itself; with `quant=`, requantized."""
    return x


@_activation()
def affine(x: Value, alpha: float = 1.0, beta: float = 0.0) -> Value:
    """alpha * x + beta. As an Activation it is also called "linear"."""
    return p.apply("multiply_add", x, _given(alpha, x), _given(beta, x))


@_activation(takes_integers=True)
def relu(x: Value) -> Value:
    """max(x, 0)."""
    return p.apply("at_least", x, 0)


@_activation(takes_integers=True)
def relu6(x: Value) -> Value:
    """x held between 0 and 6."""
    return p.clip(x, 0, 6)


@_activation(takes_integers=True)
def hard_tanh(x: Value, low: float = -1.0, high: float = 1.0) -> Value:
    """x held between two numbers. As an Activation it is also called "clip"."""
    return p.clip(x, _given(low, x), _given(high, x))


@_activation()
def leaky_relu(x: Value, alpha: float = 0.01) -> Value:
    """x, times alpha where it is negative."""
    return _leaky(x, _given(alpha, x))


@operator()
def prelu(x: Value, slope: Operand, *, quant: Quant | None = None) -> Value:
    """x, times a tensor of slopes where it is negative."""
    return elementwise(_leaky, x, slope, quant=quant)


@_activation(takes_integers=True)
def thresholded_relu(x: Value, alpha: float = 1.0) -> Value:
    """x where it is above alpha, else 0."""
    threshold = math.floor(alpha) if x.dtype.is_integer and math.isfinite(alpha) else alpha
    if threshold < x.dtype.lowest:
        return x
    return p.where(x <= _given(threshold, x), 0, x)


@_activation()
def shrink(x: Value, threshold: float = 0.5, bias: float = 0.0) -> Value:
    """0 where |x| is at most the threshold, else x moved towards 0 by the bias."""
    moved = x - p.where(x < 0, _given(-bias, x), _given(bias, x))
    return p.where(p.apply("abs", x) <= _given(threshold, x), 0, moved)


@_activation()
def softplus(x: Value) -> Value:
    """log(1 + exp(x)), without overflow."""
    return _softplus(x)


@_activation()
def softsign(x: Value) -> Value:
    """x / (1 + |x|)."""
    return x / (p.apply("abs", x) + 1)


@_activation()
def elu(x: Value, alpha: float = 1.0) -> Value:
    """x, or alpha * (exp(x) - 1) where it is negative."""
    return _exponential_below_zero(x, x, alpha)


@_activation()
def celu(x: Value, alpha: float = 1.0) -> Value:
    """x, or alpha * (exp(x / alpha) - 1) where it is negative."""
    require(alpha != 0, "got alpha=0 for celu, expected any other number")
    return _exponential_below_zero(x, _times(x, 1 / alpha), alpha)


@_activation()
def selu(x: Value, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    """gamma * elu(x, alpha)."""
    return _times(_exponential_below_zero(x, x, alpha), gamma)


@_activation()
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))."""
    return _gated(1, -x)


@_activation()
def log_sigmoid(x: Value) -> Value:
    """log(sigmoid(x)), without overflow."""
    return -_softplus(-x)


@_activation()
def hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    """alpha * x + beta, held between 0 and 1. The defaults are ONNX's; PyTorch has alpha=1/6."""
    return p.clip(p.apply("multiply_add", x, _given(alpha, x), _given(beta, x)), 0, 1)


@_activation()
def tanh(x: Value, alpha: float = 1.0, beta: float = 1.0) -> Value:
    """The hyperbolic tangent; in full, alpha * tanh(beta * x)."""
    return _times(p.apply("tanh", _times(x, beta)), alpha)


@_activation()
def silu(x: Value) -> Value:
    """x * sigmoid(x)."""
    return _gated(x, -x)


@_activation()
def swish(x: Value, alpha: float = 1.0) -> Value:
    """x * sigmoid(alpha * x)."""
    return _gated(x, x * _given(-alpha, x))


@_activation()
def hard_swish(x: Value) -> Value:
    """x * relu6(x + 3) / 6."""
    return x * (p.clip(x + 3, 0, 6) * (1 / 6))


@_activation()
def mish(x: Value) -> Value:
    """x * tanh(softplus(x))."""
    power = p.apply("exp", p.apply("at_most", x, 20))  # from there on the tanh is 1
    grown = power * (power + 2)  # (1 + exp(x))^2 - 1
    return x * (grown / (grown + 2))


@_activation()
def gelu(x: Value, approximate: str = "none") -> Value:
    """x * (1 + erf(x / sqrt(2))) / 2, or with approximate="tanh" the usual approximation."""
    if approximate == "none":
        return x * p.apply("multiply_add", p.apply("erf", x * math.sqrt(0.5)), 0.5, 0.5)
    slope = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    return _gated(x, x * p.apply("multiply_add", x * x, slope * 0.044715, slope))


@_activation(takes_integers=True)
def abs(x: Value) -> Value:
    """The absolute value."""
    return p.apply("abs", x)


@_activation(takes_integers=True)
def square(x: Value) -> Value:
    """x * x."""
    return x * x


@_activation()
def sqrt(x: Value) -> Value:
    """The square root."""
    return p.apply("sqrt", x)

"""Element-wise arithmetic. Operands broadcast, and types promote as in NumPy."""

from __future__ import annotations

import builtins
import functools
from typing import Any

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.quant import Quant
from kernlet.core.sizes import Expr
from kernlet.graph import primitives as p
from kernlet.graph.fold import known_numbers
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.activations import Activation, activate
from kernlet.ops.casts import saturates, saturating_cast
from kernlet.ops.operands import Operand, Result, choice, number, tensor
from kernlet.ops.promotion import as_numbers, elementwise, promote, result_of
from kernlet.ops.registry import operator


def _not_bools(x: Value) -> Value:
    require(x.dtype is not dt.bool_, "got bools, expected numbers")
    return x


def _saturating_product(a: Value, b: Value) -> Value:
    dtype = a.dtype
    if dtype.size < 8:
        wide = dt.integer(2 * dtype.size, dtype.is_signed)
        return saturating_cast(p.cast(a, wide) * p.cast(b, wide), dtype)
    # There is no wider type, but a float tells whether the product is near the limit, or far beyond it.
    product, estimate = a * b, p.cast(a, dt.float32) * p.cast(b, dt.float32)
    wrapped = p.apply("abs", estimate - p.cast(product, dt.float32)) > 2.0**63
    limit = p.where(estimate < 0, p.literal(dtype.lowest, dtype), dtype.highest)
    return p.where(wrapped, limit, product)


def _saturating(function: str, a: Value, b: Value, activation: Activation | str | None) -> Value:
    total = _saturating_product(a, b) if function == "multiply" else p.apply(f"{function}_saturating", a, b)
    name = activation if activation is None or isinstance(activation, Activation) else Activation(activation)
    if name == Activation("square"):
        return _saturating_product(total, total)
    if name == Activation("abs"):
        total = p.apply("at_least", total, max(total.dtype.lowest, -total.dtype.highest))
    return activate(total, activation)


def _combine(
    function: str,
    a: Operand,
    b: Operand,
    overflow: str,
    dtype: Any,
    activation: Activation | str | None,
    quant: Quant | None,
) -> Value:
    saturate = saturates(overflow)
    work = result = result_of(a, b)
    if dtype is not None:
        dtype = dt.parse(dtype)
        result = Result(dtype, None if dtype.is_float else work.quant)
        if work.quant is None and dtype.is_float:
            work = result
        elif work.quant is None and not work.dtype.is_float:
            # To saturate, the type must hold the operands as well as the result.
            work = Result(promote(work.dtype, dtype)) if saturate or dtype is dt.bool_ else result
            message = "got {} to saturate to {}, expected types that one integer type can hold"
            require(not work.dtype.is_float, message, result_of(a, b).dtype, dtype)
    x, y = as_numbers(a, work), as_numbers(b, work)
    if saturate and x.dtype.is_integer:
        return result.store(saturating_cast(_saturating(function, x, y, activation), result.dtype), quant)
    return result.store(
        activate(p.apply(function, _not_bools(x) if function == "subtract" else x, y), activation), quant
    )


@operator()
def add(
    a: Operand,
    b: Operand,
    *,
    overflow: str = "wrap",
    dtype: Any = None,
    activation: Activation | str | None = None,
    quant: Quant | None = None,
) -> Value:
    """a + b, then the activation.

    Plain integers "wrap" or "saturate"; quantized results always saturate. `dtype` is the result's type, so
    two uint8 tensors can give their exact int16 sum.
    """
    return _combine("add", a, b, overflow, dtype, activation, quant)


@operator()
def subtract(
    a: Operand,
    b: Operand,
    *,
    overflow: str = "wrap",
    dtype: Any = None,
    activation: Activation | str | None = None,
    quant: Quant | None = None,
) -> Value:
    """a - b, then the activation. The options are those of `add`."""
    return _combine("subtract", a, b, overflow, dtype, activation, quant)


@operator()
def multiply(
    a: Operand,
    b: Operand,
    *,
    overflow: str = "wrap",
    dtype: Any = None,
    activation: Activation | str | None = None,
    quant: Quant | None = None,
) -> Value:
    """a * b, then the activation. The options are those of `add`."""
    return _combine("multiply", a, b, overflow, dtype, activation, quant)


@operator()
def bias_add(
    x: Value, bias: Value, *, activation: Activation | str | None = None, quant: Quant | None = None
) -> Value:
    """Adds a vector along the last axis, then the activation."""
    x, bias = tensor(x), tensor(bias)
    fits = sizes.equal(bias.shape[0], x.shape[-1]) if bias.rank == 1 <= x.rank else False
    message = "got a bias of shape {} for an input of shape {}, expected a vector as long as the last axis"
    require(fits, message, bias.shape, x.shape)
    alike = x.quant is not None or (bias.dtype is x.dtype and bias.quant is None)
    require(alike, "got a {} bias for a {} input, expected the same type", bias.dtype, x.dtype)
    return add(x, p.with_quant(p.reshape(bias, x.shape[-1:]), bias.quant), activation=activation, quant=quant)


@operator()
def scaled_multiply(
    a: Value,
    b: Value,
    scale: float,
    *,
    rounding: str = "zero",
    overflow: str = "wrap",
    dtype: Any = None,
    quant: Quant | None = None,
) -> Value:
    """a * b * scale, rounded once. The other options are those of `add`.

    For plain integers, of up to 32 bits, the scale is 1 over a whole number, and `rounding` is towards "zero"
    or to the "nearest", with ties away from zero.
    """
    result, scale, saturate = result_of(a, b), number("scale", scale), saturates(overflow)
    to_nearest = choice("rounding", rounding, ("zero", "nearest")) == "nearest"
    if result.quant or result.dtype.is_float:
        product = as_numbers(a, result) * as_numbers(b, result) * scale
        dtype = result.dtype if dtype is None else dt.parse(dtype)
        return Result(dtype, None if dtype.is_float else result.quant).store(product, quant)
    require(
        result.dtype.is_integer and result.dtype.size < 8,
        "got {}, expected integers of up to 32 bits",
        result.dtype,
    )
    divisor = builtins.round(1 / scale) if 2**-30 <= scale <= 1 else 0
    require(abs(divisor * scale - 1) < 1e-6, "got scale={}, expected 1 over a whole number", scale)
    wide = dt.integer(max(2 * result.dtype.size, 4), result.dtype.is_signed)
    product = p.cast(a, wide) * p.cast(b, wide)
    quotient = product / divisor
    if to_nearest:
        quotient = quotient + (product - quotient * divisor) * 2 / divisor
    result = Result(result.dtype if dtype is None else dt.parse(dtype))
    return result.store(saturating_cast(quotient, result.dtype) if saturate else quotient, quant)


@operator()
def add_multiply_add(
    a: Value,
    b: Value,
    factor: Value,
    addend: Value,
    *,
    activation: Activation | str | None = None,
    quant: Quant | None = None,
    sum_quant: Quant | None = None,
) -> tuple[Value, Value]:
    """a + b, and (a + b) * factor + addend with the activation: a residual sum and its batch norm."""
    result = result_of(a, b, factor, addend)
    total = as_numbers(a, result) + as_numbers(b, result)
    scaled = total * as_numbers(factor, result) + as_numbers(addend, result)
    return result.store(total, sum_quant), result.store(activate(scaled, activation), quant)


@operator()
def divide(
    a: Operand, b: Operand, *, activation: Activation | str | None = None, quant: Quant | None = None
) -> Value:
    """a / b, then the activation. Integers give float64; see `floor_divide` and `truncate_divide`."""
    result = result_of(a, b)
    if result.quant is None and not result.dtype.is_float:
        result = Result(dt.float64)
    return result.store(activate(as_numbers(a, result) / as_numbers(b, result), activation), quant)


def _rounds_wrong_way(rest: Value, b: Value) -> Value:
    """Where the truncated quotient is above the floored one."""
    return ~p.apply("equal", rest, 0) & ((rest < 0) ^ (b < 0))


def _floor_divide(a: Value, b: Value) -> Value:
    rest = p.apply("fmod", _not_bools(a), b)
    excess = p.cast(_rounds_wrong_way(rest, b), a.dtype)
    if a.dtype.is_integer:
        return a / b - excess
    # By the exact remainder, since a / b may round up to a whole number: 1 // 0.1 is 9.
    return p.where(p.apply("equal", b, 0), a / b, p.apply("rint", (a - rest) / b) - excess)


def _remainder(a: Value, b: Value) -> Value:
    rest = p.apply("fmod", _not_bools(a), b)
    rest = p.where(_rounds_wrong_way(rest, b), rest + b, rest)
    return p.apply("copysign", rest, b) if a.dtype.is_float else rest


def _truncated(x: Value) -> Value:
    return p.apply("copysign", p.apply("floor", p.apply("abs", x)), x) if x.dtype.is_float else x


@operator()
def floor_divide(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """a / b rounded down. An integer over 0 is 0."""
    return elementwise(_floor_divide, a, b, quant=quant)


@operator()
def truncate_divide(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """a / b rounded towards 0, as C divides integers. An integer over 0 is 0."""
    return elementwise(lambda x, y: _truncated(_not_bools(x) / y), a, b, quant=quant)


@operator()
def remainder(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """What `floor_divide` leaves, which has the sign of b."""
    return elementwise(_remainder, a, b, quant=quant)


@operator()
def fmod(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """What `truncate_divide` leaves, which has the sign of a."""
    return elementwise(lambda x, y: p.apply("fmod", _not_bools(x), y), a, b, quant=quant)


def _power(x: Value, y: Value) -> Value:
    exponents = known_numbers(y) if _not_bools(y).rank <= x.rank and set(y.shape) <= {1} else None
    exponent = None if exponents is None else exponents.item()
    if exponent in (1, 2, 3, 4):  # models spell squares and cubes this way
        return functools.reduce(Value.__mul__, [x] * int(exponent))
    if exponent == 0.5:  # as in NumPy, also for -inf
        return p.apply("sqrt", x)
    return p.apply("power", x, y)


@operator()
def pow(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """a to the power b. Integers wrap, and their negative powers truncate."""
    return elementwise(_power, a, b, quant=quant)


@operator()
def squared_difference(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """(a - b)^2."""
    return subtract(a, b, activation="square", quant=quant)


@operator()
def minimum(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """The smaller of the two, or NaN if either is."""
    return elementwise(functools.partial(p.apply, "minimum"), a, b, quant=quant)


@operator()
def maximum(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """The larger of the two, or NaN if either is."""
    return elementwise(functools.partial(p.apply, "maximum"), a, b, quant=quant)


def _never_nan(x: Value) -> bool:
    numbers = known_numbers(x)
    return not x.dtype.is_float or (numbers is not None and bool((numbers == numbers).all()))


@operator()
def clip(
    x: Value, min: Operand | None = None, max: Operand | None = None, *, quant: Quant | None = None
) -> Value:
    """x held between two bounds, each a tensor, a number or None. Where they cross, `max` wins."""
    x = tensor(x)
    result = result_of(x, *(bound for bound in (min, max) if bound is not None))
    numbers = _not_bools(as_numbers(x, result))
    for bound, cheap, general in ((min, "at_least", "maximum"), (max, "at_most", "minimum")):
        if isinstance(bound, int) and numbers.dtype.is_integer:
            bound = sorted([numbers.dtype.lowest, bound, numbers.dtype.highest])[1]
        if bound is not None:
            limit = as_numbers(bound, result)
            numbers = p.apply(
                cheap if isinstance(bound, Expr) or _never_nan(limit) else general, numbers, limit
            )
    return result.store(numbers, quant)


@operator()
def negative(x: Value, *, quant: Quant | None = None) -> Value:
    """-x."""
    return elementwise(lambda v: -_not_bools(v), x, quant=quant)


@operator()
def positive(x: Value, *, quant: Quant | None = None) -> Value:
    """+x."""
    return elementwise(_not_bools, x, quant=quant)


@operator()
def sign(x: Value, *, quant: Quant | None = None) -> Value:
    """-1, 0 or 1; NaN stays."""

    def function(v: Value) -> Value:
        above = p.where(_not_bools(v) > 0, 1, v)
        return above if v.dtype.lowest == 0 else p.where(v < 0, -1, above)

    return elementwise(function, x, quant=quant)


@operator()
def copysign(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """The magnitude of a with the sign of b."""
    return elementwise(functools.partial(p.apply, "copysign"), a, b, quant=quant, floats=True)


@operator()
def floor(x: Value, *, quant: Quant | None = None) -> Value:
    """Rounds down."""
    return elementwise(lambda v: p.apply("floor", v) if v.dtype.is_float else v, x, quant=quant)


@operator()
def ceil(x: Value, *, quant: Quant | None = None) -> Value:
    """Rounds up."""
    return elementwise(lambda v: -p.apply("floor", -v) if v.dtype.is_float else v, x, quant=quant)


@operator()
def round(x: Value, *, quant: Quant | None = None) -> Value:
    """Rounds to the nearest whole number, ties to even."""
    return elementwise(lambda v: p.apply("rint", v) if v.dtype.is_float else v, x, quant=quant)


@operator()
def trunc(x: Value, *, quant: Quant | None = None) -> Value:
    """Rounds towards 0."""
    return elementwise(_truncated, x, quant=quant)

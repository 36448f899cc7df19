"""Matrix products, and the handling of types, bias and activation that convolutions share with them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.quant import Quant
from kernlet.core.sizes import Size
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.activations import Activation, activate
from kernlet.ops.operands import number, real, stored, tensor
from kernlet.ops.promotion import promote
from kernlet.ops.registry import operator


def factors(*operands: Value) -> list[Value]:
    """The operands as numbers of types that can be contracted together."""
    values = [real(operand) for operand in operands]
    types = {value.dtype for value in values}
    integers = all(dtype.is_integer for dtype in types)
    message = "got {}, expected only plain integers, or only floats and quantized tensors"
    names = " and ".join(f"{'quantized ' if x.quant else ''}{x.dtype}" for x in operands)
    require(integers or all(dtype.is_float for dtype in types), message, names)
    if integers and all(dtype.size == 1 for dtype in types):
        return values  # signed times unsigned bytes is an instruction on many CPUs
    common = promote(*types)
    return [p.cast(value, common) for value in values]


def real_bias(bias: Value, x: Value, w: Value, count: Size) -> Value:
    """One number for each of `count` outputs. Plain integers count steps of x's scale times w's."""
    bias = tensor(bias)
    fits = sizes.equal(bias.shape[0], count) if bias.rank == 1 else False
    require(fits, "got a bias of shape {}, expected ({},): one for each output channel", bias.shape, count)
    if not (x.quant and w.quant and bias.dtype.is_integer and bias.quant is None):
        return real(bias)
    scales = np.ravel(w.quant.scale)
    usable = x.quant.axis is None and sizes.divides(len(scales), count)
    require(usable, "got an integer bias without a scale, expected scales per tensor or per output channel")
    # Each group of a transposed convolution has the same scales.
    scales = np.resize(scales, sizes.guess(count)) if len(scales) > 1 else scales[0]
    scale = p.constant(scales * x.quant.scale, dt.float32)
    if bias.dtype.size == 8:
        return p.cast(bias, dt.float32) * scale
    return p.dequantize(p.cast(bias, dt.int32), scale, p.constant(0, dt.int32))


def finished(
    total: Value,
    operands: Sequence[Value],
    bias: Value | None = None,
    activation: Activation | str | None = None,
    quant: Quant | None = None,
) -> Value:
    """The sums of products of `operands`, with bias and activation, in the type of the result."""
    if bias is not None:
        fits = total.dtype.is_float or bias.dtype.is_integer
        require(fits, "got a {} bias for plain integers, expected integers", bias.dtype)
        total = total + p.cast(bias, total.dtype)
    total = activate(total, activation)
    first = operands[0]
    alike = all(x.quant is not None or x.dtype is first.dtype for x in operands)
    if first.quant is not None or (first.dtype.is_half and alike):
        return stored(total, first, quant)
    return stored(total, total, quant)


def _matrix_product(a: Value, b: Value) -> Value:
    """NumPy's matmul of two `factors`."""
    require(a.rank > 0 and b.rank > 0, "got the shapes {} and {}, expected no scalar", a.shape, b.shape)
    columns = b.shape[-1:] if b.rank > 1 else ()
    message = "got the shapes {} and {}, expected as many columns in the first as rows in the second"
    require(sizes.equal(a.shape[-1], b.shape[-1 - len(columns)]), message, a.shape, b.shape)
    if b.rank == 1:
        b = p.reshape(b, (*b.shape, 1))
    if a.rank > 1:
        product = p.matmul(a, b)
        return p.reshape(product, (*product.shape[:-1], *columns))
    product = p.matmul(p.reshape(a, (1, *a.shape)), b)
    return p.reshape(product, (*product.shape[:-2], *columns))


@operator()
def matmul(
    a: Value, b: Value, *, activation: Activation | str | None = None, quant: Quant | None = None
) -> Value:
    """The matrix product, with NumPy's rules for vectors and batches. 8- and 16-bit integers give int32."""
    a, b = tensor(a), tensor(b)
    return finished(_matrix_product(*factors(a, b)), (a, b), None, activation, quant)


@operator()
def linear(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    activation: Activation | str | None = None,
    quant: Quant | None = None,
) -> Value:
    """A dense layer: x[..., I] times the transpose of weight[O, I], plus bias[O]."""
    x, weight = tensor(x), tensor(weight)
    fits = sizes.equal(x.shape[-1], weight.shape[1]) if x.rank and weight.rank == 2 else False
    require(fits, "got an input {} and weights {}, expected (..., I) and (O, I)", x.shape, weight.shape)
    left, right = factors(x, weight)
    addend = None if bias is None else real_bias(bias, x, weight, weight.shape[0])
    return finished(_matrix_product(left, p.transpose(right, (1, 0))), (x, weight), addend, activation, quant)


@operator()
def fully_connected(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    activation: Activation | str | None = None,
    quant: Quant | None = None,
) -> Value:
    """Another name for `linear`."""
    return linear(x, weight, bias, activation=activation, quant=quant)


@operator()
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: Activation | str | None = None,
    quant: Quant | None = None,
) -> Value:
    """alpha * a @ b + beta * c for two matrices, either of them transposed first; c broadcasts."""
    a, b = tensor(a), tensor(b)
    require(a.rank == 2 and b.rank == 2, "got the shapes {} and {}, expected two matrices", a.shape, b.shape)
    left, right = factors(a, b)
    total = _matrix_product(
        p.transpose(left, (1, 0)) if transpose_a else left,
        p.transpose(right, (1, 0)) if transpose_b else right,
    )

    def scaled(x: Value, name: str, factor: float) -> Value:
        factor = number(name, factor)
        message = "got {}={} for plain integers, expected a whole number"
        require(x.dtype.is_float or float(factor).is_integer(), message, name, factor)
        return x if factor == 1 else x * factor

    if c is not None:
        c = tensor(c)
        if a.quant and b.quant and c.dtype.is_integer and c.quant is None:
            c = real_bias(c, a, b, total.shape[1])
        p.expand(c, total.shape)  # c must not enlarge the result
        c = real(c) if c.dtype.is_float or c.quant else p.cast(c, total.dtype)
        c = None if beta == 0 else scaled(c, "beta", beta)
    return finished(scaled(total, "alpha", alpha), (a, b), c, activation, quant)

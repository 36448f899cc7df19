"""Weights of four bits, with a scale for each block of inputs. They stay packed in a Program's memory."""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.activations import Activation
from kernlet.ops.indexing import index
from kernlet.ops.operands import require_shape, tensor, whole
from kernlet.ops.padding import pad
from kernlet.ops.products import finished, real_bias
from kernlet.ops.promotion import real_floats
from kernlet.ops.registry import operator
from kernlet.ops.shapes import flatten, stack

_MIDDLE = 8  # the zero point unless one is given
_FEW_ROWS = 3  # up to here, unpacking the weights again for each row beats a matrix product


def packed(steps: Value) -> Value:
    """Integers from 0 to 15, two to a byte along the last axis, the first in the lower bits."""
    first, second = (p.cast(index(steps, (..., slice(start, None, 2))), dt.uint8) for start in (0, 1))
    return first + second * 16


@operator(static=("weight",))
def quantize_4bit(weight: Value, block_size: int = 32) -> tuple[Value, Value]:
    """weight[O, I] as the bytes and float32 scales that `linear_4bit` takes.

    The number of largest magnitude in each block is kept exactly. Zeros fill up the last block.
    """
    numbers, block = p.cast(real_floats(weight), dt.float32), whole("block_size", block_size, 2)
    require_shape("weights", numbers, ("outputs", "inputs"))
    require(block % 2 == 0, "got block_size={}, expected an even number", block)
    outputs, inputs = numbers.shape
    numbers = pad(numbers, [(0, 0), (0, -inputs % block)])
    numbers = p.reshape(numbers, (outputs, sizes.ceil_div(inputs, block), block))
    low, high = (p.reduce(end, numbers, [2]) for end in ("min", "max"))
    scales = p.where(-low < high, high, low) / -_MIDDLE
    steps = p.apply("rint", numbers / p.where(p.apply("equal", scales, 0), 1, scales)) + _MIDDLE
    return packed(p.clip(steps, 0, 15)), index(scales, (..., 0))


class _Weights:
    def __init__(self, weight: Value, scales: Value, zero_points: Value | None) -> None:
        self.stored = tensor(weight), tensor(scales), None if zero_points is None else tensor(zero_points)
        plain = weight.dtype is dt.uint8 and weight.quant is None and scales.dtype.is_float
        require(plain, "got {} weights and {} scales, expected uint8 and floats", weight.dtype, scales.dtype)
        require_shape("weights", weight, ("outputs", "blocks", "block_size / 2"))
        require(0 not in weight.shape[1:], "got weights of shape {}, expected inputs", weight.shape)
        require_shape("scales", scales, weight.shape[:2])
        require_shape("zero points", scales if zero_points is None else zero_points, weight.shape[:2])

    def read(self, dtype: dt.DType) -> tuple[list[Value], Value]:
        """The steps from the zero point in each half of the bytes, and the scales. Each kernel calls it."""
        octets, scales, zeros = (None if x is None else p.apply("unfolded", x) for x in self.stored)
        assert octets is not None and scales is not None
        octets = p.cast(octets, dt.int32)
        zero = _MIDDLE if zeros is None else index(p.cast(zeros, dtype), (..., None))
        halves = octets & 15, p.apply("shift_right", octets, 4)
        return [p.cast(half, dtype) - zero for half in halves], index(p.cast(scales, dtype), (..., None))


@operator(static=("weight", "scales", "zero_points"))
def dequantize_4bit(weight: Value, scales: Value, zero_points: Value | None = None) -> Value:
    """The matrix that `linear_4bit` multiplies by, in the type of the scales."""
    (low, high), factors = _Weights(weight, scales, zero_points).read(real_floats(scales).dtype)
    return p.cast(flatten(stack([low * factors, high * factors], 3), 1), scales.dtype)


@operator(static=("weight", "scales", "zero_points"))
def linear_4bit(
    x: Value,
    weight: Value,
    scales: Value,
    zero_points: Value | None = None,
    bias: Value | None = None,
    *,
    activation: Activation | str | None = None,
) -> Value:
    """`linear` with 4-bit weights: uint8[O, blocks, block_size / 2], the lower half of each byte first.

    A weight q stands for (q - zero_point) * scale, where `scales` and `zero_points` are [O, blocks], and zero
    points are 8 unless given. This is the form of ONNX Runtime's MatMulNBits. x is not rounded.
    """
    x, weights = tensor(x), _Weights(weight, scales, zero_points)
    outputs, blocks, pairs = weight.shape
    require(x.dtype.is_float and x.rank > 0, "got {}{}, expected an axis of floats", x.dtype, x.shape)
    spare, count = 2 * blocks * pairs - x.shape[-1], sizes.product(x.shape[:-1])
    message = "got {} inputs for {} blocks of {}, expected them to end in the last block"
    require(sizes.less(-1, spare) * sizes.less(spare, 2 * pairs), message, x.shape[-1], blocks, 2 * pairs)
    rows = pad(p.reshape(real_floats(x), (count, x.shape[-1])), [(0, 0), (0, spare)])
    rows = p.reshape(rows, (count, blocks, pairs, 2))
    # A size may decide between the two methods. The one that is not wanted then gets no rows.
    few = count * sizes.less(count, _FEW_ROWS + 1)
    parts = [
        method(p.slice_axis(rows, 0, 0, share), weights)
        for method, share in [(_row_by_row, few), (_as_product, count - few)]
    ]
    total = p.reshape(p.concat(parts, 0), (*x.shape[:-1], outputs))
    return finished(total, (x,), None if bias is None else real_bias(bias, x, weight, outputs), activation)


def _row_by_row(rows: Value, weights: _Weights) -> Value:
    (low, high), scales = weights.read(rows.dtype)
    halves = p.concat([index(rows, (None, slice(None), None, ..., half)) for half in (0, 1)], 0)
    products = p.apply("multiply_add", high, index(halves, 1), low * index(halves, 0)) * scales
    return p.reshape(p.reduce("sum", products, [2, 3]), products.shape[:2])


def _as_product(rows: Value, weights: _Weights) -> Value:
    """A convolution of the weights, which it unpacks a band at a time, with the rows as its filters."""
    totals = []
    for half in (0, 1):
        steps, scales = weights.read(rows.dtype)
        filters = p.transpose(index(rows, (None, ..., half)), (0, 2, 3, 1))
        totals.append(p.contract(steps[half] * scales, filters, (1, max(sizes.guess(rows.shape[1]), 1))))
    return p.transpose(index(totals[0] + totals[1], (slice(None), 0)), (1, 0))

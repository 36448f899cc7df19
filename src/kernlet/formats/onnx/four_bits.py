"""Converters for weights of four bits with a scale for each block. They stay packed.

Every DequantizeLinear, MatMul, Gemm and Gather starts here, since its weights may be such.
"""

from __future__ import annotations

from typing import Any, Literal

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.formats.onnx import arithmetic, quantized
from kernlet.formats.onnx.binding import padded, with_attributes_of
from kernlet.formats.onnx.tensors import has_four_bits
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ops import four_bits, indexing, products, shapes
from kernlet.ops.operands import axis_of, real, whole
from kernlet.ops.padding import pad


def _unpacked_zeros(zeros: Value | None, scales: Value) -> Value | None:
    """Bytes hold two zero points each, and each row of them starts with a new byte."""
    if zeros is None or zeros.dtype is not dt.uint8:
        return zeros if zeros is None else p.reshape(zeros, scales.shape)
    rows, blocks = scales.shape
    zeros = p.reshape(zeros, (rows, sizes.ceil_div(blocks, 2)))
    halves = shapes.stack([zeros & 15, p.apply("shift_right", zeros, 4)], 2)
    return p.slice_axis(shapes.flatten(halves, 1), 1, 0, blocks)


def matmul_n_bits(
    *inputs: Any, K: int, N: int, bits: Literal[4] = 4, block_size: int, accuracy_level: int = 0
) -> Value:
    """`accuracy_level` is a permission to round x, which goes unused."""
    x, weight, scales, zeros, group_indices, bias = padded(inputs, 6)
    if group_indices is not None:
        raise UnsupportedError("blocks that g_idx reorders")
    blocks = sizes.ceil_div(K, whole("block_size", block_size, 2))
    weight, scales = p.reshape(weight, (N, blocks, block_size // 2)), p.reshape(scales, (N, blocks))
    return four_bits.linear_4bit(x, weight, scales, _unpacked_zeros(zeros, scales), bias)


def _operands(x: Value, scales: Value, zeros: Value | None, axis: int, block_size: int) -> list[Value]:
    """From a matrix of widened 4-bit numbers with blocks along `axis`, those of `linear_4bit`."""
    zeros = p.full(scales.shape, 0, x.dtype) if zeros is None else zeros
    x, scales, zeros = (p.transpose(one, (1 - axis, axis)) for one in (x, scales, zeros))
    x, zeros = (one + 8 if one.dtype.is_signed else one for one in (x, zeros))
    x = p.reshape(pad(x, [(0, 0), (0, -x.shape[1] % block_size)]), (*scales.shape, block_size))
    return [four_bits.packed(x), scales, zeros]


def _rows(operands: list[Any], indices: Value, length: sizes.Size) -> Value:
    picked = [indexing.take(x, shapes.flatten(indices), 0) for x in operands if x is not None]
    return p.reshape(p.slice_axis(four_bits.dequantize_4bit(*picked), 1, 0, length), (*indices.shape, length))


@with_attributes_of(quantized.dequantize)
def dequantize(x: Value, scales: Value, zeros: Value | None = None, **attributes: Any) -> Value:
    """The result notes its packed form, for the converters below. Others get it as floats."""
    result, block_size = quantized.dequantize(x, scales, zeros, **attributes), attributes.get("block_size", 0)
    if not (has_four_bits(x) and x.rank == scales.rank == 2 and block_size and block_size % 2 == 0):
        return result
    axis = axis_of(attributes.get("axis", 1), 2)
    if scales.dtype is not result.dtype or scales.shape[1 - axis] != x.shape[1 - axis]:
        return result
    return Value(
        "reshape",
        (result,),
        result.shape,
        result.dtype,
        {f"blocks on {axis}": _operands(x, scales, zeros, axis, block_size)},
    )


def matmul(a: Value, b: Value) -> Value:
    operands = b.attrs.get("blocks on 0")
    return products.matmul(a, b) if operands is None else four_bits.linear_4bit(a, *operands)


def gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Value:
    if (operands := b.attrs.get(f"blocks on {transB}")) is None or a.rank != 2:
        return arithmetic.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    total = four_bits.linear_4bit(real(shapes.transpose(a) if transA else a), *operands) * alpha
    return p.cast(total if c is None or beta == 0 else total + p.expand(real(c), total.shape) * beta, a.dtype)


def gather(x: Value, indices: Value, *, axis: int) -> Value:
    operands = x.attrs.get("blocks on 1") if axis in (0, -2) else None
    return indexing.take(x, indices, axis) if operands is None else _rows(operands, indices, x.shape[1])


def gather_block_quantized(
    x: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Literal[4] = 4,
    block_size: int = 128,
    gather_axis: Literal[0] = 0,
    quantize_axis: Literal[1, -1] = 1,
) -> Value:
    """The table has four-bit numbers, or bytes that hold two each."""
    if x.rank != 2:
        raise UnsupportedError(f"a table of {x.rank} axes")
    if has_four_bits(x):
        return _rows(_operands(x, scales, zeros, 1, block_size), indices, x.shape[1])
    weight = p.reshape(
        pad(x, [(0, 0), (0, -x.shape[1] % (block_size // 2))]), (*scales.shape, block_size // 2)
    )
    return _rows([weight, scales, _unpacked_zeros(zeros, scales)], indices, 2 * x.shape[1])

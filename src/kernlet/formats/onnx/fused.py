"""Converters for the float operators that ONNX Runtime's optimiser writes, in the domain com.microsoft.

Each is taken apart again: the compiler does its own fusing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.formats.onnx import arithmetic, layers
from kernlet.formats.onnx.binding import padded, with_attributes_of
from kernlet.formats.onnx.recurrent import activations_named
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import activations, normalization, products
from kernlet.ops.arithmetic import clip
from kernlet.ops.indexing import take
from kernlet.ops.operands import axis_of, real


def real_sum(first: Value, *others: Value | None) -> Value:
    """Of those that are given; in float32, if they are halves."""
    return sum((real(x) for x in others if x is not None), real(first))


def gelu(approximate: str) -> Callable[..., Value]:
    return lambda x, bias=None: p.cast(activations.gelu(real_sum(x, bias), approximate), x.dtype)


def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return p.cast(real(x) * activations.sigmoid(real(x) * alpha), x.dtype)


def matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, swapped: int, batch_is_inside: int) -> Value:
        axes = [*range(1, x.rank - 1), 0, x.rank - 1] if batch_is_inside else [*range(x.rank)]
        return p.transpose(x, axes[:-2] + axes[-2:][:: -1 if swapped else 1])

    product = products.matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return product if alpha == 1 else product * alpha


def _activated(x: Value, name: str | None, parameters: Sequence[float]) -> Value:
    if name is None or name == "Clip":
        return x if name is None else clip(x, *parameters)
    (activation,) = activations_named([name], parameters[:1], parameters[1:])
    return p.cast(activations.activate(real(x), activation), x.dtype)


@with_attributes_of(layers.conv)
def conv(
    *inputs: Value, activation: str | None = None, activation_params: Sequence[float] = (), **attributes: Any
) -> Value:
    x, w, bias, addend = padded(inputs, 4)
    total = real_sum(layers.conv(x, w, bias, **attributes), addend)
    return p.cast(_activated(total, activation, activation_params), x.dtype)


def gemm(
    *inputs: Value,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    total = arithmetic.gemm(*inputs, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(total, activation, [n for n in (activation_alpha, activation_beta) if n is not None])


# Normalisation


def layer_norm(
    *inputs: Value, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> list[Value]:
    return layers.layer_norm(*inputs, axis=axis, epsilon=epsilon, stash_type=stash_type)


def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Value:
    return normalization.rms_norm(x, scale, axis=range(axis_of(axis, x.rank), x.rank), epsilon=epsilon)


def skip_layer_norm(*inputs: Value, epsilon: float = 1e-12) -> list[Value | None]:
    x, skip, scale, shift, bias = padded(inputs, 5)
    total = p.cast(real_sum(x, bias, skip), x.dtype)
    return [normalization.layer_norm(total, scale, shift, epsilon=epsilon), None, None, total]


def skip_rms_norm(*inputs: Value, epsilon: float = 1e-12) -> list[Value | None]:
    x, skip, scale, bias = padded(inputs, 4)
    total = p.cast(real_sum(x, bias, skip), x.dtype)
    return [normalization.rms_norm(total, scale, epsilon=epsilon), None, None, total]


def embed_layer_norm(*inputs: Value, epsilon: float = 1e-12, mask_index_type: int = 1) -> list[Value]:
    """The second result is the number of tokens in use, for each batch."""
    tokens, segments, words, places, kinds, scale, shift, mask, positions = padded(inputs, 9)
    batch, length = tokens.shape
    if positions is None:
        message = "got {} tokens, expected at most {}"
        require(sizes.less(length, places.shape[0] + 1), message, length, places.shape[0])
    placed = p.slice_axis(places, 0, 0, length) if positions is None else take(places, positions, 0)
    total = real_sum(take(words, tokens, 0), placed, None if segments is None else take(kinds, segments, 0))
    total = p.cast(total, words.dtype)
    used = p.full((batch, 1), 0, dt.int32) if mask is None else p.cast(p.apply("equal", mask, 1), dt.int32)
    lengths = p.reshape(p.reduce("sum", used, [1]), (batch,))
    return [normalization.layer_norm(total, scale, shift, epsilon=epsilon), lengths, total]

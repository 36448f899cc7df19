"""The table of TFLite's operators.

A converter takes the Operation and its inputs. It gives either real numbers, which the reader quantizes as
the file says, or stored ones.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite

from kernlet.formats.contents import arange, contents, lengths, numbers, scalar
from kernlet.formats.reading import Converter
from kernlet.formats.tflite import control, detection, layers, movement, recurrent, scattering, spectra
from kernlet.formats.tflite.fixed_point import signed_sum
from kernlet.formats.tflite.operation import Operation, fused_activation
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import (
    accumulation,
    activations,
    arithmetic,
    blocks,
    indexing,
    logic,
    normalization,
    reductions,
    shapes,
    sorting,
    transcendental,
)
from kernlet.ops.operands import axis_of, real


def _on_reals(function: Callable[..., Value], **fixed: Any) -> Converter:
    return lambda op, *inputs: function(*map(real, inputs), **fixed)


def _fused(function: Callable[..., Value], kind: type) -> Converter:
    return lambda op, *inputs: activations.activate(
        function(*map(real, inputs)), fused_activation(op.options(kind))
    )


def _sum(function: Callable[..., Value], sign: int, kind: type) -> Converter:
    def convert(op: Operation, a: Value, b: Value) -> Any:
        options, declared = op.options(kind), op.outputs[0]
        clamps = options.FusedActivationFunction() != tflite.ActivationFunctionType.TANH
        if clamps and declared.dtype is a.dtype:
            exact = signed_sum(a, b, sign, fused_activation(options), declared.quant)
            if exact is not None:
                return exact
        return _fused(function, kind)(op, a, b)

    return convert


def _reduction(function: Callable[..., Value], *, widens: bool = False) -> Converter:
    """Where ours `widens` plain integers, TFLite's keeps their type."""

    def convert(op: Operation, x: Value, axes: Value) -> Value:
        unique = sorted({axis_of(axis, x.rank) for axis in numbers(axes, "axes")}) if x.rank else []
        storage = {"quant": op.outputs[0].quant} if x.quant else {"dtype": x.dtype} if widens else {}
        return function(x, unique, keepdims=op.options(tflite.ReducerOptions).KeepDims(), **storage)

    return convert


def _position(function: Callable[..., Value]) -> Converter:
    return lambda op, x, axis: function(x, scalar(axis, "an axis"), dtype=op.outputs[0].dtype)


def _divide(a: Value, b: Value) -> Value:
    return arithmetic.divide(a, b) if a.dtype.is_float else arithmetic.truncate_divide(a, b)


def _gelu(op: Operation, x: Value) -> Value:
    return activations.gelu(real(x), "tanh" if op.options(tflite.GeluOptions).Approximate() else "none")


def _lrn(op: Operation, x: Value) -> Value:
    options = op.options(tflite.LocalResponseNormalizationOptions)
    factors = {"alpha": options.Alpha(), "beta": options.Beta(), "bias": options.Bias()}
    return normalization.lrn(real(x), 2 * options.Radius() + 1, scaled=False, layout="NHWC", **factors)


def _fake_quant(op: Operation, x: Value) -> Value:
    """Rounds to evenly spaced levels, which are shifted so that 0 is one of them."""
    options = op.options(tflite.FakeQuantOptions)
    require(1 <= options.NumBits() <= 32, "got num_bits={}, expected 1 to 32", options.NumBits())
    steps = 2 ** options.NumBits() - 1 - options.NarrowRange()
    scale = float(np.float32(options.Max() - options.Min()) / steps)
    low = -scale * min(max(math.floor(-options.Min() / scale + 0.5), 0), steps)
    return p.apply("floor", p.clip((x - low) * (1 / scale), 0, steps) + 0.5) * scale + low


def _cumsum(op: Operation, x: Value, axis: Value) -> Value:
    options, x = op.options(tflite.CumsumOptions), real(x)
    return accumulation.cumulative_sum(
        x, scalar(axis, "an axis"), dtype=x.dtype, exclusive=options.Exclusive(), reverse=options.Reverse()
    )


OPERATORS: dict[str, Converter] = {
    "ABS": _on_reals(activations.abs),
    "ADD": _sum(arithmetic.add, 1, tflite.AddOptions),
    "ADD_N": lambda op, *terms: functools.reduce(arithmetic.add, map(real, terms)),
    "ARG_MAX": _position(reductions.argmax),
    "ARG_MIN": _position(reductions.argmin),
    "ATAN2": _on_reals(transcendental.atan2),
    "AVERAGE_POOL_2D": layers.average_pool_2d,
    "BATCH_MATMUL": layers.batch_matmul,
    "BATCH_TO_SPACE_ND": lambda op, x, block, crops: blocks.batch_to_space(
        x, numbers(block, "a block"), contents(crops, "crops"), layout="NHWC"
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": recurrent.bidirectional_lstm,
    "BIDIRECTIONAL_SEQUENCE_RNN": recurrent.bidirectional_rnn,
    "BITWISE_XOR": _on_reals(logic.bitwise_xor),
    "BROADCAST_ARGS": movement.broadcast_args,
    "BROADCAST_TO": lambda op, x, shape: shapes.broadcast_to(x, lengths(shape, "a shape")),
    "BUCKETIZE": scattering.bucketize,
    "CAST": lambda op, x: p.cast(x, op.outputs[0].dtype),
    "CEIL": _on_reals(arithmetic.ceil),
    "COMPLEX_ABS": spectra.magnitude,
    "CONCATENATION": movement.concatenation,
    "CONV_2D": layers.conv_2d,
    "CONV_3D": layers.conv_3d,
    "CONV_3D_TRANSPOSE": layers.conv_3d_transpose,
    "COS": _on_reals(transcendental.cos),
    "CUMSUM": _cumsum,
    "DENSIFY": lambda op, x: x,  # sparse tensors are filled in as they are read
    "DEPTHWISE_CONV_2D": layers.depthwise_conv_2d,
    "DEPTH_TO_SPACE": lambda op, x: blocks.depth_to_space(
        x, op.options(tflite.DepthToSpaceOptions).BlockSize(), layout="NHWC"
    ),
    "DEQUANTIZE": lambda op, x: real(x),
    "DIV": _fused(_divide, tflite.DivOptions),
    "DYNAMIC_UPDATE_SLICE": movement.dynamic_update_slice,
    "ELU": _on_reals(activations.elu),
    "EMBEDDING_LOOKUP": layers.embedding_lookup,
    "EQUAL": _on_reals(logic.equal),
    "EXP": _on_reals(transcendental.exp),
    "EXPAND_DIMS": lambda op, x, axis: shapes.expand_dims(x, scalar(axis, "an axis")),
    "FAKE_QUANT": _fake_quant,
    "FILL": lambda op, shape, value: shapes.broadcast_to(value, lengths(shape, "a shape")),
    "FLOOR": _on_reals(arithmetic.floor),
    "FLOOR_DIV": _on_reals(arithmetic.floor_divide),
    "FLOOR_MOD": _on_reals(arithmetic.remainder),
    "FULLY_CONNECTED": layers.fully_connected,
    "GATHER": movement.gather,
    "GATHER_ND": lambda op, x, indices: indexing.gather_nd(x, indices),
    "GELU": _gelu,
    "GREATER": _on_reals(logic.greater),
    "GREATER_EQUAL": _on_reals(logic.greater_equal),
    "HARD_SWISH": _on_reals(activations.hard_swish),
    "IF": control.if_,
    "IMAG": lambda op, x: x.imaginary,
    "L2_NORMALIZATION": _on_reals(normalization.l2_normalize, epsilon=1e-6),
    "L2_POOL_2D": layers.l2_pool_2d,
    "LEAKY_RELU": lambda op, x: activations.leaky_relu(real(x), op.options(tflite.LeakyReluOptions).Alpha()),
    "LESS": _on_reals(logic.less),
    "LESS_EQUAL": _on_reals(logic.less_equal),
    "LOCAL_RESPONSE_NORMALIZATION": _lrn,
    "LOG": _on_reals(transcendental.log),
    "LOGICAL_AND": _on_reals(logic.logical_and),
    "LOGICAL_NOT": _on_reals(logic.logical_not),
    "LOGICAL_OR": _on_reals(logic.logical_or),
    "LOGISTIC": _on_reals(activations.sigmoid),
    "LOG_SOFTMAX": _on_reals(normalization.log_softmax),
    "LSTM": recurrent.lstm,
    "MATRIX_DIAG": scattering.diagonal_matrix,
    "MATRIX_SET_DIAG": scattering.set_diagonal,
    "MAXIMUM": _on_reals(arithmetic.maximum),
    "MAX_POOL_2D": layers.max_pool_2d,
    "MEAN": _reduction(reductions.mean, widens=True),
    "MINIMUM": _on_reals(arithmetic.minimum),
    "MIRROR_PAD": movement.mirror_pad,
    "MUL": _fused(arithmetic.multiply, tflite.MulOptions),
    "NEG": _on_reals(arithmetic.negative),
    "NON_MAX_SUPPRESSION_V4": detection.non_max_suppression,
    "NON_MAX_SUPPRESSION_V5": detection.non_max_suppression,
    "NOT_EQUAL": _on_reals(logic.not_equal),
    "ONE_HOT": movement.one_hot,
    "PACK": lambda op, *parts: shapes.stack(
        parts, op.options(tflite.PackOptions).Axis(), quant=op.outputs[0].quant
    ),
    "PAD": movement.pad,
    "PADV2": movement.pad,
    "POW": _on_reals(arithmetic.pow),
    "PRELU": _on_reals(activations.prelu),
    "QUANTIZE": lambda op, x: real(x),
    "RANGE": lambda op, *bounds: arange(*bounds),
    "RANK": lambda op, x: p.size_tensor(x.rank, op.outputs[0].dtype),
    "REAL": lambda op, x: x.real,
    "REDUCE_ALL": _reduction(reductions.all),
    "REDUCE_ANY": _reduction(reductions.any),
    "REDUCE_MAX": _reduction(reductions.max),
    "REDUCE_MIN": _reduction(reductions.min),
    "REDUCE_PROD": _reduction(reductions.prod, widens=True),
    "RELU": _on_reals(activations.relu),
    "RELU6": _on_reals(activations.relu6),
    "RELU_0_TO_1": _on_reals(activations.hard_tanh, low=0),
    "RELU_N1_TO_1": _on_reals(activations.hard_tanh),
    "RESHAPE": movement.reshape,
    "RESIZE_BILINEAR": layers.resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": layers.resize_nearest_neighbor,
    "REVERSE_SEQUENCE": movement.reverse_sequence,
    "REVERSE_V2": lambda op, x, axes: shapes.flip(x, numbers(axes, "axes")),
    "RFFT2D": spectra.rfft2d,
    "RIGHT_SHIFT": _on_reals(logic.bitwise_right_shift),
    "RNN": recurrent.rnn,
    "ROUND": _on_reals(arithmetic.round),
    "RSQRT": _on_reals(transcendental.rsqrt),
    "SCATTER_ND": scattering.scatter_nd,
    "SELECT": movement.select,
    "SELECT_V2": movement.select_v2,
    "SHAPE": lambda op, x: p.size_tensor(x.shape, op.outputs[0].dtype),
    "SIGN": _on_reals(arithmetic.sign),
    "SIN": _on_reals(transcendental.sin),
    "SLICE": movement.slice_,
    "SOFTMAX": lambda op, x: normalization.softmax(real(x), beta=op.options(tflite.SoftmaxOptions).Beta()),
    "SPACE_TO_BATCH_ND": lambda op, x, block, padding: blocks.space_to_batch(
        x, numbers(block, "a block"), contents(padding, "padding"), layout="NHWC"
    ),
    "SPACE_TO_DEPTH": lambda op, x: blocks.space_to_depth(
        x, op.options(tflite.SpaceToDepthOptions).BlockSize(), layout="NHWC"
    ),
    "SPARSE_TO_DENSE": scattering.sparse_to_dense,
    "SPLIT": lambda op, axis, x: shapes.split(x, len(op.outputs), scalar(axis, "an axis")),
    "SPLIT_V": lambda op, x, counts, axis: shapes.split(x, numbers(counts, "sizes"), scalar(axis, "an axis")),
    "SQRT": _on_reals(activations.sqrt),
    "SQUARE": _on_reals(activations.square),
    "SQUARED_DIFFERENCE": _on_reals(arithmetic.squared_difference),
    "SQUEEZE": movement.squeeze,
    "STABLEHLO_COMPOSITE": control.composite,
    "STRIDED_SLICE": movement.strided_slice,
    "SUB": _sum(arithmetic.subtract, -1, tflite.SubOptions),
    "SUM": _reduction(reductions.sum, widens=True),
    "TANH": _on_reals(activations.tanh),
    "TILE": lambda op, x, counts: shapes.tile(x, lengths(counts, "multiples")),
    "TOPK_V2": lambda op, x, k: sorting.top_k(x, *lengths(k, "k")),
    "TRANSPOSE": lambda op, x, order: shapes.permute_dims(x, numbers(order, "a permutation")),
    "TRANSPOSE_CONV": layers.transpose_conv,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.sequence_lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": recurrent.sequence_rnn,
    "UNIQUE": movement.unique,
    "UNPACK": movement.unpack,
    "UNSORTED_SEGMENT_MAX": scattering.segments("max"),
    "UNSORTED_SEGMENT_MIN": scattering.segments("min"),
    "UNSORTED_SEGMENT_PROD": scattering.segments("mul"),
    "UNSORTED_SEGMENT_SUM": scattering.segments("add"),
    "WHERE": movement.where,
    "WHILE": control.while_,
    "ZEROS_LIKE": lambda op, x: p.full(x.shape, 0, real(x).dtype),
    # Custom operators
    "Convolution2DTransposeBias": layers.mediapipe_transpose_conv,
    "TFLite_Detection_PostProcess": detection.detection_post_process,
}

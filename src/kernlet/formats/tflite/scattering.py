"""Converters for the operators that put numbers at given positions."""

from __future__ import annotations

import numpy as np
import tflite

from kernlet.core import dtypes as dt
from kernlet.formats.contents import lengths
from kernlet.formats.reading import Converter
from kernlet.formats.tflite.operation import Operation
from kernlet.formats.tflite.tensors import vector
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ops import accumulation, shapes
from kernlet.ops.indexing import index


def scatter_nd(op: Operation, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = p.full(shapes.shape_of("shape", lengths(shape, "a shape")), 0, updates.dtype)
    return accumulation.scatter_nd(zeros, indices, p.with_quant(updates, None), "add")


def sparse_to_dense(op: Operation, indices: Value, shape: Value, values: Value, default: Value) -> Value:
    indices = indices if indices.rank == 2 else shapes.reshape(indices, (-1, 1))
    dense = p.expand(default, shapes.shape_of("shape", lengths(shape, "a shape")))
    return accumulation.scatter_nd(dense, indices, p.expand(values, indices.shape[:1]))


def segments(reduction: str) -> Converter:
    def convert(op: Operation, x: Value, ids: Value, count: Value) -> Value:
        """A negative id drops its entry: it goes to one more segment, which is cut off."""
        total, limits = (
            lengths(count, "a number of segments")[0],
            (np.finfo if x.dtype.is_float else np.iinfo)(x.dtype.numpy),
        )
        start = {"add": 0, "mul": 1, "min": limits.max, "max": limits.min}[reduction]
        empty = p.full((total + 1, *x.shape[ids.rank :]), start, x.dtype)
        places = index(p.where(ids < 0, 0, ids + 1), (..., None))
        return p.slice_axis(accumulation.scatter_nd(empty, places, x, reduction), 0, 1, total)

    return convert


def set_diagonal(op: Operation, x: Value, diagonal: Value) -> Value:
    rows, columns = p.iota(x.shape[-2], 0, 2), p.iota(x.shape[-1])
    return p.where(p.apply("equal", rows, columns), shapes.taken(diagonal, rows, diagonal.rank - 1), x)


def diagonal_matrix(op: Operation, diagonal: Value) -> Value:
    return set_diagonal(op, p.full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)


def bucketize(op: Operation, x: Value) -> Value:
    bounds = p.constant(vector(op.options(tflite.BucketizeOptions).BoundariesAsNumpy()), dt.float32)
    numbers = index(x if x.dtype.is_float else p.cast(x, dt.float32), (..., None))
    passed = p.cast(~(numbers < p.cast(bounds, numbers.dtype)), dt.int32)
    return p.reshape(p.reduce("sum", passed, [x.rank]), x.shape)

"""Random numbers. Each is a hash of its position and a key, so every device draws the same ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Shape, Size
from kernlet.graph import control
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.indexing import index
from kernlet.ops.operands import number, whole
from kernlet.ops.registry import operator
from kernlet.ops.shapes import shape_of


def next_key(seed: int | None = None) -> Value:
    """Another one in each run. With a seed, each Program goes through the same series of them."""
    key = p.placeholder([2], dt.uint32)
    control.on_host("random_key", [], [key], seed=seed)
    return key


def _mixed(x: Value) -> Value:
    """MurmurHash3's finaliser: a bijection in which a flipped bit flips about half of the result."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ p.apply("shift_right", x, shift)) * factor
    return x ^ p.apply("shift_right", x, 16)


def _words(key: Value, shape: Shape) -> Value:
    count = sizes.product(shape)
    require(sizes.less(count, 2**31), "got the shape {}, expected fewer than 2**31 elements", shape)
    position = p.cast(p.reshape(p.iota(count), shape), dt.uint32)
    return _mixed(_mixed(position ^ index(key, 0)) + index(key, 1))


def _fraction(words: Value, bits: int = 24) -> Value:
    return p.cast(p.cast(p.apply("shift_right", words, 32 - bits), dt.int32), dt.float32) * 2.0**-bits


def uniform(key: Value, shape: Shape, dtype: dt.DType = dt.float32, low: float = 0, high: float = 1) -> Value:
    """With no more bits than the type has, so that a fraction is not rounded up to 1."""
    bits = {dt.float16: 11, dt.bfloat16: 8}.get(dtype, 24)
    return p.cast(_fraction(_words(key, shape), bits) * (high - low) + low, dtype)


def normal(key: Value, shape: Shape, dtype: dt.DType, mean: float, deviation: float) -> Value:
    """By Box and Muller's transform."""
    radius = p.apply("sqrt", p.apply("abs", p.apply("log", 1 - uniform(key, shape)) * 2))
    angle = uniform(_mixed(~key), shape, low=-math.pi, high=math.pi)
    return p.cast(radius * p.apply("cos", angle) * deviation + mean, dtype)


def _arguments(seed: Any, shape: Any, dtype: Any) -> tuple[Value, Shape, dt.DType]:
    dtype = dt.parse(dtype)
    require(dtype.is_float, "got dtype={}, expected a type of floats", dtype)
    if seed is None:
        return next_key(), shape_of("shape", shape), dtype
    key = np.random.SeedSequence(whole("seed", seed, 0)).generate_state(2)
    return p.constant(key), shape_of("shape", shape), dtype


@operator()
def random_uniform(
    shape: Sequence[Size] | Size,
    low: float = 0.0,
    high: float = 1.0,
    *,
    seed: int | None = None,
    dtype: Any = "float32",
) -> Value:
    """Numbers spread evenly from `low` to `high`: new ones in each call, or the same ones for a `seed`."""
    return uniform(*_arguments(seed, shape, dtype), number("low", low), number("high", high))


@operator()
def random_normal(
    shape: Sequence[Size] | Size,
    mean: float = 0.0,
    deviation: float = 1.0,
    *,
    seed: int | None = None,
    dtype: Any = "float32",
) -> Value:
    """Normally distributed numbers: new ones in each call, or the same ones for a `seed`."""
    return normal(*_arguments(seed, shape, dtype), number("mean", mean), number("deviation", deviation))

"""Converters for the operators that draw random numbers. A seed fixes the series that a Program draws."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core.dtypes import DType
from kernlet.formats.onnx.binding import Context, with_attributes_of
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ops import draws, reductions
from kernlet.ops.indexing import index
from kernlet.ops.operands import real
from kernlet.ops.shapes import shape_of


def _key(seed: float | None) -> Value:
    return draws.next_key(None if seed is None else int(np.float64(seed).view(np.uint64)))


def uniform(*, dtype: DType, high: float, low: float, seed: float | None = None, shape: Any = ()) -> Value:
    return draws.uniform(_key(seed), shape_of("shape", shape), dtype, low, high)


def normal(*, dtype: DType, mean: float, scale: float, seed: float | None = None, shape: Any = ()) -> Value:
    return draws.normal(_key(seed), shape_of("shape", shape), dtype, mean, scale)


def like(draw: Callable[..., Value]) -> Callable[..., Value]:
    @with_attributes_of(draw)
    def convert(x: Value, **attributes: Any) -> Value:
        return draw(**{"dtype": x.dtype, "shape": x.shape} | attributes)

    return convert


def bernoulli(chance: Value, *, dtype: DType | None = None, seed: float | None = None) -> Value:
    """The specification's body gives 1 with the opposite chance, against its text and other runtimes."""
    return p.cast(draws.uniform(_key(seed), chance.shape) < p.cast(chance, dt.float32), dtype or chance.dtype)


def multinomial(logits: Value, *, dtype: DType, sample_size: int, seed: float | None = None) -> Value:
    """The largest logit after Gumbel noise is added."""
    batch, classes = logits.shape
    fractions = p.apply(
        "at_least", draws.uniform(_key(seed), shape_of("shape", (batch, sample_size, classes))), 2.0**-25
    )
    noisy = index(p.cast(logits, dt.float32), (slice(None), None)) - p.apply(
        "log", -p.apply("log", fractions)
    )
    return p.cast(reductions.argmax(noisy, 2), dtype)


def dropout(
    x: Value,
    ratio: Value | float | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
    node: Context,
) -> list[Value]:
    if training is None or fold.known_scalar(training) == 0:
        return [x, p.full(x.shape, 1, dt.bool_ if node.version >= 10 else x.dtype)]
    share = (
        p.cast(p.reshape(ratio, ()), dt.float32) if isinstance(ratio, Value) else p.literal(0.5, dt.float32)
    )
    share = p.where(p.reshape(training, ()), share, 0)
    kept, numbers = draws.uniform(_key(seed), x.shape) >= share, real(x)
    return [p.cast(p.where(kept, numbers / p.cast(1 - share, numbers.dtype), 0), x.dtype), kept]

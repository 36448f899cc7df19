"""Element types. Each exists once, so `is` compares them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from kernlet.core.errors import ValidationError

BY_NAME: dict[str, DType] = {}


class DType:
    def __init__(self, name: str, kind: str, size: int) -> None:
        self.name = name
        self.size = size  # bytes in memory
        self.bits = 8 * size
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        self.is_signed = kind == "i"
        self.is_half = kind == "f" and size == 2
        BY_NAME[name] = self

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is bfloat16:
            import ml_dtypes  # takes half a second, so only when needed

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self.name)

    @property
    def lowest(self) -> Any:
        if self.is_float:
            return -float("inf")
        return -(1 << (self.bits - 1)) if self.is_signed else 0

    @property
    def highest(self) -> Any:
        if self.is_float:
            return float("inf")
        return (1 << (self.bits - self.is_signed)) - 1 if self.is_integer else 1


bool_ = DType("bool", "b", 1)
int8 = DType("int8", "i", 1)
int16 = DType("int16", "i", 2)
int32 = DType("int32", "i", 4)
int64 = DType("int64", "i", 8)
uint8 = DType("uint8", "u", 1)
uint16 = DType("uint16", "u", 2)
uint32 = DType("uint32", "u", 4)
uint64 = DType("uint64", "u", 8)
float16 = DType("float16", "f", 2)
bfloat16 = DType("bfloat16", "f", 2)
float32 = DType("float32", "f", 4)
float64 = DType("float64", "f", 8)


def integer(size: int, signed: bool) -> DType:
    """The integer type of `size` bytes."""
    return BY_NAME[f"{'' if signed else 'u'}int{8 * size}"]


def sum_type(dtype: DType) -> DType:
    """The type in which products of this one are summed."""
    return dtype if dtype.size >= 4 else float32 if dtype.is_float else int32


def parse(spec: Any) -> DType:
    """The type meant by a name, a NumPy type or a DType."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, str) and spec in BY_NAME:
        return BY_NAME[spec]
    try:
        if spec is not None:
            return BY_NAME[np.dtype(spec).name]
    except (TypeError, ValueError, KeyError):
        pass
    raise ValidationError(f"got the data type {spec!s}, expected one of {', '.join(BY_NAME)}")

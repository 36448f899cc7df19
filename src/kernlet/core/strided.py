"""Affine index maps: how a view finds its elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernlet.core import sizes
from kernlet.core.sizes import Shape, Size


class Strided(NamedTuple):
    """The element at coordinates c is number offset + sum(c * strides). An axis of size 1 has stride 0."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def of(shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> Strided:
        steps = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        return Strided(tuple(shape), steps, offset)

    @staticmethod
    def dense(shape: Sequence[Size]) -> Strided:
        return Strided.of(shape, sizes.dense_strides(shape))

    def transpose(self, order: Sequence[int]) -> Strided:
        return Strided(
            tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order), self.offset
        )

    def expand(self, shape: Shape) -> Strided:
        # A size known only at run time may turn out to be the 1 that is repeated.
        strides = [
            stride if old == new else stride * (1 - sizes.equal(old, 1))
            for old, new, stride in zip(self.shape, shape, self.strides, strict=True)
        ]
        return Strided.of(shape, strides, self.offset)

    def slice(self, starts: Shape, shape: Shape, steps: Shape) -> Strided:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        return Strided.of(
            shape, [step * stride for step, stride in zip(steps, self.strides, strict=True)], offset
        )

    def reshape(self, shape: Shape) -> Strided | None:
        """None if no strides can express it."""
        if 0 in shape or 0 in self.shape:
            return Strided.of(shape, [0] * len(shape))
        runs: list[tuple[Size, Size]] = []  # evenly spaced stretches, innermost first: length and stride
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size != 1:
                runs.append((size, stride))
        strides: list[Size] = []
        for size in shape[::-1]:
            if size == 1 or not runs:
                strides.append(0)
                continue
            length, stride = runs[0]
            strides.append(stride)
            rest = sizes.quotient(length, size)
            if len(runs) == 1:  # the totals are equal, even where that cannot be proved
                runs[0] = (length, stride * size)
            elif rest is None:
                return None
            elif rest == 1:
                del runs[0]
            else:
                runs[0] = (rest, stride * size)
        return Strided.of(shape, strides[::-1], self.offset)

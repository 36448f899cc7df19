"""Folds constant factors that follow a contraction, such as batch norm's, into its weights and bias."""

from __future__ import annotations

import numpy as np

from kernlet.compiler.lazy import Rearrangement, backward
from kernlet.compiler.viewed import Viewed
from kernlet.core import sizes
from kernlet.core.strided import Strided
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.tracing import is_shared
from kernlet.graph.value import Value


def fold_into_weights(node: Value) -> Value | None:
    function = node.attrs["function"] if node.op == "map" else None
    if function not in ("multiply", "divide", "add") or not node.dtype.is_float or node.is_constant:
        return None
    x, numbers = _constant_last(node)
    if numbers is None or x.shape != node.shape:
        return None
    if function == "add":
        return _shifted(x, numbers)
    with np.errstate(all="ignore"):
        factors = numbers if function == "multiply" else 1 / numbers
    return _scaled(x, factors) if np.isfinite(factors).all() else None


def _constant_last(node: Value) -> tuple[Value, np.ndarray | None]:
    """The operands of a map of two, if one is constant and may come second."""
    x, other = node.inputs
    if x.is_constant and node.attrs["function"] != "divide":
        x, other = other, x
    numbers = fold.known_numbers(other)
    return x, None if numbers is None else fold.unrepeated(numbers)


def _behind_views(x: Value, numbers: np.ndarray) -> tuple[Viewed, np.ndarray] | None:
    """What x rearranges, if nothing else reads it, and the numbers laid out against that."""
    viewed = Viewed.of(x)
    if any(view.op in ("slice", "expand") for view in viewed.views):
        return None
    if not numbers.size or any(map(is_shared, [viewed.source, *viewed.views])):
        return None
    steps = [
        Rearrangement(view.inputs[0].shape, view.shape, view.attrs.get("order")) for view in viewed.views
    ]
    aligned = (1,) * (x.rank - numbers.ndim) + numbers.shape
    if (layout := backward(Strided.dense(aligned).expand(x.shape), steps)) is None:
        return None
    shape = [size if stride != 0 else 1 for size, stride in zip(layout.shape, layout.strides, strict=True)]
    if not all(isinstance(size, int) for size in (*shape, *layout.strides)):
        return None
    strides = [sizes.guess(stride) * numbers.itemsize for stride in layout.strides]
    return viewed, np.lib.stride_tricks.as_strided(numbers.ravel(), list(map(sizes.guess, shape)), strides)


def _scaled(x: Value, factors: np.ndarray) -> Value | None:
    if (found := _behind_views(x, factors)) is None:
        return None
    viewed, factors = found
    source = viewed.source
    if viewed.function == "add":
        product, bias = _constant_last(source)
        if bias is None or product.shape != source.shape or Viewed.of(product).source.op != "contract":
            return None
        scaled = _scaled(product, factors)
        return None if scaled is None else viewed.replay(scaled + p.constant(bias * factors))
    if source.op != "contract" or factors.shape[-3:-1] != (1, 1):
        return None
    signal, weights, *fill = source.inputs
    per_filter = p.constant(factors[..., None, :])
    if not weights.is_constant or p.broadcast_shape(weights.shape, per_filter.shape) != weights.shape:
        return None
    return viewed.replay(source.with_inputs([signal, weights * per_filter, *fill]))


def _shifted(x: Value, addend: np.ndarray) -> Value | None:
    """One bias in place of two."""
    if (found := _behind_views(x, addend)) is None or found[0].function != "add":
        return None
    viewed, addend = found
    product, bias = _constant_last(viewed.source)
    if bias is None or Viewed.of(product).source.op != "contract" or bias.shape[-1:] != addend.shape[-1:]:
        return None
    return viewed.replay(product + p.constant(bias + addend))

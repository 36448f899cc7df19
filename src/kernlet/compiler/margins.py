"""Merges a pad with zeros into the convolution after it, whose kernel has padding of its own."""

from __future__ import annotations

from collections.abc import Sequence

from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.value import Value

_NONE = (0, 0)
_MOST_DEPTH = 8


def merge_padding(node: Value) -> Value | None:
    if node.op != "contract" or len(node.inputs) > 2 or node.inputs[1].shape[-4:-2] == (1, 1):
        return None
    if (found := _unpadded(node.inputs[0], 0)) is None:
        return None
    x, (*leading, rows, columns, channels) = found
    if any(amounts != _NONE for amounts in (*leading, channels)):
        return None
    pairs = zip(node.attrs["padding"], (rows, columns), strict=True)
    padding = [(own[0] + more[0], own[1] + more[1]) for own, more in pairs]
    return p.contract(x, node.inputs[1], **{**node.attrs, "padding": padding})


def _unpadded(x: Value, fill: float, depth: int = 0) -> tuple[Value, Sequence[tuple[Size, Size]]] | None:
    """What gives x when it is surrounded with `fill`, and by how much."""
    if x.op == "pad":
        grows = all(sizes.at_most(0, amount) for amounts in x.attrs["padding"] for amount in amounts)
        return (x.inputs[0], x.attrs["padding"]) if grows and fold.known_scalar(x.inputs[1]) == fill else None
    function = x.attrs["function"] if x.op == "map" and fill == 0 else None
    if function == "dequantize" and None not in map(fold.known_scalar, x.inputs[1:]):
        fill = fold.known_scalar(x.inputs[2])
    elif function != "cast" and x.op not in ("reshape", "transpose"):
        return None
    if depth == _MOST_DEPTH or (function and x.inputs[0].shape != x.shape):
        return None
    if (found := _unpadded(x.inputs[0], fill, depth + 1)) is None:
        return None
    inner, padding = found
    if function:
        return p.apply(function, inner, *x.inputs[1:], dtype=x.dtype), padding
    if x.op == "transpose":
        return p.transpose(inner, x.attrs["order"]), [padding[axis] for axis in x.attrs["order"]]
    # A reshape may only add and remove axes of size 1.
    kept = [
        (size, pair)
        for size, pair in zip(x.inputs[0].shape, padding, strict=True)
        if size != 1 or pair != _NONE
    ]
    if [size for size, _ in kept] != [size for size in x.shape if size != 1]:
        return None
    padding = [_NONE if size == 1 else kept.pop(0)[1] for size in x.shape]
    return p.reshape(inner, [size - sum(pair) for size, pair in zip(x.shape, padding, strict=True)]), padding

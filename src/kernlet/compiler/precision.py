"""Gives float32 dense contractions half-precision operands, where the caller allows it and that is faster.

Sums stay in float32, as does all other arithmetic.
"""

from __future__ import annotations

import functools

from kernlet.compiler.integers import Viewed
from kernlet.compiler.ownership import Ownership, widens
from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.graph import primitives as p
from kernlet.graph.tracing import Graph
from kernlet.graph.value import Value, in_order
from kernlet.ir.intrinsics import dot_name
from kernlet.ir.target import Target
from kernlet.kernels.cpu import winograd
from kernlet.kernels.cpu.tiles import dense_words

_FEWEST_PRODUCTS = 8  # a shorter sum is all epilogue, and often computes positions or angles
_ROWS_TO_REPAY_PACKING = 256  # weights that are not constant are interleaved on every call


def is_native(half: dt.DType, target: Target) -> bool:
    return dot_name(half, half) in target.intrinsics


def lowered(graph: Graph, target: Target, half: dt.DType | None) -> Graph:
    if half is None or not is_native(half, target):
        return graph

    @functools.cache
    def in_half(x: Value) -> Value:
        viewed = Viewed.of(x)
        if viewed.function == "cast" and viewed.source.inputs[0].dtype is half:
            return viewed.replay(viewed.source.inputs[0])
        if x.op in ("reshape", "transpose", "expand", "concat"):
            return Value(x.op, [in_half(part) for part in x.inputs], x.shape, half, x.attrs)
        return p.apply("round_operand", x, dtype=half)

    def contraction(node: Value) -> Value | None:
        if not _gains(node, target, half):
            return None
        x, w = map(in_half, node.inputs)
        return p.contract(x, w, **node.attrs)

    graph = graph.rewritten(
        lambda x: p.cast(in_half(x), dt.float32), only=_worth_halving(graph, target, half)
    )
    return graph.rewritten(contraction)


def _gains(node: Value, target: Target, half: dt.DType) -> bool:
    if node.op != "contract" or node.dtype is not dt.float32 or node.attrs["depthwise"]:
        return False
    w = node.inputs[1]
    if (
        node.is_constant
        or len(node.inputs) > 2
        or sizes.guess(sizes.product(w.shape[-4:-1])) < _FEWEST_PRODUCTS
    ):
        return False
    rows = sizes.guess(sizes.product(node.shape[:-1])) // max(sizes.guess(sizes.product(w.shape[:-4])), 1)
    if not w.is_constant and rows < _ROWS_TO_REPAY_PACKING:
        return False
    # Winograd's transforms would magnify the rounding, so it competes in float32.
    return winograd.choose_patch(node, target, dense_words(half, half, target).depth) is None


def _worth_halving(graph: Graph, target: Target, half: dt.DType) -> set[Value]:
    """Tensors between contractions that all of their readers should take in half precision.

    Those are the ones that a contraction can then read in place, and large ones that go through memory.
    """
    order, outputs = in_order(graph.outputs.values()), set(graph.outputs.values())
    after: set[Value] = set()
    for value in order:
        if value.op == "contract" or not after.isdisjoint(value.inputs):
            after.add(value)
    halved = [value for value in order if _gains(value, target, half)]
    operands = {Viewed.of(node.inputs[0]).source for node in halved}
    written = Ownership(order, outputs, ()).shared | {
        Viewed.of(value.inputs[0]).source for value in order if value.op == "window"
    }
    large = {value for value in written if sizes.guess(sizes.product(value.shape)) * 4 > target.l2_bytes // 4}
    between = after.intersection(in_order(halved)) - {Viewed.of(output).source for output in outputs}
    return {
        value
        for value in between & (operands | large)
        if value.dtype is dt.float32
        and value.op in ("map", "contract", "window", "concat")
        and not (widens(value) or value.is_constant)
    }

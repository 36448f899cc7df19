"""Gives attention over a cache a second form, for the steps that generate a token or two.

A product packs its right factor first, and for so few queries that takes longer than multiplying does.
"""

from __future__ import annotations

from kernlet.compiler import lower
from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.graph import fold, loops
from kernlet.graph.tracing import is_shared
from kernlet.graph.value import VIEWS, Value, in_order

_FEW_QUERIES = 4


def _is_product(node: Value) -> bool:
    return node.op == "contract" and lower.is_matrix_product(node) and node.inputs[0].dtype is dt.float32


def _is_cache(factor: Value) -> bool:
    """Whether it is an input, or an input with more put in."""
    sources = in_order([factor], stop=lambda node: node.op not in (*VIEWS, "map", "concat", "pad"))
    return any(x.op == "input" and x.dtype.is_float and x.rank > 3 for x in sources)


def with_few_queries(mixing: Value) -> Value | None:
    if not _is_product(mixing) or not _is_cache(mixing.inputs[1]):
        return None
    is_few = sizes.less(mixing.shape[-2], _FEW_QUERIES + 1)
    shares = in_order(mixing.inputs[:1], stop=lambda node: node.op not in (*VIEWS, "map", "reduce"))
    products = [node for node in shares if _is_product(node) and _is_cache(node.inputs[1])]
    if is_few == 0 or len(products) != 1 or products[0].shape[-2] != mixing.shape[-2]:
        return None
    inner = {*products, mixing}
    for node in shares:
        if node.op != "contract" and not inner.isdisjoint(node.inputs):
            inner.add(node)

    def is_operand(node: Value) -> bool:
        """The rest is built into each form, where it fuses: views, scalings and most masks."""
        fuses = node.op in (*VIEWS, "iota", "sizes") or (node.op == "map" and not is_shared(node))
        return node not in inner and (node.is_constant or not fuses)

    order = in_order([mixing], stop=is_operand)
    operands = [node for node in order if is_operand(node) and fold.known_numbers(node) is None]

    def built(as_sums: bool, *given: Value) -> Value:
        new = dict(zip(operands, given, strict=True))
        for node in (node for node in order if not is_operand(node)):
            copy = Value(node.op, [new.get(x, x) for x in node.inputs], node.shape, node.dtype, node.attrs)
            new[node] = lower.product_as_sum(copy) if as_sums and node.op == "contract" else copy
        return new[mixing]

    return loops.either(is_few, built, operands)

"""Joins matrix products of one input, such as attention's queries, keys and values, to save launches."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from kernlet.core import dtypes as dt
from kernlet.graph import primitives as p
from kernlet.graph.tracing import Graph
from kernlet.graph.value import VIEWS, Value, in_order


class _Layer(NamedTuple):
    product: Value
    bias: Value | None

    @staticmethod
    def ending_in(value: Value) -> _Layer | None:
        if value.op == "map" and value.attrs["function"] == "add":
            for bias, rest in (value.inputs, value.inputs[::-1]):
                is_bias = bias.is_constant and bias.shape == (1,) * (bias.rank - 1) + value.shape[-1:]
                product = rest.inputs[0] if rest.op == "reshape" else rest
                if is_bias and rest.shape == value.shape and product.shape[-1:] == value.shape[-1:]:
                    return _Layer(product, bias) if _is_dense(product) else None
        return _Layer(value, None) if _is_dense(value) else None

    @property
    def input(self) -> tuple[Any, ...]:
        x = self.product.inputs[0]
        return x.inputs[0] if x.op == "reshape" else x, x.shape, repr(self.product.attrs)


def _is_dense(node: Value) -> bool:
    if node.op != "contract" or node.dtype is not dt.float32 or node.attrs["depthwise"] or node.is_constant:
        return False
    w = node.inputs[1]
    return len(node.inputs) == 2 and w.is_constant and w.dtype is dt.float32 and set(w.shape[:-2]) == {1}


def _operands(order: list[Value], outputs: set[Value]) -> set[Value]:
    """The values that only contractions read, perhaps scaled. Others would lose an epilogue by joining."""
    others = set(outputs)
    for value in reversed(order):
        scales = value.attrs.get("function") == "multiply" and any(x.is_constant for x in value.inputs)
        if value.op != "contract" and (value in others or not (value.op in VIEWS or scales)):
            others.update(value.inputs)
    return set(order) - others


def joined(graph: Graph) -> Graph:
    order = in_order(graph.outputs.values())
    operands, families = _operands(order, set(graph.outputs.values())), defaultdict(list)
    for value in order:
        if value in operands and (layer := _Layer.ending_in(value)):
            families[layer.input].append((value, layer))
    family_of = {value: dict(one) for one in families.values() if len(one) > 1 for value, _ in one}
    originals, wholes = iter([value for value in order if value in family_of]), {}

    def part(rebuilt: Value) -> Value:
        original, layer = next(originals), _Layer.ending_in(rebuilt)
        members = list(family_of[original])
        if members[0] not in wholes:
            assert layer is not None
            wholes[members[0]] = _whole(layer.product, list(family_of[original].values()))
        whole, start = wholes[members[0]], sum(one.shape[-1] for one in members[: members.index(original)])
        return p.reshape(p.slice_axis(whole, whole.rank - 1, start, rebuilt.shape[-1]), rebuilt.shape)

    return graph.rewritten(part, only=family_of) if family_of else graph


def _whole(first: Value, layers: list[_Layer]) -> Value:
    weights = p.concat([layer.product.inputs[1] for layer in layers], first.rank)
    biases = [
        p.full(product.shape[-1:], 0, dt.float32) if bias is None else p.reshape(bias, product.shape[-1:])
        for product, bias in layers
    ]
    return p.contract(first.inputs[0], weights, **first.attrs) + p.concat(biases, 0)

"""Einstein summation, as transposes and matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.quant import Quant
from kernlet.core.sizes import Size
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import tensor
from kernlet.ops.products import factors, finished
from kernlet.ops.registry import operator

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    value: Value
    labels: list[str]  # a letter for each axis, or a negative number for those under the ellipsis

    def lengths(self, labels: Sequence[str]) -> list[Size]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[str]) -> Value:
        return p.transpose(self.value, [self.labels.index(label) for label in labels])


def _labels(text: str, unnamed: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    return [*before, *(map(str, range(-unnamed, 0)) if ellipsis else ()), *after]


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and of the result."""
    text = equation.replace(" ", "") if isinstance(equation, str) else "?"
    well_formed = re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text) is not None
    require(well_formed, "got the equation {!r}, expected one like 'bij,bjk->bik'", equation)
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    require(
        len(terms) == len(operands), "got {} tensors for {!r}, expected {}", len(operands), text, len(terms)
    )
    unnamed = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    inputs = [_labels(term, count) for term, count in zip(terms, unnamed, strict=True)]
    for term, labels, x in zip(terms, inputs, operands, strict=True):
        require(len(labels) == x.rank, "got {!r} for the shape {}, expected a letter per axis", term, x.shape)
    if not arrow:
        right = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    output = _labels(right, max(unnamed))
    valid = len(set(output)) == len(output) and set(output) <= {label for term in inputs for label in term}
    require(
        valid, "got the equation {!r}, expected each letter of the result once, and in an input", equation
    )
    return inputs, output


def _diagonal(term: _Term) -> _Term:
    """The term with each repeated label once."""
    labels = list(dict.fromkeys(term.labels))
    if labels == term.labels:
        return term
    for length, first in zip(term.value.shape, term.lengths(term.labels), strict=True):
        message = "got the shape {}, expected equal sizes where a letter repeats"
        require(sizes.equal(length, first), message, term.value.shape)
    return _Term(
        p.gather(term.value, [labels.index(label) for label in term.labels], term.lengths(labels)), labels
    )


def _summed(term: _Term, wanted: Collection[str]) -> _Term:
    """The term summed over the labels that are not wanted."""
    kept = [label for label in term.labels if label in wanted]
    if kept == term.labels:
        return term
    wide = p.cast(term.value, dt.int32) if term.value.dtype.size < 4 else term.value
    total = p.reduce("sum", wide, [axis for axis, label in enumerate(term.labels) if label not in wanted])
    return _Term(p.reshape(total, term.lengths(kept)), kept)


def _product(a: _Term, b: _Term, wanted: Collection[str]) -> _Term:
    a, b = _summed(a, {*wanted, *b.labels}), _summed(b, {*wanted, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    depth = p.broadcast_shape(tuple(a.lengths(inner)), tuple(b.lengths(inner)))

    def matrices(term: _Term, own: list[str]) -> Value:
        full = p.expand(term.arranged(batch + own + inner), (*term.lengths(batch + own), *depth))
        return p.reshape(full, (*term.lengths(batch), sizes.product(term.lengths(own)), sizes.product(depth)))

    swap = (*range(len(batch)), len(batch) + 1, len(batch))
    product = p.matmul(*factors(matrices(a, rows), p.transpose(matrices(b, columns), swap)))
    shape = (*product.shape[:-2], *a.lengths(rows), *b.lengths(columns))
    return _Term(p.reshape(product, shape), batch + rows + columns)


@operator()
def einsum(equation: str, *operands: Value, quant: Quant | None = None) -> Value:
    """Sums of products as an equation such as "bij,bjk->bik" describes them, taken from left to right."""
    operands = tuple(map(tensor, operands))
    inputs, output = _parse(equation, operands)
    result, *terms = (_diagonal(_Term(*pair)) for pair in zip(factors(*operands), inputs, strict=True))
    while terms:
        term = terms.pop(0)
        result = _product(result, term, {*output, *(label for later in terms for label in later.labels)})
    return finished(_summed(result, output).arranged(output), operands, quant=quant)

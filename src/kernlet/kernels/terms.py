"""What a skeleton is given: an expression for one element of its result, from its coordinates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kernlet.core import sizes
from kernlet.core.dtypes import DType
from kernlet.core.sizes import Shape, Size
from kernlet.core.strided import Strided
from kernlet.graph.functions import FUNCTIONS

UNPACKED = "unpacked"  # a `Contraction.tile`: the weights are any term, in the shape that the primitive gives


@dataclass(eq=False)
class Storage:
    """A block of memory: an operand of the Program, a constant, or a part of the arena."""

    slot: int
    nbytes: Size
    contents: np.ndarray | None = None  # of a constant


@dataclass(frozen=True, eq=False)
class Term:
    """
    | op | args | attr | value |
    |---|---|---|---|
    | load | [an offset to add] | Storage | the element that `view` points at |
    | index | | | the position that `view` gives |
    | literal | | a number | |
    | apply | operands | an element function's name | |
    | guard | body, fill, indices... | their limits | the body where 0 <= index < limit, else the fill |
    | margin | as for guard | as for guard | only as a window's body: what lies outside takes no part |
    | window | body | reduction, extents | the body reduced over further axes, the last of its views |
    | fold | body | reduction | the body reduced over the kernel's `Rows.axes` |
    | product | | | the result of the kernel's `Contraction` |
    | operands | a node's inputs | | whatever the skeleton of the kernel's `Ordered` makes of them |
    """

    op: str
    dtype: DType
    args: tuple[Term, ...] = ()
    attr: Any = None
    view: Strided | None = None

    @property
    def strides(self) -> Shape:
        assert self.view is not None
        return self.view.strides

    @property
    def is_plain_load(self) -> bool:
        return self.op == "load" and not self.args


class Rows(NamedTuple):
    """The reduction that a kernel's folds share."""

    shape: Shape
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Contraction:
    """The contract primitive, with weights in the form that the skeleton's `pack_weights` gave them."""

    x: Term
    x_shape: Shape
    weights: Term  # a load of dense memory; the leading axes are x's
    fill: Term  # a scalar
    taps: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    padding: tuple[tuple[Size, Size], ...]
    depthwise: bool
    tile: Any  # whatever else `pack_weights` decided
    source: Contraction | None = None  # the one whose product x is made of, if the kernel computes that too

    @property
    def is_padded(self) -> bool:
        return any(amounts != (0, 0) for amounts in self.padding)

    @property
    def is_pointwise(self) -> bool:
        return self.taps == self.strides == (1, 1) and not self.is_padded


@dataclass(frozen=True)
class Job:
    """Write `term` to `out`, a plain load, at every coordinate of `shape`."""

    shape: Shape
    term: Term
    out: Term
    anchor: Any = None  # Rows, a Contraction, an Ordered, or None for a map
    earlier: tuple[Job, ...] = ()  # that lead up to this job, and which its kernel does as well
    repeats: Size | None = None  # the number of steps of the loop whose body it is in
    is_shared: bool = False  # for an earlier one: that other jobs need its result after all


def walk(*roots: Term) -> list[Term]:
    """Each term once, arguments first."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for arg in term.args:
                visit(arg)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


def loads(*roots: Term) -> list[Term]:
    return [term for term in walk(*roots) if term.op == "load"]


def product_in(root: Term) -> Term:
    (product,) = (term for term in walk(root) if term.op == "product")
    return product


def clamped(x: Term, dtype: DType) -> Term:
    """An integer kept within the range of a narrower type."""
    for function, bound in (("at_least", dtype.lowest), ("at_most", dtype.highest)):
        x = Term("apply", x.dtype, (x, Term("literal", x.dtype, attr=bound)), function)
    return x


def views(*roots: Term) -> list[Strided]:
    return [term.view for term in walk(*roots) if term.view is not None]


def cost(root: Term) -> int:
    """Vector instructions for one evaluation, roughly."""
    total = 0
    for term in walk(root):
        if term.op == "window":
            total += (sizes.guess(sizes.product(term.attr[1])) - 1) * (cost(term.args[0]) + 1)
        total += (
            FUNCTIONS[term.attr].cost if term.op == "apply" else 4 if term.op == "load" and term.args else 0
        )
        total += term.op in ("load", "guard", "margin")
    return total


def rewritten(root: Term, rule: Callable[[Term], Term | None]) -> Term | None:
    """Rebuilds a term from the leaves up. None as soon as the rule gives None."""
    new: dict[Term, Term] = {}
    for term in walk(root):
        args = tuple(new[arg] for arg in term.args)
        result = rule(term if args == term.args else Term(term.op, term.dtype, args, term.attr, term.view))
        if result is None:
            return None
        new[term] = result
    return new[root]


def try_viewed(root: Term, shape: Shape, change: Callable[[Strided], Strided | None]) -> Term | None:
    """Applies a change of view to every leaf of a term over `shape`. The axes of windows stay at the end."""
    rank = len(shape)

    def rule(term: Term) -> Term | None:
        if term.view is None:
            return term
        head = change(Strided(shape, term.view.strides[:rank], term.view.offset))
        if head is None:
            return None
        view = Strided(
            head.shape + term.view.shape[rank:], head.strides + term.view.strides[rank:], head.offset
        )
        return Term(term.op, term.dtype, term.args, term.attr, view)

    return rewritten(root, rule)


def viewed(root: Term, shape: Shape, change: Callable[[Strided], Strided]) -> Term:
    result = try_viewed(root, shape, change)
    assert result is not None
    return result


def main_view(shape: Shape, *roots: Term) -> Strided:
    """The view of the load that moves the most bytes, whose order in memory a kernel should follow."""

    def weight(load: Term) -> int:
        followed = views(load)  # a gather also moves wherever its indices do
        moving = (
            size for axis, size in enumerate(shape) if any(view.strides[axis] != 0 for view in followed)
        )
        return load.dtype.size * sizes.guess(sizes.product(moving))

    largest = max(loads(*roots), key=weight, default=None)
    return Strided(shape, largest.strides[: len(shape)]) if largest else Strided.dense(shape)


def memory_order(view: Strided, axes: Iterable[int]) -> list[int]:
    """Those axes from the outermost to the innermost. Axes of stride 0 keep their places."""
    axes = list(axes)
    moving = iter(
        sorted((a for a in axes if view.strides[a] != 0), key=lambda a: -abs(sizes.guess(view.strides[a])))
    )
    return [next(moving) if view.strides[axis] != 0 else axis for axis in axes]


def merge_axes(shape: Shape, axes: Iterable[int], strides: Sequence[Shape]) -> list[tuple[Size, Any]]:
    """Joins neighbours among `axes` that all of the strides step through evenly, and drops those of size 1.

    Gives each joined axis's extent and its innermost member, whose stride it has.
    """
    merged: list[tuple[Size, int]] = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        if merged and all(steps[merged[-1][1]] == steps[axis] * shape[axis] for steps in strides):
            merged[-1] = (merged[-1][0] * shape[axis], axis)
        else:
            merged.append((shape[axis], axis))
    return merged


def on_axes(root: Term, shape: Shape, axes: Sequence[tuple[Size, int | None]]) -> Term:
    """A term over the axes that `merge_axes` gave. None stands for a new axis of size 1."""
    extents = tuple(extent for extent, _ in axes)

    def change(view: Strided) -> Strided:
        return Strided(
            extents, tuple(0 if axis is None else view.strides[axis] for _, axis in axes), view.offset
        )

    return viewed(root, shape, change)


def rearranged(job: Job, axes: Sequence[tuple[Size, int | None]]) -> Job:
    term, out = (on_axes(root, job.shape, axes) for root in (job.term, job.out))
    return replace(job, shape=tuple(extent for extent, _ in axes), term=term, out=out)

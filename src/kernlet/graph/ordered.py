"""The primitives that depend on the order of elements: scan, sort, scatter and regions.

Each is a short chain of nodes whose work-items are independent and whose loops are short, so that one
skeleton for each node serves CPUs and GPUs. Sorts and scatters are too slow that way on a CPU, and stay whole
there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph import primitives as p
from kernlet.graph.value import Value

_SCAN_BLOCK = 1024
_MOST_SCAN_BLOCKS = 16384
_FIRST_WAYS, _WAYS = 8, 4  # runs that one pass merges: more of them mean fewer launches but more searching
_PASSES, _MOST_WAYS = 8, 15  # for a length known only at run time; 15**8 exceeds any int32


def scan(x: Value, function: str = "add") -> Value:
    """The running sums, or with "multiply" products, along the middle axis of x[outer, length, inner]."""
    outer, length, inner = x.shape
    block = sizes.maximum(sizes.ceil_div(length, _MOST_SCAN_BLOCKS), _SCAN_BLOCK)
    attrs = {"function": function, "block": block}  # it starts afresh in each block
    partial = Value("scan", (x,), x.shape, x.dtype, attrs)
    if sizes.at_most(length, block):
        return partial
    blocks = sizes.ceil_div(length, block)
    totals = p.gather(partial, [0, p.iota(blocks, 1, 3) * block + (block - 1), 2], (outer, blocks, inner))
    totals = Value("scan", (totals,), totals.shape, x.dtype, attrs | {"block": _MOST_SCAN_BLOCKS})
    previous = p.iota(length, 1, 3) / block - 1
    return p.where(
        previous < 0, partial, p.apply(function, partial, p.gather(totals, [0, previous, 2], x.shape))
    )


def _merge_ways(length: Size) -> list[Size]:
    """How many sorted runs each pass joins, so that the last leaves one."""
    if not isinstance(length, int):
        needed = [sizes.less((ways - 1) ** _PASSES, length) * ways for ways in range(2, _MOST_WAYS + 1)]
        return [sizes.maximum(functools.reduce(sizes.maximum, needed), 2)] * _PASSES
    passes: list[int] = [_FIRST_WAYS]
    while math.prod(passes) < length:
        passes.append(_WAYS)
    return [*passes]


def sort(keys: Value, count: Size, descending: bool = False) -> Value:
    """For each row of keys[rows, length], the int32 positions of its first `count` elements once sorted.

    Equal keys keep their order, and NaN is the largest.
    """
    p.require_positions(keys.shape[1])
    return Value("sort", (keys,), (keys.shape[0], count), dt.int32, {"descending": descending})


def in_steps(node: Value) -> Value:
    """A sort or a scatter, for workers that each place one element."""
    if node.op == "sort":
        return _in_passes(node.inputs[0], node.shape[1], node.attrs["descending"])
    x, targets, updates = node.inputs
    return _by_sorting(x, targets, updates, node.attrs["function"])


def _in_passes(keys: Value, count: Size, descending: bool = False) -> Value:
    rows, length = keys.shape
    if descending and isinstance(length, int) and isinstance(count, int) and 0 < 64 * count <= length:
        return _largest_of_many(keys, count, length)
    order = p.expand(p.iota(length, 1, 2), keys.shape)
    run: Size = 1
    passes = _merge_ways(length)
    for number, ways in enumerate(passes, 1):
        # Only the first `count` entries of each merged run are written, or read by the next pass.
        merged = sizes.minimum(run * ways, sizes.maximum(length, 1))
        attrs = {"run": run, "merged": merged, "count": count, "descending": descending}
        shape = (rows, count if number == len(passes) else length)
        order, run = Value("merge", (keys, order), shape, dt.int32, attrs), merged
    return order


def _largest_of_many(keys: Value, count: int, length: int) -> Value:
    """The largest keys lie in the chunks that have the largest maxima, so only those need sorting."""
    rows, width = keys.shape[0], math.isqrt(length // count)
    chunks = -(-length // width)
    padded = p.pad(keys, [(0, 0), (0, chunks * width - length)], p.literal(keys.dtype.lowest, keys.dtype))
    maxima = p.reshape(p.reduce("max", p.reshape(padded, (rows, chunks, width)), [2]), (rows, chunks))
    best = _in_passes(maxima, count, descending=True)
    best = _picked(best, _in_passes(best, count))  # back in the order of their positions, which decides ties
    candidates = p.reshape(p.reshape(best, (rows, count, 1)) * width + p.iota(width), (rows, count * width))
    return _picked(candidates, _in_passes(_picked(padded, candidates), count, descending=True))


def _picked(x: Value, positions: Value) -> Value:
    return p.gather(x, [0, positions], positions.shape)


def scatter(x: Value, targets: Value, updates: Value, function: str | None = None) -> Value:
    """x[rows, width], with each row of `updates` in turn written to the row that int32 `targets` names.

    `function` combines an update with what is there. Targets outside x are skipped.
    """
    if targets.shape[0] == 0:
        return x
    for count in (x.shape[0], targets.shape[0]):
        p.require_positions(count)
    if targets.is_constant:  # the sorting folds
        return _by_sorting(x, targets, updates, function)
    return Value("scatter", (x, targets, updates), x.shape, x.dtype, {"function": function})


def _by_sorting(x: Value, targets: Value, updates: Value, function: str | None) -> Value:
    """Sorting the targets lets each row find its own updates, so no two workers write to one place."""
    if function is None and not sizes.at_most(1, targets.shape[0]):  # a skipped one, for the gathers below
        targets = p.pad(targets, [(0, 1)], p.literal(-1, dt.int32))
        updates = p.pad(updates, [(0, 1), (0, 0)], p.literal(0, updates.dtype))
    rows, (count,) = x.shape[0], targets.shape
    order = p.reshape(
        (sort if targets.is_constant else _in_passes)(p.reshape(targets, (1, count)), count), (count,)
    )
    # For each number up to `rows`, how many of the sorted targets are below it.
    bounds = Value("search", (p.gather(targets, [order], (count,)),), (rows + 1,), dt.int32)
    if function is not None:
        return Value("combine", (x, updates, order, bounds), x.shape, x.dtype, {"function": function})
    first, end = (p.reshape(p.slice_axis(bounds, 0, start, rows), (rows, 1)) for start in (0, 1))
    last = p.gather(order, [end - 1], (rows, 1))
    return p.where(first < end, p.gather(updates, [last, 1], x.shape), x)


class Grid(NamedTuple):
    """Evenly spaced samples along one axis of an image. The floats broadcast to [regions, cells]."""

    starts: Value
    steps: Value
    counts: Value
    most: Size  # no more samples than this are taken


def regions(
    function: str, x: Value, images: Value, grids: Sequence[Grid], cells: Sequence[int], interpolates: bool
) -> Value:
    """[regions, *cells, C]: the "sum" or "max" of each cell's samples of x[N, H, W, C], in int32 `images`.

    A sample is the pixel at its floor. If it `interpolates` it is four weighted pixels, which are 0 more than
    a pixel outside the image.
    """
    tables = [
        p.expand(table, (*images.shape, count))
        for grid, count in zip(grids, cells, strict=True)
        for table in (grid.starts, grid.steps, p.clip(p.cast(grid.counts, dt.int32), 0, grid.most))
    ]
    attrs = {"function": function, "most": [grid.most for grid in grids], "interpolates": interpolates}
    return Value("regions", (x, images, *tables), (*images.shape, *cells, x.shape[3]), x.dtype, attrs)

"""Evaluates, with NumPy, the values that depend on no input's contents.

Readers need shape arithmetic while they build the graph, and a model has thousands of tiny constant nodes:
too many to compile a kernel for each. What is not folded here is computed by the Program.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Expr
from kernlet.graph.functions import FUNCTIONS
from kernlet.graph.tracing import allowance, is_tracing
from kernlet.graph.value import VIEWS, Value, in_order

MAX_GROWTH_BYTES = 64 << 20  # a larger result of smaller constants is left to the Program
_MAX_REPEATED = 1 << 28  # elements that a broadcast adds, for passes to go through
_FREE_BYTES = 2048
_FOLDS_OF_A_WEIGHT = 64  # times its bytes, which it adds to the graph's allowance
_MAX_SIZES = 256  # elements of a tensor of Sizes


def known(value: Value) -> np.ndarray | None:
    """The contents, or None. The array has dtype object if it holds a Size known only at run time.

    Axes that repeat one element may have stride 0. Do not write to it.
    """
    for node in in_order([value], stop=lambda node: node.folded is not NotImplemented):
        if node.folded is NotImplemented:
            node.folded = _evaluate(node)
    return value.folded


def known_numbers(value: Value) -> np.ndarray | None:
    """The contents if they are plain numbers, or None."""
    array = known(value) if value.is_constant else None
    return None if array is None or array.dtype == object else array


def known_scalar(value: Value) -> Any:
    """The number that a constant of one element holds, or None."""
    numbers = known_numbers(value) if all(size == 1 for size in value.shape) else None
    return None if numbers is None else numbers.item()


def unrepeated(array: np.ndarray) -> np.ndarray:
    """The array with each axis of stride 0 cut to size 1."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def rearranged(node: Value, arrays: list[np.ndarray]) -> np.ndarray | None:
    """A view or a concatenation, applied to arrays of any objects."""
    return None if _has_expr(node) else _RULES[node.op](node, *arrays)


def _evaluate(node: Value) -> np.ndarray | None:
    if node.op in ("constant", "sizes"):
        return node.attrs["array"]
    arrays = [source.folded for source in node.inputs]
    if node.op not in _RULES or any(array is None for array in arrays) or _has_expr(node):
        return None
    count = sizes.guess(sizes.product(node.shape))
    if any(array.dtype == object for array in arrays) and count > _MAX_SIZES:
        return None
    if node.op not in VIEWS - {"reshape"}:
        stored = sum(unrepeated(array).size for array in arrays)
        if (count - 2 * stored) * node.dtype.size > MAX_GROWTH_BYTES:
            return None
        is_view = node.op == "reshape" and arrays[0].flags.c_contiguous
        if not is_view and not _afforded(node, count * node.dtype.size):
            return None
    elif node.op == "expand" and count - unrepeated(arrays[0]).size > _MAX_REPEATED:
        return None
    with np.errstate(all="ignore"):
        result = _RULES[node.op](node, *arrays)
        if result is None:
            return None
        result = np.asarray(result, object if isinstance(result, Expr) else None)
        if result.dtype == object and any(isinstance(item, Expr) for item in result.flat):
            return np.broadcast_to(result, node.shape)  # type: ignore[arg-type]
        if result.dtype != node.dtype.numpy:
            result = _convert(unrepeated(result), node.dtype)
        return np.broadcast_to(result, node.shape)  # type: ignore[arg-type]


def _afforded(node: Value, nbytes: int) -> bool:
    """Results are kept, so a long chain of them must not outgrow the constants that it starts from."""
    if nbytes <= _FREE_BYTES or not is_tracing():
        return True
    left = allowance()
    for source in in_order([node], stop=lambda value: value.serial in left.credited):
        if source.op == "constant" and source.serial not in left.credited:
            left.folding += _FOLDS_OF_A_WEIGHT * unrepeated(source.attrs["array"]).nbytes
        left.credited.add(source.serial)
    if nbytes > left.folding:
        return False
    left.folding -= nbytes
    return True


def _has_expr(node: Value) -> bool:
    details = (*node.shape, *node.attrs.get("starts", ()), *sum(node.attrs.get("padding", ()), ()))
    return any(isinstance(size, Expr) for size in details)


def _convert(array: np.ndarray, dtype: dt.DType) -> np.ndarray:
    if array.dtype == object:
        array = np.array(array.tolist(), np.uint64 if dtype is dt.uint64 else None)
    if not dtype.is_integer or array.dtype.kind in "iub":
        return array.astype(dtype.numpy)
    real = np.maximum(np.nan_to_num(array.astype(np.float64)), dtype.lowest)
    return np.where(real >= dtype.highest, dtype.numpy.type(dtype.highest), real.astype(dtype.numpy))


def _map(node: Value, *arrays: np.ndarray) -> Any:
    name = node.attrs["function"]
    if not any(array.dtype == object for array in arrays):
        return FUNCTIONS[name].on_arrays(*map(unrepeated, arrays))
    on_sizes = FUNCTIONS[name].on_sizes
    if node.dtype is dt.bool_:
        on_sizes = _ON_CONDITIONS.get(name, on_sizes)
    if on_sizes is None or not all(value.dtype in _SIZE_TYPES for value in (node, *node.inputs)):
        return None
    whole = [array if array.dtype == object else array.astype(np.int64).astype(object) for array in arrays]
    return np.frompyfunc(on_sizes, len(arrays), 1)(*whole)


_SIZE_TYPES = (dt.int32, dt.int64, dt.bool_)
_ON_CONDITIONS: dict[str, Callable[..., Any]] = {
    "and": lambda a, b: a * b,
    "or": sizes.either,
    "xor": lambda a, b: 1 - sizes.equal(a, b),
    "not": lambda a: 1 - a,
    "cast": lambda a: 1 - sizes.equal(a, 0),
}


def _slice(node: Value, x: np.ndarray) -> np.ndarray:
    for axis, (start, step) in enumerate(zip(node.attrs["starts"], node.attrs["steps"], strict=True)):
        before = (slice(None),) * axis
        x = x[(*before, slice(start, None, step))][(*before, slice(node.shape[axis]))]
    return x


def _pad(node: Value, x: np.ndarray, fill: np.ndarray) -> np.ndarray | None:
    padding = node.attrs["padding"]
    if min(map(min, padding)) < 0 or object in (x.dtype, fill.dtype):
        return None
    return np.pad(x, padding, constant_values=fill)


def _gather(node: Value, x: np.ndarray, *positions: np.ndarray) -> Any:
    if any(position.dtype == object for position in positions):
        return None
    given, grid = iter(positions), np.indices([sizes.guess(size) for size in node.shape], sparse=True)
    follows = zip(node.attrs["follows"], x.shape, strict=True)
    return x[
        tuple(np.clip(next(given), 0, size - 1) if axis is None else grid[axis] for axis, size in follows)
    ]


def _reduce(node: Value, x: np.ndarray) -> Any:
    function, axes = node.attrs["function"], node.attrs["axes"]
    if function in ("sum", "prod"):
        wide = np.float64 if node.dtype.is_float else x.dtype
        return getattr(np, function)(x, axes, wide, keepdims=True)
    if function in ("min", "max") and x.size:
        on_sizes = np.frompyfunc(sizes.minimum if function == "min" else sizes.maximum, 2, 1, identity=None)
        return (on_sizes.reduce if x.dtype == object else getattr(np, function))(x, axes, keepdims=True)
    return None


def _scan(node: Value, x: np.ndarray) -> np.ndarray:
    blocks = np.split(x, range(node.attrs["block"], x.shape[1], node.attrs["block"]), axis=1)
    running = np.cumsum if node.attrs["function"] == "add" else np.cumprod
    return np.concatenate([running(block, axis=1, dtype=x.dtype) for block in blocks], axis=1)


def _sort(node: Value, keys: np.ndarray) -> np.ndarray | None:
    if keys.dtype == object:
        return None
    if not node.attrs["descending"]:
        return np.argsort(keys, kind="stable")[:, : node.shape[1]]
    return (keys.shape[1] - 1 - np.argsort(keys[:, ::-1], kind="stable"))[:, ::-1][:, : node.shape[1]]


_RULES: dict[str, Callable[..., Any]] = {
    "iota": lambda node: np.arange(node.shape[0], dtype=np.int32),
    "reshape": lambda node, x: x.reshape(node.shape),
    "transpose": lambda node, x: x.transpose(node.attrs["order"]),
    "expand": lambda node, x: x,
    "slice": _slice,
    "concat": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "pad": _pad,
    "gather": _gather,
    "checked": lambda node, x, is_wrong: None if is_wrong.dtype == object or is_wrong.any() else x,
    "map": _map,
    "reduce": _reduce,
    "scan": _scan,
    "sort": _sort,
    "search": lambda node, ascending: np.searchsorted(ascending, np.arange(sizes.guess(node.shape[0]))),
}

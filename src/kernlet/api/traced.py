"""What a configured function receives in place of data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernlet.api.arithmetic import Arithmetic
from kernlet.api.tensor import Tensor, as_array
from kernlet.core import dtypes, sizes
from kernlet.core.errors import ValidationError
from kernlet.core.info import TensorInfo
from kernlet.core.quant import Quant
from kernlet.graph import primitives as p
from kernlet.graph.tracing import Graph, tracing
from kernlet.graph.value import Value


class Traced(Arithmetic):
    """A tensor whose contents come later. Operators accept it, and record themselves."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.shape = value.shape
        self.ndim = value.rank
        self.quant: Quant | None = value.quant

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype.numpy

    def __repr__(self) -> str:
        return f"<traced {self.value.dtype}{list(self.shape)}>"

    def __getitem__(self, key: Any) -> Traced:
        from kernlet.ops.indexing import index

        return Traced(index(self.value, key))

    def _has_no_contents(self, *_: Any, **__: Any) -> Any:
        raise ValidationError(f"got a use of the contents of {self}, expected only Kernlet's operators on it")

    __bool__ = __array__ = __iter__ = __float__ = __int__ = _has_no_contents


def as_value(x: Any) -> Value:
    """A traced tensor's value, or a copy of an array that the function captured."""
    if isinstance(x, Traced):
        return x.value
    return p.constant(x.numpy(), quant=x.quant) if isinstance(x, Tensor) else p.constant(as_array(x).copy())


def trace(function: Callable[..., Any], infos: Sequence[TensorInfo], names: Sequence[str]) -> Graph:
    """`function` takes Values, and gives one or a sequence of them."""
    with tracing(Graph()) as graph:
        for name, info in zip(names, infos, strict=True):
            shape = [sizes.symbol(size) if isinstance(size, str) else size for size in info.shape]
            graph.inputs[name] = p.placeholder(shape, dtypes.parse(info.dtype), info.quant)
        results = function(*graph.inputs.values())
    if isinstance(results, Value):
        graph.outputs["output"] = results
    else:
        graph.outputs.update(
            results if isinstance(results, dict) else {f"output{i}": r for i, r in enumerate(results)}
        )
    return graph

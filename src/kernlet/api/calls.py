"""Turns an operator into a function that users call, and remembers its Programs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernlet.api.program import Program, remember
from kernlet.api.tensor import Tensor, as_array
from kernlet.api.traced import Traced, as_value, trace
from kernlet.backends import registry
from kernlet.backends.device import Device
from kernlet.compiler import planner
from kernlet.core.errors import ValidationError
from kernlet.core.info import TensorInfo
from kernlet.core.sizes import Expr
from kernlet.graph.tracing import is_tracing, subject
from kernlet.graph.value import Value
from kernlet.ops.registry import Operator

_CALLS_KEPT, _PROGRAMS_KEPT = 1024, 256


class _Prepared(NamedTuple):
    program: Program
    is_quantized: bool
    is_sequence: bool


def _frozen(argument: Any) -> Any:
    """A hashable stand-in. It keeps 1 apart from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(argument, list | tuple):
        return tuple(map(_frozen, argument))
    if isinstance(argument, float):
        return float, repr(argument)
    return type(argument), argument if argument.__hash__ else repr(argument)


def _is_number(argument: Any) -> bool:
    return type(argument) in (int, float, bool)


class _Call:
    """One call's arguments, sorted into tensors and the rest."""

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        try:
            self.bound = operator.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValidationError(
                f"{error}; expected the parameters {', '.join(operator.signature.parameters)}"
            ) from None
        self.tensors: list[Any] = []
        self.owners: list[str] = []  # the parameter that each came in
        self._places: dict[str, Any] = {}
        arguments = self.bound.arguments
        for name, argument in arguments.items():
            optional = operator.signature.parameters[name].default is None and argument is None
            if name in operator.tensor_lists and not optional:
                if not isinstance(argument, list | tuple):
                    raise ValidationError(
                        f"got a {type(argument).__name__} for {name}, expected a list of tensors"
                    )
                self._places[name] = [self._take(name, item) for item in argument]
            elif (
                name in operator.tensors
                and not optional
                and not (name in operator.scalars and (_is_number(argument) or isinstance(argument, Expr)))
            ):
                self._places[name] = self._take(name, argument)
            elif isinstance(argument, np.ndarray | np.generic):
                arguments[name] = argument.tolist()
        self.settings = tuple(
            (name, _frozen(self._places.get(name, argument))) for name, argument in arguments.items()
        )

    def _take(self, name: str, argument: Any) -> int:
        self.tensors.append(argument if isinstance(argument, Tensor | Traced) else as_array(argument))
        self.owners.append(name)
        return len(self.tensors) - 1

    def build(self, *values: Value) -> Any:
        for name, place in self._places.items():
            self.bound.arguments[name] = (
                [values[i] for i in place] if isinstance(place, list) else values[place]
            )
        return self.operator.build(*self.bound.args, **self.bound.kwargs)

    def infos(self) -> list[TensorInfo]:
        return [TensorInfo(x.shape, x.dtype, getattr(x, "quant", None)) for x in self.tensors]

    def general_infos(self) -> Iterator[TensorInfo]:
        """With names for sizes, so that one Program serves other shapes too."""
        names: dict[tuple[int, Any], str] = {}
        for owner, info in zip(self.owners, self.infos(), strict=True):
            rank = len(info.shape)
            fixed = {info.quant.axis % rank} if info.quant and info.quant.axis is not None else set()
            # Sizes that meet in broadcasting share a name, which tells the compiler that neither is 1.
            shape = [
                size
                if size in (0, 1) or axis in fixed or owner in self.operator.static
                else names.setdefault((rank - axis, size), f"size{len(names)}")
                for axis, size in enumerate(info.shape)
            ]
            yield TensorInfo(shape, info.dtype, info.quant)


def _device_for(spec: Any, operands: Sequence[Any]) -> Device:
    if spec is not None:
        return registry.device(spec)
    return next((x.device for x in operands if isinstance(x, Tensor)), None) or registry.device("cpu")


def public(name: str, operator: Operator) -> Callable[..., Any]:
    calls: dict[Any, _Prepared] = {}  # by exact arguments
    programs: dict[Any, Program] = {}  # by general ones

    def prepare(call: _Call, device: Device) -> _Prepared:
        names = [
            f"{owner}{i}" if call.owners.count(owner) > 1 else owner for i, owner in enumerate(call.owners)
        ]
        results = trace(call.build, call.infos(), names).outputs  # so that errors show the real sizes
        general = tuple(call.general_infos())
        key = device, call.settings, general
        if (program := programs.get(key)) is None:
            plan = planner.plan(trace(call.build, general, names), device)
            program = remember(programs, key, Program(plan, device, name=name), _PROGRAMS_KEPT)
        return _Prepared(program, any(result.quant for result in results.values()), "output" not in results)

    @functools.wraps(operator.build)
    def function(*args: Any, device: Any = None, out: Any = None, **kwargs: Any) -> Any:
        with subject(name):
            call = _Call(operator, args, kwargs)
            if is_tracing() and (
                not call.tensors
                or any(isinstance(x, Traced) for x in call.tensors)
                or (out is None and device is None)
            ):
                if out is not None or device is not None:
                    raise ValidationError(
                        "got out= or device= in a configured function, expected them on the Program"
                    )
                results = call.build(*map(as_value, call.tensors))
                return Traced(results) if isinstance(results, Value) else tuple(map(Traced, results))
            if any(isinstance(x, Traced) for x in call.tensors):
                raise ValidationError(
                    "got a traced tensor outside its configured function, expected an array or a Tensor"
                )
            if (
                isinstance(out, Tensor)
                and out.quant
                and "quant" in operator.signature.parameters
                and kwargs.get("quant") is None
            ):
                call = _Call(operator, args, {**kwargs, "quant": out.quant})
            chosen = _device_for(device, [*call.tensors, out])
            key = (
                chosen,
                call.settings,
                tuple([(x.shape, x.dtype, getattr(x, "quant", None)) for x in call.tensors]),
            )
            prepared = calls.get(key) or remember(calls, key, prepare(call, chosen), _CALLS_KEPT)
        results = prepared.program.call(call.tensors, out, prepared.is_quantized)
        return tuple(results) if prepared.is_sequence else results[0]

    extra = [
        inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None)
        for keyword in ("device", "out")
    ]
    function.__signature__ = operator.signature.replace(
        parameters=[*operator.signature.parameters.values(), *extra]
    )  # type: ignore[attr-defined]
    return function

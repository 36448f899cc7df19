"""Turns an operator into a function that users call, and remembers its Programs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernlet.api.program import Program, Shortcuts, note_shortcut, remember, usable_shortcut
from kernlet.api.tensor import Tensor, as_operand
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
from kernlet.runtime.executable import Bound

_CALLS_KEPT, _PROGRAMS_KEPT = 1024, 256


class _Prepared(NamedTuple):
    program: Program
    is_quantized: bool
    is_sequence: bool
    on_tensors: Callable[[Sequence[Any], Any], Tensor | None] | None = None  # for one set of shapes

    def run(self, tensors: Sequence[Any], out: Any) -> Any:
        results = self.program.call(tensors, out, self.is_quantized)
        return tuple(results) if self.is_sequence else results[0]


def _on_tensors(bound: Bound, like: Tensor, out: Any) -> Callable[[Sequence[Any], Any], Tensor | None] | None:
    """The shortcut, for a call like one that has just given that Tensor on the CPU."""
    if (shortcut := usable_shortcut(bound, out)) is None:
        return None
    description = like.device, like.shape, like.dtype, like.quant

    def call(tensors: Sequence[Any], out: Any) -> Tensor | None:
        operands = [x.operand if type(x) is Tensor else x for x in tensors]
        if out is not None:
            return None if shortcut(*operands, out.operand) is None else out
        return None if (array := shortcut(*operands)) is None else Tensor(*description, array)

    return call


def _frozen(argument: Any) -> Any:
    """A hashable stand-in. It keeps 1 apart from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(argument, list | tuple):
        return tuple(map(_frozen, argument))
    if isinstance(argument, float):
        return float, repr(argument)
    return type(argument), argument if argument.__hash__ else repr(argument)


def _is_number(argument: Any) -> bool:
    return type(argument) in (int, float, bool)


def _with_number_as_tensor(operands: dict[str, Any]) -> dict[str, Any]:
    """A float beside a float tensor becomes an input, so that another value needs no new Plan.

    Small whole numbers and halves stay: they are few, and an operator may have a faster form for them.
    """
    for name, other in itertools.permutations(operands):
        number, x = operands[name], operands[other]
        is_plain = isinstance(x, np.ndarray) or (isinstance(x, Tensor) and x.quant is None)
        if (
            type(number) in (int, float)
            and is_plain
            and x.dtype.kind == "f"
            and 2 * number not in range(-8, 9)
        ):
            with np.errstate(over="ignore"), contextlib.suppress(OverflowError):
                return {name: np.asarray(number, x.dtype)}
    return {}


class _Call:
    """One call's arguments, sorted into tensors and the rest."""

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        kwargs = dict(kwargs)
        self._device = kwargs.pop("device", None)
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
        if len(operator.scalars) == len(operator.tensors) == 2 and not is_tracing():
            arguments.update(_with_number_as_tensor({name: arguments.get(name) for name in operator.scalars}))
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

    @property
    def is_traced(self) -> bool:
        return any(isinstance(x, Traced) for x in self.tensors)

    @property
    def has_lookalike(self) -> bool:
        """Whether a setting compares equal to one that means something else: 0.0 to -0.0, or 1 to 1.0."""
        parameters = self.operator.signature.parameters
        return any(
            argument % 1 == 0
            if name in self.operator.scalars
            else argument == 0 and "float" in str(parameters[name].annotation)
            for name, argument in self.bound.arguments.items()
            if _is_number(argument)
        )

    def _take(self, name: str, argument: Any) -> int:
        self.tensors.append(argument if isinstance(argument, Traced) else as_operand(argument, self._device))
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


def _describe(x: Any) -> Any:
    """All that a Program depends on in an argument that is a tensor, or None."""
    if type(x) is Tensor:
        return x.shape, x.dtype, x.quant, x.device
    return (x.shape, x.dtype) if type(x) is np.ndarray else None


class _Dispatcher:
    """Finds the Program for a call. Each memo here is slower and more general than the one before it."""

    def __init__(self, name: str, operator: Operator) -> None:
        self.name = name
        self.operator = operator
        parameters = operator.signature.parameters.values()
        self.arity = sum(one.name in operator.tensors and one.default is one.empty for one in parameters)
        self.shortcuts: dict[Any, Shortcuts] = {}  # by the other arguments, for NumPy arrays on the CPU
        self._repeats: dict[Any, _Prepared] = {}  # by those and the leading tensors
        self._calls: dict[Any, _Prepared] = {}  # by all arguments, however they were passed
        self._programs: dict[Any, Program] = {}  # by the same with names for sizes

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, settings: Any) -> Any:
        """`settings` stands for the arguments after the leading tensors, if they are hashable."""
        tensors: Sequence[Any] = args[: self.arity]
        key = (settings, _describe(out), *map(_describe, tensors))
        if is_tracing() or (prepared := self._repeats.get(key)) is None:
            with subject(self.name):
                call = self._parse(args, kwargs, out)
                if is_tracing() and (call.is_traced or (out is None and kwargs.get("device") is None)):
                    return _record(call, out, kwargs.get("device"))
                prepared = self._prepare(call, _device_for(kwargs.get("device"), [*call.tensors, out]))
            tensors = call.tensors
            if not settings or None in key[2:] or len(tensors) != self.arity or call.has_lookalike:
                return prepared.run(tensors, out)
            remember(self._repeats, key, prepared, _CALLS_KEPT)
        if prepared.on_tensors and (result := prepared.on_tensors(tensors, out)) is not None:
            return result
        result = prepared.run(tensors, out)
        if (
            type(result) is np.ndarray
            and all(type(x) is np.ndarray for x in tensors)
            and not prepared.is_quantized
        ):
            shortcuts = self.shortcuts.get(settings) or remember(self.shortcuts, settings, [], _CALLS_KEPT)
            note_shortcut(shortcuts, prepared.program.bind(tensors), out)
        elif type(result) is Tensor and result.device.shares_host_arrays and not prepared.on_tensors:
            self._repeats[key] = prepared._replace(
                on_tensors=_on_tensors(prepared.program.bind(tensors), result, out)
            )
        return result

    def _parse(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> _Call:
        call = _Call(self.operator, args, kwargs)
        takes_quant = "quant" in self.operator.signature.parameters
        if (
            takes_quant
            and call.bound.arguments.get("quant") is None
            and isinstance(out, Tensor)
            and out.quant
        ):
            return _Call(self.operator, args, {**kwargs, "quant": out.quant})
        return call

    def _prepare(self, call: _Call, device: Device) -> _Prepared:
        if call.is_traced:
            raise ValidationError("got a traced tensor outside its configured function, expected data")
        key = (device, call.settings, *map(_describe, call.tensors))
        if (prepared := self._calls.get(key)) is not None:
            return prepared
        names = [f"{name}{i}" if call.owners.count(name) > 1 else name for i, name in enumerate(call.owners)]
        results = trace(call.build, call.infos(), names).outputs  # so that errors show the real sizes
        general = tuple(call.general_infos())
        if (program := self._programs.get((device, call.settings, general))) is None:
            program = Program(planner.plan(trace(call.build, general, names), device), device, name=self.name)
            remember(self._programs, (device, call.settings, general), program, _PROGRAMS_KEPT)
        prepared = _Prepared(
            program, any(result.quant for result in results.values()), "output" not in results
        )
        return remember(self._calls, key, prepared, _CALLS_KEPT)


def _record(call: _Call, out: Any, device: Any) -> Any:
    if out is not None or device is not None:
        raise ValidationError("got out= or device= in a configured function, expected them on the Program")
    results = call.build(*map(as_value, call.tensors))
    return Traced(results) if isinstance(results, Value) else tuple(map(Traced, results))


def public(name: str, operator: Operator) -> Callable[..., Any]:
    dispatcher = _Dispatcher(name, operator)
    arity, find = dispatcher.arity, dispatcher.shortcuts.get

    def function(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        settings: Any = (args[arity:], *kwargs.items()) if arity and len(args) >= arity else None
        try:
            shortcuts = find(settings, ())
        except TypeError:  # a list or an array among the settings
            return dispatcher.call(args, kwargs, out, None)
        for shortcut in shortcuts:
            result = shortcut(*args[:arity]) if out is None else shortcut(*args[:arity], out)
            if result is not None:
                return result
        return dispatcher.call(args, kwargs, out, settings)

    extra = [
        inspect.Parameter(word, inspect.Parameter.KEYWORD_ONLY, default=None) for word in ("device", "out")
    ]
    signature = operator.signature.replace(parameters=[*operator.signature.parameters.values(), *extra])
    function.__dict__["__signature__"] = signature
    functools.update_wrapper(function, operator.build, updated=())
    function.__module__, function.__qualname__ = "kernlet", name  # where pickle finds it
    return function

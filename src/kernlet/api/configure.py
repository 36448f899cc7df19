"""Validate and configure: for one operator, or any function made of operators."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernlet.api import tuning
from kernlet.api.fastest import fastest
from kernlet.api.options import checked_device, checked_precision, checked_threads, checked_tune
from kernlet.api.program import Program
from kernlet.api.recipes import Recipe
from kernlet.api.traced import Traced, as_value, trace
from kernlet.backends import registry
from kernlet.backends.device import Device
from kernlet.compiler import planner
from kernlet.core import cache
from kernlet.core.errors import Error, ValidationError
from kernlet.core.info import TensorInfo
from kernlet.graph.tracing import Graph
from kernlet.graph.value import Value, in_order


@dataclass(frozen=True)
class Status:
    """False if validation failed, and then `message` says why."""

    message: str = ""

    def __bool__(self) -> bool:
        return not self.message


def _graph(function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Graph:
    """Each TensorInfo among the arguments is an input. The others are passed as they are."""
    try:
        bound = inspect.signature(function).bind(*args, **keywords)
    except TypeError as error:
        raise ValidationError(
            f"got arguments that {getattr(function, '__name__', function)} does not take: {error}"
        ) from None
    inputs: dict[str, TensorInfo] = {}

    def substituted(argument: Any, name: str, replacement: Callable[[str, TensorInfo], Any]) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(
                substituted(item, f"{name}{i}", replacement) for i, item in enumerate(argument)
            )
        if type(argument) is dict:
            return {key: substituted(item, f"{name}.{key}", replacement) for key, item in argument.items()}
        return replacement(name, argument) if isinstance(argument, TensorInfo) else argument

    for name, argument in bound.arguments.items():
        substituted(argument, name, inputs.setdefault)

    def build(*values: Value) -> Any:
        traced = dict(zip(inputs, map(Traced, values), strict=True))
        for name, argument in bound.arguments.items():
            bound.arguments[name] = substituted(argument, name, lambda name, _: traced[name])
        results = function(*bound.args, **bound.kwargs)
        if results is None:
            raise ValidationError("got a function that returns nothing, expected one that returns tensors")
        if isinstance(results, dict):
            return {str(name): as_value(result) for name, result in results.items()}
        return list(map(as_value, results)) if isinstance(results, tuple | list) else as_value(results)

    return trace(build, list(inputs.values()), list(inputs))


def validate(function: Callable[..., Any], *infos: Any, device: Any = None, **keywords: Any) -> Status:
    """Checks a call without data. Only with `device` does it load a driver, and check its limits."""
    try:
        graph = _graph(function, infos, keywords)
        if device is not None:
            chosen = registry.device(device)
            for _, kernels in planner.schedule(graph, chosen.target):
                for built in kernels:
                    chosen.check_kernel([one.nbytes for one in built.storages if isinstance(one.nbytes, int)])
    except Error as error:
        return Status(str(error))
    return Status()


def configure(
    function: Callable[..., Any],
    *infos: Any,
    device: Any = "cpu",
    threads: int | None = None,
    precision: Any = None,
    tune: bool | float = False,
    **keywords: Any,
) -> Program:
    """Compiles a function of operators for inputs like `infos`, copying the arrays that it captures.

    `precision` allows convolutions and matrix products to round their operands to bfloat16 or float16.
    `tune` searches for faster kernels, for 60 seconds or as many as it says. `device="auto"` is the fastest.
    """
    threads, half, budget = checked_threads(threads), checked_precision(precision), checked_tune(tune)
    graph = _graph(function, infos, keywords)
    name = getattr(function, "__name__", "<lambda>")
    values = in_order([*graph.inputs.values(), *graph.outputs.values()])
    options = {"device": device, "threads": threads, "precision": half and half.name, "tune": tune}
    recipe = Recipe(configure, (function, *infos), options | keywords, _digest_of_weights(values))

    def program_on(chosen: Device) -> Program:
        plan = tuning.plan(graph, chosen, half, threads, budget)
        program = Program(plan, chosen, threads, "program" if name == "<lambda>" else name)
        program.recipe = recipe
        return program

    if chosen := checked_device(device):
        return program_on(chosen)
    outline = [(value.op, value) for value in values]  # as text, with types and shapes
    return fastest(cache.key(outline, half, threads, budget), program_on, half is not None)


def _digest_of_weights(values: Sequence[Value]) -> str:
    arrays = (one for value in values for one in value.attrs.values() if isinstance(one, np.ndarray))
    return cache.digest_of(
        *(x.tolist() if x.dtype == object else x.ravel().view(np.uint8).data for x in arrays)
    )

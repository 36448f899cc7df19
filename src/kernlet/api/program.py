"""A configured function or a loaded model, ready to be called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from kernlet.api import results
from kernlet.api.recipes import Recipe
from kernlet.api.tensor import Tensor, as_operand, tensor
from kernlet.backends.device import ArraySpec, Device
from kernlet.core.errors import ValidationError
from kernlet.core.info import TensorInfo
from kernlet.core.quant import Quant
from kernlet.runtime.executable import Bound, Executable
from kernlet.runtime.plan import Plan, Port
from kernlet.runtime.stages import Held, OnGpu, Run, Stages

_SHAPES_KEPT = 64
_SHORTCUTS_KEPT = 4

Shortcuts: TypeAlias = list[Callable[..., Any]]  # those of the latest shapes, to be tried in turn


def usable_shortcut(bound: Bound, out: Any) -> Callable[..., Any] | None:
    """None where the results are large enough to gain from recycled memory."""
    recycles = out is None and max(bound.schedule.output_bytes, default=0) >= results.RECYCLED_FROM
    return None if recycles else bound.shortcut


def note_shortcut(shortcuts: Shortcuts, bound: Bound, out: Any) -> None:
    if (shortcut := usable_shortcut(bound, out)) and shortcut not in shortcuts:
        shortcuts[:] = [shortcut, *shortcuts[: _SHORTCUTS_KEPT - 1]]


def remember(memo: dict[Any, Any], key: Any, value: Any, limit: int) -> Any:
    """Keeps a memo from growing past the limit. Safe without a lock."""
    if len(memo) >= limit:
        for old in list(memo)[: limit // 4]:
            memo.pop(old, None)
    memo[key] = value
    return value


def _info(port: Port) -> TensorInfo:
    return TensorInfo(port.shape, port.dtype, port.quant and Quant(*port.quant))


class Program:
    """Takes an array or Tensor for each of `inputs`, from any thread. Earlier results stay valid."""

    recipe: Recipe | None = None

    def __init__(self, plan: Plan, device: Device, threads: int | None = None, name: str = "program") -> None:
        self.device = device
        self.inputs = {port.name: _info(port) for port in plan.inputs}
        self.outputs = {port.name: _info(port) for port in plan.outputs}
        self.executable = Executable(plan, device, threads)
        self.stages = Stages(plan, device, threads, results.empty) if plan.script else None
        self.host_steps = self.stages.host_steps if self.stages else []
        self._name = name
        self._bound: dict[Any, Bound] = {}
        self._symbols: dict[Any, dict[str, int]] = {}
        self._shortcuts: Shortcuts = []

    def __repr__(self) -> str:
        return f"<Program on {self.device.kind}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.recipe is None:
            raise TypeError("only a Program from `load` or `configure` can be pickled")
        return Recipe.follow, (self.recipe,)

    def __call__(self, *args: Any, out: Any = None) -> Any:
        """One result, or a tuple of them: Tensors if an argument is one, else NumPy arrays."""
        if len(args) == len(self.inputs):
            arrays = args if out is None else (*args, *out) if type(out) is tuple and out else (*args, out)
            for shortcut in self._shortcuts:
                if (result := shortcut(*arrays)) is not None:
                    return result
        made = self.call(args, out)
        return made[0] if len(made) == 1 else tuple(made)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The same by name."""
        if not isinstance(feeds, Mapping) or feeds.keys() != self.inputs.keys():
            given = f"the inputs {list(feeds)}" if isinstance(feeds, Mapping) else f"a {type(feeds).__name__}"
            raise ValidationError(f"{self._name}: got {given}, expected a dict with {self._wanted()}")
        made = self(*[feeds[name] for name in self.inputs])
        return dict(zip(self.outputs, made if type(made) is tuple else (made,), strict=True))

    def _wanted(self) -> str:
        return ", ".join(f"{name!r}: {info.dtype}{list(info.shape)}" for name, info in self.inputs.items())

    def bind(self, args: Sequence[Any]) -> Bound:
        """For arrays, Tensors or TensorInfos. It tells nothing of a Program of several stages."""
        key = tuple([(arg.shape, arg.dtype) for arg in args])
        return self._bound.get(key) or remember(
            self._bound, key, self.executable.bind(self.symbols(args)), _SHAPES_KEPT
        )

    def symbols(self, args: Sequence[Any]) -> dict[str, int]:
        """The named sizes of arguments, which must fit `inputs`."""
        if len(args) != len(self.inputs):
            raise ValidationError(
                f"{self._name}: got {len(args)} inputs, expected {len(self.inputs)}: {self._wanted()}"
            )
        symbols: dict[str, int] = {}
        for arg, (name, info) in zip(args, self.inputs.items(), strict=True):
            known = dict(symbols)
            if (
                arg.dtype != info.dtype
                or len(arg.shape) != len(info.shape)
                or any(
                    size != (symbols.setdefault(wanted, size) if isinstance(wanted, str) else wanted)
                    for size, wanted in zip(arg.shape, info.shape, strict=True)
                )
            ):
                where = "".join(
                    f", where {size} is {known[size]}"
                    for size in info.shape
                    if isinstance(size, str) and size in known
                )
                raise ValidationError(
                    f"{self._name}: got {arg.dtype}{list(arg.shape)} for the input {name!r}, "
                    f"expected {info.dtype}{list(info.shape)}{where}"
                )
        return symbols

    def call(self, args: Sequence[Any], out: Any = None, as_tensors: bool = False) -> list[Any]:
        args = [
            arg
            if isinstance(arg, Tensor) or (type(arg) is np.ndarray and arg.dtype.isnative)
            else as_operand(arg, self.device)
            for arg in args
        ]
        if self.stages:
            return self._call_in_stages(self.stages, args, out, as_tensors)
        bound = self.bind(args)
        if bound.was_called:  # shapes that come once, as a growing cache's do, are not worth a shortcut
            note_shortcut(self._shortcuts, bound, out)
        bound.was_called = True
        operands, as_tensors = self._operands(args), as_tensors or Tensor in map(type, args)
        if out is not None:
            return self._call_into(bound, args, operands, out)
        if as_tensors:
            infos = self.outputs.values()
            made = [
                Tensor(self.device, *spec, info.quant)
                for spec, info in zip(bound.results, infos, strict=True)
            ]
            bound.run((*operands, *[result.operand for result in made]))
            return made
        arrays = [results.empty(*spec) for spec in bound.results]
        bound.run((*operands, *arrays))
        return arrays

    def _operands(self, args: Sequence[Any]) -> list[Any]:
        for arg, info in zip(args, self.inputs.values(), strict=True):
            if isinstance(arg, Tensor):
                self._check_tensor(arg, info, "an input")
        return [_readable(arg) for arg in args]

    def _call_in_stages(self, stages: Stages, args: Sequence[Any], out: Any, as_tensors: bool) -> list[Any]:
        key = tuple([(arg.shape, arg.dtype) for arg in args])
        if (symbols := self._symbols.get(key)) is None:
            symbols = remember(self._symbols, key, self.symbols(args), _SHAPES_KEPT)
        inputs = [
            x.reshape(arg.shape) if isinstance(x, np.ndarray) else OnGpu(arg.shape, arg.dtype, x)
            for arg, x in zip(args, self._operands(args), strict=True)
        ]
        held = Run(stages, inputs, dict(symbols)).results()
        if not self._shortcuts and (shortcut := stages.shortcut(symbols, len(args))):
            self._shortcuts.append(shortcut)
        outs = None if out is None else self._checked_outs(out, [(x.shape, x.dtype) for x in held])
        as_tensors = as_tensors or Tensor in map(type, args)
        made: list[Any] = []
        owners = {id(_owner(x)) for x in inputs}
        for position, (x, info) in enumerate(zip(held, self.outputs.values(), strict=True)):
            is_borrowed = id(_owner(x)) in owners
            owners.add(id(_owner(x)))
            if isinstance(outs[position], Tensor) if outs else as_tensors:
                made.append(self._tensor(x, info.quant, is_borrowed))
            else:
                made.append(x.copy() if is_borrowed and isinstance(x, np.ndarray) else stages.on_host(x))
        for given, result in zip(outs or (), made, strict=False):
            _copy(result, given)
        return outs or made

    def _tensor(self, x: Held, quant: Quant | None, is_borrowed: bool) -> Tensor:
        if isinstance(x, np.ndarray):
            if is_borrowed or not self.device.shares_host_arrays:
                return tensor(x, self.device, quant)
            return Tensor(self.device, x.shape, x.dtype, quant, x)
        memory, offset = x.region
        result = Tensor(self.device, x.shape, x.dtype, quant, memory, offset=offset // x.dtype.itemsize)
        return result.dense_copy() if is_borrowed else result

    def _check_tensor(self, given: Tensor, info: TensorInfo, role: str) -> None:
        if given.device is not self.device and given.device.address_space != self.device.address_space:
            raise ValidationError(
                f"{self._name}: got {role} on {given.device}, expected one on {self.device}"
            )
        if given.quant is not None and given.quant != info.quant:
            raise ValidationError(
                f"{self._name}: got {role} with {given.quant}, expected {info.quant or 'a plain one'}"
            )

    def _checked_outs(self, out: Any, specs: Sequence[ArraySpec]) -> list[Any]:
        outs = list(out) if isinstance(out, tuple | list) else [out]
        if len(outs) != len(self.outputs):
            raise ValidationError(
                f"{self._name}: got {len(outs)} arrays for out=, expected {len(self.outputs)}"
            )
        for given, (shape, dtype), info in zip(outs, specs, self.outputs.values(), strict=True):
            if isinstance(given, Tensor):
                self._check_tensor(given, info, "out=")
            elif not isinstance(given, np.ndarray) or not given.flags.writeable:
                kind = "read-only array" if isinstance(given, np.ndarray) else type(given).__name__
                raise ValidationError(
                    f"{self._name}: got a {kind} for out=, expected a writable array or a Tensor"
                )
            if given.shape != shape or given.dtype != dtype:
                raise ValidationError(
                    f"{self._name}: got {given.dtype}{list(given.shape)} for out=, "
                    f"expected {dtype}{list(shape)}"
                )
        return outs

    def _call_into(self, bound: Bound, args: Sequence[Any], operands: list[Any], out: Any) -> list[Any]:
        outs = self._checked_outs(out, bound.results)
        # A result goes to memory of its own first if it cannot be written directly, or might be read back.
        in_place = self.executable.plan.in_place
        targets: list[Any] = []
        for position, given in enumerate(outs):
            direct = (
                _is_direct(given.operand if isinstance(given, Tensor) else given)
                and not any(
                    _overlap(arg, given) and not ((i, position) in in_place and _same_memory(arg, given))
                    for i, arg in enumerate(args)
                )
                and not any(_overlap(other, given) for other in outs[:position])
            )
            spare = Tensor if isinstance(given, Tensor) else lambda _, *spec: results.empty(*spec)
            targets.append(given if direct else spare(self.device, given.shape, given.dtype))
        bound.run(
            (*operands, *[target.operand if isinstance(target, Tensor) else target for target in targets])
        )
        for given, target in zip(outs, targets, strict=True):
            if target is not given:
                _copy(target, given)
        return outs


def _copy(source: Any, target: np.ndarray | Tensor) -> None:
    target.assign(source) if isinstance(target, Tensor) else np.copyto(target, source)


def _owner(x: Held) -> Any:
    """What holds its memory."""
    while isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray):
        x = x.base
    return x if isinstance(x, np.ndarray) else x.region.memory


def _is_direct(operand: Any) -> bool:
    return operand.flags.c_contiguous if isinstance(operand, np.ndarray) else operand is not None


def _readable(arg: np.ndarray | Tensor) -> Any:
    operand = arg.operand if isinstance(arg, Tensor) else arg
    if _is_direct(operand):
        return operand
    return arg.dense_copy().operand if isinstance(arg, Tensor) else np.ascontiguousarray(arg)


def _host_array(x: np.ndarray | Tensor) -> np.ndarray | None:
    operand = x.operand if isinstance(x, Tensor) else x
    return operand if isinstance(operand, np.ndarray) else None


def _overlap(a: Any, b: Any) -> bool:
    first, second = _host_array(a), _host_array(b)
    if first is not None or second is not None:
        return first is not None and second is not None and np.may_share_memory(first, second)
    is_one_range = a.device.locate(a.memory)[0] == b.device.locate(b.memory)[0]
    return is_one_range and a.span[0] < b.span[1] and b.span[0] < a.span[1]


def _same_memory(a: Any, b: Any) -> bool:
    """For two that overlap, where the second is dense."""
    first, second = _host_array(a), _host_array(b)
    if first is None or second is None:
        return a.is_dense and a.span == b.span
    return a is b or (first.nbytes == second.nbytes and first.ctypes.data == second.ctypes.data)

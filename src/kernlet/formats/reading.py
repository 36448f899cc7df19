"""What the readers share: pinning input shapes, choosing outputs, walking nodes and collecting refusals."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from kernlet.core import sizes
from kernlet.core.errors import Error, ModelError, UnsupportedError, ValidationError
from kernlet.core.sizes import Shape
from kernlet.graph import fold
from kernlet.graph.tracing import subject
from kernlet.graph.value import Value, in_order

Key: TypeAlias = Hashable  # how a format refers to a tensor: a name or an index
Converter: TypeAlias = Callable[..., Value | Sequence[Value | None] | None]  # takes a node's inputs, in order

_LISTED_NAMES = 8
# What Python raises when a file's offsets, counts or attributes are not what its format promises.
_SIGNS_OF_DAMAGE = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    TypeError,
    ValueError,
    struct.error,
)


class Node(NamedTuple):
    operator: str
    name: str
    inputs: Sequence[Key | None]  # None for an optional one that is left out
    outputs: Sequence[Key | None]
    source: Any = None  # the format's own record of the node


@contextmanager
def damage_reported(what: str) -> Iterator[None]:
    """Turns the errors that reading a damaged `what` causes into ModelError."""
    try:
        yield
    except Error:
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise ModelError(f"{what} is damaged or contradicts its format: {error}") from error


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(map(repr, names[:_LISTED_NAMES])) + more


def contents(x: Value, meaning: str) -> Any:
    """An input that acts as an attribute, as nested lists of numbers and Sizes."""
    array = fold.known(x)
    if array is not None:
        return array.tolist()
    if any(source.op == "input" for source in in_order([x])):
        raise UnsupportedError(f"{meaning} computed from the contents of an input")
    raise UnsupportedError(
        f"{meaning} that cannot be worked out on loading; pinning sizes with shapes= may help"
    )


def numbers(x: Value, meaning: str) -> list[Any]:
    """`contents` of a vector or a scalar, as a list."""
    items = contents(x, meaning)
    return items if isinstance(items, list) else [items]


def scalar(x: Value, meaning: str) -> Any:
    (item,) = numbers(x, meaning)
    return item


def input_shapes(
    declared: Mapping[str, Sequence[int | str]], pinned: Mapping[str, Sequence[int]] | None
) -> dict[str, Shape]:
    """Each input's shape, with a symbol for each name in it that the caller's `shapes=` does not pin."""
    numbers: dict[int | str, int] = {}
    for name, shape in (pinned or {}).items():
        if name not in declared:
            raise ValidationError(f"got a shape for {name!r}, expected one of the inputs {listed(declared)}")
        wanted = tuple(declared[name])
        if len(shape) != len(wanted) or not all(
            given >= 0 and given == (numbers.setdefault(size, given) if isinstance(size, str) else size)
            for given, size in zip(shape, wanted, strict=True)
        ):
            raise ValidationError(f"got the shape {shape!r} for {name!r}, expected {wanted}")
    symbols = sizes.input_symbols(declared.values())
    return {
        name: tuple(numbers.get(size, symbols[size]) if isinstance(size, str) else size for size in shape)
        for name, shape in declared.items()
    }


def output_names(declared: Iterable[str], asked: Sequence[str] | None, tensors: Collection[str]) -> list[str]:
    """The model's own outputs, or those of the caller's `outputs=`, which may be any of `tensors`."""
    if asked is None:
        return list(declared)
    for name in asked:
        if name not in tensors:
            raise ValidationError(
                f"got the output {name!r}, expected a tensor of the model, such as {listed(declared)}"
            )
    return list(asked)


def needed(nodes: Sequence[Node], wanted: Iterable[Key], given: Collection[Key] = ()) -> list[Node]:
    """The nodes that lead from the `given` tensors to the `wanted` ones. Nodes come after their sources."""
    open_keys, kept = set(wanted).difference(given), []
    for node in reversed(nodes):
        if not open_keys.isdisjoint(node.outputs):
            kept.append(node)
            open_keys.update(key for key in node.inputs if key is not None and key not in given)
    return kept[::-1]


class Walk:
    """Converts nodes in order. It goes on after a refusal, so that one error can list them all.

    A reader subclasses this and fills `values` with the graph's inputs.
    """

    def __init__(self) -> None:
        self.values: dict[Key, Value | None] = {}  # None where a refused node would have made one
        self.refusals: dict[str, list[str]] = {}  # the names of the nodes, by reason

    def converter(self, node: Node) -> Converter:
        """Raises UnsupportedError for all that it can refuse without seeing the node's inputs."""
        raise NotImplementedError

    def stored_tensor(self, key: Key) -> Value | None:
        """A tensor that no node computes; None if it is refused, and ModelError if the file lacks it."""
        raise NotImplementedError

    def stand_in(self, key: Key) -> Value | None:
        """A placeholder for a refused node's output, if the file describes it, to check later nodes with."""
        return None

    def attempt(self, nodes: Sequence[Node], wanted: Sequence[Key]) -> list[Value | None]:
        """Converts the nodes that the wanted tensors need, noting what is refused."""
        for node in needed(nodes, wanted, self.values):
            self._visit(node)
        return [self.value(key) for key in wanted]

    def outputs(self, nodes: Sequence[Node], wanted: Sequence[Key]) -> list[Value]:
        """`attempt`, with one error for all that is refused."""
        results = self.attempt(nodes, wanted)
        if self.refusals:
            lines = [f"\n  {reason} (in {listed(names)})" for reason, names in self.refusals.items()]
            raise UnsupportedError("the model needs what Kernlet does not support:" + "".join(lines))
        return results  # type: ignore[return-value]

    def value(self, key: Key) -> Value | None:
        if key not in self.values:
            self.values[key] = self.stored_tensor(key)
        return self.values[key]

    def refuse(self, reason: str, name: str) -> None:
        self.refusals.setdefault(reason, []).append(name)

    def _visit(self, node: Node) -> None:
        title = f"{node.operator} {node.name!r}"
        results = None
        try:
            with subject(title), damage_reported(title):
                results = self._convert(node)
        except UnsupportedError as error:
            self.refuse(f"{node.operator}: {str(error).removeprefix(title + ': ')}", node.name)
        except (ValidationError, ModelError) as error:
            if not self.refusals:  # after one, a stand-in may be to blame
                raise ModelError(str(error)) from error.__cause__
        for position, key in enumerate(node.outputs):
            if key is not None:
                self.values[key] = self.stand_in(key) if results is None else results[position]

    def _convert(self, node: Node) -> Sequence[Value | None] | None:
        convert = self.converter(node)
        if None in [self.value(key) for key in node.inputs if key is not None]:
            return None
        results = convert(*(None if key is None else self.values[key] for key in node.inputs))
        if results is None:  # its body holds a refused node
            return None
        results = [results] if isinstance(results, Value) else results
        for position, key in enumerate(node.outputs):
            if key is not None and (position >= len(results) or results[position] is None):
                raise UnsupportedError(f"output {position} is not implemented")
        return results

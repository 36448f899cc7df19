"""Checks a node against its operator's specification, and hands its attributes to a converter.

A converter takes the node's inputs in order, and its attributes by their ONNX names. Its signature is all
that we implement: an attribute that it does not name, or a value outside a `Literal`, is refused. An
attribute annotated with DType arrives as one. The parameter `node`, if there is one, receives a `Context`.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from onnx import AttributeProto, defs, helper

from kernlet.core.dtypes import DType
from kernlet.core.errors import UnsupportedError
from kernlet.core.files import ExternalFiles
from kernlet.formats.onnx import tensors
from kernlet.graph.tracing import require
from kernlet.graph.value import Value

OLDEST_OPSET, NEWEST_OPSET = 7, 29


class Context(NamedTuple):
    version: int  # the opset that last changed the operator
    outputs: int


@functools.cache
def specification(operator: str, opset: int) -> defs.OpSchema:
    """Of an operator in the default domain."""
    newest = min(NEWEST_OPSET, defs.onnx_opset_version())
    if opset > newest:
        raise UnsupportedError(f"opset {opset}, which is newer than {newest}")
    if opset < 1 or not defs.has(operator, opset):
        raise UnsupportedError(f"opset {opset} has no such operator")
    schema = defs.get_schema(operator, opset)
    if schema.since_version != defs.get_schema(operator, max(opset, OLDEST_OPSET)).since_version:
        raise UnsupportedError(f"its form before opset {OLDEST_OPSET}")
    return schema


def with_defaults(given: Mapping[str, AttributeProto], schema: defs.OpSchema) -> dict[str, AttributeProto]:
    """The attributes of a node, checked, with the defaults of its version for those left out."""
    specified = schema.attributes
    _refuse([f"the attribute {name!r}" for name in given if name not in specified])
    for name, one in specified.items():
        require(name in given or not one.required, "got no attribute {!r}, expected one", name)
        if name in given:
            kind, wanted = AttributeProto.AttributeType.Name(given[name].type), str(one.type).split(".")[-1]
            require(kind == wanted, "got {} for {!r}, expected {}", kind, name, wanted)
    return {name: one.default_value for name, one in specified.items() if one.default_value.type} | {**given}


def check_inputs(inputs: Sequence[Any], schema: defs.OpSchema) -> None:
    """Operators would promote types that ONNX says must agree, and so hide a damaged file."""
    least, most, formals = schema.min_input, schema.max_input, schema.inputs
    require(least <= len(inputs) <= most, "got {} inputs, expected {} to {}", len(inputs), least, most)
    bound: dict[str, DType] = {}
    for position, x in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if x is None:
            require(
                formal.option == defs.OpSchema.FormalParameterOption.Optional,
                "got no input {}, expected one",
                formal.name,
            )
        elif isinstance(x, Value):
            allowed = f"tensor({tensors.TYPE_NAMES[x.dtype]})" in formal.types
            require(allowed, "got {} for {}, expected one of {}", x.dtype, formal.name, sorted(formal.types))
            first = bound.setdefault(formal.type_str, x.dtype) if formal.is_homogeneous else x.dtype
            require(
                x.dtype is first, "got {} for {}, expected {} like the others", x.dtype, formal.name, first
            )


def padded(inputs: Sequence[Value | None], count: int) -> list[Any]:
    """With None for the optional inputs that are left off the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def with_attributes_of(plain: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declares that a converter's `**attributes` are the keyword-only parameters of another."""

    def declare(converter: Callable[..., Any]) -> Callable[..., Any]:
        own = [one for one in inspect.signature(converter).parameters.values() if one.kind != one.VAR_KEYWORD]
        more = [one for one in inspect.signature(plain).parameters.values() if one.kind == one.KEYWORD_ONLY]
        converter.__annotations__ = typing.get_type_hints(plain) | converter.__annotations__
        converter.__dict__["__signature__"] = inspect.Signature([*own, *more])
        return converter

    return declare


@functools.cache
def _parameters(converter: Callable[..., Any]) -> dict[str, Any]:
    """Each parameter's annotation."""
    hints = typing.get_type_hints(converter)
    return {name: hints.get(name) for name in inspect.signature(converter).parameters}


def keywords(
    converter: Callable[..., Any],
    attributes: Mapping[str, AttributeProto],
    node: Context,
    files: ExternalFiles,
) -> dict[str, Any]:
    parameters, refused = _parameters(converter), []
    result: dict[str, Any] = {"node": node} if "node" in parameters else {}
    for name, attribute in attributes.items():
        if name == "node" or name not in parameters:
            refused.append(f"the attribute {name!r}")
            continue
        value, hint = _plain(attribute, files), parameters[name]
        if typing.get_origin(hint) is Literal and value not in typing.get_args(hint):
            refused.append(f"{name}={value!r}")
        elif hint in (DType, DType | None):
            value = tensors.element_type(value) if value or hint is DType else None
        result[name] = value
    _refuse(refused)
    return result


def _plain(attribute: AttributeProto, files: ExternalFiles) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
        return tensors.constant(value, files)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _refuse(reasons: list[str]) -> None:
    if reasons:
        raise UnsupportedError(" and ".join(reasons))

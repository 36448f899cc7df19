"""Prints docs/operators.md. An operator's types are those that `kernlet.validate` accepts."""

import importlib
import inspect
import itertools
import pkgutil
import textwrap

import kernlet as kl
from kernlet import formats
from kernlet.core import dtypes
from kernlet.ops.registry import operators

INTRODUCTION = """\
# Operators

`make docs` generates this page from the code. Each operator is a function of `kernlet` that runs on every
back end; only `float64` may be refused by a device. Each also takes `device=` and `out=`, as
[the interface](interface.md) describes, and `help(kernlet.conv2d)` gives the whole description.

The types are those that the operator accepts for its data. Indices are integers, and conditions are `bool`.

| Word | Types |
|---|---|
"""
TITLES = {"onnx": "ONNX", "tflite": "TFLite"}

QUANT = kl.Quant(0.5)
FAMILIES = {
    "floats": [(one.name, None) for one in dtypes.BY_NAME.values() if one.is_float],
    "integers": [(one.name, None) for one in dtypes.BY_NAME.values() if one.is_integer],
    "bool": [("bool", None)],
    "quantized": [(name, QUANT) for name in ("int8", "uint8", "int16", "uint16", "int32")],
}
# What to pass for a required parameter, where 1 will not do.
SAMPLES = {"axes": [0], "starts": [0], "stops": [1], "dtype": "float32", "equation": "i", "quant": QUANT}
SAMPLES |= {"image_size": [1, 1], "feature_size": [1, 1], "min_sizes": [1], "max_unpool size": [1]}
VECTORS = {"bias", "mean", "variance", "lengths"}
FIXED_TYPES = {"indices": "int32", "lengths": "int32", "condition": "bool"}
FIXED_TYPES |= {"linear_4bit weight": "uint8", "dequantize_4bit weight": "uint8"}
# For each operator, the shapes of the tensors in which not every size can be 1.
SHAPES = {
    **{
        name: {"weight": (rows, 1), "recurrent": (rows, 1)}
        for name, rows in [("rnn", 1), ("gru", 3), ("lstm", 4)]
    },
    **{name: {"x": (2, 2, 2)} for name in ("irfft", "fft2", "ifft2")},
    **{name: {"boxes": (1, 4)} for name in ("roi_align", "roi_pool", "crop_and_resize", "suppress_boxes")},
    "non_max_suppression": {"boxes": (1, 4), "scores": (1,)},
    "transform_boxes": {"boxes": (1, 4), "deltas": (1, 4)},
    "generate_proposals": {"deltas": (1, 4, 1, 1), "anchors": (1, 4)},
    "detection_post_process": {"deltas": (1, 4), "anchors": (1, 4)},
    **{name: {"weight": (1, 1, 1), "scales": (1, 1)} for name in ("linear_4bit", "dequantize_4bit")},
    "rotary_embedding": {"x": (1, 1, 1, 2), "cos": (1, 1), "sin": (1, 1)},
}


def sample_arguments(operator, dtype, quant, rank):
    holds_data = (operator.tensors | operator.tensor_lists) - FIXED_TYPES.keys()
    for name, parameter in operator.signature.parameters.items():
        shape = SHAPES.get(operator.build.__name__, {}).get(name, (1,) * (1 if name in VECTORS else rank))
        info = kl.TensorInfo(shape, dtype, quant)
        if parameter.default is not parameter.empty:
            return
        key = own if (own := f"{operator.build.__name__} {name}") in SAMPLES | FIXED_TYPES else name
        if key in FIXED_TYPES and holds_data:
            yield kl.TensorInfo(shape, FIXED_TYPES[key])
        elif name in operator.tensors or parameter.kind is parameter.VAR_POSITIONAL:
            yield info
        else:
            yield [info] if name in operator.tensor_lists else SAMPLES.get(key, 1)


def accepts(name, dtype, quant):
    operator, options = operators()[name], {}
    if name == "resize":
        options = {"scale": 2}
    if not operator.tensors | operator.tensor_lists:  # it makes a tensor from numbers
        if "dtype" not in operator.signature.parameters:
            return dtype == "float32"
        options = {"dtype": dtype} | ({"quant": quant} if quant else {})
    samples = (sample_arguments(operator, dtype, quant, rank) for rank in range(1, 6))
    return any(kl.validate(getattr(kl, name), *arguments, **options) for arguments in samples)


def type_name(dtype, quant):
    return f"quantized {dtype}" if quant else dtype


def accepted_types(name):
    words = []
    for family, members in FAMILIES.items():
        accepted = [type_name(*member) for member in members if accepts(name, *member)]
        words += [family] if len(accepted) == len(members) else accepted
    assert words, f"{name} accepts none of the sample arguments"
    return ", ".join(words)


def call(name):
    signature = operators()[name].signature
    bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def operator_sections():
    def module(name):
        return getattr(kl, name).__module__.rpartition(".")[2].replace("_", " ")

    for title, names in itertools.groupby(sorted(sorted(operators()), key=module), module):
        yield f"\n## {title.capitalize()}\n\n| Operator | Types | Meaning |\n|---|---|---|\n"
        for name in names:
            summary = " ".join((inspect.getdoc(getattr(kl, name)) or "").split("\n\n")[0].split())
            cells = f"`{call(name)}`", accepted_types(name), summary.replace("|", r"\|").replace("*", r"\*")
            yield f"| {' | '.join(cells)} |\n"


def format_sections():
    """A format's tables are OPERATORS and, for another vendor's, VENDOR_OPERATORS."""
    for reader in (module.name for module in pkgutil.iter_modules(formats.__path__) if module.ispkg):
        tables = vars(importlib.import_module(f"kernlet.formats.{reader}.operators"))
        for name in (name for name in tables if name.endswith("OPERATORS")):
            vendor = name.removesuffix("OPERATORS").replace("_", " ").title()
            yield f"\n## {vendor}{TITLES.get(reader, reader)} operators ({len(tables[name])})\n\n"
            yield textwrap.fill(", ".join(f"`{one}`" for one in sorted(tables[name])), 110) + "\n"


def page():
    legend = (f"| {word} | {', '.join(dtype for dtype, _ in types)} |\n" for word, types in FAMILIES.items())
    return "".join([INTRODUCTION, *legend, *operator_sections(), *format_sections()])


if __name__ == "__main__":
    print(page(), end="")

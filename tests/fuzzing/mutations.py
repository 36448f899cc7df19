"""Changes a model's bytes, or its fields, which gets past the parser more often."""

import copy

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

_EDGES = (255, 256, 65535, 10**6, 2**31 - 1, -(2**31), 2**31, 2**32, 2**32 + 1, 2**62, 2**63 - 1, -(2**63))
_REALS = (0.0, -0.0, -1.0, 0.5, 3.0, 1e-40, 1e-9, 1e9, 3e38, -3e38, float("inf"), float("nan"))
_TEXTS = ("", "N", "{}", "{0.x}", '"; void main() { /*', "%x\n@y", "../w", " threads", " step", "data0", "\0")


def mutated(data, kind, random):
    if random.random() < 0.15:
        return _with_other_bytes(data, random)
    try:
        return (_changed_onnx if kind == "onnx" else _changed_tflite)(data, random)
    except Exception:  # the field cannot hold it, or the model was damaged already
        return _with_other_bytes(data, random)


def _with_other_bytes(data, random):
    data = bytearray(data or b"\0")
    for _ in range(random.choice((1, 1, 2, 5))):
        at, luck = random.randrange(len(data)), random.random()
        if luck < 0.6:
            data[at] = random.choice((0, 1, 127, 128, 255, data[at] ^ 1 << random.randrange(8)))
        elif luck < 0.9:
            data[at & -4 : (at & -4) + 4] = (_other(0, random) % 2**32).to_bytes(4, "little")
        else:
            del data[at + 1 : at + random.choice((2, 9, len(data)))]
    return bytes(data)


def _other(value, random, peers=()):
    if alike := random.random() < 0.5 and [peer for peer in peers if type(peer) is type(value)]:
        return copy.deepcopy(random.choice(alike))
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        near = (0, 0, 1, -1, -2, 2, 3, 7, 17, value + 1, value - 1, -value, 2 * value)
        return random.choice(_EDGES if random.random() < 0.3 else near)
    if isinstance(value, str | bytes):
        text = random.choice(_TEXTS)
        return text if isinstance(value, str) else text.encode()
    return random.choice(_REALS) if isinstance(value, float) else None


def _change_list(items, random, peers=()):
    at, luck = random.randrange(len(items)), random.random()
    if luck < 0.15:
        del items[at]
    elif luck < 0.25:
        items.extend([copy.deepcopy(items[at])] * random.choice((1, 1, 1, 20)))
    elif isinstance(items[at], int | float | str | bytes):
        items[at] = _other(items[at], random, peers)


def _change_all(fields, names, value, random):
    """A size or a type wherever it occurs, so that the model may stay valid."""
    old = value if isinstance(value, int) else random.choice(value)
    new = random.randrange(19) if names[0].endswith("type") else _other(old, random)
    for owner, name in fields:
        if name in names and not isinstance(found := getattr(owner, name), int):
            found[:] = [new if item == old else item for item in found]
        elif name in names and found == old:
            setattr(owner, name, new)


def _with_other_number(raw, random):
    """Weights stand for shapes, axes and indices too."""
    numbers = np.frombuffer(raw, random.choice([t for t in ("i8", "i4", "f4") if len(raw) % int(t[1]) == 0]))
    numbers, at = numbers.copy(), random.randrange(len(numbers))
    numbers[at] = np.array(_other(numbers[at].item(), random)).astype(numbers.dtype)
    return numbers.tobytes()


def _onnx_fields(message):
    for field, value in message.ListFields():
        is_list = hasattr(value, "extend")
        is_name = field.name in ("name", "doc_string", "producer_name", "domain", "ir_version")
        yield from [(message, field.name)] * (1 if is_name or field.message_type else 6)
        for part in (value if is_list else [value]) if field.message_type else ():
            yield from _onnx_fields(part)


def _changed_onnx(data, random):
    model = onnx.load_from_string(data)
    fields = list(_onnx_fields(model))
    names = [name for node in model.graph.node for name in (*node.input, *node.output)]
    for message, name in random.choices(fields, k=random.choice((1, 1, 1, 2, 3))):
        value = getattr(message, name)
        if name in ("dim_value", "dims", "elem_type", "data_type") and random.random() < 0.6:
            is_type = name.endswith("type")
            _change_all(
                fields, ("elem_type", "data_type") if is_type else ("dim_value", "dims"), value, random
            )
        elif name == "op_type":
            message.op_type = random.choice(_OPERATORS)
        elif name == "dim_value" and random.random() < 0.3:
            message.dim_param = random.choice(("N", "M", *_TEXTS))
        elif name == "raw_data":
            message.raw_data = _with_other_number(value, random)
        elif hasattr(value, "extend"):
            _change_list(value, random, names)
        elif hasattr(value, "ListFields"):
            message.ClearField(name)
        else:
            setattr(message, name, _other(value, random, names))
    return model.SerializeToString()


_OPERATORS = sorted({one.name for one in onnx.defs.get_all_schemas()})


def _tflite_fields(table):
    for name, value in vars(table).items():
        if isinstance(value, np.ndarray):
            setattr(table, name, value := value.tolist())
        parts = [part for part in (value if isinstance(value, list) else [value]) if hasattr(part, "Pack")]
        is_telling = name in ("shape", "data", "inputs", "scale", "type") or "Options" in type(table).__name__
        if value is not None and value != []:
            yield from [(table, name)] * (8 if is_telling and not parts else 1)
        for part in parts:
            yield from _tflite_fields(part)


def _changed_tflite(data, random):
    model = schema.ModelT.InitFromPackedBuf(data)
    fields = list(_tflite_fields(model))
    for table, name in random.choices(fields, k=random.choice((1, 1, 1, 2, 3))):
        value = getattr(table, name)
        if name in ("shape", "type") and random.random() < 0.5:
            _change_all(fields, (name,), value, random)
        elif name == "builtinCode":
            table.builtinCode, table.deprecatedBuiltinCode = random.randrange(210), 0
        elif name == "data":
            table.data = list(_with_other_number(bytes(value), random))
        elif name == "shape" and random.random() < 0.2:
            table.shapeSignature = [random.choice((-1, size)) for size in value]
        elif isinstance(value, list):
            _change_list(value, random)
        else:
            setattr(table, name, _other(value, random))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())

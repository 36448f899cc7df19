"""Model files to Programs. With a warm cache, nothing here imports a reader, the compiler or LLVM."""

from __future__ import annotations

import mmap
import os
from collections.abc import Mapping, Sequence
from typing import Any

from kernlet.api.options import checked_threads
from kernlet.api.program import Program
from kernlet.backends import registry
from kernlet.core import cache
from kernlet.core.errors import ModelError, ValidationError
from kernlet.runtime import plan as plans


def _contents(model: Any) -> memoryview:
    if isinstance(model, bytes | bytearray | memoryview):
        return memoryview(model).cast("B")
    if not isinstance(model, str | os.PathLike):
        raise ValidationError(f"load: got a {type(model).__name__}, expected a path or the bytes of a model")
    try:
        with open(model, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:  # ValueError: an empty file
        raise ModelError(f"cannot read {os.fspath(model)}: {getattr(error, 'strerror', error)}") from None


def load(
    model: str | os.PathLike[str] | bytes,
    *,
    device: Any = "cpu",
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
) -> Program:
    """Compiles an ONNX or TFLite model, or finds it in the cache.

    `shapes` pins the sizes of inputs, `outputs` names any tensors of the model as its results, and `signature`
    picks one of a TFLite file's functions.
    """
    chosen, threads, data = registry.device(device), checked_threads(threads), _contents(model)
    options: dict[str, Any] = {"shapes": shapes, "outputs": outputs}
    name = cache.key("plan", chosen.fingerprint, data, options, signature)
    if (plan := plans.load(name)) is None:
        from kernlet.compiler import planner
        from kernlet.formats import tflite

        plan = planner.plan(tflite.read(data, signature=signature, **options), chosen)
        plans.save(name, plan)
    return Program(plan, chosen, threads, "model")

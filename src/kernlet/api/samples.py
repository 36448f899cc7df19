"""Random inputs on which a Program can be timed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from kernlet.api.program import Program
from kernlet.core import sizes
from kernlet.core.errors import ValidationError
from kernlet.runtime import trials


def sample_sizes(program: Program) -> dict[str, int]:
    """A typical value for each open size."""
    symbols = sizes.input_symbols([info.shape for info in program.inputs.values()])
    return {name: sizes.guess(symbol) for name, symbol in symbols.items()}


def sample_inputs(program: Program) -> list[np.ndarray]:
    """Random ones, which it has run on."""
    typical = sample_sizes(program)
    inputs = [
        trials.sample(
            [typical[size] if isinstance(size, str) else size for size in info.shape], info.dtype, seed
        )
        for seed, info in enumerate(program.inputs.values())
    ]
    try:
        return accepted(program, inputs)
    except ValidationError as error:
        raise ValidationError(
            f"cannot time random inputs with the open sizes {typical}: give them numbers, "
            f"for a model with shapes= ({error})"
        ) from None


def accepted(run: Callable[..., object], inputs: list[np.ndarray]) -> list[np.ndarray]:
    """These if `run` takes them, or else with zeros for the integers, which may index a table of one row."""
    with contextlib.suppress(ValidationError):
        run(*inputs)
        return inputs
    inputs = [np.zeros_like(x) if x.dtype.kind in "iu" else x for x in inputs]
    run(*inputs)
    return inputs

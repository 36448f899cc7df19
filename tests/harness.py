"""Runs tables of cases through the public API, against NumPy, with guard bytes around every output.

CASES = [
    Case("add", kl.add, [floats(3, 17), floats(17)], np.add),
    Case("exp", kl.exp, [floats(33)], np.exp, rtol=1e-6, again=[[floats(n)] for n in LENGTHS]),
]

@each(CASES)
def test_case(case, device):
    check(case, device)
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import kernlet as kl

LENGTHS = (1, 3, 7, 17, 33, 64, 131)  # so that both the vector body and the tail run
POISON = 0xA5
GUARD_BYTES = 256


@dataclass
class Quantized:
    """An input or an expected result that is quantized."""

    stored: np.ndarray
    quant: kl.Quant

    @staticmethod
    def of(numbers, quant, dtype):
        scale, zero_point = _along_axis(quant, np.ndim(numbers))
        limits = np.iinfo(dtype)
        steps = np.clip(np.rint(np.asarray(numbers, np.float64) / scale) + zero_point, limits.min, limits.max)
        return Quantized(np.asarray(steps).astype(dtype), quant)

    @property
    def real(self):
        scale, zero_point = _along_axis(self.quant, self.stored.ndim)
        return (self.stored.astype(np.float64) - zero_point) * scale


def _along_axis(quant, rank):
    shape = [1] * rank
    if quant.axis is not None:
        shape[quant.axis] = -1
    return np.reshape(quant.scale, shape), np.reshape(quant.zero_point, shape)


@dataclass
class Case:
    """`function` is made of Kernlet's operators, and `expected` says what it must give for `inputs`.

    That is an array, a Quantized or a tuple of them, or a function that makes those from the inputs. Shapes
    and types must match exactly. Floats are held to `rtol` and `atol`, quantized results to `steps`, and all
    else is exact. `again` lists more sets of inputs for the same Program; sizes that differ become names.
    """

    name: str
    function: Callable[..., Any]
    inputs: Sequence[Any]
    expected: Any
    rtol: float = 0
    atol: float = 0
    steps: int = 1
    again: Sequence[Sequence[Any]] = ()


def like_numpy(name, functions, inputs, **options):
    """The operators named in `functions`, against those of NumPy."""
    return Case(
        name,
        lambda *xs: tuple(getattr(kl, function)(*xs) for function in functions.split()),
        inputs,
        lambda *xs: tuple(getattr(np, function)(*xs) for function in functions.split()),
        **options,
    )


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


# Inputs. The same arguments give the same numbers; `seed` asks for others.


def _generator(*key):
    return np.random.default_rng(list(repr(key).encode()))


def floats(*shape, dtype="float32", low=-1.0, high=1.0, seed=0):
    return np.asarray(_generator(shape, low, high, seed).uniform(low, high, shape)).astype(dtype)


def integers(*shape, dtype="int32", low=None, high=None, seed=0):
    """From `low` to `high` inclusive, or over the whole type."""
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return np.asarray(_generator(shape, low, high, seed).integers(low, high, shape, dtype, endpoint=True))


def quantized(*shape, dtype="uint8", scale=0.05, zero_point=0, axis=None, seed=0):
    return Quantized(integers(*shape, dtype=dtype, seed=seed), kl.Quant(scale, zero_point, axis))


def all_pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2)]


# Running


def _parts(operand):
    if isinstance(operand, Quantized):
        return operand.stored, operand.quant
    return np.asarray(operand), None


def on_device(operand, device):
    array, quant = _parts(operand)
    return kl.tensor(array, device=device, quant=quant)


def _info(versions):
    """Describes one input of all the sets. Sizes that change alike get the same name."""
    array, quant = _parts(versions[0])
    columns = zip(*(_parts(version)[0].shape for version in versions), strict=True)
    shape = [column[0] if len(set(column)) == 1 else "n" + "_".join(map(str, column)) for column in columns]
    return kl.TensorInfo(shape, array.dtype, quant)


class _Guarded:
    """An output in the middle of poisoned memory, aligned so that kernels write straight into it."""

    def __init__(self, expected, device):
        array, quant = _parts(expected)
        self.shape, self.rows = array.shape, len(array) if array.ndim else 1
        row_bytes = max(math.prod(array.shape[1:]) * array.itemsize, 1)
        multiple = 16 // math.gcd(row_bytes, 16)
        self.margin = -(-GUARD_BYTES // (row_bytes * multiple)) * multiple
        if quant is not None and quant.axis is not None and quant.axis % array.ndim == 0:
            self.margin = 0  # the scales fix the number of rows
        whole = np.empty((self.rows + 2 * self.margin, *array.shape[1:]), array.dtype)
        whole.view(np.uint8)[...] = POISON
        self.whole = kl.tensor(whole, device=device, quant=quant)
        self.view = self.whole[slice(self.margin, self.margin + self.rows) if array.ndim else self.margin]

    def result(self):
        before, inside, after = np.split(self.whole.numpy(), [self.margin, self.margin + self.rows])
        assert (before.view(np.uint8) == POISON).all(), "bytes before the output were written"
        assert (after.view(np.uint8) == POISON).all(), "bytes after the output were written"
        return inside.reshape(self.shape)


def assert_matches(got, expected, rtol=0, atol=0, steps=1, label=""):
    """Compares an array with an array, or with the stored integers of a Quantized."""
    wanted, quant = _parts(expected)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), label
    if quant is not None:
        np.testing.assert_allclose(got.astype(np.int64), wanted.astype(np.int64), 0, steps, err_msg=label)
    elif wanted.dtype.kind in "iub":
        np.testing.assert_array_equal(got, wanted, err_msg=label)
    else:
        np.testing.assert_allclose(
            got.astype(np.float64), wanted.astype(np.float64), rtol, atol, err_msg=label
        )


def _uses_float64(operands):
    return any(_parts(operand)[0].dtype == np.float64 for operand in operands)


def check(case, device):
    sets = [case.inputs, *case.again]
    infos = [_info(versions) for versions in zip(*sets, strict=True)]
    try:
        program = kl.configure(case.function, *infos, device=device)
    except kl.UnsupportedError as error:
        # The one thing that a device may refuse.
        if device.target.has_float64 or "float64" not in str(error) or not _uses_float64(case.inputs):
            raise
        return
    for inputs in sets:
        with np.errstate(all="ignore"):
            expected = case.expected(*inputs) if callable(case.expected) else case.expected
        several = isinstance(expected, tuple)
        expected = expected if several else (expected,)
        outputs = [_Guarded(one, device) for one in expected]
        views = tuple(output.view for output in outputs)
        program(*(on_device(operand, device) for operand in inputs), out=views if several else views[0])
        for position, (output, info, wanted) in enumerate(
            zip(outputs, program.outputs.values(), expected, strict=True)
        ):
            label = f"output {position} for the shapes {[_parts(operand)[0].shape for operand in inputs]}"
            assert info.quant == _parts(wanted)[1], label
            assert_matches(output.result(), wanted, case.rtol, case.atol, case.steps, label)


def refused(function, *inputs, match, error=kl.ValidationError):
    """Asserts that configuring `function` for these inputs fails with this message."""
    with pytest.raises(error, match=match):
        kl.configure(function, *(_info([operand]) for operand in inputs))

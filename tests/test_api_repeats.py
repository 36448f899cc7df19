"""A repeated call takes a short cut. The next call may differ in a way that the short cut must notice."""

import pickle
import sys

import numpy as np
import pytest
from harness import floats
from numpy.testing import assert_array_equal

import kernlet as kl

SQUARE = kl.TensorInfo(("rows", "columns"))


@pytest.fixture(params=["program", "direct call"])
def subtract(request):
    call = kl.configure(kl.subtract, SQUARE, SQUARE) if request.param == "program" else kl.subtract
    for _ in range(3):
        call(floats(40, 40), floats(40, 40))
        call(floats(40, 40), floats(40, 40), out=floats(40, 40))
    return call


@pytest.mark.parametrize(
    "changed",
    [
        np.transpose,
        np.flipud,
        kl.tensor,
        lambda x: x.astype(">f4"),
        lambda x: x.reshape(20, 80),
        lambda x: x[:39],
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
)
def test_other_inputs(subtract, changed):
    a, b = changed(floats(40, 40)), changed(floats(40, 40, seed=1))
    result = subtract(a, b)
    assert isinstance(result, kl.Tensor) == isinstance(a, kl.Tensor)
    assert_array_equal(np.asarray(result), np.asarray(a) - np.asarray(b), strict=True)


def test_another_type_of_the_same_size(subtract):
    with pytest.raises(kl.ValidationError, match="int32"):
        subtract(*[np.ones((40, 40), np.int32)] * 2, out=floats(40, 40))


@pytest.mark.parametrize(
    "outs",
    [
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x.view(np.int32),
        lambda x: x.reshape(20, 80),
        lambda x: (x, x),
        lambda x: (),
    ],
    ids=["read-only", "type", "shape", "two", "none"],
)
def test_a_wrong_out(subtract, outs):
    with pytest.raises(kl.ValidationError, match="out="):
        subtract(floats(40, 40), floats(40, 40), out=outs(floats(40, 40)))


def test_out_is_not_positional(subtract):
    with pytest.raises(kl.ValidationError):
        subtract(floats(40, 40), floats(40, 40), floats(40, 40))


@pytest.mark.parametrize("out", [np.s_[1:41], np.s_[:40], np.s_[39:79], np.s_[::2]], ids=str)
def test_an_out_that_overlaps(subtract, out):
    x, b = floats(80, 40), floats(40, 40)
    expected = x[:40] - b
    assert_array_equal(subtract(x[:40], b, out=x[out]), expected)


def test_results_are_new_and_arguments_are_let_go(subtract):
    a, b, out = floats(40, 40), floats(40, 40, seed=1), floats(40, 40)
    references = [sys.getrefcount(x) for x in (a, b, out)]
    first, second = subtract(a, b)[1:], subtract(b, a)
    assert subtract(a, a, out=out) is out
    assert_array_equal(first, (a - b)[1:])
    assert_array_equal(second, b - a)
    assert [sys.getrefcount(x) for x in (a, b, out)] == references


def test_a_repeated_call_is_recorded_in_a_configured_function():
    ones = np.ones(3, np.float32)
    for _ in range(3):
        kl.subtract(ones, ones)
    program = kl.configure(lambda x: kl.subtract(x, kl.subtract(ones, ones)), kl.TensorInfo((3,)))
    assert_array_equal(program(ones), ones)


def test_options_that_compare_equal_stay_apart():
    for _ in range(3):
        assert [kl.add(np.int32([3]), one).dtype for one in (1, 1.0, True)] == ["int32", "float64", "int32"]
        assert [np.signbit(kl.multiply(np.float32(1), zero)) for zero in (0.0, -0.0)] == [False, True]
        assert [np.signbit(kl.pad(np.float32([1]), 1, value=zero))[0] for zero in (0.0, -0.0)] == [
            False,
            True,
        ]
        assert [kl.clip(np.int32([3]), 1, five).dtype for five in (5, 5.0)] == ["int32", "float64"]


def test_an_array_that_came_through_pickle_takes_the_short_cut(monkeypatch):
    program, x = kl.configure(kl.negative, SQUARE), floats(3, 5)
    for _ in range(3):
        program(x)
    monkeypatch.setattr(program, "call", None)
    assert_array_equal(program(pickle.loads(pickle.dumps(x))), -x)

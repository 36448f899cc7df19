"""Tensors, their views, and `out=`."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from harness import floats, integers
from numpy import s_

import kernlet as kl

TYPES = ["bool", "int8", "uint16", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"]
VIEWS = [
    s_[:],
    s_[4:8],
    s_[1:3],  # dense, but starting in the middle of a 32-bit word of bytes
    s_[::2],
    s_[::-1],
    s_[:, 1:6],
    s_[7:1:-3, ::-2],
    s_[-1],
    s_[..., 3],
    s_[2, 5],
    s_[None, 1:4, None, 2],
    s_[5:5],
    s_[3:100, -100:2],
]


def assert_equal(got, expected):
    np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 7)])
def test_a_tensor_holds_a_copy(device, shape, dtype):
    array = integers(*shape, low=1, high=9).astype(dtype)
    source = array.copy()
    tensor = kl.tensor(source, device=device)
    source[...] = 0
    tensor.numpy()[...] = 0
    assert (tensor.shape, tensor.dtype, tensor.device, tensor.quant) == (shape, array.dtype, device, None)
    assert_equal(tensor.numpy(), array)


def test_a_tensor_moves_with_its_quantization(device):
    quant = kl.Quant(0.5, 3)
    moved = kl.tensor(kl.tensor(np.uint8([1, 2]), quant=quant), device=device)
    assert (moved.device, moved.quant) == (device, quant)
    assert kl.tensor(moved).device is device
    assert_equal(kl.tensor(moved, device="cpu"), np.uint8([1, 2]))


def test_results_are_of_the_kind_that_came_in(device):
    array, tensor = floats(5), kl.tensor(floats(5), device)
    assert type(kl.subtract(array, array, device=device)) is np.ndarray
    for result in (kl.subtract(tensor, array), kl.subtract(array, tensor), array - tensor):
        assert result.device is device
        assert_equal(result, np.zeros(5, np.float32))


def test_python_operators():
    def expressions(x):
        return -(2 * x - 1) + abs(x) / 2, x @ x, x > 1, x == 4, x != 4

    array = np.float32([[1, -2], [4, 8]])
    configured = kl.configure(expressions, kl.TensorInfo((2, 2)))
    for results in (expressions(kl.tensor(array)), configured(array)):
        for result, expected in zip(results, expressions(array), strict=True):
            assert_equal(result, expected)


def test_the_truth_of_a_tensor_is_that_of_its_element(device):
    assert kl.tensor([3], device) and not kl.tensor([0], device) and not kl.tensor(0, device)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(kl.tensor([0, 0], device))


def test_quantized_results(device):
    a = kl.tensor(np.uint8([128, 138, 255, 0]), device, kl.Quant(0.1, 128))
    b = kl.tensor(np.uint8([0, 2, 0, 255]), device, kl.Quant(0.2, 0))
    kept, wider = kl.subtract(a, b), kl.Quant(0.3, 100)
    assert kept.quant == a.quant
    assert_equal(kept, np.uint8([128, 134, 255, 0]))
    assert_equal(kl.subtract(a, b, quant=wider), np.uint8([100, 102, 142, 0]))
    out = kl.tensor(np.zeros(4, np.uint8), device, wider)
    assert_equal(kl.subtract(a, b, out=out), np.uint8([100, 102, 142, 0]))
    with pytest.raises(kl.ValidationError, match="got out= with Quant"):
        kl.subtract(a, b, out=out, quant=a.quant)


def test_a_quantized_result_of_arrays_is_a_tensor(device):
    result = kl.quantize(np.float32([0.5, 1.5, 2.5, 999]), kl.Quant(1), device=device)
    assert (result.device, result.quant) == (device, kl.Quant(1))
    assert_equal(result, np.int8([0, 2, 2, 127]))


@pytest.mark.parametrize(
    "view", [s_[1:], s_[::-1, ::-1], s_[1], s_[:, 2], s_[None], s_[:0], s_[:, :0]], ids=str
)
def test_a_view_keeps_the_scales_of_its_channels(device, view):
    stored = integers(2, 3, dtype="int8")
    tensor = kl.tensor(stored, device, kl.Quant([1, 2, 4], [0, 1, 2], axis=-1))
    real = (stored - np.float32([0, 1, 2])) * np.float32([1, 2, 4])
    assert_equal(kl.dequantize(tensor[view]), real[view])


@pytest.mark.parametrize(
    ("view", "dtype"),
    [*itertools.product(VIEWS, ["uint8", "int32"]), (s_[::-2, 1:], "int16"), (s_[::-2, 1:], "int64")],
    ids=str,
)
def test_a_view_is_read_and_written(device, view, dtype):
    array, expected = integers(9, 7, dtype=dtype, high=100), integers(9, 7, dtype=dtype, seed=1)
    source, destination = kl.tensor(array, device), kl.tensor(expected, device)
    assert_equal(source[view], array[view])
    out = destination[view]
    assert kl.add(source[view], 1, out=out) is out
    expected[view] = array[view] + 1
    assert_equal(destination, expected)


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_a_numpy_view_is_read_and_written(device, view):
    view = view if view != s_[2, 5] else s_[2, 5, ...]
    array = integers(9, 7, high=100)
    destination, expected = np.zeros_like(array), np.zeros_like(array)
    kl.add(array[view], 1, out=destination[view], device=device)
    expected[view] = array[view] + 1
    assert_equal(destination, expected)


def test_views_of_views_outlive_their_tensor(device):
    array = integers(9, 7)
    view = kl.tensor(array, device)[::-1, 1:][2:6][:, ::2]
    assert_equal([row.numpy() for row in view], array[::-1, 1:][2:6][:, ::2])


def test_a_window_changes_in_place(device):
    array, bias = floats(24, 5), floats(5)
    tensor = kl.tensor(array, device)
    kl.bias_add(tensor[8:16], bias, out=tensor[8:16])
    array[8:16] += bias
    assert_equal(tensor, array)


@pytest.mark.parametrize(
    "index", [9, -10, s_[::0], s_[0, 0, 0], s_[..., ...], [0, 1], 1.5, True, "a"], ids=str
)
def test_a_bad_index_is_refused(index):
    with pytest.raises(kl.ValidationError, match="got the index"):
        kl.tensor(floats(9, 7))[index]


# Each takes the library and a square, and gives an operator, its inputs and its `out=`.
OVERLAPS = {
    "same": lambda lib, x: (lib.subtract, (x, x[::-1]), x),
    "shifted on": lambda lib, x: (lib.negative, (x[:-1],), x[1:]),
    "shifted back": lambda lib, x: (lib.negative, (x[1:],), x[:-1]),
    "both sides": lambda lib, x: (lib.add, (x[:-2], x[2:]), x[1:-1]),
    "reversed": lambda lib, x: (lib.negative, (x,), x[::-1, ::-1]),
    "interleaved": lambda lib, x: (lib.negative, (x[:, ::2],), x[:, 1::2]),
    "first row repeated": lambda lib, x: (lib.subtract, (x, x[0]), x),
    "first element repeated": lambda lib, x: (lib.subtract, (x, x[:1, :1]), x),
    "product": lambda lib, x: (lib.matmul, (x, x), x),
    "sum": lambda lib, x: (lambda x, out: lib.sum(x, axis=1, out=out), (x,), x[-1]),
    "running sum": lambda lib, x: (lambda x, out: lib.cumulative_sum(x, axis=0, out=out), (x,), x),
}


@pytest.mark.parametrize("name", OVERLAPS)
@pytest.mark.parametrize("as_tensor", [False, True], ids=["array", "tensor"])
def test_inputs_are_read_before_out_is_written(device, name, as_tensor):
    expected = integers(36, 36, low=-9, high=9).astype(np.float32)
    x = kl.tensor(expected, device) if as_tensor else expected.copy()
    function, inputs, out = OVERLAPS[name](np, expected)
    function(*[one.copy() for one in inputs], out=out)
    function, inputs, out = OVERLAPS[name](kl, x)
    infos = [kl.TensorInfo(one.shape) for one in inputs]
    kl.configure(lambda *inputs: function(*inputs, out=None), *infos, device=device)(*inputs, out=out)
    assert_equal(x, expected)


@pytest.mark.parametrize("name", ["transpose", "flip", "lrn", "softmax", "sort"])
def test_operators_that_read_their_neighbours_work_in_place(device, name):
    operator, x = getattr(kl, name), kl.tensor(floats(6, 6, 6, 6), device)
    expected = operator(x).numpy()
    assert_equal(operator(x, out=x), expected)


def test_a_transpose_is_added_in_place(device):
    a, x = floats(21, 13), floats(13, 21)
    expected, x = a.T + x, kl.tensor(x, device)
    infos = kl.TensorInfo(a.shape), kl.TensorInfo(x.shape)
    kl.configure(lambda a, x: kl.permute_dims(a, (1, 0)) + x, *infos, device=device)(
        kl.tensor(a, device), x, out=x
    )
    assert_equal(x, expected)


def test_out_may_be_a_wider_type_over_the_input(device):
    memory = np.arange(256, dtype=np.uint8)
    kl.astype(memory[:64], "int32", out=memory.view(np.int32), device=device)
    assert_equal(memory.view(np.int32), np.arange(64, dtype=np.int32))


def test_arrays_and_tensors_mix_with_out(device):
    array = floats(4, 5)
    assert_equal(kl.negative(array, out=kl.tensor(array, device)), -array)
    assert_equal(kl.negative(kl.tensor(array, device), out=np.empty((4, 5), np.float32, order="F")), -array)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def misaligned(array):
    return np.frombuffer(bytearray(1) + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "stored",
    [
        read_only,
        misaligned,
        np.asfortranarray,
        lambda array: array.astype(">f4"),
        lambda array: np.broadcast_to(array[0], array.shape),
        lambda array: array[:0],
        lambda array: array[0, 0],
        np.ma.masked_array,
        memoryview,
    ],
)
def test_any_array_is_an_input(device, stored):
    given = stored(floats(5, 33))
    expected = np.array(given, np.float32)
    assert_equal(kl.add(given, given, device=device), expected * 2)
    assert_equal(kl.tensor(given, device), expected)


def test_a_misaligned_array_is_an_output(device):
    assert_equal(kl.negative(floats(5, 33), out=misaligned(floats(5, 33)), device=device), -floats(5, 33))


def test_empty_arrays(device):
    empty = np.empty((0, 3), np.float32)
    assert_equal(kl.sum(empty, axis=0, device=device), np.zeros(3, np.float32))
    assert_equal(kl.sum(kl.tensor(empty, device), axis=1), np.zeros(0, np.float32))
    assert_equal(kl.matmul(empty.T, empty, device=device), np.zeros((3, 3), np.float32))
    with pytest.raises(kl.ValidationError, match="max"):
        kl.max(empty, axis=0, device=device)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros((3, 2), np.float32), r"float32\[3, 2\] for out=, expected float32\[2, 3\]"),
        (np.zeros((1, 2, 3), np.float32), r"expected float32\[2, 3\]"),
        (np.zeros((2, 3), np.float64), r"float64\[2, 3\] for out=, expected float32"),
        (read_only(np.zeros((2, 3), np.float32)), "read-only"),
        ((np.zeros((2, 3), np.float32),) * 2, "got 2 arrays for out=, expected 1"),
        (0, "expected a writable array"),
    ],
)
def test_a_wrong_out_is_refused_before_anything_is_written(device, out, message):
    with pytest.raises(kl.ValidationError, match=f"^add: .*{message}"):
        kl.add(floats(2, 3), 1, out=out, device=device)
    assert not np.any(out)

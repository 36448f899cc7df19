"""`validate`, `configure`, and what Programs cost."""

import functools
import gc
import sys

import numpy as np
import pytest
from harness import floats, integers
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_python

import kernlet as kl

Info = kl.TensorInfo
ROWS = Info(("batch", 8))
IMAGES = Info(("batch", 96, 55, 55), "float32")


def test_validate_gives_a_status():
    good, bad = kl.validate(kl.subtract, IMAGES, IMAGES), kl.validate(kl.subtract, IMAGES, ROWS)
    assert good and good.message == ""
    assert not bad and bad.message.startswith("subtract: got")


@pytest.mark.parametrize(
    ("function", "infos", "options", "message"),
    [
        (kl.sum, [ROWS], {"axis": 2}, "sum: got axis 2"),
        (kl.bias_add, [ROWS, Info((7,))], {}, "bias_add: got a bias of shape (7,)"),
        (kl.lrn, [IMAGES], {"over": "time"}, "lrn: got over='time'"),
        (kl.subtract, [ROWS], {}, "subtract"),
        (kl.subtract, [ROWS, ROWS], {"colour": 1}, "colour"),
        (kl.concat, [[ROWS, Info(("batch", 9))]], {}, "concat"),
        (lambda x: kl.sum(kl.relu(x), axis=5), [ROWS], {}, "sum: got axis 5"),
        (lambda x: None, [ROWS], {}, "returns nothing"),
        (lambda x: x if x else -x, [ROWS], {}, "contents"),
        (lambda x: np.asarray(x), [ROWS], {}, "contents"),
        (lambda x: kl.relu(x, out=x), [ROWS], {}, "out="),
        ("subtract", [ROWS, ROWS], {}, "subtract"),
    ],
)
def test_configure_refuses_what_validate_does(function, infos, options, message):
    status = kl.validate(function, *infos, **options)
    assert not status and message in status.message
    with pytest.raises(kl.ValidationError) as refusal:
        kl.configure(function, *infos, **options)
    assert str(refusal.value) == status.message


def test_validate_loads_no_driver():
    code = """
        import sys, kernlet as kl
        info = kl.TensorInfo(("batch", 3, 8, 8))
        assert kl.validate(lambda x: kl.lrn(kl.subtract(x, kl.exp([1.0]))), info)
        print(*sys.modules)
    """
    drivers = ("pyopencl", "llvmlite", "kernlet.backends.opencl", "kernlet.backends.gles")
    assert [name for name in run_python(code).split() if name.startswith(drivers)] == []


def test_validate_knows_a_devices_types(device):
    assert kl.validate(kl.subtract, IMAGES, IMAGES, device=device)
    doubles = Info((4,), "float64")
    status = kl.validate(kl.subtract, doubles, doubles, device=device)
    assert bool(status) == device.target.has_float64
    if not status:
        assert "float64" in status.message
        with pytest.raises(kl.UnsupportedError, match=r"^subtract: .*float64"):
            kl.subtract(np.ones(4), np.ones(4), device=device)


def test_validate_knows_a_devices_limits(gpu):
    too_large = Info((gpu.limits.allocations * gpu.limits.allocation_bytes // 4 + 4,), "float32")
    assert kl.validate(kl.relu, too_large)
    assert "expected" in kl.validate(kl.relu, too_large, device=gpu).message


def test_a_program_describes_itself(device):
    quantized = Info(("batch", 8), "uint8", kl.Quant(0.5, 3))
    program = kl.configure(
        lambda b, a: {"total": kl.sum(b, axis=1), "same": a}, ROWS, quantized, device=device
    )
    assert list(program.inputs.items()) == [("b", ROWS), ("a", quantized)]
    assert list(program.outputs.items()) == [("total", Info(("batch",))), ("same", quantized)]
    stored = integers(2, 8, dtype="uint8")
    results = program.run({"a": stored, "b": np.ones((2, 8), np.float32)})
    assert list(results) == ["total", "same"]
    assert_array_equal(results["total"], [8, 8])
    assert_array_equal(results["same"], stored)


@pytest.mark.parametrize("name", ["batch", "threads", "sum", "{n} + größe"])
def test_a_named_size_may_change_with_each_call(device, name):
    program = kl.configure(lambda x: kl.sum(x + 1, axis=0), Info((name, 8), "int32"), device=device)
    for rows in (5, 0, 1, 300, 5):
        x = integers(rows, 8, low=0, high=9)
        assert_array_equal(program(x), (x + 1).sum(axis=0))


def test_sizes_of_different_names_broadcast_or_are_refused_when_known(device):
    program = kl.configure(kl.subtract, Info(("m",)), Info(("n",)), device=device)
    for m, n in [(5, 5), (1, 5), (5, 1), (0, 1)]:
        assert_array_equal(program(floats(m), floats(n, seed=1)), floats(m) - floats(n, seed=1))
    with pytest.raises(kl.ValidationError, match=r"^subtract: .*5.*3"):
        program(floats(5), floats(3))


def test_a_function_may_compute_with_named_sizes(device):
    program = kl.configure(lambda x: kl.reshape(x[1:], (2 * (x.shape[0] - 1), 4)), ROWS, device=device)
    assert_array_equal(program(floats(4, 8)), floats(4, 8)[1:].reshape(6, 4))


def test_options_and_arrays_may_stand_beside_the_infos(device):
    weight = integers(3, 8, low=-9, high=9).astype(np.float32)
    for program in (
        kl.configure(kl.linear, ROWS, weight, activation="relu", device=device),
        kl.configure(functools.partial(kl.linear, weight=weight, activation="relu"), x=ROWS, device=device),
    ):
        assert_array_equal(program(np.eye(8, dtype=np.float32)), weight.T.clip(0))


def test_captured_arrays_are_copied(device):
    array, tensor = np.ones((8, 8), np.float32), kl.tensor(np.ones(8, np.float32), device)
    program = kl.configure(lambda x: x @ array + tensor, ROWS, device=device)
    array[:] = 0
    kl.negative(tensor, out=tensor)
    assert_array_equal(program(np.ones((1, 8), np.float32)), np.full((1, 8), 9))


def test_a_direct_call_sees_changed_weights(device):
    x, weight = np.ones((1, 1, 3, 3), np.float32), np.ones((1, 1, 3, 3), np.float32)
    assert kl.conv2d(x, weight, device=device).item() == 9
    weight *= 2
    assert kl.conv2d(x, weight, device=device).item() == 18


def test_outputs_may_be_inputs_constants_or_repeats(device):
    def function(x, unused):
        y = -x
        return x, y, y, np.float32([1, 2]), kl.sum(y * y, axis=1)

    x = integers(3, 8, low=-9, high=9).astype(np.float32)
    results = kl.configure(function, ROWS, ROWS, device=device)(x, x)
    assert type(results) is tuple
    for result, expected in zip(results, (x, -x, -x, [1, 2], (x * x).sum(1)), strict=True):
        assert_array_equal(result, expected)
    assert not np.shares_memory(results[0], x) and not np.shares_memory(results[1], results[2])


def test_outputs_may_swap_places_with_the_inputs(device):
    program = kl.configure(lambda a, b: (a + b, a - b), ROWS, ROWS, device=device)
    x, y = floats(9, 8), floats(9, 8, seed=1)
    a, b = kl.tensor(x, device), kl.tensor(y, device)
    program(a, b, out=(b, a))
    assert_array_equal([b.numpy(), a.numpy()], [x + y, x - y])


def test_earlier_results_stay_valid(device):
    program = kl.configure(lambda x: kl.transpose(x @ kl.transpose(x)) + 1, ROWS, device=device)
    inputs = [np.full((4, 8), k, np.float32) for k in range(4)]
    results = [(program(x), program(kl.tensor(x, device))) for x in inputs]
    for k, (array, tensor) in enumerate(results):
        assert (array == 8 * k * k + 1).all() and (tensor.numpy() == array).all()


def test_a_traced_tensor_is_of_no_use_afterwards():
    leaked = []
    kl.validate(lambda x: leaked.append(x) or x, ROWS)
    with pytest.raises(kl.ValidationError, match="outside its configured function"):
        kl.relu(leaked[0])


def test_a_function_that_fails_leaves_calls_working():
    with pytest.raises(ZeroDivisionError):
        kl.configure(lambda x: 1 / 0, ROWS)
    assert_array_equal(kl.negative([1]), [-1])


WEIGHT, BIAS = floats(32, 16), floats(16)
BYTES = Info((64, 32), "uint8", kl.Quant(0.1, 128))
FUSED = {
    "element-wise chain": (lambda x, y: kl.tanh(kl.relu(x - y) * 2 + x), [IMAGES, IMAGES]),
    "bias after matmul": (lambda x: kl.bias_add(kl.matmul(x, WEIGHT), BIAS), [Info(("batch", 32))]),
    "activation after that": (lambda x: kl.relu(kl.bias_add(x @ WEIGHT, BIAS)), [Info((64, 32))]),
    "quantized subtract": (lambda x, y: kl.subtract(x, y, activation="tanh"), [BYTES, BYTES]),
    "lrn": (kl.lrn, [IMAGES]),
    "lrn of differences": (lambda x, y: kl.lrn(x - y), [IMAGES, IMAGES]),
    "lrn over the plane": (lambda x: kl.lrn(x, size=3, over="plane", layout="NHWC"), [IMAGES]),
    "sum of differences": (lambda x, y: kl.sum(x - y, axis=1), [Info((4096, 8)), Info((4096, 8))]),
}


@pytest.mark.parametrize("name", FUSED)
def test_one_launch_and_no_scratch(device, name):
    function, infos = FUSED[name]
    known = [Info([2 if size == "batch" else size for size in one.shape], one.dtype) for one in infos]
    schedule = kl.configure(function, *infos, device=device).bind(known).schedule
    assert (len(schedule.launches), schedule.arena_bytes) == (1, 0)


def test_the_arena_is_reused_along_a_chain(device):
    def chain(x):
        return functools.reduce(kl.matmul, [np.eye(32, dtype=np.float32)] * 8, x)

    x = floats(256, 32)
    program = kl.configure(chain, Info(x.shape), device=device)
    assert program.bind([x]).schedule.arena_bytes < 3 * x.nbytes
    assert_array_equal(program(x), x)


def test_new_sizes_compile_nothing_in_a_program(device, compilations):
    weight = floats(4, 3, 3, 3)
    program = kl.configure(
        lambda x: kl.softmax(kl.mean(kl.conv2d(x, weight, padding=1), axis=(2, 3))),
        Info(("batch", 3, "height", "width")),
        device=device,
    )
    for batch, height, width in [(1, 1, 1), (2, 5, 9), (3, 40, 33)]:
        assert_allclose(program(floats(batch, 3, height, width)).sum(axis=1), np.ones(batch), rtol=1e-5)
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "call",
    [lambda x: x - x, lambda x: kl.bias_add(x, x[0, 0, 0]), lambda x: kl.sum(x, axis=1), kl.lrn],
    ids=["subtract", "bias_add", "sum", "lrn"],
)
def test_new_sizes_compile_nothing_in_direct_calls(device, compilations, call):
    call(kl.tensor(floats(2, 3, 4, 5), device))
    compilations.clear()
    for shape in [(7, 9, 11, 33), (4, 4, 4, 4), (2, 300, 2, 17)]:
        call(kl.tensor(floats(*shape), device))
    assert compilations == []


def test_new_quantization_parameters_compile_nothing(device, compilations):
    stored = np.arange(40, dtype=np.uint8)

    def check(scale, zero_point):
        a, b = (kl.tensor(stored, device, kl.Quant(step, zero_point)) for step in (3 * scale, scale))
        result = kl.subtract(a, b, quant=kl.Quant(2 * scale, zero_point + 1))
        assert_array_equal(result.numpy(), stored + 1)

    check(0.0123, 7)
    compilations.clear()
    for scale, zero_point in [(0.37, 128), (1, 0), (0.5, 1), (1 / 3, 254 - 40)]:
        check(scale, zero_point)
    assert compilations == []


def assert_memory_stays_flat(call):
    x = np.zeros(4096, np.float32)

    def most_objects(lengths):
        """Memos fill and shed in cycles, so compare their peaks."""
        counts = []
        for length in lengths:
            call(x[:length])
            if length % 64 == 0:
                gc.collect(1)
                counts.append(sys.getallocatedblocks())
        return max(counts)

    first = most_objects(range(2, 2048))
    assert most_objects(range(2048, 4096)) - first < 2048  # a leak would keep several for each shape


def test_memory_stays_flat_over_a_programs_shapes(device):
    assert_memory_stays_flat(kl.configure(kl.negative, Info(("n",)), device=device))


def test_memory_stays_flat_over_the_shapes_of_direct_calls():
    assert_memory_stays_flat(kl.negative)

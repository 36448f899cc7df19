"""An index that is out of range raises, touches no foreign memory, and leaves the Program usable."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from differential.machines import fenced
from numpy.testing import assert_array_equal
from onnx_files import file

import kernlet as kl
from kernlet.api.samples import sample_inputs

TABLE = np.arange(10, dtype=np.float32).reshape(5, 2)
ROWS = kl.TensorInfo(("n",), "int64")


def out_of_range(match=""):
    return pytest.raises(kl.ValidationError, match=f"{match}.*out of range")


def look_up(device):
    return kl.configure(lambda rows: kl.take(TABLE, rows, 0), ROWS, device=device)


def test_a_bad_index_at_any_place_raises_and_the_program_goes_on(device):
    program = look_up(device)
    for length in (1, 3, 17, 33, 70_001):
        good = np.arange(length) % 10 - 5
        for place, bad in ((0, 5), (-1, -6), (length // 2, 2**32 + 1), (-1, -(2**63))):
            rows = good.copy()
            rows[place] = bad
            with out_of_range("take"):
                program(rows)
            with out_of_range("take"):
                program(rows, out=np.empty((length, 2), np.float32))
            assert_array_equal(program(good), TABLE[good])
    assert program(np.int64([])).shape == (0, 2)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "uint64"])
def test_the_ends_of_each_type(device, dtype):
    limits = np.iinfo(dtype)
    for bad in {limits.min, limits.max, 5} - {0}:
        with out_of_range():
            kl.take(TABLE, np.array([0, bad], dtype), 0, device=device)
    assert_array_equal(kl.take(TABLE, np.array([0, 4], dtype), 0, device=device), TABLE[[0, 4]])


USES = {
    "take_along_axis": lambda x, i: kl.take_along_axis(x, i, 0),
    "gather": lambda x, i: kl.gather(kl.permute_dims(x, (1, 0)), kl.reshape(i, (2, 1)), 1, batch_dims=1),
    "gather_nd": kl.gather_nd,
    "scatter_nd": lambda x, i: kl.scatter_nd(x, i, np.float32([7]), "add"),
    "scatter_elements": lambda x, i: kl.scatter_elements(x, i, np.float32([[7, 7]])),
    "max_unpool": lambda x, i: kl.max_unpool(x[None, None, :1], i[None, None], (1, 5)),
}


@pytest.mark.parametrize("name", USES)
def test_each_operator(device, name):
    program = kl.configure(USES[name], kl.TensorInfo((5, 2)), kl.TensorInfo((1, 2), "int32"), device=device)
    x = TABLE.copy()
    if device.kind == "cpu":
        x = np.ndarray(x.shape, x.dtype, fenced(x.nbytes, at_end=True))
    for bad in (5, -6, 2**31 - 1):
        with out_of_range(name):
            program(x, np.int32([[bad, 1]]))
    program(x, np.int32([[4, 1]]))


@pytest.mark.parametrize("wait", ["numpy", "synchronize", "call"])
def test_a_queued_call_raises_once_at_the_next_wait(gpu, wait):
    program, good = look_up(gpu), kl.tensor(np.int64([1, 2]), gpu)
    assert kl.negative(np.float32([1]), device=gpu) == -1
    program(kl.tensor(np.int64([1, 9]), gpu))
    later = program(good)
    with out_of_range("take"):
        {
            "numpy": later.numpy,
            "synchronize": gpu.synchronize,
            "call": lambda: kl.negative(np.float32([1]), device=gpu),
        }[wait]()
    assert_array_equal(later.numpy(), TABLE[1:3])
    assert_array_equal(program(good).numpy(), TABLE[1:3])


def test_the_caller_hears_of_it_even_if_another_thread_waits_first(gpu):
    result = look_up(gpu)(kl.tensor(np.int64([9]), gpu))
    with ThreadPoolExecutor(1) as other, out_of_range():
        other.submit(result.numpy).result()
    with out_of_range():
        result.numpy()
    gpu.synchronize()


def test_only_the_thread_with_the_bad_index_gets_the_error(device):
    program = look_up(device)

    def errors(row):
        count = 0
        for _ in range(30):
            try:
                assert_array_equal(program(np.int64([row])), TABLE[[row]])
            except kl.ValidationError:
                count += 1
        return count

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(errors, range(8))) == [0] * 5 + [30] * 3


def test_a_model_names_the_node_cold_and_warm(device):
    nodes = "[words] a = Gather(w, i) [places] b = Gather(w, j) y = Add(a, b)"
    model = file(f"(int64[N] i, int64[N] j) => (y) {{ {nodes} }}", w=TABLE)
    for program in (kl.load(model, device=device) for _ in range(2)):
        with pytest.raises(kl.ValidationError, match=r"Gather 'words'.*-5 to 4"):
            program(np.int64([5]), np.int64([0]))
        with out_of_range("Gather 'places'"):
            program(np.int64([0]), np.int64([5]))


def test_a_branch_that_is_not_taken_raises_nothing(device):
    branches = "then_branch = a () => (t) { t = Gather(w, i) }, else_branch = b () => (e) { e = Neg(w) }"
    program = kl.load(
        file(f"(bool c, int64[5] i) => (y) {{ y = If <{branches}> (c) }}", w=TABLE), device=device
    )
    assert_array_equal(program(np.array(False), np.full(5, 9)), -TABLE)
    with out_of_range():
        program(np.array(True), np.full(5, 9))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_no_integer_division_ends_the_process(device, dtype):
    least = np.iinfo(dtype).min
    a, b = (np.resize(np.array(x).astype(dtype), 17) for x in ([7, least, 0], [0, -1, 0]))
    both = kl.configure(
        lambda a, b: (kl.floor_divide(a, b), kl.remainder(a, b)),
        *[kl.TensorInfo((17,), dtype)] * 2,
        device=device,
    )
    with np.errstate(all="ignore"):
        assert_array_equal(both(a, b), (a // b, a % b))


def test_a_table_of_one_row_can_be_timed():
    program = kl.configure(lambda rows: kl.take(TABLE[:1], rows, 0), ROWS)
    assert_array_equal(program(*sample_inputs(program))[0], TABLE[0])


def test_other_programs_pay_nothing(device):
    def function(x):
        first = kl.slice(np.arange(99), [0], [x.shape[0]])
        return kl.take(kl.pad(kl.sort(x), [(2, 2)], mode="edge"), np.int64([0, 1])), kl.take(
            np.ones(99, "f"), first
        )

    assert not kl.configure(function, kl.TensorInfo(("n",)), device=device).executable.plan.faults

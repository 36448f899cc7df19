"""Finding devices, adopting a queue, and the scratch pool."""

import gc

import numpy as np
import pytest
from conftest import GPUS
from harness import floats
from processes import run_python

import kernlet as kl

each_opencl = pytest.mark.parametrize("spec", [spec for spec in GPUS if spec.startswith("opencl")])


def test_a_device_is_listed_and_found_by_its_number(device):
    of_its_kind = [found for found in kl.devices() if found.kind == device.kind]
    assert kl.device(f"{device.kind}:{of_its_kind.index(device)}") is device
    assert kl.device(device) is device
    assert device.name in repr(device)


def test_the_best_of_a_kind_is_a_gpu_if_there_is_one(device):
    assert kl.device(device.kind).is_gpu == any(one.is_gpu for one in kl.devices() if one.kind == device.kind)


def test_the_default_is_the_cpu():
    program = kl.configure(kl.relu, kl.TensorInfo((3,)))
    assert kl.device() is kl.tensor([1]).device is program.device is kl.device("cpu")
    assert not kl.device().is_gpu


@pytest.mark.parametrize("spec", ["tpu", "", "cpu:", "cpu:-1", "opencl:first", 0, ["cpu"]])
def test_an_unknown_device_is_refused(spec):
    for use in (kl.device, lambda spec: kl.relu(floats(3), device=spec), lambda spec: kl.tensor([1], spec)):
        with pytest.raises(kl.ValidationError, match="expected one of cpu, opencl, gles"):
            use(spec)


def test_a_number_beyond_the_last_device_is_refused(device):
    with pytest.raises(kl.DeviceError, match="expected a number below"):
        kl.device(f"{device.kind}:99")


def test_work_does_not_move_to_the_cpu_when_a_driver_is_missing(no_drivers):
    code = """
        import kernlet as kl, pytest
        assert [device.kind for device in kl.devices()] == ["cpu"]
        with pytest.raises(kl.DeviceError, match="install"):
            kl.relu([1.0], device="opencl")
        print(kl.validate(kl.relu, kl.TensorInfo((3,)), device="gles").message)
    """
    assert "install" in run_python(code, **no_drivers)


def test_queued_calls_run_in_order(device):
    total = kl.tensor(np.zeros(1000, np.int32), device)
    for _ in range(100):
        kl.add(total, 1, out=total)
    device.synchronize()
    assert (total.numpy() == 100).all()


def test_tensors_may_be_dropped_while_work_on_them_is_queued(device):
    x = kl.tensor(np.zeros(100_000, np.int32), device)
    for _ in range(30):
        x = x + 1
    assert (x.numpy() == 30).all()


def test_tensors_of_different_devices_do_not_mix(gpu):
    here, there = kl.tensor(floats(3)), kl.tensor(floats(3), gpu)
    for call in (
        lambda: kl.add(here, there),
        lambda: kl.add(there, here),
        lambda: kl.relu(there, device="cpu"),
        lambda: kl.relu(there, out=here),
    ):
        with pytest.raises(kl.ValidationError, match=f"Device {gpu.kind}"):
            call()


@each_opencl
def test_queues_of_one_context_share_tensors(spec):
    import pyopencl

    context = pyopencl.Context([kl.device(spec).queue.device])
    queue, other = pyopencl.CommandQueue(context), pyopencl.CommandQueue(context)
    assert kl.device(queue) is kl.device(queue) and kl.device(queue).queue is queue
    x = kl.tensor(np.arange(50, dtype=np.int32), queue)
    y = kl.add(x + 1, kl.tensor(np.ones(50, np.int32), other), device=other)
    assert y.device is kl.device(other)
    kl.multiply(y[::-1], 2, out=x[::-1], device=other)
    np.testing.assert_array_equal(x.numpy(), 2 * np.arange(2, 52))
    with pytest.raises(kl.ValidationError, match="expected one on"):
        kl.add(x, kl.tensor(np.ones(50, np.int32), spec))


@each_opencl
def test_an_adopted_queue_lives_as_long_as_its_program(spec):
    import pyopencl

    queue = pyopencl.CommandQueue(pyopencl.Context([kl.device(spec).queue.device]))
    program = kl.configure(kl.negative, kl.TensorInfo((5,)), device=queue)
    del queue
    gc.collect()
    np.testing.assert_array_equal(program(floats(5)), -floats(5))


def test_programs_share_the_pool(device):
    def twice_squared(x):
        square = kl.matmul(x, x)
        return kl.matmul(square, square)

    large, small = (kl.configure(twice_squared, kl.TensorInfo((n, n)), device=device) for n in (64, 16))
    x = np.eye(64, dtype=np.float32) * 2
    device.pool.release()
    assert device.pool.size == 0
    large(x)
    size = device.pool.size
    assert size >= x.nbytes
    small(x[:16, :16])
    large(x)
    assert device.pool.size == size
    device.pool.release()
    assert device.pool.size == 0
    np.testing.assert_array_equal(large(x), x**4)


def test_a_long_sum_takes_its_scratch_from_the_pool(device):
    program = kl.configure(kl.sum, kl.TensorInfo((1 << 22,)), device=device, threads=4)
    device.pool.release()
    assert program(np.ones(1 << 22, np.float32)) == 1 << 22
    assert 0 < device.pool.size < 1 << 22

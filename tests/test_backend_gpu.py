"""Memory, runs, threads and failures of the GPU back ends."""

import gc
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import GPUS, limited_device
from ir_harness import launch, prepare, run_in_arena

from kernlet.backends import registry
from kernlet.backends.device import ARENA, CONSTANTS, FIRST_OPERAND, Launch, Region, Schedule
from kernlet.backends.gpu.device import STAGING_BYTES
from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import DeviceError, UnsupportedError, ValidationError
from kernlet.ir.builder import Builder

OPENCL = [spec for spec in GPUS if spec.startswith("opencl")]
GLES = [spec for spec in GPUS if spec.startswith("gles")]


def adder(device, name="count", allocations=(0, 1, 2)):
    """Adds a constant to a number of int32s that is known only at run time."""
    b = Builder(device.target)
    constant, source, output = (b.buffer(dt.int32, allocation) for allocation in allocations)
    with b.work_items(sizes.symbol(name)) as item:
        b.store(output, item, b.load(source, item) + b.load(constant, 0))
    return b.kernel


def add_111(device, count):
    """A Runner of three launches, which pass through two places in the arena."""
    kernel, stride = adder(device), sizes.round_up(4 * count, 64)
    places = [(FIRST_OPERAND, 0), (ARENA, 0), (ARENA, stride), (FIRST_OPERAND + 1, 0)]
    groups = sizes.ceil_div(count, kernel.group_size)
    launches = [
        Launch(n % 2, groups, kernel.group_size, 1, ((CONSTANTS, 64 * n), *places[n : n + 2]), (count,))
        for n in range(3)
    ]
    constants, operand = np.repeat(np.array([1, 10, 100], np.int32), 16), np.empty(count, np.int32)
    kernels = [kernel, adder(device, allocations=(0, 1, 1))]
    return prepare(device, kernels, launches, [operand], [operand], 2 * stride, constants.tobytes())


def call(runner, x):
    y = np.empty_like(x)
    runner((x, y))
    return y


def read(device, memory, count):
    array = np.empty(count, np.int32)
    device.read(memory, 0, array)
    return array


def run_python(code, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_memory_is_copied_at_any_offset(gpu):
    memory, data = gpu.allocate(21), np.arange(21, dtype=np.uint8)
    gpu.write(memory, 0, data)
    gpu.write(memory, 3, np.array(0xFFFF, np.uint16))
    gpu.write(gpu.allocate(0), 0, data[:0])
    result = np.empty(20, np.uint8)
    gpu.read(memory, 1, result)
    assert result.tolist() == [1, 2, 255, 255, *range(5, 21)]


# Staged both ways, the input alone, and neither.
@pytest.mark.parametrize("count", [5, STAGING_BYTES // 6, STAGING_BYTES // 3])
def test_host_arrays(gpu, count):
    runner, x = add_111(gpu, count), np.arange(count, dtype=np.int32)
    np.testing.assert_array_equal(call(runner, call(runner, x)), x + 222)


def test_operands_and_the_arena_may_change_between_runs(gpu):
    runner, x = add_111(gpu, 8), np.arange(16, dtype=np.int32)
    first, second, y = gpu.upload(x), gpu.upload(x), np.empty(8, np.int32)
    runner((Region(first), Region(first)))
    gpu.pool.release()
    runner((Region(first), Region(first, 32)))
    call(add_111(gpu, 1000), np.zeros(1000, np.int32))
    runner((x[8:], Region(second, 16)))
    runner((Region(first, 32), y))
    assert read(gpu, first, 16).tolist() == [*(x[:8] + 111), *(x[:8] + 222)]
    assert read(gpu, second, 16).tolist() == [*x[:4], *(x[8:] + 111), *x[12:]]
    assert y.tolist() == (x[:8] + 333).tolist()


def test_a_schedule_may_be_empty(gpu):
    empty = np.empty((0, 3), np.float32)
    gpu.pool.release()
    prepare(gpu, [], [], [empty], [empty])((empty, empty))
    assert gpu.pool.size == 0


def test_equal_kernels_give_equal_text(gpu):
    assert gpu.generate(adder(gpu, "rows")) == gpu.generate(adder(gpu, "columns"))


def test_more_groups_than_one_axis_holds(gpu):
    b, count = Builder(gpu.target), 2 * 65535 + 2
    b.kernel.tasks = count
    output = b.buffer(dt.int32)
    b.store(output, b.id("group"), b.load(output, b.id("group")) + b.id("group") + 1)
    (result,) = run_in_arena(gpu, b, [np.zeros(count + 9, np.int32)])
    np.testing.assert_array_equal(result, [*range(1, count + 1), *[0] * 9])


@pytest.mark.parametrize("spec", GPUS)
def test_four_allocations_with_accesses_of_every_width(spec):
    device = limited_device(spec)
    b, x = Builder(device.target), np.arange(8, dtype=np.int32)
    buffers = [b.buffer(dt.int32, allocation) for allocation in range(4)]
    with b.work_items(1):
        for at, lanes in ((0, 4), (4, 2), (6, 1), (7, 1)):
            total = sum(b.load(buffer, at, lanes, aligned=lanes) for buffer in buffers[:3])
            b.store(buffers[3], at, total, aligned=lanes)
    places = [(FIRST_OPERAND + n, 0) for n in range(4)]
    y = np.empty_like(x)
    prepare(device, [b.kernel], [launch(b.kernel, places)], [x] * 3, [y])((x, x * 10, x * 100, y))
    np.testing.assert_array_equal(y, x * 111)


def test_threads_share_a_runner_and_free_memory(gpu):
    runner = add_111(gpu, 100)

    def work(k):
        for _ in range(25):
            memory = gpu.allocate(STAGING_BYTES if k % 2 else 400)
            runner((np.full(100, k, np.int32), Region(memory)))
            assert np.all(call(runner, read(gpu, memory, 100)) == k + 222)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


@pytest.mark.parametrize("spec", GPUS)
def test_forced_limits(spec):
    usual, small = registry.device(spec), limited_device(spec, "group_size=32,allocation_bytes=4096")
    assert small.target.max_group_size == 32
    assert small.fingerprint != usual.fingerprint
    assert call(add_111(small, 100), np.zeros(100, np.int32)).tolist() == [111] * 100
    if spec not in GLES:  # where the limit is on one storage block
        with pytest.raises(UnsupportedError, match="4097 bytes, expected at most 4096"):
            small.allocate(4097)
    with pytest.raises(ValidationError, match="'groups=3' in KERNLET_GPU_LIMITS"):
        limited_device(spec, "groups=3")


def test_failures_leave_the_device_usable(gpu):
    with pytest.raises(UnsupportedError, match="expected at most 2147483647"):
        gpu.prepare(None, None, Schedule([], 0, (1 << 31,), (), 1))
    with pytest.raises(DeviceError, match=r"(?s)failed to build.*missing"):
        gpu.compile([gpu.generate(adder(gpu)).replace("= item;", "= missing;")])
    assert call(add_111(gpu, 1), np.zeros(1, np.int32)) == 111


@pytest.mark.parametrize("spec", GPUS)
def test_a_warm_load_needs_no_generator_and_a_fork_is_refused(spec, tmp_path):
    device = registry.device(spec)
    (tmp_path / "code").write_bytes(device.compile([device.generate(adder(device))]))
    group_size = adder(device).group_size
    output = run_python(f"""
        import os, pathlib, sys
        import numpy as np
        from kernlet.backends import registry
        from kernlet.backends.device import Launch, Schedule
        from kernlet.core.errors import DeviceError

        device, x = registry.device({spec!r}), np.array([21], np.int32)
        module = device.load(pathlib.Path({str(tmp_path / "code")!r}).read_bytes())
        launch = Launch(0, 1, {group_size}, 1, ((0, 0), (2, 0), (3, 0)), (1,))
        runner = device.prepare(module, device.upload(x), Schedule([launch], 0, (4,), (4,), 1))
        runner((x, x))
        print(x, "kernlet.ir.builder" in sys.modules, flush=True)
        if os.fork() == 0:
            try:
                runner((x, x))
            except DeviceError as error:
                print("fork" in str(error), flush=True)
            del runner, module
            os._exit(0)  # as multiprocessing does: a driver's own exit handlers may not expect a fork
        status = os.wait()[1]
        runner((x, x))
        print(status, x)
    """)
    assert output.split() == ["[42]", "False", "True", "0", "[63]"]


@pytest.mark.parametrize("spec", GPUS)
def test_a_missing_driver_says_what_to_install(spec, tmp_path):
    code = f"""
        from kernlet.backends import registry
        from kernlet.core.errors import DeviceError
        try:
            registry.device({spec!r})
        except DeviceError as error:
            print(error)
    """
    nowhere = dict.fromkeys(["OCL_ICD_VENDORS", "__EGL_VENDOR_LIBRARY_FILENAMES"], str(tmp_path))
    assert "install your GPU's" in run_python(code, OCL_ICD_FILENAMES="", CUDA_VISIBLE_DEVICES="", **nowhere)


@pytest.mark.parametrize("spec", OPENCL)
def test_adopted_queues_share_memory_in_order(spec):
    import pyopencl as cl

    context = registry.device(spec).queue.context
    unordered = (
        cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE & context.devices[0].queue_properties
    )
    queues = [cl.CommandQueue(context), cl.CommandQueue(context, properties=unordered)]
    first, second = map(registry.device, queues)
    assert first is registry.device(queues[0])
    assert first.address_space == second.address_space
    assert first.address_space != registry.device(cl.CommandQueue(cl.Context(context.devices))).address_space

    count = 100_000
    memory = first.upload(np.zeros(count, np.int32))
    for runner in [add_111(first, count), add_111(second, count)] * 5:
        runner((Region(memory), Region(memory)))
        runner((Region(memory), Region(memory)))
    np.testing.assert_array_equal(read(first, memory, count), 2220)


@pytest.mark.parametrize("spec", GLES)
def test_the_callers_context_stays_current(spec):
    from kernlet.backends.gles.api import egl

    device, callers = registry.device(spec), limited_device(spec).lock
    with callers:
        before = egl.eglGetCurrentContext()
        assert call(add_111(device, 1), np.zeros(1, np.int32)) == 111
        device.allocate(STAGING_BYTES)
        gc.collect()
        assert egl.eglGetCurrentContext() == before
    assert egl.eglGetCurrentContext() is None


@pytest.mark.parametrize("spec", GLES)
def test_a_refused_binary_falls_back_on_the_source(spec):
    device = registry.device(spec)
    kernel, x = adder(device), np.array([21], np.int32)
    code = device.compile([device.generate(kernel)])
    module = device.load(b"\xff" * 4 + code[4:])  # a format that no driver has
    once = Launch(
        0, 1, kernel.group_size, 1, ((CONSTANTS, 0), (FIRST_OPERAND, 0), (FIRST_OPERAND + 1, 0)), (1,)
    )
    assert call(device.prepare(module, device.upload(x), Schedule([once], 0, (4,), (4,), 1)), x) == 42


@pytest.mark.parametrize("spec", GLES)
def test_a_display_opens_without_device_enumeration(spec):
    code = """
        from kernlet.backends.gles import discover, displays
        displays._enumerated_devices = list
        print(discover()[0].kind)
    """
    assert run_python(code).split() == ["gles"]


@pytest.mark.parametrize("spec", GLES)
def test_the_default_display_is_the_last_route(spec):
    code = """
        from kernlet.backends.gles import api, discover
        api.egl.eglQueryString = lambda display, name: None  # as in a driver without client extensions
        print(discover()[0].kind)
    """
    assert run_python(code, EGL_PLATFORM="surfaceless").split() == ["gles"]


@pytest.mark.parametrize("spec", GPUS)
def test_no_home_folder_is_needed(spec):
    code = f"""
        from test_backend_gpu import add_111, call, np, registry
        print(call(add_111(registry.device({spec!r}), 1), np.zeros(1, np.int32)))
    """
    assert run_python(code, HOME=os.devnull, XDG_CACHE_HOME=os.devnull).split() == ["[111]"]

"""Times the founding operators, a large product and models on a GPU, beside their peers and floors.

python benchmarks/gpu.py [--device opencl] [--only WORD ...] [--profile] [MODEL ...]

The peers are the driver's own copy and, where PyTorch finds a CUDA card, cuBLAS and PyTorch.
"""

import argparse
import functools
import importlib.util
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import kernlet as kl
from kernlet.measure.inputs import random_inputs

IMAGE = (96, 55, 55)
QUANT = kl.Quant(scale=0.05, zero_point=128)
TYPES = {"float32": "float32", "float16": "float16", "uint8": "uint8", "quantized": "uint8"}
WARM_SECONDS = 0.5  # an idle card lowers its clock
QUEUED = 20  # calls between two waits
SECOND_START = """
import sys, time
from kernlet.measure.inputs import random_inputs
import kernlet as kl
kl.tensor([0.0], device=sys.argv[1]).numpy()
start = time.perf_counter()
model = kl.load(sys.argv[2], device=sys.argv[1])
model.run(random_inputs(model.inputs))
print(time.perf_counter() - start)
"""


def seconds(call, device, queued=QUEUED, rounds=7):
    """The median time of a call, with several queued so that the device never waits for the host.

    A call that gives arrays has waited already, and needs no device.
    """
    samples = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(queued):
            call()
        if device:
            device.synchronize()
        samples.append((time.perf_counter() - start) / queued)
    return statistics.median(samples[1:])


def warm(call, device):
    deadline = time.perf_counter() + WARM_SECONDS
    while time.perf_counter() < deadline:
        call()
        device.synchronize()


def driver_copy(device, source, destination, nbytes):
    if device.kind == "opencl":
        import pyopencl

        buffers = (pyopencl.Buffer.from_int_ptr(memory.handle) for memory in (destination, source))
        pyopencl.enqueue_copy(device.queue, *buffers, byte_count=nbytes)
        return
    if device.kind == "cuda":
        from kernlet.backends.cuda.api import cu

        with device.lock:
            cu.cuMemcpyDtoDAsync(destination.handle, source.handle, nbytes, device.stream)
        return
    from kernlet.backends.gles.api import GL_COPY_READ_BUFFER, GL_COPY_WRITE_BUFFER, gl

    with device.lock:
        gl.glBindBuffer(GL_COPY_READ_BUFFER, source.handle)
        gl.glBindBuffer(GL_COPY_WRITE_BUFFER, destination.handle)
        gl.glCopyBufferSubData(GL_COPY_READ_BUFFER, GL_COPY_WRITE_BUFFER, 0, 0, nbytes)


def copy_bandwidth(device, nbytes):
    """Bytes read and written in a second, by the faster of the driver and a kernel that only copies."""
    x, y = (random_tensor(nbytes // 4, "float32", device, seed) for seed in (0, 1))
    kernel = kl.configure(lambda x: x, kl.TensorInfo(x.shape, x.dtype), device=device)
    calls = [lambda: kernel(x, out=y), lambda: driver_copy(device, x.memory, y.memory, nbytes)]
    warm(calls[0], device)
    by_kernel, by_driver = (2 * nbytes / seconds(call, device) for call in calls)
    print(f"copy: {by_driver / 1e9:.0f} GB/s by the driver, {by_kernel / 1e9:.0f} GB/s by a kernel")
    return max(by_kernel, by_driver)


def operators(kind):
    """For each name, a function and the shapes of its operands after the first."""
    table = {"subtract": (kl.subtract, [...]), "bias_add": (kl.bias_add, [IMAGE[-1:]])}
    if kind == "uint8":
        table["subtract saturate"] = functools.partial(kl.subtract, overflow="saturate"), [...]
    else:
        table["subtract relu"] = functools.partial(kl.subtract, activation="relu"), [...]
    for axis in (0, 1, 2, 3, None):
        table[f"sum axis {axis}"] = functools.partial(kl.sum, axis=axis), []
    for axis in (1, 3):
        table[f"argmax axis {axis}"] = functools.partial(kl.argmax, axis=axis), []
    if kind.startswith("float"):
        for over in ("channels", "width", "plane"):
            for layout in ("NCHW", "NHWC"):
                table[f"lrn {over} {layout}"] = functools.partial(kl.lrn, over=over, layout=layout), []
    return table


def random_tensor(shape, kind, device, seed):
    random = np.random.default_rng(seed)
    block = random.random(2**20 + 7, np.float32)  # repeated, since drawing every number takes seconds
    block = (block if kind.startswith("float") else block * 256).astype(TYPES[kind])
    return kl.tensor(np.resize(block, shape), device=device, quant=QUANT if kind == "quantized" else None)


def check(function, operands, result):
    """The last images are enough where the first axis is kept."""
    part = slice(-2, None) if result.shape[:1] == operands[0].shape[:1] else ...
    on_cpu = [kl.tensor((x[part] if x.ndim > 1 else x).numpy(), quant=x.quant) for x in operands]
    wanted = function(*on_cpu).numpy().astype(float)
    tolerance = {"f": 2e-3 if result.dtype == np.float16 else 2e-5}.get(result.dtype.kind, 0)
    np.testing.assert_allclose(result[part].numpy(), wanted, tolerance, int(result.quant is not None))


def time_operators(device, nbytes, wanted):
    copy = copy_bandwidth(device, nbytes)
    for kind, dtype in TYPES.items():
        table = {name: row for name, row in operators(kind).items() if wanted(f"{name} {kind}")}
        if not table:
            continue
        images = nbytes // (math.prod(IMAGE) * np.dtype(dtype).itemsize)
        first, second = (random_tensor((images, *IMAGE), kind, device, seed) for seed in (0, 1))
        for name, (function, shapes) in table.items():
            x = kl.reshape(first, (images, *IMAGE[1:], IMAGE[0])) if "NHWC" in name else first
            operands = [x, *(second if s is ... else random_tensor(s, kind, device, 2) for s in shapes)]
            result = function(*operands)
            check(function, operands, result)
            call = functools.partial(function, *operands, out=result)
            warm(call, device)
            taken = seconds(call, device)
            rate = sum(math.prod(x.shape) * x.dtype.itemsize for x in (*operands, result)) / taken
            print(f"{f'{name} {kind}':36} {taken * 1e6:8.1f} us {rate / 1e9:6.0f} GB/s {rate / copy:5.0%}")


@functools.cache
def peer():
    """The module with PyTorch's side, or None without PyTorch or a card for it."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return importlib.import_module("torch_peer") if torch.cuda.is_available() else None


def peer_seconds(call, **counts):
    cuda = peer().torch.cuda
    warm(call, cuda)
    return seconds(call, cuda, **counts)


def time_product(device, side):
    """Gives the best rate of arithmetic that it has seen."""
    a, b = (random_tensor((side, side), "float32", device, seed) for seed in (0, 1))
    result = kl.matmul(a, b)
    np.testing.assert_allclose(result[-1].numpy(), a[-1].numpy().astype(float) @ b.numpy(), 1e-4)
    call, operations = functools.partial(kl.matmul, a, b, out=result), 2 * side**3
    warm(call, device)
    best = taken = seconds(call, device, queued=3)
    line = f"{f'matmul {side} float32':36} {taken * 1e6:8.1f} us {operations / taken / 1e9:6.0f} GFLOP/s"
    if peer():
        best = peer_seconds(peer().product(side), queued=3)
        line += f", {best / taken:.0%} of cuBLAS's {operations / best / 1e9:.0f}"
    print(line)
    return operations / min(best, taken)


def floor(model, arrays, rate):
    """The arithmetic at the rate of a large float32 product, and a trip to the device that does none."""
    infos = [kl.TensorInfo(x.shape, x.dtype) for x in arrays]
    trip = kl.configure(lambda *xs: kl.reshape(xs[0], (-1,))[:1], *infos, device=model.device)
    call = functools.partial(trip, *arrays)
    warm(call, model.device)
    operations = sum(count for _, count, _ in model.bind(arrays).steps)
    return seconds(call, None, queued=1, rounds=200) + operations / rate


def second_start(path, spec):
    """From `load` to the first result in a new process, once the driver has started.

    NVIDIA's OpenGL ES keeps machine code in a cache of its own, whose files a running process holds.
    """
    command = [sys.executable, "-c", SECOND_START, spec, Path(path).resolve()]
    runs = [
        subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, check=True) for _ in range(2)
    ]
    return float(runs[-1].stdout)


def time_model(path, options, rate):
    model = kl.load(path, device=options.device)
    arrays = list(random_inputs(model.inputs).values())
    call = functools.partial(model, *arrays)
    warm(call, model.device)
    taken, launches = seconds(call, None, queued=1, rounds=200), len(model.bind(arrays).steps)
    line = f"{Path(path).name:36} {taken * 1e6:8.1f} us from host to host, {launches} launches"
    on_tensors = functools.partial(model, *(kl.tensor(x, model.device) for x in arrays))
    line += f", {seconds(on_tensors, model.device, queued=1, rounds=200) * 1e6:.0f} us on Tensors"
    if rate:
        line += f", floor {floor(model, arrays, rate) * 1e6:.0f} us"
    if peer() and (replay := peer().replayed(Path(path).stem, arrays)):
        line += f", PyTorch {peer_seconds(replay, queued=1, rounds=200) * 1e6:.0f} us"
    print(f"{line}, second start {second_start(path, options.device):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--device", default="opencl")
    parser.add_argument("--megabytes", type=int, default=300, help="of an operator's first operand")
    parser.add_argument("--side", type=int, default=4096, help="of the product's matrices")
    parser.add_argument("--only", action="append", help="time only the rows whose names contain this")
    options = parser.parse_args()
    device = kl.device(options.device)
    print(device)

    def wanted(name):
        return not options.only or any(words in name for words in options.only)

    time_operators(device, options.megabytes * 10**6, wanted)
    rate = time_product(device, options.side) if wanted("matmul") else None
    for path in options.models:
        time_model(path, options, rate)


if __name__ == "__main__":
    main()

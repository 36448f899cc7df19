"""What Kernlet costs besides arithmetic: a call, a start, memory, a new shape, and idling.

python benchmarks/costs.py FOLDER_OF_EXPORTED_MODELS
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import kernlet as kl
from kernlet.measure.inputs import random_inputs
from kernlet.measure.race import median_seconds
from kernlet.measure.start import first_result


def start(library, path, cache):
    """The seconds to a first result in a new process, and its peak MiB."""
    x, threads = np.random.default_rng(0).random((1, 3, 224, 224), np.float32), kl.device().default_threads()
    environment = {"KERNLET_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}  # as in an installed package
    seconds, peak = first_result(library, [x], environment, path=str(path), threads=threads, precision=None)
    return seconds, peak / 2**20


def starts(folder):
    for name in ("mobilenetv2", "resnet50"):
        with tempfile.TemporaryDirectory() as cache:
            path = folder / f"{name}.onnx"
            cold, _ = start("kernlet", path, cache)
            runs = [[start(library, path, cache) for library in ("kernlet", "onnxruntime")] for _ in range(7)]
        (seconds, peak), (peer_seconds, peer_peak) = np.median(runs, axis=0)
        print(f"{name}: first result with an empty cache {cold:.2f} s")
        print(f"{name}: with a warm cache {seconds * 1e3:.0f} ms, ONNX Runtime {peer_seconds * 1e3:.0f} ms")
        print(f"{name}: peak memory {peak:.0f} MiB, ONNX Runtime {peer_peak:.0f} MiB")


def small_calls():
    a, b = np.ones((2, 8), np.float32)
    program = kl.configure(kl.subtract, *[kl.TensorInfo(a.shape)] * 2, activation="relu")
    calls = {
        "NumPy": lambda: np.maximum(a - b, 0),
        "kl.subtract": lambda: kl.subtract(a, b, activation="relu"),
        "a Program": lambda: program(a, b),
    }
    print(
        "8 elements: "
        + ", ".join(f"{name} {median_seconds(call) * 1e6:.2f} us" for name, call in calls.items())
    )


def new_shapes(folder):
    model, extra = kl.load(folder / "minilm.onnx"), []
    model.run(random_inputs(model.inputs))  # the first call of all also touches the weights
    for length in range(5, 45):
        feeds, stamps = random_inputs(model.inputs, {"sequence_length": length}), [time.perf_counter()]
        for _ in range(2):
            model.run(feeds)
            stamps.append(time.perf_counter())
        extra.append(-np.diff(stamps, 2)[0])
    print(f"A new length: {statistics.median(extra) * 1e3:.1f} ms more, at worst {max(extra) * 1e3:.1f}")
    time.sleep(0.05)
    used = time.process_time()
    time.sleep(1)
    print(f"Processor time in an idle second: {(time.process_time() - used) * 1e3:.2f} ms")


if __name__ == "__main__":
    small_calls()
    new_shapes(Path(sys.argv[1]))
    starts(Path(sys.argv[1]))

"""Whole models on the CPU, against ONNX Runtime, LiteRT, OpenVINO and ncnn.

python benchmarks/models.py FILE_OR_FOLDER ... [--threads N] [--batch N] [--precision bfloat16]
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import libraries
from inputs import random_inputs
from limits import peak_operations
from race import Race, report, within

import kernlet as kl


def build(library, path, threads, precision, arrays):
    return partial(libraries.MODEL_RUNNERS[library](path, threads, precision, arrays), arrays)


def build_oracle(path, arrays):
    return partial(libraries.onnxruntime(path, 1, None, arrays, exact=True), arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision")
    parser.add_argument("--peers", nargs="+", default=list(libraries.MODEL_RUNNERS)[1:])
    options = parser.parse_args()
    files = [file for path in options.paths for file in (sorted(path.glob("*")) if path.is_dir() else [path])]
    peaks = peak_operations(options.threads)
    print(", ".join(f"{kind} peak {peak / 1e9:.0f} GOP/s" for kind, peak in peaks.items()))
    race, ratios = Race(), []
    for file in (file for file in files if file.suffix in (".onnx", ".tflite")):
        model = kl.load(file, threads=options.threads)
        batch_names = {info.shape[0] for info in model.inputs.values() if isinstance(info.shape[0], str)}
        if options.batch > 1 and not batch_names:
            continue
        arrays = list(random_inputs(model.inputs, dict.fromkeys(batch_names, options.batch)).values())
        is_quantized = any(
            word in file.read_bytes() for word in (b"QuantizeLinear", b"MatMulInteger")
        ) or any(array.itemsize == 1 for array in arrays)
        entrants = {
            library: partial(build, library, str(file), options.threads, options.precision, arrays)
            for library in ["kernlet", *options.peers]
        }
        oracle = partial(build_oracle, str(file), arrays) if file.suffix == ".onnx" else None
        times = race.run(
            entrants, within(0.06 if is_quantized or options.precision else 1e-4, steps=8), oracle
        )
        floor = (
            sum(operations for _, operations, _ in model.bind(arrays).steps)
            / peaks["int8" if is_quantized else "float32"]
        )
        ratios.append(report(file.name, times, f"{floor / times['kernlet']:4.0%} of peak"))
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()

"""Whole models on the CPU, against ONNX Runtime, LiteRT, OpenVINO and ncnn."""

import argparse
import itertools
from functools import partial
from pathlib import Path

import libraries
from race import Race, report, summarise, within

import kernlet as kl
from kernlet.measure.inputs import random_inputs
from kernlet.measure.limits import peak_operations

# With --changing, a call is one pass through these. The first is for the other runs.
OPEN_SIZES = [
    {"sequence_length": length, "height": side, "width": side}
    for length, side in ((64, 224), (23, 160), (90, 256), (41, 192))
]


def build(library, path, threads, precision, calls):
    """A library that can is told the shapes, unless they change."""
    run = libraries.MODEL_RUNNERS[library](path, threads, precision, calls[0] if len(calls) == 1 else None)
    if len(calls) == 1:
        return partial(run, calls[0])
    return lambda: [run(arrays) for arrays in calls[::-1]][-1]


def build_oracle(path, arrays):
    return partial(libraries.onnxruntime(path, 1, None, arrays, exact=True), arrays)


def race_one(race, file, options, peaks):
    model = kl.load(file, threads=options.threads)
    names = {size for info in model.inputs.values() for size in info.shape if isinstance(size, str)}
    batch = {info.shape[0]: options.batch for info in model.inputs.values() if info.shape[0] in names}
    if (options.batch > 1 and not batch) or (options.changing and not names - batch.keys()):
        return None
    calls = [list(random_inputs(model.inputs, sizes | batch).values()) for sizes in OPEN_SIZES]
    calls = calls if options.changing else calls[:1]
    is_quantized = calls[0][0].itemsize == 1 or b"QuantizeLinear" in file.read_bytes()
    entrants = {
        library: partial(build, library, str(file), options.threads, options.precision, calls)
        for library in ["kernlet", *options.peers]
    }
    oracle = partial(build_oracle, str(file), calls[0]) if file.suffix == ".onnx" else None
    times = race.run(entrants, within(0.06 if is_quantized or options.precision else 1e-4, steps=8), oracle)
    operations = sum(step[1] for step in itertools.chain(*(model.bind(arrays).steps for arrays in calls)))
    floor = operations / peaks["int8" if is_quantized else options.precision or "float32"]
    return report(file.name, times, f"{floor / times['kernlet']:4.0%} of peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=1, help="models with a fixed batch are then left out")
    parser.add_argument("--changing", action="store_true", help="another length or image size on each call")
    parser.add_argument("--precision", choices=["bfloat16"])
    parser.add_argument("--peers", nargs="+", default=list(libraries.MODEL_RUNNERS)[1:])
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    options = parser.parse_args()
    peaks = peak_operations(options.threads)
    print(", ".join(f"{kind} peak {peak / 1e9:.0f} GOP/s" for kind, peak in peaks.items()))
    if options.precision and options.precision not in peaks:
        return print(f"This processor has no {options.precision} arithmetic")
    race = Race()
    ratios = {file.stem: ratio for file in options.files if (ratio := race_one(race, file, options, peaks))}
    summarise(ratios.values())
    return options.chart and draw(ratios, options.chart)


def draw(ratios, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 1 + len(ratios) / 4), layout="tight")
    names = sorted(ratios, key=ratios.get)
    axes.bar_label(axes.barh(names, [ratios[name] for name in names]), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("The fastest peer's time over Kernlet's")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

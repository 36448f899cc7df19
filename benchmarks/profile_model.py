"""Times each kernel of a model on the CPU, in order, so that caches are as a real run leaves them.

python benchmarks/profile_model.py MODEL [--threads N] [--size NAME=N ...]
"""

import argparse
import time

import numpy as np
from inputs import random_inputs

import kernlet as kl
from kernlet.runtime.stages import Run


class Recording(Run):
    """Keeps what each stage was given."""

    def launch(self, *stage):
        self.launched.append(stage)
        super().launch(*stage)


def stages_of(model, arrays):
    """For each stage that a call runs: its Executable, its Bound and its operands."""
    if not model.stages:
        bound = model.bind(arrays)
        return [(model.executable, bound, (*arrays, *(np.empty(*result) for result in bound.results)))]
    recording = Recording(model.stages, arrays, model.symbols(arrays))
    recording.launched = []
    recording.results()
    return recording.launched


def profile(model, arrays, seconds=1.0):
    """For each launch: its name, operations, bytes and lower-quartile seconds."""
    steps, runs = [], []
    for executable, bound, operands in stages_of(model, arrays):
        steps += bound.steps
        for launch in bound.schedule.launches:
            schedule = bound.schedule._replace(launches=[launch])
            runs.append((model.device.prepare(executable.module, executable.constants, schedule), operands))
    rounds, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(rounds) < 5:
        stamps = [time.perf_counter()]
        for run, operands in runs:
            run(operands)
            stamps.append(time.perf_counter())
        rounds.append(np.diff(stamps))
    return [(*step, taken) for step, taken in zip(steps, np.quantile(rounds, 0.25, axis=0), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--size", action="append", default=[], help="a size that the model leaves open")
    options = parser.parse_args()
    model = kl.load(options.model, threads=options.threads)
    sizes = {name: int(size) for name, size in (item.split("=") for item in options.size)}
    show(profile(model, list(random_inputs(model.inputs, sizes).values())))


def show(rows):
    # Launches of the same work share a row.
    totals = {}
    for name, *amounts in rows:
        totals[name] = totals.get(name, 0) + np.array([1, *amounts])
    totals["all"] = sum(totals.values())
    print(f"{'us':>9} {'GFLOP/s':>8} {'GB/s':>6}  kernel")
    for name, (count, operations, traffic, taken) in totals.items():
        rates = f"{operations / taken / 1e9:8.1f} {traffic / taken / 1e9:6.1f}"
        print(f"{taken * 1e6:9.1f} {rates}  {count:.0f} x {name}")


if __name__ == "__main__":
    main()

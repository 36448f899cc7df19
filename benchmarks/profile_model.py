"""A quicker `kernlet profile`: it measures no limits, and adds up the launches of the same work.

python benchmarks/profile_model.py MODEL [--threads N] [--size NAME=N ...]
"""

import argparse

import numpy as np

import kernlet as kl
from kernlet.measure.inputs import random_inputs
from kernlet.measure.launches import timed


def profile(model, arrays, seconds=1.0):
    """For each launch: its name, operations, bytes and seconds."""
    return [(step.name, *amounts) for step, *amounts in timed(model, arrays, seconds)]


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

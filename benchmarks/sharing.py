"""Two processes that share two cores must get at least 90% of the throughput of one. Run it alone."""

import argparse
import multiprocessing
import os
import statistics
import sys
import time

from scaling import model

import kernlet as kl
from kernlet.measure.inputs import random_inputs

_LEAST_SHARE = 0.9


def calls(source, start, seconds, counts):
    program = kl.load(source)
    feeds = random_inputs(program.inputs, {"batch": 20_000} if isinstance(source, bytes) else None)
    program.run(feeds)
    start.wait()
    end, count = time.perf_counter() + seconds, 0
    while time.perf_counter() < end:
        program.run(feeds)
        count += 1
    counts.put(count)


def throughput(source, processes, seconds):
    context = multiprocessing.get_context("spawn")
    start, counts = context.Barrier(processes), context.Queue()
    for _ in range(processes):
        context.Process(target=calls, args=(source, start, seconds, counts)).start()
    return sum(counts.get(timeout=600) for _ in range(processes)) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default, a chain of 50 brief layers")
    parser.add_argument("--seconds", type=float, default=2)
    options, shares = parser.parse_args(), []
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["KERNLET_THREADS"] = "2"
    for name, source in {path: path for path in options.models}.items() or [
        ("chain", model("products", 100))
    ]:
        rounds = [[throughput(source, count, options.seconds) for count in (1, 2)] for _ in range(3)]
        one, two = map(statistics.median, zip(*rounds, strict=True))
        shares.append(two / one)
        print(f"{name}: {one:.0f} calls a second in one process, {two:.0f} in two: {two / one:.0%}")
    sys.exit(min(shares) < _LEAST_SHARE)


if __name__ == "__main__":
    main()

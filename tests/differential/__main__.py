"""Runs a range of seeds on every core, and prints each failure as a small case."""

import argparse
import os
import sys
import tempfile

import batches

import kernlet as kl
from differential.checking import complaint, warm_up
from differential.generator import generate
from differential.shrinking import report

_SECONDS = 600

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int, nargs="?", default=1)
parser.add_argument("--device", default="cpu")
parser.add_argument("--workers", type=int, default=batches.cores())
parser.add_argument("--minutes", type=float, help="stops early")
parser.add_argument("--mix", help="one kind of graph, such as bytes")
arguments = parser.parse_args()


def tried(task, seeds, seconds, minutes=None):
    """Only the children open the device, since a driver does not survive a fork."""

    def attempt(seed):
        return task(generate(seed, arguments.mix), kl.device(arguments.device))

    return batches.outcomes(attempt, seeds, arguments.workers, seconds, minutes)


with tempfile.TemporaryDirectory() as folder:
    os.environ["KERNLET_CACHE_DIR"] = folder
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    warm_up("host")
    seeds, failed, done = range(arguments.first, arguments.first + arguments.count), [], 0
    for done, (seed, found) in enumerate(tried(complaint, seeds, _SECONDS, arguments.minutes), 1):
        if found:
            failed.append(seed)
            print(f"seed {seed}: {found}", flush=True)
        if done % 1000 == 0:
            print(f"{done} graphs so far", flush=True)
    print(f"{done} graphs on {arguments.device}, {len(failed)} failed", flush=True)
    for seed, found in tried(report, failed[: arguments.workers], 10 * _SECONDS):
        print(f"seed {seed}, made small: {found}", flush=True)
sys.exit(len(failed) > 0)

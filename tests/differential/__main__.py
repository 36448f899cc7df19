"""Runs a range of seeds, and prints each failure as a small case."""

import argparse
import os
import sys
import tempfile

import kernlet as kl
from differential.generator import generate
from differential.shrinking import report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int, nargs="?", default=1)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    os.environ["KERNLET_CACHE_DIR"] = folder
    device, failures = kl.device(arguments.device), 0
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
        if found := report(generate(seed), device):
            failures += 1
            print(f"seed {seed}: {found}", flush=True)
        if done % 50 == 0 or done == arguments.count:
            print(f"{done} graphs, {failures} failed", flush=True)
sys.exit(failures > 0)

"""Tries changed copies of the tests' models. Each must give a result or a kl.Error, in time and memory."""

import argparse
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import batches

from fuzzing import corpus, mutations, trying

_SECONDS = 10
_FINE = ("refused", "read", "compiled", "ran")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("format", choices=["onnx", "tflite"])
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int, nargs="?", default=1)
parser.add_argument("--run", type=float, default=0.5, help="the share of readable files to compile and run")
parser.add_argument("--workers", type=int, default=batches.cores())
parser.add_argument("--minutes", type=float, help="stops early")
parser.add_argument("--folder", default="build/fuzzing", help="for the models, and the files that fail")
arguments = parser.parse_args()
models = corpus.models(arguments.format, arguments.folder)


def changed(random):
    return mutations.mutated(random.choice(models), arguments.format, random)


def attempt(seed):
    trying.cap_memory()
    return trying.outcome(changed(random := Random(seed)), random, random.random() < arguments.run)


with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings(action="ignore"):
    os.environ["KERNLET_CACHE_DIR"] = cache
    trying.outcome(models[0], Random(0), runs=True)  # imports once what each child would otherwise
    seeds, counts = range(arguments.first, arguments.first + arguments.count), Counter()
    for seed, outcome in batches.outcomes(attempt, seeds, arguments.workers, _SECONDS, arguments.minutes):
        counts[outcome if outcome in _FINE else "failed"] += 1
        if outcome not in _FINE:
            (path := Path(arguments.folder, f"{seed}.{arguments.format}")).write_bytes(changed(Random(seed)))
            print(f"{path}: {outcome}", flush=True)
print(f"{counts.total()} files from {len(models)} models:", *(f"{n} {word}" for word, n in counts.items()))
sys.exit(counts["failed"] > 0)

"""Runs ONNX's own node tests through `kernlet.onnx_backend`. Each must pass or be refused.

As a script it prints the counts for the plain tests, or for those whose names match a pattern.
"""

import argparse
import functools
import re
import sys
import warnings
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

import kernlet as kl
from kernlet import onnx_backend
from kernlet.formats.onnx.tensors import TYPE_CODES

RANDOM = re.compile("test_(bernoulli|training_dropout(?!_zero_ratio))")
ROUNDING_STEPS = 4  # of the result's type, at the size of its largest element


@functools.cache
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def is_plain(case):
    """Whether it has only the default domain, and tensors of the ordinary types in and out."""
    graph = case.model.graph
    types = {one.type.tensor_type.elem_type for one in (*graph.input, *graph.output)}
    return types <= set(TYPE_CODES.values()) and all(node.domain in ("", "ai.onnx") for node in graph.node)


def _array(given):
    return numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


def _compared(actual, wanted, case):
    if actual.dtype.kind in "iub":
        return "passed" if np.array_equal(actual, wanted) else "wrong"
    step = float(ml_dtypes.finfo(actual.dtype).eps)
    # ONNX's own runner allows bfloat16 two of its steps.
    rtol = max(case.rtol, 2**-6) if actual.dtype.name == "bfloat16" else case.rtol
    actual, wanted = actual.astype(float), wanted.astype(float)
    rounding = ROUNDING_STEPS * step * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    for outcome, atol in (("passed", case.atol), ("rounding", rounding)):
        if np.allclose(actual, wanted, rtol, atol, equal_nan=True):
            return outcome
    return "wrong"


def outcome(case, device):
    """One of passed, rounding, random and wrong. A refusal is raised."""
    ((inputs, expected),) = case.data_sets
    results = onnx_backend.prepare(case.model, device).run(list(map(_array, inputs)))
    pairs = list(zip(results, map(_array, expected), strict=True))
    if any((actual.shape, actual.dtype) != (wanted.shape, wanted.dtype) for actual, wanted in pairs):
        return "wrong"
    worst = max((_compared(*pair, case) for pair in pairs), key=["passed", "rounding", "wrong"].index)
    return "random" if worst == "wrong" and RANDOM.match(case.name) else worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--match", default="", help="a pattern for the names")
    parser.add_argument("--all", action="store_true", help="also the tests that are not plain")
    options = parser.parse_args()
    chosen = {
        name: case
        for name, case in cases().items()
        if re.search(options.match, name) and (options.all or is_plain(case))
    }
    failures = 0
    for device in options.devices:
        counts = Counter(dict.fromkeys(["passed", "refused", "rounding", "random", "wrong", "crashed"], 0))
        for name, case in chosen.items():
            try:
                result, reason = outcome(case, device), ""
            except Exception as error:
                result = "refused" if isinstance(error, kl.UnsupportedError) else "crashed"
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            counts[result] += 1
            if result != "passed":
                print(f"  {result} {name} {reason}", file=sys.stderr, flush=True)
        print(
            f"{device}: of {len(chosen)},", ", ".join(f"{n} {word}" for word, n in counts.items()), flush=True
        )
        failures += counts["wrong"] + counts["crashed"]
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())

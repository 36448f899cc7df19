"""Runs ONNX's own node tests. Each must pass or be refused.

As a script it runs all, or those whose names match a pattern: `onnx_node_cases.py [device [pattern]]`.
"""

import functools
import re
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

import kernlet as kl

# Inputs that decide a result's shape or an operator's form, which we need on loading: their positions.
FIXED_INPUTS = {
    **dict.fromkeys(["ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow", "NonZero"], (0,)),
    **dict.fromkeys(["Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "TopK", "OneHot"], (1,)),
    **dict.fromkeys(["CumSum", "Upsample", "AffineGrid", "CenterCropPad", "SplitToSequence", "Unpack"], (1,)),
    "Dropout": (1, 2),
    "MaxUnpool": (2,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


@functools.cache
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def _array(given):
    return numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


def check(case, device):
    ((inputs, expected),) = case.data_sets
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = {one.name: _array(x) for one, x in zip(model.graph.input, inputs, strict=False)}
    for node in model.graph.node:
        fixed = (1,) if node.op_type.startswith("Reduce") else FIXED_INPUTS.get(node.op_type, ())
        for name in (name for position, name in enumerate(node.input) if position in fixed and name in feeds):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
    results = kl.load(model.SerializeToString(), device=device).run(feeds)
    for actual, wanted in zip(results.values(), map(_array, expected), strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if actual.dtype.kind in "iub":
            np.testing.assert_array_equal(actual, wanted)
        else:  # ONNX's own runner allows bfloat16 two of its steps
            rtol = max(case.rtol, 2**-6) if actual.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol=rtol, atol=case.atol)


def main(device="cpu", pattern=""):
    counts = Counter()
    for name, case in cases().items():
        if re.search(pattern, name):
            try:
                check(case, device)
                outcome = "passed"
            except Exception as error:
                outcome = "refused" if isinstance(error, kl.UnsupportedError) else "failed"
                print(outcome, name, type(error).__name__, " ".join(str(error).split())[:500], flush=True)
            counts[outcome] += 1
    print(dict(counts))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Measures the worst error of each function of one float32, over evenly spaced bit patterns.

It fails if one exceeds what docs/safety.md states.
"""

import argparse
import re
import sys
from pathlib import Path

import numpy as np
from scipy import special

import kernlet as kl

_REFERENCES = {"erf": special.erf, "sigmoid": special.expit, "rsqrt": lambda x: 1 / np.sqrt(x)}
_BLOCK = 1 << 20
_TINY = np.finfo(np.float32).tiny


def stated():
    """The units in the last place for each function, from the rows of the page's table."""
    page = (Path(__file__).parents[1] / "docs" / "safety.md").read_text("utf-8")
    rows = re.findall(r"^\| ([\d.]+) \| (`.*`) \|$", page.partition("## Accuracy")[2], re.MULTILINE)
    return {name: float(ulps) for ulps, names in rows for name in re.findall(r"`(\w+)`", names)}


def _errors(name, x, got, flushes):
    exact = (_REFERENCES.get(name) or getattr(np, name))(x.astype(np.float64))
    nearest = exact.astype(np.float32)
    # Infinity counts as the number after the largest.
    got_finite, exact_finite = (np.clip(one, -(2.0**128), 2.0**128) for one in (got.astype(float), exact))
    errors = np.abs(got_finite - exact_finite) / np.spacing(np.minimum(np.abs(nearest), np.float32(3e38)))
    excused = np.isnan(got) & np.isnan(exact)
    if name == "sigmoid":
        excused |= (exact < _TINY) & (got >= 0) & (got <= _TINY)
    if flushes:
        excused |= ((x != 0) & (np.abs(x) < _TINY)) | (np.abs(exact) < _TINY)
    return np.where(excused, 0, np.nan_to_num(errors, nan=np.inf))


def worst(device, step):
    """For each function, its largest error and the operand that has it."""
    found = dict.fromkeys(stated(), (0, 0))
    program = kl.configure(
        lambda x: {name: getattr(kl, name)(x) for name in found}, kl.TensorInfo(["n"]), device=device
    )
    for first in range(0, 2**32, step * _BLOCK):
        x = np.arange(first, min(first + step * _BLOCK, 2**32), step).astype(np.uint32).view(np.float32)
        with np.errstate(all="ignore"):
            for name, got in program.run({"x": x}).items():
                errors = _errors(name, x, got, flushes=device.kind == "gles")
                found[name] = max(found[name], (errors.max(), x[errors.argmax()]))
    return found


def beyond_the_page(found):
    return {name: found[name] for name, ulps in stated().items() if found[name][0] > ulps}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--step", type=int, default=101, help="1 tries every float32")
    options = parser.parse_args()
    measured = worst(kl.device(options.device), options.step)
    print(*(f"{name}: {ulps:.2f} at {x!s}" for name, (ulps, x) in measured.items()), sep="\n")
    sys.exit(f"beyond what is stated: {wrong}" if (wrong := beyond_the_page(measured)) else 0)

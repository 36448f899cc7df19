"""Seeded inputs for a model."""

import numpy as np


def random_inputs(infos, sizes=None):
    """An open size comes from `sizes`; otherwise it is 1 on the first axis and 64 elsewhere."""
    random, arrays = np.random.default_rng(0), {}
    for name, info in infos.items():
        shape = [
            (sizes or {}).get(size, 64 if axis else 1) if isinstance(size, str) else size
            for axis, size in enumerate(info.shape)
        ]
        if info.dtype.kind == "f":
            arrays[name] = random.standard_normal(shape).astype(info.dtype)
        elif info.dtype.itemsize == 1:
            arrays[name] = random.integers(0, 256, shape).astype(info.dtype)
        else:  # token numbers; masks and segment numbers are 1
            arrays[name] = random.integers(
                1, 2 if "mask" in name or "type" in name else 1000, shape, info.dtype
            )
    return arrays

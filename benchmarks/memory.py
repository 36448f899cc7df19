"""Memory must stay flat over many calls, loads and shapes: on the host, and in a GPU's live buffers."""

import argparse
import gc
import itertools
import os
import resource
import sys
import tempfile

import numpy as np
from scaling import SIDE, model

import kernlet as kl
from kernlet.backends.gpu.device import Memory

_ROUNDS = 10  # the first half fills memos and the allocator's own lists
_MOST_GROWTH = 2 << 20  # bytes


def held():
    gc.collect()
    with open("/proc/self/statm") as status:
        host = int(status.read().split()[1]) * resource.getpagesize()
    return host, sum(one.nbytes for one in gc.get_objects() if type(one) is Memory)


def growth(step, count):
    """Of the peaks, from the first half to the second."""
    readings = []
    for _ in range(_ROUNDS):
        for _ in range(count // _ROUNDS):
            step()
        readings.append(held())
    first, second = np.reshape(readings, (2, -1, 2)).max(1)
    return second - first


def steps(device):
    data, x = model("products", 8), np.ones((2, SIDE), np.float32)
    program, on_device = kl.load(data, device=device), kl.tensor(x, device)
    look_up = kl.configure(lambda rows: kl.take(x, rows, 0), kl.TensorInfo((1,), "int64"), device=device)
    row, pool = kl.tensor(np.int64([1]), device), np.ones(20_000, np.float32)
    ways = itertools.cycle(
        [lambda: program(x), lambda: program(on_device).numpy(), lambda: look_up(row), lambda: -on_device]
    )
    # In no order, so that the largest come early.
    shapes = itertools.cycle(
        np.random.default_rng(0).permutation(np.argwhere(np.ones((100, 100))) + 2).tolist()
    )
    rows = kl.configure(
        lambda x: kl.softmax(x - kl.mean(x, axis=0)), kl.TensorInfo(("m", "n")), device=device
    )

    def new_shape():
        m, n = next(shapes)
        rows(x := pool[: m * n].reshape(m, n))
        kl.negative(kl.tensor(x, device)).numpy()

    return {
        "calls": lambda: next(ways)(),
        "loads": lambda: kl.load(data, device=device)(x),
        "shapes": new_shape,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for name, count in (("calls", 100_000), ("loads", 1_000), ("shapes", 10_000)):
        parser.add_argument(f"--{name}", type=int, default=count)
    options, worst = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as os.environ["KERNLET_CACHE_DIR"]:
        for name, step in steps(kl.device(options.device)).items():
            host, device = growth(step, count := getattr(options, name))
            print(
                f"{count} {name}, {options.device}: {host // 1024:+} KiB, {device // 1024:+} KiB of buffers"
            )
            worst = max(worst, host, device)
    sys.exit(int(worst > _MOST_GROWTH))


if __name__ == "__main__":
    main()

"""Races `precision="float16"` on CUDA against torch.compile, replayed as a CUDA graph in float16.

python benchmarks/cuda.py [--profile]

Both sides get the same random weights, keep their data on the GPU, and start from empty caches. Each race has
a process of its own. They compile at once and are timed in turn, except that the first compiles alone.
"""

import argparse
import copy
import functools
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from gpu import IMAGE, profile, seconds, warm

import kernlet as kl

RACES = [("resnet50", 1), ("resnet50", 32), ("mobilenetv2", 1), ("mobilenetv2", 32), ("minilm", 1)]
RACES += [("lrn float16", 300), ("lrn float32", 300)]  # megabytes
TOKENS = 64


class Model:
    """`ours` and `theirs` each compile a side, and give a call and the result that it writes."""

    def __init__(self, name, batch, folder):
        import torch
        import torch_peer

        torch.manual_seed(0)
        self.network, self.path = torch_peer.network(name), Path(folder, "model.onnx")
        is_text = name == "minilm"
        self.x = torch.randint(1000, (batch, TOKENS)) if is_text else torch.randn(batch, 3, 224, 224)
        for layer in self.network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):  # as training would, so that no layer fades or grows
                layer.momentum = None
                layer.weight.data.uniform_(0.2, 0.6)
                layer.bias.data.uniform_(0, 0.3)
        if not is_text:
            self.network.train()(torch.randn(8, 3, 224, 224))
        torch.onnx.export(self.network.eval(), (self.x,), self.path, external_data=False, verbose=False)

    def reference(self):
        return first(copy.deepcopy(self.network).cuda()(self.x.cuda()))

    def ours(self):
        self.program = kl.load(self.path, device="cuda", precision="float16")
        return repeated(self.program, self.x.cuda())

    def theirs(self):
        import torch

        layout = {"memory_format": torch.channels_last}
        x = self.x.to("cuda", torch.float16, **layout) if self.x.is_floating_point() else self.x.cuda()
        return compiled(copy.deepcopy(self.network).to("cuda", torch.float16, **layout), x)


class Normalization:
    program = None

    def __init__(self, name, megabytes, folder):
        import torch

        dtype = getattr(torch, name.split()[1])
        count = megabytes * 10**6 // (math.prod(IMAGE) * dtype.itemsize)
        self.x = torch.randn(count, *IMAGE, device="cuda", dtype=dtype) * 30
        self.function = functools.partial(torch.nn.functional.local_response_norm, size=5)

    def reference(self):
        return self.function(self.x.double())

    def ours(self):
        info = kl.from_dlpack(self.x).info
        return repeated(kl.configure(kl.lrn, info, device="cuda"), self.x)

    def theirs(self):
        return compiled(self.function, self.x)


def first(result):
    return getattr(result, "last_hidden_state", result)


def repeated(program, x):
    import torch

    x = kl.from_dlpack(x)
    result = program(x)
    return functools.partial(program, x, out=result), torch.from_dlpack(result)


def compiled(function, x):
    """The call that it gives captures the graph first, so that compiling ends with the first result."""
    import torch

    function = torch.compile(function, options={"freezing": True})
    result = first(function(x))

    @functools.cache
    def graph():
        function(x)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            function(x)
        return captured

    return lambda: graph().replay(), result


def race(name, size, meeting, turn, with_profile):
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("KERNLET_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[cache] = str(Path(folder, cache))
        try:
            _race(name, size, meeting, turn, with_profile, folder)
        except BaseException:
            meeting.abort()
            raise


def _race(name, size, meeting, turn, with_profile, folder):
    import torch

    torch.set_grad_enabled(False)
    work = (Normalization if name.startswith("lrn") else Model)(name, size, folder)
    torch.zeros(1, device="cuda")  # which starts the driver, for both sides
    is_alone = (name, size) == RACES[0]
    for _ in range(1 if is_alone else 2):
        meeting.wait()
    sides, starts = [], []
    for side in (work.ours, work.theirs):
        began = time.perf_counter()
        sides.append(side())
        torch.cuda.synchronize()
        starts.append(time.perf_counter() - began)
    if is_alone:
        meeting.wait()
    wanted = work.reference().double()
    errors = [float((result - wanted).norm() / wanted.norm()) for _, result in sides]
    meeting.wait()
    with turn:
        for call, _ in sides:
            warm(call, torch.cuda)
        rounds = [[seconds(call, torch.cuda, queued=50, rounds=3) for call, _ in sides] for _ in range(3)]
        ours, theirs = np.median(rounds, axis=0)
        times = f"{ours * 1e6:7.1f} us against {theirs * 1e6:7.1f}: {theirs / ours:.2f} times"
        print(f"{f'{name} {size}':16} {times}; errors {errors[0]:.1e} and {errors[1]:.1e}", flush=True)
        if is_alone:
            print(
                f"  first result in {starts[0]:.1f} s against {starts[1]:.1f}: {starts[1] / starts[0]:.1f} times"
            )
        for kernel, _, _, taken in (
            profile(work.program, [work.x.numpy()]) if with_profile and work.program else ()
        ):
            print(f"  {taken * 1e6:7.1f} us  {kernel}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also time each kernel of the models")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print(kl.device("cuda"), flush=True)
    with context.Manager() as manager, ProcessPoolExecutor(len(RACES), context) as processes:
        shared = manager.Barrier(len(RACES)), manager.Lock(), options.profile
        for running in [processes.submit(race, *one, *shared) for one in RACES]:
            running.result()


if __name__ == "__main__":
    main()

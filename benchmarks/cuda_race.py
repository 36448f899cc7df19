"""Races `precision="float16"` on CUDA against torch.compile, replayed as a CUDA graph in float16.

python benchmarks/cuda_race.py

Both sides get the same random weights, keep their data on the GPU, and start from empty caches. Each race has
a process of its own. They compile at once and are timed in turn, except that the first compiles alone.
"""

import copy
import functools
import math
import multiprocessing
import os
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config
import torch_peer
from gpu import IMAGE, seconds, warm

import kernlet as kl

RACES = [("resnet50", 1), ("resnet50", 32), ("mobilenetv2", 1), ("mobilenetv2", 32), ("minilm", 1)]
RACES += [("lrn float16", 300), ("lrn float32", 300)]  # megabytes
TOKENS = 64


class Model:
    """`ours` and `theirs` each compile a side, and give a call and the result that it writes."""

    def __init__(self, name, batch, folder):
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
        return repeated(kl.load(self.path, device="cuda", precision="float16"), self.x.cuda())

    def theirs(self):
        layout = {"memory_format": torch.channels_last}
        x = self.x.to("cuda", torch.float16, **layout) if self.x.is_floating_point() else self.x.cuda()
        return compiled(copy.deepcopy(self.network).to("cuda", torch.float16, **layout), x)


class Normalization:
    def __init__(self, name, megabytes, folder):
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
    x = kl.from_dlpack(x)
    result = program(x)
    return functools.partial(program, x, out=result), torch.from_dlpack(result)


def compiled(function, x):
    """The call that it gives captures the graph first, so that compiling ends with the first result."""
    torch._inductor.config.freezing = True  # not as an option, which tracing would not see
    function = torch.compile(function)
    result = first(function(x))

    @functools.cache
    def graph():
        function(x)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            function(x)
        return captured

    return lambda: graph().replay(), result


def race(name, size, meeting, turn):
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("KERNLET_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[cache] = str(Path(folder, cache))
        try:
            torch.set_grad_enabled(False)
            work = (Normalization if name.startswith("lrn") else Model)(name, size, folder)
            sides = both_sides(work, meeting, is_alone=(name, size) == RACES[0])
            wanted = work.reference().double()
            errors = [float((result - wanted).norm() / wanted.norm()) for _, result in sides]
            meeting.wait()
        except BaseException:
            traceback.print_exc()
            meeting.abort()
            raise
        with turn:
            for call, _ in sides:
                warm(call, torch.cuda)
            rounds = [[seconds(call, torch.cuda, queued=50, rounds=3) for call, _ in sides] for _ in range(3)]
            ours, theirs = np.median(rounds, axis=0)
            times = f"{ours * 1e6:7.1f} us against {theirs * 1e6:7.1f}: {theirs / ours:.2f} times"
            print(f"{f'{name} {size}':16} {times}; errors {errors[0]:.1e} and {errors[1]:.1e}", flush=True)


def both_sides(work, meeting, is_alone):
    torch.zeros(1, device="cuda")  # which starts the driver, for both sides
    for _ in range(1 if is_alone else 2):
        meeting.wait()
    sides, stamps = [], [time.perf_counter()]
    for side in (work.ours, work.theirs):
        sides.append(side())
        torch.cuda.synchronize()
        stamps.append(time.perf_counter())
    if is_alone:
        ours, theirs = np.diff(stamps)
        print(f"first result     {ours:7.1f} s  against {theirs:7.1f}: {theirs / ours:.2f} times", flush=True)
        meeting.wait()
    return sides


def main():
    context = multiprocessing.get_context("spawn")
    print(kl.device("cuda"), flush=True)
    with context.Manager() as manager, ProcessPoolExecutor(len(RACES), context) as processes:
        shared = manager.Barrier(len(RACES)), manager.Lock()
        for running in [processes.submit(race, *one, *shared) for one in RACES]:
            running.result()


if __name__ == "__main__":
    main()

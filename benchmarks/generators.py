"""GPT-2 and a Piper voice on the CPU, against ONNX Runtime. Every step or sentence has a new length."""

import argparse
import sys
from functools import partial
from pathlib import Path

import libraries
import numpy as np
from race import Race, report, within

sys.path.append(str(Path(__file__).parents[1] / "tests" / "models"))

from generation import PROMPT, greedy_tokens, piper_inputs

# A task's call takes its runner, which is told no shapes.
TASKS = {
    "GPT-2, 32 tokens after 10": ("gpt2", lambda run: [np.array(greedy_tokens(run, PROMPT, 32))]),
    "GPT-2, 32 tokens after 400": ("gpt2", lambda run: [np.array(greedy_tokens(run, PROMPT * 40, 32))]),
    "Piper, 10, 40 and 100 phonemes": (
        "piper",
        lambda run: [np.ravel(run(piper_inputs(count))) for count in (10, 40, 100)],
    ),
}


def kernlet(path, threads):
    """It forgets the shapes of earlier calls, as if each text were a new one."""
    import kernlet as kl

    model = kl.load(path, threads=threads)

    def run(arrays):
        model._bound.clear()
        for stage in model.stages.stages if model.stages else ():
            stage.bind.cache_clear()
        return model(*arrays)

    return run


def build(library, task, folder, threads):
    name, call = TASKS[task]
    path = str(folder / f"{name}.onnx")
    run = kernlet(path, threads) if library == "kernlet" else libraries.onnxruntime(path, threads, None, None)
    return partial(call, run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    race = Race(rounds=3, seconds=0.01)
    for task in TASKS:
        entrants = {
            library: partial(build, library, task, options.folder, options.threads)
            for library in ("kernlet", "onnxruntime")
        }
        report(task, race.run(entrants, within(2**-10, steps=0)))


if __name__ == "__main__":
    main()

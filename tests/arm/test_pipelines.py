"""In LLVM's models of Arm cores, inner loops take little longer than the pipelines allow."""

import re
import subprocess

import pytest
from inner_loops import inner_loop, loops_of

ITERATIONS = 100
# Cycles over the bound, by kind of layer.
OUT_OF_ORDER = {"pointwise": 1.2, "first": 1.2, "depthwise": 1.5}
# The model of Cortex-A53 finishes instructions in order, so each load waits for the multiplication before it.
IN_ORDER = {"pointwise": 2.0, "first": 2.25, "depthwise": 3.0}


def simulated(cpu, lines):
    """Cycles for each iteration, and those of the busiest pipeline."""
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATIONS}"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True)
    total, busiest = re.search(
        r"Total Cycles:\s+(\d+).*RThroughput:\s+(\S+)", done.stdout, re.DOTALL
    ).groups()
    return int(total) / ITERATIONS, float(busiest)


@pytest.mark.parametrize(("cpu", "layer"), loops_of("cortex-a53", "cortex-a72", "cortex-a76", "neoverse-v2"))
def test_an_inner_loop_keeps_the_pipelines_busy(cpu, layer):
    (loop, products), kind = inner_loop(cpu, layer), layer.split()[0]
    cycles, bound = simulated(cpu, loop)
    if kind != "depthwise":  # whose loop holds the epilogue too
        _, bound = simulated(cpu, products)
    print(f"{cycles:.1f} cycles against {bound:.1f}")
    assert cycles <= bound * (IN_ORDER if cpu == "cortex-a53" else OUT_OF_ORDER)[kind]

"""A quick set of random graphs. KERNLET_TEST_GRAPHS asks for more of them on each device."""

import os

import pytest

import kernlet as kl
from differential.generator import generate
from differential.shrinking import report

ON_CPU, ON_GPU = (int(os.environ.get("KERNLET_TEST_GRAPHS", count)) for count in (150, 10))


def check(seed, device):
    if found := report(generate(seed), device):
        replay = f"cd tests; python -m differential {seed} --device {device.kind}"
        pytest.fail(f"{replay}\n{found}", pytrace=False)


@pytest.mark.parametrize("seed", range(ON_CPU))
def test_random_graph_on_the_cpu(seed):
    check(seed, kl.device("cpu"))


@pytest.mark.parametrize("seed", range(ON_GPU))
def test_random_graph_on_a_gpu(seed, gpu):
    check(seed, gpu)

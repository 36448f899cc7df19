"""Tests that take `device` run on each of KERNLET_TEST_DEVICES. A missing back end fails them."""

import functools
import importlib
import os

import pytest

from kernlet.backends import registry

DEVICES = os.environ.get("KERNLET_TEST_DEVICES", "cpu,opencl,gles").split(",")
GPUS = [spec for spec in DEVICES if not spec.startswith("cpu")]
# All that OpenGL ES 3.1 promises.
SMALLEST_LIMITS = "group_size=128,allocations=4,shared_bytes=16384,allocation_bytes=134217728,extensions=0"


@functools.cache
def limited_device(spec, limits=SMALLEST_LIMITS):
    """A second Device over the same GPU, with its limits forced down."""
    usual = registry.device(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNLET_GPU_LIMITS", limits)
        found = importlib.import_module(f"kernlet.backends.{usual.kind}").discover()
    return next(device for device in found if device.name == usual.name)


def _open(spec):
    return limited_device(spec.removeprefix("small-")) if spec.startswith("small-") else registry.device(spec)


@pytest.fixture(params=DEVICES)
def device(request):
    return _open(request.param)


@pytest.fixture(params=GPUS)
def gpu(request):
    return _open(request.param)


@pytest.fixture(params=DEVICES + [f"small-{spec}" for spec in GPUS])
def any_device(request):
    """Every device, and every GPU again with the smallest limits and no extensions."""
    return _open(request.param)

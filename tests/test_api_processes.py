"""Threads, forks, the disk cache and the environment."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import DEVICES
from harness import floats
from numpy.testing import assert_array_equal
from processes import python, run_python
from tflite_files import Operation, build, fed, record

import kernlet as kl

FILTER = np.ones((1, 1, 3, 3), np.float32)
ONES = np.ones((1, 8), np.float32)
each_spec = pytest.mark.parametrize("spec", DEVICES)


@pytest.fixture
def model(tmp_path):
    """The path of a model that gives four eights for ONES."""
    operands = [fed(ONES), np.ones((4, 8), np.float32), None]
    path = tmp_path / "dense.tflite"
    path.write_bytes(build(Operation("FULLY_CONNECTED", operands, None, record("FullyConnectedOptions"))))
    return path


def runs(model, spec):
    """Code that loads the model and checks its result."""
    return (
        "import sys, numpy as np, kernlet as kl\n"
        f"assert (kl.load({str(model)!r}, device={spec!r})(np.ones((1, 8), np.float32)) == 8).all()\n"
    )


@pytest.mark.parametrize("configured", [True, False], ids=["program", "direct call"])
def test_threads_convolve_at_once(device, configured):
    def convolve(x):
        return kl.conv2d(x, FILTER, device=None if configured else device)

    call = (
        kl.configure(convolve, kl.TensorInfo((1, 1, "side", "side")), device=device)
        if configured
        else convolve
    )

    def work(k):
        return all((call(np.full((1, 1, 60 + k, 60 + k), k, np.float32)) == 9 * k).all() for _ in range(100))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(1, 9)))


def test_threads_do_not_share_scratch(device):
    program = kl.configure(lambda x: x @ x @ x, kl.TensorInfo((96, 96)), device=device, threads=2)

    def work(k):
        x = kl.tensor(np.full((96, 96), k, np.float32), device)
        for _ in range(20):
            assert (program(x).numpy() == 96 * 96 * k**3).all()
            device.pool.release()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 5)))


def test_threads_configure_at_once(device):
    def work(k):
        return kl.configure(lambda x: kl.sum(x) + k, kl.TensorInfo((k,)), device=device)(
            np.ones(k, np.float32)
        )

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(1, 9))) == list(range(2, 18, 2))


def test_threads_load_at_once(model, device, empty_cache):
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda _: (kl.load(model, device=device)(ONES) == 8).all(), range(8)))


@each_spec
def test_a_forked_child(spec):
    code = f"""
        import gc, os, sys, numpy as np, kernlet as kl
        x = np.ones((256, 256), np.float32)
        info = kl.TensorInfo(x.shape)
        program = kl.configure(kl.matmul, info, info, device={spec!r}, threads=2)
        assert (program(x, x) == 256).all()
        if os.fork() == 0:
            try:
                print(np.unique(program(x, x)), kl.negative([1], device={spec!r}))
            except kl.DeviceError as error:
                print(error)
            del program
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0
        assert (program(x, x) == 256).all()
    """
    assert ("[256.] [-1]" if spec == "cpu" else "before a fork") in run_python(code)


@each_spec
def test_a_warm_load_imports_little(model, empty_cache, spec):
    heavy = ("llvmlite", "ml_dtypes", "onnx", "tflite")
    heavy += tuple(f"kernlet.{folder}" for folder in ("formats", "ops", "compiler", "kernels", "graph"))
    cold, warm = (
        [
            name
            for name in run_python(runs(model, spec) + "print(*sys.modules)").split()
            if name.startswith(heavy)
        ]
        for _ in range(2)
    )
    assert cold and warm == []


@pytest.mark.parametrize(
    "damaged",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["halved", "emptied", "one bit"],
)
def test_a_damaged_cache_is_mended(model, device, empty_cache, compilations, damaged):
    kl.load(model, device=device)
    for entry in empty_cache.iterdir():
        entry.write_bytes(damaged(entry.read_bytes()))
    for _ in range(2):
        assert (kl.load(model, device=device)(ONES) == 8).all()
        assert len(compilations) == 2


def test_another_driver_version_compiles_again(model, device, compilations, monkeypatch):
    kl.load(model, device=device)
    upgraded = device.fingerprint + " and a later driver"
    monkeypatch.setattr(type(device), "fingerprint", property(lambda _: upgraded))
    assert (kl.load(model, device=device)(ONES) == 8).all()
    assert len(compilations) == 2


def test_a_changed_file_is_read_again(model, device):
    before = kl.load(model, device=device)
    model.write_bytes(model.read_bytes().replace(np.float32(1).tobytes(), np.float32(2).tobytes()))
    assert (kl.load(model, device=device)(ONES) == 16).all()
    assert (before(ONES) == 8).all()


def test_a_program_outlives_its_cache(model, device, empty_cache):
    kl.load(model, device=device)
    warm = kl.load(model.read_bytes(), device=device)
    for entry in empty_cache.iterdir():
        entry.unlink()
    assert (warm(ONES) == 8).all()


@each_spec
def test_four_processes_start_on_an_empty_cache(model, empty_cache, spec):
    with ThreadPoolExecutor(4) as threads:
        finished = list(threads.map(lambda _: python("-c", runs(model, spec)), range(4)))
    assert [(done.returncode, done.stderr) for done in finished] == [(0, "")] * 4
    assert any(empty_cache.iterdir())


def test_a_cache_that_cannot_be_made_is_done_without(model, device, monkeypatch):
    monkeypatch.setenv("KERNLET_CACHE_DIR", str(model / "under a file"))
    assert (kl.load(model, device=device)(ONES) == 8).all()


def test_a_cache_that_others_can_write_to_is_not_used(model, empty_cache):
    empty_cache.mkdir()
    empty_cache.chmod(0o777)
    assert (kl.load(model)(ONES) == 8).all()
    assert not any(empty_cache.iterdir())


def test_kernlet_threads(monkeypatch):
    def threads(**options):
        return kl.configure(kl.relu, kl.TensorInfo(ONES.shape), **options).bind([ONES]).schedule.threads

    monkeypatch.delenv("KERNLET_THREADS", raising=False)
    assert 1 <= threads() <= os.cpu_count()
    monkeypatch.setenv("KERNLET_THREADS", "3")
    assert (threads(), threads(threads=5)) == (3, 5)
    monkeypatch.setenv("KERNLET_THREADS", "many")
    with pytest.raises(kl.ValidationError, match="KERNLET_THREADS=many"):
        threads()


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_number_of_threads_gives_the_result(threads):
    x = floats(301, 1001)
    assert_array_equal(kl.configure(kl.negative, kl.TensorInfo(x.shape), threads=threads)(x), -x)


def test_kernlet_cpu(model, empty_cache):
    old = "cortex-a53" if platform.machine() in ("aarch64", "arm64") else "nehalem"
    code = runs(model, "cpu") + "print('llvmlite' in sys.modules, kl.device().target.vector_bytes)"
    run_python(code, KERNLET_CPU="")
    assert run_python(code, KERNLET_CPU=old).split() == ["True", "16"]
    assert "ValidationError: got KERNLET_CPU=abacus" in python("-c", code, KERNLET_CPU="abacus").stderr


@pytest.mark.parametrize("setting", ["0", "1"])
def test_kernlet_debug(device, monkeypatch, capsys, setting):
    monkeypatch.setenv("KERNLET_DEBUG", setting)
    kl.configure(kl.relu, kl.TensorInfo((3,)), device=device)
    out, errors = capsys.readouterr()
    assert out == ""
    assert ("void" in errors and "compiled in" in errors) if setting == "1" else errors == ""

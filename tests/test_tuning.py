"""The tuner and device="auto". Races here have set outcomes, so that no test depends on a clock."""

import dataclasses
import time

import numpy as np
import pytest
from conftest import GPUS
from harness import floats
from processes import run_python
from tflite_files import Operation, build, fed

import kernlet as kl
from kernlet.api import fastest
from kernlet.backends import registry
from kernlet.compiler import lower, tuner
from kernlet.core import dtypes as dt
from kernlet.kernels import choices
from kernlet.kernels.terms import Term
from kernlet.runtime import trials

X, WEIGHTS = floats(24, 32), floats(16, 32, seed=1)
MODEL = build(Operation("FULLY_CONNECTED", [fed(X), WEIGHTS]))
ROWS = kl.TensorInfo(X.shape)


@pytest.fixture(autouse=True)
def no_warming(empty_cache, monkeypatch):
    monkeypatch.setattr(trials, "_WARMING", 0)


@pytest.fixture
def races(monkeypatch):
    """The last to start wins. Gains the number of contestants in each race."""
    fields = []

    def race(runs, duration):
        fields.append(len(runs))
        for run in runs:
            run()
        return list(range(len(runs), 0, -1))

    monkeypatch.setattr(trials, "race", race)
    return fields


@pytest.fixture
def offer(device, monkeypatch):
    """Makes each map a choice point among these options, which name its kernel."""
    family = lower.skeletons(device.target)
    usual = family.map_kernels

    def install(*options):
        def map_kernels(job, target):
            def kernels(option):
                if option == "refused":
                    raise kl.UnsupportedError("got too much")
                zero = Term("literal", dt.float32, attr=0)
                done = dataclasses.replace(job, term=zero) if option == "wrong" else job
                return [built._replace(name=option) for built in usual(done, target)]

            return choices.best(job, "a map", options, kernels)

        monkeypatch.setattr(family, "map_kernels", map_kernels)

    return install


def kernel_names(program):
    return [step.name for step in program.executable.plan.steps]


def test_the_fastest_right_option_wins_and_is_kept(device, offer, races):
    offer("usual", "refused", "other", "wrong")
    assert set(kernel_names(kl.configure(kl.negative, ROWS, device=device))) == {"usual"}
    tuned = kl.configure(kl.negative, ROWS, device=device, tune=True)
    assert races == [1, 2, 2]  # the usual alone, against the other, and the two Programs
    np.testing.assert_array_equal(tuned(X), -X)
    for later in (tuned, *(kl.configure(kl.negative, ROWS, device=device, tune=on) for on in (False, True))):
        assert set(kernel_names(later)) == {"other"}
    assert len(races) == 3
    assert set(kernel_names(kl.configure(kl.negative, kl.TensorInfo((5,)), device=device))) == {"usual"}


def test_winners_that_slow_the_whole_program_are_dropped(device, offer, monkeypatch):
    offer("usual", "other")
    outcomes = iter([[2], [2, 1], [1, 2]])
    monkeypatch.setattr(trials, "race", lambda *_: next(outcomes))
    assert set(kernel_names(kl.configure(kl.negative, ROWS, device=device, tune=True))) == {"usual"}
    assert next(outcomes, None) is None and tuner.winners(device) == {}


def test_winners_belong_to_one_device_and_driver(gpu, monkeypatch):
    tuner.remember(gpu, {"choice": 3})
    assert tuner.winners(gpu) == {"choice": 3} and tuner.winners(kl.device("cpu")) == {}
    monkeypatch.setattr(gpu, "_driver", "a later one")
    assert tuner.winners(gpu) == {}


def test_the_search_ends_with_its_budget_and_a_larger_one_goes_on(device, offer, monkeypatch):
    offer(*map(str, range(1000)))
    now = [0]

    def race(runs, duration):
        now[0] += 1
        return [1] * len(runs)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(trials, "race", race)
    for budget, total in [(2, 2), (1, 2), (3, 5)]:
        kl.configure(kl.negative, ROWS, device=device, tune=budget)
        assert now[0] == total


def test_open_sizes_are_tuned_and_stay_open(device, offer, races):
    offer("usual", "other")
    tuned = kl.configure(kl.negative, kl.TensorInfo(("rows", 32)), device=device, tune=True)
    assert set(kernel_names(tuned)) == {"other"}
    np.testing.assert_array_equal(tuned(X), -X)
    with pytest.raises(kl.ValidationError, match=r"cannot time random inputs.*shapes="):
        kl.configure(lambda x: -kl.reshape(x, (7, 11)), kl.TensorInfo(("n",)), device=device, tune=True)


def test_a_tuned_model_replaces_the_cached_one(gpu, races, monkeypatch):
    monkeypatch.setattr(tuner, "_HEAT", 2)
    monkeypatch.setattr(
        tuner._Contest, "promise", property(lambda one: one.waiting.__delitem__(slice(2, None)))
    )
    usual = kl.load(MODEL, device=gpu)
    tuned = kl.load(MODEL, device=gpu, tune=True)
    assert races == [1, 3, 2]
    assert kernel_names(kl.load(MODEL, device=gpu)) == kernel_names(tuned) != kernel_names(usual)
    np.testing.assert_allclose(tuned(X), X @ WEIGHTS.T, atol=1e-5)


def test_a_tuned_model_loads_without_the_compiler(tmp_path):
    (tmp_path / "model.tflite").write_bytes(MODEL)
    kl.load(MODEL, tune=True)
    code = f"""
        import sys, kernlet as kl
        kl.load({str(tmp_path / "model.tflite")!r}, tune=True)
        print("kernlet.compiler" in sys.modules)
    """
    assert run_python(code).split() == ["False"]


@pytest.mark.parametrize("spec", GPUS[:1])
def test_only_a_terminal_gets_a_progress_bar(spec, monkeypatch, capsys):
    for budget, is_terminal in [(1e-9, "0"), (2e-9, "1")]:
        monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
        monkeypatch.setenv("TERM", "xterm")
        kl.load(MODEL, device=spec, tune=budget)
        printed = capsys.readouterr()
        assert not printed.out
        assert "Tuning for" in printed.err if is_terminal == "1" else not printed.err


@pytest.mark.parametrize("tune", ["yes", None, -1, float("nan"), float("inf")])
def test_a_bad_budget_is_refused(tune):
    for make in (lambda: kl.load(MODEL, tune=tune), lambda: kl.configure(kl.relu, ROWS, tune=tune)):
        with pytest.raises(kl.ValidationError, match="expected True, False or a number of seconds"):
            make()


def test_contestants_take_turns():
    order = []
    times = trials.race([lambda: order.append("a"), lambda: order.append("b")], 0)
    assert len(times) == 2 and order == ["a", "b"] * 3


@pytest.mark.parametrize(
    ("dtype", "result", "agrees"),
    [
        ("float32", [100.001, 0.001], True),
        ("float32", [100, 0.1], False),
        ("float32", [100, np.nan], False),
        ("float16", [100.1, 0], True),
        ("uint8", [101, 1], True),
        ("uint8", [100, 255], False),
        ("int32", [100, 1], False),
    ],
)
def test_results_agree_within_rounding(dtype, result, agrees):
    assert trials.agrees(np.array(result, dtype), np.array([100, 0], dtype), 1e-4) == agrees


# device="auto"


@pytest.fixture
def timed(gpu, monkeypatch):
    """The machine has the CPU and this GPU, which is faster. Gains each device that is timed."""
    found = []
    monkeypatch.setattr(gpu, "is_gpu", True)
    monkeypatch.setattr(registry, "devices", lambda: [kl.device("cpu"), gpu])
    monkeypatch.setitem(registry._found, gpu.kind, [gpu])
    monkeypatch.setattr(fastest, "_seconds", lambda one, _: found.append(one.device) or 2 - one.device.is_gpu)
    return found


@pytest.mark.parametrize(
    "make",
    [
        lambda: kl.load(MODEL, device="auto"),
        lambda: kl.configure(lambda x: x @ WEIGHTS.T, ROWS, device="auto"),
    ],
)
def test_auto_times_once_and_remembers_the_fastest(make, gpu, timed, monkeypatch):
    assert make().device is make().device is gpu
    assert timed == [kl.device("cpu"), gpu]
    np.testing.assert_allclose(make()(X), X @ WEIGHTS.T, atol=1e-5)
    monkeypatch.setattr(gpu, "_driver", "a later one")
    assert make().device is gpu and len(timed) == 4


def test_auto_remembers_the_cpu_without_opening_a_driver(timed, monkeypatch):
    monkeypatch.setattr(fastest, "_seconds", lambda program, _: 1 + program.device.is_gpu)
    assert kl.load(MODEL, device="auto").device.kind == "cpu"
    monkeypatch.delattr(registry, "devices")
    assert kl.load(MODEL, device="auto").device.kind == "cpu"


def test_auto_leaves_out_software_drivers(gpu, timed, monkeypatch):
    monkeypatch.setattr(gpu, "is_gpu", False)
    assert kl.load(MODEL, device="auto").device.kind == "cpu" and timed == []
    monkeypatch.setattr(gpu, "is_gpu", True)
    assert kl.load(MODEL, device="auto").device is gpu


def test_auto_passes_over_a_gpu_that_is_wrong_or_fails(gpu, timed, monkeypatch):
    def no_memory(data):
        raise kl.DeviceError("out of memory")

    upload = gpu.upload
    for stand_in, reason in [(no_memory, "out of memory"), (lambda data: upload(0 * data), "results differ")]:
        monkeypatch.setattr(gpu, "upload", stand_in)
        with pytest.warns(RuntimeWarning, match=reason):
            assert kl.load(MODEL, device="auto").device.kind == "cpu"

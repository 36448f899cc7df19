"""Runs Kernlet on emulated Arm cores, in the arm64 Python that `make test-arm` unpacks."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import integers
from onnx_files import file
from PIL import Image
from processes import python

import kernlet as kl

ROOT = Path(__file__).parents[2]
SYSTEM = ROOT / "build" / "arm" / "root"
MODELS = ROOT.parent / "shared" / "models"
# LLVM's names and QEMU's. An instruction that the core lacks ends the process.
CORES = {
    "cortex-a53": "cortex-a53",
    "cortex-a72": "cortex-a72",
    "cortex-a76": "cortex-a76",
    "neoverse-v2": "max,sve=off,pauth=off",
}
CONTRACTIONS = ["convolution", "products", "precision"]
# These get the same instructions on every core.
OTHERS = [
    *("activations", "arithmetic", "logic", "movement", "normalization", "ordering", "pooling", "reductions"),
    *("resize", "transcendental", "ir_arithmetic", "ir_memory", "api_programs", "api_repeats"),
    "byte_products",
]


def python_on(core, *arguments, is_named=True):
    """What it prints. It must succeed."""
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("src", "tests", "tests/arm"))
    environment = {
        "PYTHONPATH": paths,
        "KERNLET_TEST_DEVICES": "cpu",
        "KERNLET_CPU": core if is_named else "",
    }
    command = ["qemu-aarch64", "-cpu", CORES[core], "-L", SYSTEM, SYSTEM / "usr/bin/python3", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_tests(core, subjects, part):
    files = [f"tests/test_{subject}.py" for subject in subjects]
    selection = f"--part={part}", "-knot loads_no_driver"  # an emulated interpreter cannot start itself
    output = python_on(core, "-m", "pytest", "-q", "-pno:cacheprovider", "-psample", *selection, *files)
    print(output)
    assert " passed" in output


@pytest.mark.parametrize("core", CORES)
def test_contractions(core):
    run_tests(core, CONTRACTIONS, "0/1")


@pytest.mark.parametrize("core", CORES)
def test_a_share_of_the_other_cases(core):
    run_tests(core, OTHERS, f"{list(CORES).index(core)}/{len(CORES)}")


@pytest.mark.parametrize(
    ("core", "features"),
    [("cortex-a53", "neon"), ("cortex-a76", "neon dotprod"), ("neoverse-v2", "neon dotprod i8mm bf16")],
)
def test_features_are_found_without_a_name(core, features):
    code = "import kernlet as kl; print(*kl.device('cpu').features)"
    assert python_on(core, "-c", code, is_named=False).strip() == features


@pytest.mark.skipif(not MODELS.is_dir(), reason=f"{MODELS} does not exist")
@pytest.mark.parametrize("core", CORES)
def test_int8_mobilenet_gives_the_hosts_result(core, tmp_path):
    path = MODELS / "tf2_mobilenet_v2_1.0_224_ptq.tflite"
    model = kl.load(path)
    (info,) = model.inputs.values()
    picture = np.asarray(Image.open(MODELS / "samples" / "parrot.jpg").convert("RGB").resize((224, 224)))[
        None
    ]
    pictures = np.stack([picture, integers(*info.shape, dtype="uint8")])
    np.save(tmp_path / "in.npy", pictures)
    code = (
        "import sys, numpy as np, kernlet as kl; model = kl.load(sys.argv[1], threads=2);"
        "np.save(sys.argv[3], [model(picture) for picture in np.load(sys.argv[2])])"
    )
    python_on(core, "-c", code, path, tmp_path / "in.npy", tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), [model(picture) for picture in pictures])


def test_a_cache_warmed_on_this_machine_serves_an_arm_core(tmp_path, empty_cache):
    x, weights = integers(5, 64, dtype="uint8"), integers(64, 24, dtype="int8")
    (model := tmp_path / "m.onnx").write_bytes(
        file("(uint8[N, 64] x) => (y) { y = MatMulInteger(x, w) }", w=weights)
    )
    warmed = python("-m", "kernlet", "cache", "warm", model, "--cpu", "cortex-a76")
    assert warmed.returncode == 0, warmed.stderr
    code = (
        "import sys; sys.modules['llvmlite'] = None; import kernlet, numpy;"
        f"print(kernlet.load({str(model)!r})(numpy.uint8({x.tolist()})).tolist())"
    )
    assert python_on("cortex-a76", "-c", code).strip() == str((x.astype(int) @ weights).tolist())
    with pytest.raises(AssertionError, match="which lacks dotprod"):
        python_on("cortex-a72", "-c", f"import os; os.environ['KERNLET_CPU'] = 'cortex-a76'; {code}")

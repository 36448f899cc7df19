"""Kernlet as a user gets it: installed in a clean environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
import wave
import zipfile
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "models"
MODEL, SAMPLES = SHARED / "tf2_mobilenet_v2_1.0_224_ptq.tflite", SHARED / "samples"
LABELS = SAMPLES / "imagenet_labels.txt"
needs_samples = pytest.mark.skipif(not SHARED.is_dir(), reason=f"{SHARED} does not exist")


class Environment:
    def __init__(self, folder, requirement):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.install(requirement)

    def install(self, *requirements):
        self.run("pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", *requirements)

    def run(self, program, *arguments, text=None, **variables):
        """What it prints. It must succeed."""
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "venv" / "bin" / program, *arguments]
        done = subprocess.run(
            command, input=text, cwd=self.folder, env=inherited | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT], check=True)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel"), wheel)


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """Of the last commit."""
    return Environment(tmp_path_factory.mktemp("git"), f"git+{ROOT.as_uri()}")


@pytest.fixture(scope="module")
def with_clients(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("clients"), wheel)
    environment.install("-r", Path(__file__).with_name("requirements.txt"))
    return environment


@pytest.fixture(params=["from_wheel", "from_git"])
def installed(request):
    return request.getfixturevalue(request.param)


def test_the_wheel_is_pure_and_typed(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {"kernlet/py.typed", "kernlet/cli/page.js"} <= set(zipfile.ZipFile(wheel).namelist())


@needs_samples
def test_run_names_the_parrot_without_a_compiler(installed):
    out = installed.run("kernlet", "run", MODEL, SAMPLES / "parrot.jpg", "--labels", LABELS, PATH="")
    assert out.startswith("macaw")


def test_importing_loads_no_driver(installed):
    code = """import kernlet, kernlet.litert, kernlet.onnxruntime, kernlet.cli
print(kernlet.__file__, open("/proc/self/maps").read())"""
    out = installed.run("python", "-c", code)
    assert out.startswith(str(installed.folder))
    assert [name for name in ("OpenCL", "libEGL", "libGLES", "libcuda", "llvmlite") if name in out] == []


@needs_samples
def test_ray_data_classifies_a_folder(with_clients, tmp_path):
    pictures = shutil.copytree(SAMPLES, tmp_path / "pictures")
    (pictures / "cut.jpg").write_bytes((pictures / "parrot.jpg").read_bytes()[:100])
    # The cluster stays on this machine. Without that file, Ray asks cloud metadata services where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    local = {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    arguments = ROOT / "examples" / "classify_with_ray.py", MODEL, LABELS, pictures
    out = with_clients.run("python", *arguments, HOME=str(tmp_path), **local)
    found = {Path(line.split("\t")[0]).name: line.split("\t")[1] for line in out.splitlines() if "\t" in line}
    assert (found["parrot.jpg"], found["bird.bmp"]) == ("macaw", "chickadee")
    assert found["cut.jpg"] == "(cannot be read)"


def test_piper_speaks_as_it_does_on_onnx_runtime(with_clients):
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, _ = (hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json"))

    def spoken(*command):
        options = "-m", voice, "-f", "speech.wav", "--noise-scale", "0", "--noise-w-scale", "0"
        with_clients.run(*command, *options, text="The parrot is a macaw. It has a second sentence too.")
        with wave.open(str(with_clients.folder / "speech.wav")) as file:
            return np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(float)

    expected = spoken("piper")
    with_clients.run("pip", "uninstall", "--yes", "onnxruntime")
    ours = spoken("kernlet", "exec", "piper")
    assert len(ours) == len(expected) > 2 * 22050
    assert np.linalg.norm(ours - expected) < 0.01 * np.linalg.norm(expected)

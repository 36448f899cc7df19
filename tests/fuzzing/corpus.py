"""A pytest plugin that saves the first model which each test loads, and skips the rest of the test."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[1]
_LARGEST = 20_000  # bytes


@pytest.fixture(autouse=True)
def _saving(monkeypatch):
    def save(data, *_):
        kind = "tflite" if data[4:8] == b"TFL3" else "onnx"
        if len(data) <= _LARGEST:
            Path(os.environ["CORPUS"], kind, f"{zlib.crc32(data):08x}").write_bytes(data)
        pytest.skip()

    monkeypatch.setattr("kernlet.api.load._read", save)


def _node_models():
    """Those of ONNX's node tests, with their integers as weights."""
    from onnx import numpy_helper
    from onnx_node_cases import cases, is_plain

    for name, case in cases().items():
        if is_plain(case) and "expanded" not in name:
            for port, array in zip(case.model.graph.input, case.data_sets[0][0], strict=False):
                if getattr(array, "dtype", None) == "int64" and array.size <= 8 and "ind" not in port.name:
                    case.model.graph.initializer.append(numpy_helper.from_array(array, port.name))
            if len(data := case.model.SerializeToString()) <= _LARGEST:
                yield name, data


def models(kind, folder):
    """Those in the folder, which is filled first if need be."""
    if not (folder := Path(folder).resolve() / kind).exists():
        folder.mkdir(parents=True)
        files = [path for path in _TESTS.glob(f"test_{kind}_*.py") if not path.stem.endswith("_models")]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", __name__, *files]
        environment = os.environ | {"CORPUS": str(folder.parent), "KERNLET_TEST_DEVICES": "cpu"}
        subprocess.run(command, cwd=_TESTS, env=environment, stdout=subprocess.DEVNULL)
        for name, model in _node_models() if kind == "onnx" else ():
            (folder / name).write_bytes(model)
    return [path.read_bytes() for path in sorted(folder.iterdir())]

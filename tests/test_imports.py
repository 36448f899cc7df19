"""A folder imports only from those below it."""

import ast
from pathlib import Path

import pytest

import kernlet

PACKAGE = Path(kernlet.__file__).parent
TOP_DOWN = [
    "cli",
    "stand_ins",
    "onnxruntime",
    "litert",
    "measure",
    "api",
    "formats",
    "ops",
    "compiler",
    "kernels",
    "graph",
    "runtime",
    "backends",
    "ir",
    "core",
]


def imported_folders(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in names if name.startswith("kernlet."))


def test_every_folder_has_its_place():
    assert {file.parent.name for file in PACKAGE.glob("*/*.py")} == set(TOP_DOWN)


@pytest.mark.parametrize("folder", TOP_DOWN)
def test_imports_point_down(folder):
    above = TOP_DOWN[: TOP_DOWN.index(folder)]
    files = (PACKAGE / folder).rglob("*.py")
    assert [(file.name, name) for file in files for name in imported_folders(file) if name in above] == []

"""The manual agrees with the code."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import typer
from tflite_files import Operation, build, fed

import kernlet as kl
from kernlet.cli import app
from kernlet.ops.registry import operators

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text(page):
    return page.read_text("utf-8")


def python_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text(page), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page)], ids=lambda page: page.name)
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    """As one program, in a folder whose model.tflite takes uint8[1, 224, 224, 3]."""
    monkeypatch.chdir(tmp_path)
    picture = fed(np.zeros((1, 224, 224, 3), np.uint8), name="input")
    Path("model.tflite").write_bytes(build(Operation("RESHAPE", [picture, [1, -1]])))
    known = set(operators())
    try:
        exec(compile(python_in(page), page.name, "exec"), {})
    finally:
        for name in set(operators()) - known:  # the page on adding one
            del operators()[name], vars(kl)[name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([\w./-]+)[#)]", text(page))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_table_of_operators_is_current():
    generated = runpy.run_path(str(ROOT / "scripts" / "operators_page.py"))["page"]()
    assert text(ROOT / "docs" / "operators.md").splitlines() == generated.splitlines(), "run `make docs`"


def test_every_option_of_the_command_is_described():
    root = typer.main.get_command(app)
    commands = [root, *root.commands.values(), *root.commands["cache"].commands.values()]
    options = {name for command in commands for one in command.params for name in one.opts if "--" in name}
    assert options == set(re.findall(r"--[a-z]+", text(ROOT / "docs" / "command.md")))

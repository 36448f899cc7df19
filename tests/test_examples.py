from pathlib import Path

from processes import python

MOBILENET = Path(__file__).parents[1] / "examples" / "mobilenet_v2.py"


def test_mobilenet_names_the_cat():
    done = python(MOBILENET)
    assert done.returncode == 0, done.stderr
    assert "cat" in done.stdout.splitlines()[0]


def test_mobilenet_reports_a_missing_picture(tmp_path):
    done = python(MOBILENET, tmp_path / "missing.jpg")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "missing.jpg" in line

"""The `kernlet` command."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

import kernlet
from kernlet.cli import bench, caching, devices, execute, inspection, profile, run, tune
from kernlet.cli.terminal import note
from kernlet.core.errors import Error

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (devices.devices, inspection.inspect, run.run, bench.bench, profile.profile, tune.tune):
    app.command()(command)
app.add_typer(caching.app, name="cache")
app.command("exec", context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(
    execute.execute
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kernlet {kernlet.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print it.")] = False,
) -> None:
    """Runs neural networks on the CPU, OpenCL, OpenGL ES and CUDA."""


def main() -> None:
    """Exits with 2 if the command line is wrong, and with 1 if the work cannot be done."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="kernlet", standalone_mode=False))
    except typer.TyperException as error:
        note(f"kernlet: {error.format_message()}")
        sys.exit(2)
    except (Error, OSError, MemoryError) as error:
        note(f"kernlet: {str(error) or 'out of memory'}")
        sys.exit(1)

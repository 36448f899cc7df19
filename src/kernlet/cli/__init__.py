"""The `kernlet` command."""

from __future__ import annotations

import sys

import typer

from kernlet.cli import devices, run
from kernlet.cli.terminal import note
from kernlet.core.errors import Error

app = typer.Typer(help="Runs neural networks on the CPU, OpenCL and OpenGL ES.", add_completion=False)
app.command()(run.run)
app.command()(devices.devices)


def main() -> None:
    """Exits with 2 if the command line is wrong, and with 1 if the work cannot be done."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="kernlet", standalone_mode=False))
    except typer.TyperException as error:
        note(f"kernlet: {error.format_message()}")
        sys.exit(2)
    except Error as error:
        note(f"kernlet: {error}")
        sys.exit(1)

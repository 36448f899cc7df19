"""`kernlet exec`."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from typing import Annotated

import typer

from kernlet import stand_ins
from kernlet.api import dropin
from kernlet.api.options import checked_device


def execute(
    command: Annotated[
        list[str],
        typer.Argument(help="A script, -m and a module, or an installed program; then its arguments."),
    ],
    device: Annotated[
        str | None, typer.Option(help="Runs every model there, whatever the program asks for.")
    ] = None,
) -> None:
    """Run an unchanged Python program, with Kernlet standing in for ONNX Runtime and LiteRT."""
    command = _with_interpreter(command)
    # Through the environment, the stand-ins also reach the processes that the program starts.
    path = [os.path.dirname(stand_ins.__file__), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    if device is not None:
        checked_device(device)
        environment[dropin.DEVICE_VARIABLE] = device
    if sys.platform == "win32":  # a process cannot become another there
        signal.signal(signal.SIGINT, lambda *_: None)  # the program gets it too, and decides
        raise typer.Exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def _with_interpreter(command: list[str]) -> list[str]:
    first, *arguments = command
    if first.startswith("--"):
        raise typer.BadParameter(f"got {first}, expected --device or a program")
    is_script = first.endswith((".py", ".pyz"))
    # Those beside this Python come first, since they are the ones that can import Kernlet.
    folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if not is_script and (program := shutil.which(first, path=folders)):
        return [program, *arguments]
    if not first.startswith("-") and not os.path.exists(first):
        raise typer.BadParameter(f"got {first!r}, expected a script or a program that exists")
    return [sys.executable, *command]

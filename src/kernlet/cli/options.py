"""The arguments that several commands take, and the Program that they describe."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from kernlet.api.load import load
from kernlet.api.program import Program
from kernlet.cli.terminal import progress
from kernlet.core.limits import MAX_THREADS


class PrecisionName(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def _positive(seconds: float) -> float:
    if not 0 < seconds <= 86_400:
        raise typer.BadParameter(f"got {seconds}, expected more than 0 seconds and at most a day")
    return seconds


Model = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An ONNX or TFLite file.")]
Sample = Annotated[
    Path | None,
    typer.Argument(
        exists=True, dir_okay=False, help="A picture, or a .npy or .npz file. By default, random numbers."
    ),
]
DeviceName = Annotated[str, typer.Option(help="One of those that 'kernlet devices' lists, or auto.")]
Threads = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="On the CPU. By default, one a core.")
]
Precision = Annotated[PrecisionName | None, typer.Option(help="Lets products round their operands to this.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,3,224,224", help="Pins an input's open sizes. May be repeated."),
]
Seconds = Annotated[float, typer.Option(callback=_positive, help="How long to take over it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


def load_options(
    device: str, threads: int | None, precision: PrecisionName | None, shapes: list[str] | None
) -> dict[str, Any]:
    pinned = {}
    for text in shapes or ():
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"[\[(]? *([0-9]{1,12} *([,x] *|(?=[\])]|$)))*[\])]?", sizes):
            raise typer.BadParameter(f"got {text!r}, expected as in image=1,3,224,224", param_hint="--shape")
        pinned[name] = [int(size) for size in re.findall(r"\d+", sizes)]
    return {
        "device": device,
        "threads": threads,
        "precision": precision and precision.value,
        "shapes": pinned or None,
    }


def loaded(model: Path, options: dict[str, Any]) -> Program:
    with progress(f"Compiling {model.name}"):
        return load(model, **options)


def check_destinations(written: Iterable[Path | None], read: Iterable[Path | None]) -> None:
    """Before the work, so that neither it nor an input is lost."""
    taken = {path.resolve() for path in read if path}
    for path in filter(None, written):
        if path.resolve() in taken:
            raise typer.BadParameter(f"got {path} twice, expected another file to write to")
        taken.add(path.resolve())
        if not path.parent.is_dir():
            raise OSError(f"cannot write {path}: there is no folder {path.parent}")

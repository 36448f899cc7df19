"""`kernlet cache`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from kernlet.api import dropin
from kernlet.api.outlines import format_of, outline
from kernlet.cli import options
from kernlet.cli.terminal import as_bytes, progress, say, show_json, show_table
from kernlet.core import cache
from kernlet.core.errors import Error
from kernlet.core.files import File

app = typer.Typer(help="Show, clear or fill the cache of compiled models.")


def _contents() -> dict[str, Any]:
    try:
        folder = cache.folder_path()
    except OSError as error:
        raise Error(f"Kernlet runs without a cache here: {error}") from None
    sizes = []
    for entry in cache.entries(folder):
        with contextlib.suppress(FileNotFoundError):  # another process may be writing or evicting
            sizes.append(entry.stat().st_size)
    return {"folder": folder, "entries": len(sizes), "bytes": sum(sizes), "limit_bytes": cache.MAX_BYTES}


def _show(contents: dict[str, Any]) -> None:
    size = f"{as_bytes(contents['bytes'])} of at most {as_bytes(contents['limit_bytes'])}"
    show_table([["Folder", contents["folder"]], ["Entries", str(contents["entries"])], ["Size", size]])


@app.callback(invoke_without_command=True)
def _by_default(context: typer.Context) -> None:
    if not context.invoked_subcommand:
        show()


@app.command()
def show(as_json: options.AsJson = False) -> None:
    """Show where the cache is, and how large."""
    show_json(_contents()) if as_json else _show(_contents())


@app.command()
def clear(as_json: options.AsJson = False) -> None:
    """Delete its entries, the tuner's results among them, and no other file."""
    contents = _contents()
    for entry in cache.entries(contents["folder"]):
        Path(entry).unlink(missing_ok=True)
    if as_json:
        show_json(contents)
    else:
        say(
            f"Deleted {contents['entries']} entries, {as_bytes(contents['bytes'])}, from {contents['folder']}"
        )


@app.command()
def warm(
    models: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False, help="ONNX or TFLite files.")],
    cpu: Annotated[
        str | None, typer.Option(help="Compile for this x86 or Arm CPU, such as haswell or cortex-a76.")
    ] = None,
    to: Annotated[
        Path | None, typer.Option(file_okay=False, help="A folder to fill, which any user may read.")
    ] = None,
    device: options.DeviceName = "cpu",
    precision: options.Precision = None,
    shape: options.Shapes = None,
    as_json: options.AsJson = False,
) -> None:
    """Compile models now, so that they later load without compiling, here or on other machines."""
    from kernlet.backends.cpu import threads
    from kernlet.litert import Interpreter

    chosen = options.load_options(device, None, precision, shape)
    if cpu and device != "cpu":
        raise typer.BadParameter("a GPU's kernels are compiled by its driver, on a machine that has it")
    if cpu:
        os.environ["KERNLET_CPU"] = f"{_architecture_of(cpu)}:{cpu}"
    if to:
        to.mkdir(0o755, parents=True, exist_ok=True)
        os.environ["KERNLET_CACHE_DIR"] = str(to)
    if not os.access(folder := _contents()["folder"], os.W_OK):
        raise Error(f"cannot write to {folder}")
    os.environ[dropin.DEVICE_VARIABLE] = device
    for model in models:
        options.loaded(model, chosen)
        outline(form := format_of(file := File(model)), file)  # for the drop-ins
        if form == "tflite" and not shape and not precision:
            with progress(f"Compiling {model.name} for its declared shapes"):
                Interpreter(model).allocate_tensors()
    threads.scheduler_code()
    settings = {"KERNLET_CACHE_DIR": os.path.abspath(folder)} | ({"KERNLET_CPU": cpu} if cpu else {})
    if as_json:
        return show_json(_contents() | {"environment": settings})
    _show(_contents())
    if cpu or to:
        named = f" and set KERNLET_CPU={cpu}" if cpu else ""
        say(f"\nWherever this folder is copied, point KERNLET_CACHE_DIR at it{named}.")


def _architecture_of(cpu: str) -> str:
    from kernlet.backends.cpu import host, machine

    for architecture in sorted(host.ARCHITECTURES, key=lambda one: one != host.architecture()):
        if machine.is_known(architecture, cpu):
            return architecture
    raise typer.BadParameter(
        f"got {cpu!r}, expected LLVM's name of a CPU, such as x86-64-v3, znver4 or cortex-a76",
        param_hint="--cpu",
    )

"""`kernlet run`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from kernlet.cli import feeds, options
from kernlet.cli.terminal import as_shape, note, progress, say, show_json, show_table
from kernlet.core.errors import ValidationError
from kernlet.core.info import TensorInfo


def run(
    model: options.Model,
    inputs: Annotated[
        list[Path], typer.Argument(exists=True, help="Pictures, .npy or .npz files, or folders of them.")
    ],
    labels: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The names of the classes, one a line.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to print.")] = 5,
    mean: Annotated[
        str | None, typer.Option(help="Subtracted from pixels of 0 to 255: one number, or R,G,B.")
    ] = None,
    std: Annotated[str | None, typer.Option(help="Divides them after that: one number, or R,G,B.")] = None,
    size: Annotated[
        int | None,
        typer.Option(min=1, max=16384, help="The height and width, if the model leaves them open."),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(help="Write the outputs to this .npz file; for many inputs, to this folder."),
    ] = None,
    device: options.DeviceName = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = None,
    shape: options.Shapes = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model on pictures or arrays, and print the best classes."""
    scaling = feeds.Scaling(size, _numbers("--mean", mean), _numbers("--std", std))
    if scaling.deviation and min(scaling.deviation) < 1:
        raise typer.BadParameter(
            f"got {std}, expected 1 or more: pixels run from 0 to 255", param_hint="--std"
        )
    files = [file for path in inputs for file in (_files_in(path) if path.is_dir() else [path])]
    if any(scaling) and all(file.suffix.lower() in feeds.ARRAY_SUFFIXES for file in files):
        raise typer.BadParameter("--mean, --std and --size are for pictures; an array goes in as it is")
    is_many = files != inputs[:1]
    destinations = _destinations(save, files, is_many)
    options.check_destinations(destinations, [model, labels, *files])
    program = options.loaded(model, options.load_options(device, threads, precision, shape))
    names = functools.cache(functools.partial(_read_labels, labels)) if labels else None

    reports: list[dict[str, Any]] = []
    with progress("Running", len(files)) as advance:
        for file, destination in zip(files, destinations, strict=True):
            try:
                results = program.run(feeds.read(file, program.inputs, scaling))
            except ValidationError as error:
                if not is_many:
                    raise
                note(f"kernlet: {error}" if str(file) in str(error) else f"kernlet: {file}: {error}")
                reports.append({"input": str(file), "error": str(error)})
            else:
                if destination:
                    feeds.save(destination, results)
                outputs = {name: _real(results[name], info) for name, info in program.outputs.items()}
                reports.append({"input": str(file), **_report(outputs, names, top)})
                if not as_json:
                    _show(reports[-1], is_many)
            advance()
    if as_json:
        show_json(reports)
    if any("error" in report for report in reports):
        raise typer.Exit(1)


def _numbers(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return np.asarray_chkfinite(text.split(","), np.float64).tolist()
    except ValueError:
        raise typer.BadParameter(
            f"got {text!r}, expected numbers between commas", param_hint=option
        ) from None


def _read_labels(path: Path, classes: int) -> list[str]:
    from kernlet.cli.labels import read_labels

    return read_labels(path, classes)


def _files_in(folder: Path) -> list[Path]:
    from kernlet.cli import pictures

    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    known = {*feeds.ARRAY_SUFFIXES, *pictures.suffixes()}
    files = [path for path in visible if path.suffix.lower() in known and path.is_file()]
    if not files:
        raise ValidationError(
            f"got the folder {folder}, expected pictures, .npy or .npz files directly in it"
        )
    if others := sorted(path.name for path in {*visible} - {*files}):
        note(f"passing over {', '.join(others[:3])}" + f" and {len(others) - 3} more" * (len(others) > 3))
    return files


def _destinations(save: Path | None, files: list[Path], is_many: bool) -> list[Path | None]:
    if save is None:
        return [None] * len(files)
    if not is_many and not save.is_dir():
        return [save if save.suffix.lower() == ".npz" else save.with_name(f"{save.name}.npz")]
    save.mkdir(exist_ok=True)
    return [save / f"{file.name}.npz" for file in files]


def _real(stored: np.ndarray, info: TensorInfo) -> np.ndarray:
    values = stored.astype(np.float64)
    if info.quant is None:
        return values
    along = [1] * values.ndim
    if info.quant.axis is not None:
        along[info.quant.axis] = -1
    return (values - np.reshape(info.quant.zero_point, along)) * np.reshape(info.quant.scale, along)


def _report(
    outputs: Mapping[str, np.ndarray], names: Callable[[int], list[str]] | None, top: int
) -> dict[str, Any]:
    """A single vector holds the scores of classes. Other outputs are summarised."""
    first, *others = outputs.values()
    if not others and first.size and first.size in first.shape:
        scores = first.ravel()
        return {
            "classes": [
                {"class": i, "label": names and names(scores.size)[i], "score": scores.item(i)}
                for i in np.argsort(-scores, kind="stable")[:top].tolist()
            ]
        }
    if names:
        shapes = ", ".join(as_shape(values.shape) for values in outputs.values())
        raise ValidationError(f"got --labels for outputs of shape {shapes}, expected one vector of scores")
    return {
        "outputs": [
            {
                "name": name,
                "shape": x.shape,
                "least": float(x.min(initial=math.inf)),
                "greatest": float(x.max(initial=-math.inf)),
            }
            for name, x in outputs.items()
        ]
    }


def _show(report: dict[str, Any], is_many: bool) -> None:
    if is_many:
        say(report["input"])
    if "classes" in report:
        show_table(
            [*filter(None, [one["label"]]), f"{one['score']:.4f}", f"class {one['class']}"]
            for one in report["classes"]
        )
    else:
        rows = (
            [one["name"], as_shape(one["shape"]), f"{one['least']:.4g}", f"{one['greatest']:.4g}"]
            for one in report["outputs"]
        )
        show_table(rows, ["Output", "Shape", "Least", "Greatest"])
    if is_many:
        say()

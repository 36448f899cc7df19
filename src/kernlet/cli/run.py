"""`kernlet run`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kernlet.api.load import load
from kernlet.cli import pictures
from kernlet.cli.labels import read_labels
from kernlet.cli.terminal import show_table
from kernlet.core.errors import ValidationError
from kernlet.core.info import TensorInfo


def run(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An ONNX or TFLite file.")],
    image: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A picture, or a .npy file.")],
    labels: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The names of the classes, one a line.")
    ] = None,
    device: Annotated[str, typer.Option(help="One of those that 'kernlet devices' lists.")] = "cpu",
    top: Annotated[int, typer.Option(min=1, help="How many classes to print.")] = 5,
    mean: Annotated[
        str | None, typer.Option(help="Subtracted from pixels of 0 to 255: one number, or R,G,B.")
    ] = None,
    std: Annotated[str | None, typer.Option(help="Divides them after that: one number, or R,G,B.")] = None,
    size: Annotated[
        int | None,
        typer.Option(min=1, max=16384, help="The height and width, if the model leaves them open."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="On the CPU. By default, one a core.")] = None,
    save: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the outputs to this .npz file.")
    ] = None,
) -> None:
    """Run a model on a picture, and print the best classes."""
    means, deviations = _numbers("--mean", mean), _numbers("--std", std)
    if deviations and min(deviations) < 1:
        raise typer.BadParameter(
            f"got {std}, expected 1 or more: pixels run from 0 to 255", param_hint="--std"
        )
    is_array = image.suffix.lower() == ".npy"
    if is_array and (means or deviations or size):
        raise typer.BadParameter("--mean, --std and --size are for pictures; a .npy file goes in as it is")
    program = load(model, device=device, threads=threads)
    if len(program.inputs) != 1:
        raise ValidationError(f"got a model with the inputs {list(program.inputs)}, expected one input")
    ((name, info),) = program.inputs.items()
    if is_array:
        data = _read_array(image, info)
    else:
        data = pictures.as_input(pictures.read_picture(image), info, size, means, deviations)
    results = program.run({name: data})
    if save:
        _save(save, results)
    _show({name: _real(results[name], info) for name, info in program.outputs.items()}, labels, top)


def _numbers(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return np.asarray_chkfinite(text.split(","), np.float64).tolist()
    except ValueError:
        raise typer.BadParameter(
            f"got {text!r}, expected numbers between commas", param_hint=option
        ) from None


def _read_array(path: Path, info: TensorInfo) -> np.ndarray:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file)
    except (OSError, ValueError, MemoryError) as error:
        raise ValidationError(f"cannot read {path} as a .npy file: {error}") from None
    if array.dtype.kind == info.dtype.kind == "f":  # NumPy saves float64 unless told otherwise
        array = array.astype(info.dtype)
    return array[None] if array.ndim == len(info.shape) - 1 else array


def _save(path: Path, results: Mapping[str, np.ndarray]) -> None:
    try:
        np.savez(path, **results)  # type: ignore[arg-type]
    except OSError as error:
        raise ValidationError(f"cannot write {path}: {error.strerror}") from None


def _real(stored: np.ndarray, info: TensorInfo) -> np.ndarray:
    values = stored.astype(np.float64)
    if info.quant is None:
        return values
    along = [1] * values.ndim
    if info.quant.axis is not None:
        along[info.quant.axis] = -1
    return (values - np.reshape(info.quant.zero_point, along)) * np.reshape(info.quant.scale, along)


def _show(outputs: Mapping[str, np.ndarray], labels: Path | None, top: int) -> None:
    """A single vector holds the scores of classes. Other outputs are summarised."""
    first, *others = outputs.values()
    if not others and first.size in first.shape:
        scores = first.ravel()
        names = read_labels(labels, scores.size) if labels else [""] * scores.size
        best = np.argsort(-scores, kind="stable")[:top]
        show_table([*filter(None, [names[i]]), f"{scores[i]:.4f}", f"class {i}"] for i in best)
    elif labels:
        shapes = ", ".join(str(list(values.shape)) for values in outputs.values())
        raise ValidationError(f"got --labels for outputs of shape {shapes}, expected one vector of scores")
    else:
        rows = (
            [name, str(list(x.shape)), f"{x.min(initial=math.inf):.4g}", f"{x.max(initial=-math.inf):.4g}"]
            for name, x in outputs.items()
        )
        show_table(rows, ["Output", "Shape", "Least", "Greatest"])

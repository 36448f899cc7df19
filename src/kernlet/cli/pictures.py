"""From a picture file to a model's input."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from kernlet.cli.terminal import note
from kernlet.core.errors import ValidationError
from kernlet.core.info import TensorInfo

_MODES = {1: "L", 3: "RGB"}  # by the number of channels
_FROM_PHONES = (".heic", ".heif")
_IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_note_once = functools.cache(note)


def suffixes() -> set[str]:
    """With those of phones, which Pillow cannot read: they deserve a message."""
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return readable - {".h5", ".hdf", ".mpeg", ".mpg"} | {*_FROM_PHONES}


def read_picture(path: Path) -> Image.Image:
    """In 8-bit RGB, as a viewer shows it: upright, with white behind what is transparent."""
    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
    except Image.UnidentifiedImageError:
        wanted = "a JPEG or PNG copy" if path.suffix.lower() in _FROM_PHONES else "a picture or a .npy file"
        raise ValidationError(f"cannot read {path}: expected {wanted}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValidationError(f"cannot read {path}: {error}") from None
    if picture.mode == "F":
        raise ValidationError(f"got floating-point pixels in {path}, expected 8 or 16 bits, or a .npy file")
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit greys, not scale them
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).clip(0, 255).astype(np.uint8))
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def as_input(
    picture: Image.Image,
    info: TensorInfo,
    side: int | None,
    mean: Sequence[float] | None,
    deviation: Sequence[float] | None,
) -> np.ndarray:
    """Resizes the whole picture. A size that the model leaves open is `side`, or else the picture's own."""
    channels_first = _has_channels_first(info)
    channels, *extents = info.shape[-3:] if channels_first else (info.shape[-1], *info.shape[-3:-1])
    height, width = (
        extent if isinstance(extent, int) and not side else side or own
        for extent, own in zip(extents, picture.size[::-1], strict=True)
    )
    resized = picture.convert(_MODES[int(channels)]).resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(resized).reshape(height, width, -1)
    if mean or deviation:
        values = _normalized(pixels, info, mean or [0], deviation or [1])
    elif info.dtype.itemsize == 1:
        values = pixels.astype(np.int16) + np.iinfo(info.dtype).min
    elif info.dtype.kind in "iu" and info.quant is None:
        values = pixels
    else:
        # Channels come first in models from PyTorch, whose classifiers share ImageNet's statistics.
        guess = _IMAGENET if channels_first and channels == 3 else ((0,), (255,))
        _note_once("assuming --mean {} --std {}".format(*(",".join(map(str, one)) for one in guess)))
        values = _normalized(pixels, info, *guess)
    values = values.transpose(2, 0, 1) if channels_first else values
    return (values[None] if len(info.shape) == 4 else values).astype(info.dtype)


def _has_channels_first(info: TensorInfo) -> bool:
    if len(info.shape) in (3, 4) and info.dtype != bool:
        if info.shape[-1] in _MODES:
            return False
        if info.shape[-3] in _MODES:
            return True
    raise ValidationError(
        f"got a picture for a model that takes {info.dtype}{list(info.shape)}, expected such a .npy file"
    )


def _normalized(
    pixels: np.ndarray, info: TensorInfo, mean: Sequence[float], deviation: Sequence[float]
) -> np.ndarray:
    """(pixel - mean) / deviation, stored as the model stores it."""
    for option, numbers in (("--mean", mean), ("--std", deviation)):
        if len(numbers) not in (1, pixels.shape[-1]):
            raise ValidationError(
                f"got {len(numbers)} numbers for {option}, expected one, or one for each of "
                f"{pixels.shape[-1]} channels"
            )
    values = (pixels - np.asarray(mean, np.float64)) / deviation
    if info.dtype.kind not in "iu":
        return values
    steps = np.rint(values / info.quant.scale) + info.quant.zero_point if info.quant else np.rint(values)
    return steps.clip(np.iinfo(info.dtype).min, np.iinfo(info.dtype).max)

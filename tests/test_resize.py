"""Resizing, against a matrix of weights for each axis."""

import itertools

import numpy as np
import pytest
from harness import Case, Quantized, check, each, floats, integers, quantized, refused

import kernlet as kl


def sources(old, new, scale, coordinates, region):
    position = np.arange(new)
    centred = (position + 0.5) / scale - 0.5
    fraction = position / (new - 1) if new > 1 else np.full(1, 0.5)
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (old - new / scale) / 2,
        "pytorch_half_pixel": centred * (new > 1),
        "tf_half_pixel_for_nn": centred + 0.5,
        "asymmetric": position / scale,
        "align_corners": fraction * (old - 1) * (new > 1),
        "tf_crop_and_resize": (region[0] + fraction * (region[1] - region[0])) * (old - 1),
    }[coordinates]


def reference(
    x, size=None, scale=None, mode="nearest", coordinates="half_pixel", rounding="round_prefer_floor", **rest
):
    """Resizes the last two axes."""
    x, a = x.astype(np.float64), rest.get("cubic_coefficient", -0.75)
    outside = np.zeros((), bool)
    for axis in (-2, -1):
        old = x.shape[axis]
        new = size[axis] if size else int(old * scale[axis])
        factor = new / old if size else scale[axis]
        at = sources(old, new, factor, coordinates, rest.get("region", [(0, 1)] * 2)[axis])[:, None]
        places = np.arange(-40, old + 40)  # those outside repeat the edge
        distance = abs(places - at) * (min(factor, 1) if rest.get("antialias") else 1)
        if mode == "nearest":
            rounded = {
                "floor": np.floor(at),
                "ceil": np.ceil(at),
                "round_prefer_floor": np.ceil(at - 0.5),
                "round_prefer_ceil": np.floor(at + 0.5),
            }
            weights = 1.0 * (places == rounded[rounding])
        elif mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
            weights = np.select([distance <= 1, distance < 2], [near, far])
        if rest.get("exclude_outside"):
            weights *= (places >= 0) & (places < old)
        weights /= weights.sum(1, keepdims=True)
        x = np.moveaxis(np.moveaxis(x, axis, -1)[..., places.clip(0, old - 1)] @ weights.T, -1, axis)
        outside = np.logical_or.outer(outside, ((at < 0) | (at > old - 1)).ravel())
    return np.where(outside & (coordinates == "tf_crop_and_resize"), rest.get("extrapolation", 0), x)


def case(varying=False, **arguments):
    again = [[floats(1, 3, 16, 4)], [floats(1, 3, 4, 32)]] if varying else []
    name = " ".join(map(str, arguments.values()))
    return Case(
        name,
        lambda x: kl.resize(x, **arguments),
        [floats(2, 3, 8, 16)],
        lambda x: np.float32(reference(x, **arguments)),
        atol=1e-5,
        again=again,
    )


CROP = {"coordinates": "tf_crop_and_resize", "region": [(0.25, 1.3), (-0.2, 0.6)], "extrapolation": 9}
CASES = [
    case(varying=True, scale=(2, 3)),
    case(size=(5, 37), coordinates="asymmetric", rounding="floor"),
    case(varying=True, scale=(2, 1.5), mode="linear"),
    case(size=(13, 7), mode="cubic", exclude_outside=True, cubic_coefficient=-0.5),
    case(varying=True, size=(3, 5), mode="linear", antialias=True),
    case(size=(6, 9), mode="linear", **CROP),
    Case(
        "pixels",
        lambda x: kl.resize(x, (7, 9), mode="cubic"),
        [integers(1, 3, 4, 5, dtype="uint8")],
        lambda x: np.uint8(np.rint(reference(x, (7, 9), mode="cubic")).clip(0, 255)),
    ),
    Case(
        "quantized, channels last",
        lambda x: kl.resize(x, scale=2, mode="linear", layout="NHWC"),
        [quantized(1, 4, 5, 19, zero_point=70)],
        lambda x: Quantized.of(
            np.moveaxis(reference(np.moveaxis(x.real, 3, 1), scale=(2, 2), mode="linear"), 1, 3),
            x.quant,
            "uint8",
        ),
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "asymmetric",
    "align_corners",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@each(
    [
        *(
            case(scale=(0.5, 2), coordinates=one, rounding=rule)
            for one, rule in itertools.product(COORDINATES, ROUNDINGS)
        ),
        *(case(scale=(0.2, 1.7), coordinates=one, mode="linear") for one in COORDINATES),
        case(scale=(0.4, 1.3), mode="cubic", antialias=True),
        case(size=(1, 7), **CROP),
    ]
)
def test_every_mode(case):
    check(case, kl.device("cpu"))


@pytest.mark.parametrize(("policy", "shape"), [("not_larger", (3, 6)), ("not_smaller", (6, 12))])
def test_keeping_the_aspect_ratio(policy, shape):
    x = floats(8, 16)
    resized = kl.resize(x, (6, 6), keep_aspect=policy, mode="linear")
    np.testing.assert_allclose(resized, reference(x, shape, mode="linear"), atol=1e-6)


def test_refusals():
    x = floats(1, 1, 4, 4)
    refused(kl.resize, x, match="expected one of them")
    refused(lambda x: kl.resize(x, (2, 2, 2)), x, match="an entry for each")
    refused(lambda x: kl.resize(x, scale=0), x, match="positive")
    refused(lambda x: kl.resize(x, 2, mode="area"), x, match="'cubic'")
    refused(lambda x: kl.resize(x, 2), floats(1, 1, 0, 4), match="empty")

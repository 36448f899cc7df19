"""Pooling, against a loop over the windows."""

import numpy as np
import scipy.ndimage
from harness import Case, Quantized, check, each, floats, integers, quantized, refused

import kernlet as kl


def over_windows(combine, x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    """`combine` gets a window's elements [N, C, n], their places in the plane, and its size with padding."""
    per_axis = (
        np.broadcast_to(n, x.ndim - 2) for n in (kernel_size, stride or kernel_size, padding, dilation)
    )
    axes = []
    for length, taps, step, pad, gap in zip(x.shape[2:], *per_axis, strict=True):
        room = length + 2 * pad - (taps - 1) * gap - 1
        starts = range(-pad, min(room - pad + (step if ceil_mode else 1), length), step)
        windows = [start + gap * np.arange(taps) for start in starts]
        axes.append([(one[(one >= 0) & (one < length)], np.sum(one < length + pad)) for one in windows])
    planes, results = x.reshape(*x.shape[:2], -1), []
    for window in np.ndindex(*map(len, axes)):
        inside, counted = zip(*(axis[i] for axis, i in zip(axes, window, strict=True)), strict=True)
        places = np.ravel_multi_index(np.ix_(*inside), x.shape[2:]).ravel()
        results.append(combine(planes[..., places], places, np.prod(counted)))
    return np.stack(results, -1).reshape(*x.shape[:2], *map(len, axes))


def largest(x, **window):
    return over_windows(lambda values, *_: values.max(-1), x, **window)


def mean(x, count_include_pad=True, **window):
    return over_windows(
        lambda values, places, size: (
            values.sum(-1, np.float64) / (size if count_include_pad else len(places))
        ),
        x,
        **window,
    )


def max_case(name, x, again=(), **window):
    def expected(x):
        return largest(x, **window), over_windows(
            lambda values, places, _: places[values.argmax(-1)], x, **window
        )

    function = getattr(kl, f"max_pool{x.ndim - 2}d")
    return Case(name, lambda x: function(x, return_indices=True, **window), [x], expected, again=again)


def mean_case(name, x, again=(), **window):
    function = getattr(kl, f"avg_pool{x.ndim - 2}d")
    return Case(
        name,
        lambda x: function(x, **window),
        [x],
        lambda x: mean(x, **window).astype(x.dtype),
        atol=1e-6,
        again=again,
    )


def line(*values):
    return np.float32([[values]])


SIZES = [[floats(1, 3, 6, 9)], [floats(2, 3, 2, 2)]]
RESULT = kl.Quant(0.02, 100)
with_nan = floats(1, 2, 33)
with_nan[..., ::7] = np.nan

CASES = [
    Case(
        "long rows of planes",
        lambda x: kl.max_pool2d(x, (1, 5), (1, 2), (0, 2)),
        [floats(1, 2, 3, 71, low=-2, high=-1)],
        lambda x: scipy.ndimage.maximum_filter1d(x, 5, mode="nearest")[..., ::2],
    ),
    max_case(
        "max of any size", floats(2, 3, 7, 8), SIZES, kernel_size=3, stride=2, padding=1, ceil_mode=True
    ),
    max_case("max keeps NaN", with_nan, kernel_size=3, stride=1),
    max_case(
        "max ties and padding",
        np.full((1, 2, 5, 5), -128, np.int8),
        kernel_size=(2, 3),
        padding=1,
        dilation=(2, 1),
    ),
    max_case("max 3-D", floats(1, 2, 5, 6, 4, dtype="float16"), kernel_size=(2, 3, 2), stride=2),
    mean_case(
        "mean of any size", floats(2, 3, 7, 8), SIZES, kernel_size=3, stride=2, padding=1, ceil_mode=True
    ),
    mean_case(
        "mean dilated",
        floats(1, 5, 19),
        kernel_size=4,
        stride=3,
        padding=2,
        dilation=2,
        count_include_pad=False,
    ),
    mean_case("mean 3-D", floats(1, 2, 5, 4, 6), kernel_size=2, ceil_mode=True),
    Case(
        "quantized max, channels last",
        lambda x: kl.max_pool2d(x, 3, 2, "same", layout="NHWC"),
        [quantized(1, 7, 7, 19, zero_point=9)],
        lambda x: Quantized(
            largest(x.stored.transpose(0, 3, 1, 2), kernel_size=3, stride=2, padding=1).transpose(0, 2, 3, 1),
            x.quant,
        ),
        steps=0,
    ),
    Case(
        "quantized mean",
        lambda x: kl.avg_pool2d(x, 3, 2, 1, quant=RESULT),
        [quantized(1, 3, 8, 9, zero_point=120)],
        lambda x: Quantized.of(mean(x.real, kernel_size=3, stride=2, padding=1), RESULT, "uint8"),
    ),
    Case(
        "norms",
        lambda x: (kl.lp_pool2d(x, 2, 2), kl.lp_pool1d(x[:, :, 0], 3, 2, 1), kl.lp_pool3d(x[None], 1, 2)),
        [floats(2, 2, 4, 6)],
        lambda x: (
            np.float32(np.sqrt(4 * mean(x**2, kernel_size=2))),
            np.float32(np.cbrt(2 * mean(abs(x[:, :, 0]) ** 3, kernel_size=2, stride=1))),
            np.float32(8 * mean(abs(x[None]), kernel_size=2)),
        ),
        rtol=1e-5,
    ),
    Case(
        "global",
        lambda x: (kl.global_max_pool(x), kl.global_avg_pool(x), kl.global_lp_pool(x)),
        [floats(2, 3, 7, 8)],
        lambda x: tuple(f(x, axis=(2, 3), keepdims=True) for f in (np.max, np.mean, np.linalg.norm)),
        atol=1e-6,
        again=SIZES,
    ),
    # Faults that other libraries shipped
    Case(
        "narrow accumulator",
        lambda x: kl.avg_pool2d(x, 33, 1),
        [np.full((1, 1, 33, 34), 200, np.uint8)],
        np.full((1, 1, 1, 2), 200, np.uint8),
    ),
    Case(
        "ceil mode",
        lambda x: kl.avg_pool1d(x, 3, 2, 1, ceil_mode=True),
        [line(3, 6, 9, 12)],
        line(3, 9, 6),
        rtol=2e-7,
    ),
    Case("counted padding", lambda x: kl.avg_pool1d(x, 3, 1, 1), [line(3, 6, 9)], line(3, 6, 5), rtol=2e-7),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


def test_direct_calls():
    for shape in [(2, 3, 4, 4), (3, 5, 9, 6)]:
        x = floats(*shape)
        np.testing.assert_array_equal(kl.max_pool2d(x, 2), largest(x, kernel_size=2))
        np.testing.assert_allclose(kl.avg_pool2d(x, 4), mean(x, kernel_size=4), atol=1e-6)


def test_refusals():
    x = floats(1, 2, 4, 4)
    refused(lambda x: kl.max_pool2d(x, 5), x, match="max_pool2d: .*expected it to fit")
    refused(lambda x: kl.max_pool2d(x, 0), x, match="kernel_size=0")
    refused(lambda x: kl.max_pool1d(x, 2), x, match="expected 3 axes")
    refused(lambda x: kl.lp_pool2d(x, 0, 2), x, match="norm_type=0")
    refused(kl.global_avg_pool, integers(1, 2, 4), match="got int32")

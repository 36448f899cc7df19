"""The GPU loop nests at the shapes and limits where they change their ways."""

import dataclasses
from functools import partial

import numpy as np
import pytest
from conftest import GPUS, limited_device
from harness import Case, check, each, floats, integers

import kernlet as kl
from kernlet.kernels.gpu import tiles
from kernlet.kernels.gpu.tiles import Tile


def exact(function):
    """`function` in float64, for float32 results."""
    return lambda *arrays: function(*(x.astype(np.float64) for x in arrays)).astype(np.float32)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def convolve(x, w, stride=1, pad=0, groups=1):
    """NCHW by OIHW."""
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *part, optimize=True) for part in parts], 1)


def rows(dtype):
    """Operands whose rows are shorter and longer than a vector, and no multiple of one."""
    shapes = [(3, 5, 37), (2, 7, 3), (4, 2, 16), (5, 3, 1001)]
    return [[integers(*shape, dtype=dtype), integers(shape[1], 1, dtype=dtype)] for shape in shapes]


def reduction(name, axis, make, shapes, **tolerance):
    first, *again = ([make(*shape)] for shape in shapes)

    def expected(x):
        function = getattr(np, name)
        return exact(lambda x: function(x, axis))(x) if name == "sum" and tolerance else function(x, axis)

    label = f"{name}-{axis}-{first[0].dtype}-{len(shapes)}"
    return Case(label, lambda x: getattr(kl, name)(x, axis), first, expected, again=again, **tolerance)


def positive(*shape):
    return floats(*shape, low=0)


def octets(*shape):
    return integers(*shape, dtype="uint8")


def convolution(x_shape, w_shape, stride=1, pad=0, groups=1):
    return Case(
        f"conv-{x_shape}-{w_shape}",
        lambda x: kl.conv2d(x, floats(*w_shape), stride=stride, padding=pad, groups=groups),
        [floats(*x_shape)],
        exact(lambda x: convolve(x, floats(*w_shape), stride, pad, groups)),
        atol=1e-4,
    )


def separable(stride, quant):
    """A depthwise convolution and a pointwise one, which a large card does in one launch."""
    weights = [floats(80, 3, 3, 1), floats(24, 1, 1, 80)]
    if quant:
        weights = [kl.tensor((w * 100).astype(np.int8), quant=kl.Quant(0.01)) for w in weights]

    def network(x):
        x = kl.quantize(x, quant, "int8") if quant else x
        x = kl.conv2d(x, weights[0], floats(80), stride, 1, groups=80, layout="NHWC", activation="relu")
        x = kl.conv2d(x, weights[1], layout="NHWC")
        return kl.dequantize(x) if quant else x

    x = floats(2, 9, 7, 80)
    expected = lambda x: kl.configure(network, kl.TensorInfo(x.shape))(x)  # noqa: E731
    return Case(f"separable-{stride}-{bool(quant)}", network, [x], expected, atol=0.051 if quant else 1e-5)


def blocks(quant, side, channels):
    """Inverted residual blocks, whose pointwise layers a large card chains. The CPU is the reference."""

    def layer(x, *shape, **options):
        w = floats(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))
        w = kl.tensor((w * 100).astype(np.int8), quant=kl.Quant(0.01)) if quant else w
        return kl.conv2d(x, w, floats(shape[0]), layout="NHWC", **options)

    def network(x):
        wide, narrow = channels
        x = layer(kl.quantize(x, quant, "int8") if quant else x, narrow, 1, 1, 16)
        for _ in range(2):
            y = layer(x, wide, 1, 1, narrow, activation="relu")
            x = x + layer(layer(y, wide, 3, 3, 1, padding=1, groups=wide), narrow, 1, 1, wide)
        return kl.dequantize(x) if quant else x

    x = floats(1, side, side, 16)
    expected = lambda x: kl.configure(network, kl.TensorInfo(x.shape))(x)  # noqa: E731
    return Case(f"blocks-{side}-{bool(quant)}", network, [x], expected, atol=0.151 if quant else 1e-5)


def product(make, first, *again, **tolerance):
    operands = [[make(m, k), make(k, n)] for m, k, n in (first, *again)]
    expected = exact(np.matmul) if tolerance else lambda a, b: a.astype(np.int32) @ b.astype(np.int32)
    label = f"matmul-{operands[0][0].dtype}-{first}"
    return Case(label, kl.matmul, operands[0], expected, again=operands[1:], **tolerance)


def normalization(over, layout):
    """The CPU is the reference, at a size where windows slide and at one where they do not."""

    def lrn(x):
        return kl.lrn(x, alpha=1.0, over=over, layout=layout)

    return Case(
        f"lrn-{over}-{layout}",
        lrn,
        [floats(70, 19, 21, 43)],
        lrn,
        1e-5,
        again=[[floats(2, 3, 4, 5)], [floats(71, 9, 20, 48)]],
    )


def sliding(label, function, x, **tolerance):
    return Case(f"sliding-{label}", function, [x], function, **tolerance)


def ties(*shape):
    """Halves among which the best comes often, with both zeros and a few NaNs of either sign."""
    x = np.float16([-np.inf, -2, -0.0, 0.0, 6e-8, np.inf])[integers(*shape, low=0, high=5)]
    x[0], x[1] = np.minimum(x[0], 0), np.maximum(x[1], 0)
    x.flat[-9::-4001], x.flat[-5::-3001] = np.nan, -np.nan
    return x


SHAPES = [(3, 5, 37), (2, 70, 3), (2, 3, 20011), (9001, 2, 17), (2, 5003, 33)]
CASES = [
    *(Case(f"rows-{t}", kl.subtract, rows(t)[0], np.subtract, again=rows(t)[1:]) for t in ("uint8", "int32")),
    *(
        Case(f"transpose-{x.shape}", lambda x: kl.permute_dims(x, (2, 0, 1)), [x], x.transpose(2, 0, 1))
        for x in (floats(3, 37, 21), octets(40, 100, 19))
    ),
    Case("rows-fixed", kl.subtract, rows("int16")[-1], np.subtract),
    *(reduction("sum", axis, positive, SHAPES, rtol=2e-6) for axis in (0, 1, 2, None, (0, 2))),
    *(reduction(name, axis, octets, SHAPES) for name in ("sum", "argmax") for axis in (1, 2)),
    *(reduction("sum", axis, positive, [(300, 128)], rtol=2e-6) for axis in (0, 1)),
    Case(
        "extremes of negated integers",
        lambda x: (kl.max(-x, 1), kl.min(-x, 1)),
        [integers(40, 3, low=-9, high=9)],
        lambda x: ((-x).max(1), (-x).min(1)),
    ),
    reduction("argmin", None, octets, [(300, 1001)]),
    *(
        Case(
            f"softmax-{axis}",
            lambda x, axis=axis: kl.softmax(x, axis),
            [floats(3, 5, 37)],
            exact(lambda x, axis=axis: softmax(x, axis)),
            rtol=1e-5,
            again=[[floats(2, 300, 3)], [floats(7, 2, 1001)]],
        )
        for axis in (1, 2)
    ),
    *(normalization(over, layout) for over in ("channels", "plane") for layout in ("NCHW", "NHWC")),
    *(
        sliding(
            over, partial(kl.lrn, size=4, alpha=1.0, over=over), floats(9, 11, 45, 37).astype("f2"), rtol=2e-3
        )
        for over in ("channels", "width", "plane")
    ),
    sliding("bytes", lambda x: kl.max_pool2d(x, 3, stride=1, padding=1), octets(5, 30, 41, 43)),
    sliding("unpadded", lambda x: kl.max_pool2d(x, 3, stride=1), octets(5, 30, 41, 43)),
    *(reduction(name, axis, ties, SHAPES) for name, axis in (("argmax", 1), ("argmin", 2))),
    product(floats, (17, 33, 19), (1, 1000, 5), (130, 7, 70), atol=1e-4),
    product(floats, (260, 72, 136), atol=1e-4),
    product(floats, (1, 512, 10), atol=1e-4),
    product(lambda *shape: integers(*shape, dtype="int8"), (9, 48, 22)),
    convolution((2, 3, 17, 19), (5, 3, 3, 3), stride=2, pad=1),
    convolution((1, 32, 7, 7), (24, 32, 3, 3), pad=1),
    convolution((2, 6, 9, 9), (6, 1, 3, 3), pad=1, groups=6),
    convolution((1, 8, 9, 9), (8, 1, 5, 5), stride=2, pad=2, groups=8),
    convolution((2, 12, 5, 5), (16, 6, 1, 1), groups=2),
]


@each(CASES)
def test_case(case, gpu):
    check(case, gpu)


@pytest.fixture(params=GPUS)
def card(request):
    """A device that claims many compute units, and so gets the kernels of a large card."""
    device = limited_device(request.param, "group_size=256")
    device.target = dataclasses.replace(device.target, compute_units=16, registers=128, stretch_bytes=16384)
    return device


@each(
    [
        product(floats, (70, 44, 50), (400, 100, 300), (1601, 36, 1500), (1500, 35, 1602), atol=1e-4),
        product(lambda *shape: integers(*shape, dtype="int8"), (300, 272, 260)),
        Case(
            "long-rows",
            kl.subtract,
            [octets(40001, 55), octets(55)],
            np.subtract,
            again=[[octets(7, 19), octets(19)]],
        ),
        Case("long-rows-fixed", kl.subtract, [octets(40001, 55), octets(55)], np.subtract),
        product(floats, (1601, 64, 1500), (1601, 0, 1500), atol=1e-4),
        *(separable(stride, quant) for stride, quant in ((1, None), (2, None), (1, kl.Quant(0.05, 3)))),
        *(
            blocks(*way)
            for way in [(None, 7, (272, 10)), (None, 29, (48, 24)), (kl.Quant(0.05, 3), 9, (96, 16))]
        ),
        convolution((1, 36, 29, 27), (70, 36, 3, 3), pad=1),
        convolution((1, 200, 7, 7), (64, 200, 3, 3), stride=2, pad=1),
    ]
)
def test_kernels_of_large_cards(case, card):
    check(case, card)


@pytest.mark.parametrize("tile", [Tile(8, 4, 16, 8, 1, 4), Tile(8, 2, 16, 16, 1, 2), Tile(4, 1, 8, 4, 4, 4)])
def test_tiles_that_transpose(tile, card, monkeypatch):
    if tile.shared_words * 4 > card.target.shared_bytes:
        tile = tile._replace(staged_steps=2)
    monkeypatch.setattr(tiles, "ranked", lambda *_: [tile])
    check(product(floats, (131, 77, 45), (5, 0, 9), (260, 128, 132), atol=1e-4), card)


@pytest.mark.parametrize("length", [5, 300_000])
def test_repeated_calls_on_arrays_keep_their_results(length, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "shares_host_memory", False, raising=False)
    program = kl.configure(lambda x: (x + 1, x * 2), kl.TensorInfo((length,)), device=gpu)
    inputs = [floats(2 * length, seed=seed)[::2] for seed in range(4)]
    for x, results in zip(inputs, [program(x) for x in inputs], strict=True):
        np.testing.assert_array_equal(results, (x + 1, x * 2))
    with pytest.raises(kl.ValidationError, match="float64"):
        program(np.zeros(length))


def test_a_block_is_one_launch(card):
    case = blocks(None, 7, (48, 24))
    program = kl.configure(case.function, kl.TensorInfo(case.inputs[0].shape), device=card)
    assert len(program.bind(case.inputs).steps) == 3


@pytest.mark.parametrize("spec", GPUS)
@pytest.mark.parametrize("group_size", [32, 1])
def test_small_work_groups(spec, group_size):
    device = limited_device(spec, f"group_size={group_size},shared_bytes=16384")
    assert kl.sum(np.ones(1000, np.float32), device=device) == 1000
    ones = np.ones((17, 33), np.float32), np.ones((33, 19), np.float32)
    np.testing.assert_array_equal(kl.matmul(*ones, device=device), np.full((17, 19), 33))
    x = floats(5, 300)
    np.testing.assert_allclose(kl.softmax(x, device=device), softmax(x, -1), rtol=1e-5)


@pytest.mark.parametrize("spec", [spec for spec in GPUS if spec.startswith("gles")])
def test_weights_and_arena_may_exceed_a_storage_block(spec):
    device = limited_device(spec, "allocation_bytes=65536")
    weights = [floats(100, 100, seed=seed) for seed in range(3)]

    def network(x, matmul=kl.matmul):
        branches = [matmul(x, w) for w in weights]
        return matmul(branches[0], weights[1]) + matmul(branches[1], weights[0]) + branches[2] * branches[0]

    check(Case("", network, [floats(120, 100)], lambda x: network(x, np.matmul), atol=1e-3), device)


@pytest.mark.parametrize("shape", [(2**22,), (2**22, 2), (2, 2**22)])
def test_long_sums_stay_accurate(shape, gpu):
    total = kl.sum(np.full(shape, 0.1, np.float32), axis=shape.index(2**22), device=gpu)
    np.testing.assert_allclose(total, 419430.4, rtol=2e-5)


def test_narrow_sums_pass_32_bits(gpu):
    x = np.full(2**24 + 5, 255, np.uint8)
    assert kl.sum(x, device=gpu) == 255 * x.size
    quant = kl.Quant(1.0, 250)
    assert kl.mean(kl.tensor(x, device=gpu, quant=quant)).numpy() == 255
    x = np.full((70001, 8), -32768, np.int16)
    np.testing.assert_array_equal(kl.sum(x, axis=0, device=gpu), x.sum(0))


@pytest.mark.parametrize("spec", GPUS)
def test_a_long_product_is_right_or_refused(spec):
    device, a = limited_device(spec, "group_size=1"), np.ones((2, 2**19), np.float32)
    if device.target.max_loop_steps < 2**17:
        with pytest.raises(kl.Error, match="loop steps in one work-item"):
            kl.matmul(a, a.T, device=device)
    else:
        assert (kl.matmul(a, a.T, device=device) == 2**19).all()


def test_infinities_do_not_cancel(any_device):
    x = np.array([[np.inf], [2], [np.nan], [-np.inf]], np.float32)
    np.testing.assert_array_equal(kl.softmax(x, device=any_device).ravel(), [np.nan, 1, np.nan, np.nan])
    program = kl.configure(lambda x: (x - x, x + -x, x * 0, x / x), kl.TensorInfo(x.shape), device=any_device)
    wanted = [[np.nan, finite, np.nan, np.nan] for finite in (0, 0, 0, 1)]
    np.testing.assert_array_equal(np.squeeze(program(x)), wanted)

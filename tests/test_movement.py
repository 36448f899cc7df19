"""Operators that move, pick and make elements."""

import itertools

import numpy as np
import pytest
from conftest import limited_device
from harness import Case, Quantized, check, each, floats, integers, quantized, refused

import kernlet as kl

BOXES = [floats(2, 3, 4), floats(5, 3, 17), floats(1, 3, 2)]
BYTES = integers(3, 5, 7, dtype="uint8")
PAIRS = [(0, 1), (4, 2), (3, 9)]


def like_numpy(name, function, *inputs):
    """`function` takes the module, so that one expression serves as both. Each input is a set of its own."""
    first, *again = ([x] for x in inputs or BOXES)
    return Case(name, lambda x: function(kl, x), first, lambda x: function(np, x), again=again)


def depth_to_space(x, order, split):
    batch, _, height, width = x.shape
    return x.reshape(batch, *split, height, width).transpose(order).reshape(batch, -1, 2 * height, 2 * width)


def space_to_batch(x):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)])
    return np.concatenate([padded[..., row::2, column::3] for row in range(2) for column in range(3)])


def channel_scales(x, stored, scales, axis):
    return Quantized(
        stored, kl.Quant(np.array(x.quant.scale)[scales], np.array(x.quant.zero_point)[scales], axis)
    )


PER_CHANNEL = quantized(2, 3, 4, dtype="int8", scale=[0.1, 0.2, 0.3], zero_point=[1, 2, 3], axis=1)

CASES = [
    like_numpy("reshape after transpose", lambda m, x: m.reshape(m.permute_dims(x, (2, 0, 1)), (-1, 3))),
    like_numpy(
        "squeeze and broadcast",
        lambda m, x: m.broadcast_to(m.squeeze(m.expand_dims(x, (0, 2)), 0), (x.shape[0], 2, 3, x.shape[2])),
    ),
    like_numpy("concat", lambda m, x: m.concat([x, x[..., :1], -x], -1)),
    like_numpy("stack of bytes", lambda m, x: m.stack([x, m.flip(x)], 2), BYTES),
    like_numpy("unstack", lambda m, x: m.unstack(x, axis=1)),
    like_numpy("tile", lambda m, x: m.tile(x, (2, 1, 2, 3))),
    like_numpy("repeat", lambda m, x: (m.repeat(x, 3, -1), m.repeat(x, [2, 0, 1], 1))),
    like_numpy("basic indexing", lambda m, x: (x[-1, None, ::-2], x[..., 1:-1:3], x[1:, :, -2::-1])),
    like_numpy("triangles", lambda m, x: (m.tril(x, -1), m.triu(x, 2))),
    like_numpy("transpose of int64", lambda m, x: m.transpose(x), integers(3, 9, 5, dtype="int64")),
    *(
        like_numpy(f"pad {mode}", lambda m, x, mode=mode: m.pad(x, PAIRS, mode))
        for mode in ("constant", "reflect", "symmetric", "edge", "wrap")
    ),
    like_numpy("pad long rows", lambda m, x: m.pad(x, [(1, 0), (3, 90)], "reflect"), integers(3, 70)),
    Case(
        "pad and crop",
        lambda x, value: kl.pad(x, [(0, 0), (-1, 2), (3, -2)], value=value),
        [BYTES, np.uint8(7)],
        lambda x, value: np.pad(x[:, 1:, :-2], [(0, 0), (0, 2), (3, 0)], constant_values=value),
    ),
    Case("split", lambda x: kl.split(x, [1, -1, 2], -1), [BYTES], lambda x: tuple(np.split(x, [1, 5], -1))),
    Case(
        "slice",
        lambda x: kl.slice(x, [-1, 1], [-(2**63), 2**63 - 1], [-2, 1], [2, 0]),
        BOXES[:1],
        lambda x: x[1:, :, ::-2],
        again=[BOXES[1:2]],
    ),
    Case(
        "take",
        lambda x, i: kl.take(x, i, 1),
        [BYTES, np.int64([[4, -1], [0, -5]])],
        lambda x, i: np.take(x, i, 1),
    ),
    Case("take the ends", kl.take, [floats(2, 3), np.int32([5, -6])], lambda x, _: x.ravel()[[-1, 0]]),
    Case(
        "gather in batches",
        lambda x, i: kl.gather(x, i, 2, batch_dims=1),
        [BYTES, integers(3, 2, low=0, high=6)],
        lambda x, i: np.stack([part[:, own] for part, own in zip(x, i, strict=True)]),
    ),
    Case(
        "take_along_axis",
        lambda x, i: kl.take_along_axis(x, i, 1),
        [floats(1, 5, 7), integers(2, 9, 7, low=-5, high=4)],
        lambda x, i: np.take_along_axis(x, i, 1),
    ),
    Case(
        "gather_nd",
        lambda x, i: (kl.gather_nd(x, i), kl.gather_nd(x, i, 1)),
        [BYTES, np.int64([[2, 4], [-1, 0], [0, 1]])],
        lambda x, i: (x[*i.T], x[range(3), *i.T]),
    ),
    Case(
        "one_hot",
        lambda i: kl.one_hot(i, 3, 0),
        [np.int64([2, -1, 0, 3])],
        np.float32([[0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 0, 0]]),
    ),
    like_numpy("arange of a size", lambda m, x: m.arange(x.shape[2], 0, -3)),
    Case(
        "depth to space",
        lambda x: (kl.depth_to_space(x, 2), kl.depth_to_space(x, 2, mode="CRD")),
        [floats(2, 12, 3, 5)],
        lambda x: (
            depth_to_space(x, (0, 3, 4, 1, 5, 2), (2, 2, 3)),
            depth_to_space(x, (0, 1, 4, 2, 5, 3), (3, 2, 2)),
        ),
    ),
    Case(
        "space to batch",
        lambda x: kl.space_to_batch(x, (2, 3), [(1, 0), (0, 2)]),
        [floats(2, 3, 5, 4)],
        space_to_batch,
    ),
    Case(
        "quantized padding is a real zero",
        lambda x: kl.pad(x, 1),
        [quantized(3, 5, zero_point=9)],
        lambda x: Quantized.of(np.pad(x.real, 1), x.quant, "uint8"),
        steps=0,
    ),
    Case(
        "concat requantizes",
        lambda a, b: kl.concat([a, b], 1),
        [quantized(3, 5, scale=0.1, zero_point=9), quantized(3, 2, scale=0.03, zero_point=100)],
        lambda a, b: Quantized.of(np.hstack([a.real, b.real]), a.quant, "uint8"),
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


@each(
    [
        Case("transpose", kl.transpose, [PER_CHANNEL], lambda x: Quantized(x.stored.T, x.quant), steps=0),
        Case(
            "index",
            lambda x: x[1, :0:-1],
            [PER_CHANNEL],
            lambda x: channel_scales(x, x.stored[1, :0:-1], [2, 1], 0),
            steps=0,
        ),
        Case(
            "reshape",
            lambda x: kl.reshape(x, (1, 2, 3, 2, 2)),
            [PER_CHANNEL],
            lambda x: channel_scales(x, x.stored.reshape(1, 2, 3, 2, 2), ..., 2),
            steps=0,
        ),
        Case(
            "pad",
            lambda x: kl.pad(x, [(1, 0), (0, 0), (0, 2)]),
            [PER_CHANNEL],
            lambda x: Quantized.of(np.pad(x.real, [(1, 0), (0, 0), (0, 2)]), x.quant, "int8"),
            steps=0,
        ),
    ]
)
def test_scales_follow_their_axis(case):
    check(case, kl.device("cpu"))


def test_every_slice_follows_python_for_any_length():
    bounds = (None, -9, -2, 0, 1, 4)
    for step in (1, 2, -1, -3):
        keys = [slice(start, stop, step) for start, stop in itertools.product(bounds, bounds)]
        program = kl.configure(lambda x, keys=keys: [x[key] for key in keys], kl.TensorInfo(("n",), "int32"))
        for x in (np.arange(length, dtype=np.int32) for length in (0, 1, 3, 12)):
            assert [part.tolist() for part in program(x)] == [x[key].tolist() for key in keys]


def test_block_moves_undo_each_other():
    x = floats(2, 4, 6, 3)
    for mode in ("DCR", "CRD"):
        gathered = kl.space_to_depth(x, 2, mode=mode, layout="NHWC")
        np.testing.assert_array_equal(kl.depth_to_space(gathered, 2, mode=mode, layout="NHWC"), x)
    np.testing.assert_array_equal(
        kl.batch_to_space(space_to_batch(x[..., :5, :1]), (2, 3), [(1, 0), (0, 2)]), x[..., :5, :1]
    )


def test_direct_calls():
    x = floats(4, 1, 6)
    np.testing.assert_array_equal(kl.flatten(x, 1), x.reshape(4, 6))
    np.testing.assert_array_equal(kl.squeeze(x), x[:, 0])
    np.testing.assert_array_equal(kl.split(x, 3, 2), np.split(x, 3, 2))
    np.testing.assert_array_equal(kl.concat([x, x], None), np.concat([x, x], None))
    np.testing.assert_array_equal(kl.take(x, -2, 2), x[..., -2])
    np.testing.assert_array_equal(kl.pad(x, (1, 2), value=0.5), np.pad(x, (1, 2), constant_values=0.5))
    np.testing.assert_array_equal(kl.arange(0.5, 2, 0.25), np.arange(0.5, 2, 0.25))
    assert kl.reshape(floats(0, 3), (3, 0)).shape == (3, 0)


def test_concatenating_more_tensors_than_a_shader_can_bind(gpu):
    parts = [floats(3, 1 + i) for i in range(12)]
    np.testing.assert_array_equal(kl.concat(parts, 1, device=limited_device(gpu.kind)), np.hstack(parts))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: kl.reshape(x, (5, -1)), "as many elements"),
        (lambda x: kl.reshape(x, (-1, -1)), "at most one -1"),
        (lambda x: kl.squeeze(x, 0), "an axis of size 1"),
        (lambda x: kl.permute_dims(x, (0, 1)), "each axis once"),
        (lambda x: kl.broadcast_to(x, (2, 3, 5)), "1 or the same"),
        (lambda x: kl.concat([x, x[0]]), "differ only on axis 0"),
        (lambda x: kl.concat([x, kl.astype(x, "int32")]), "float32 and int32"),
        (lambda x: kl.concat([]), "at least one"),
        (lambda x: kl.split(x, 2, 1), "add up"),
        (lambda x: kl.tile(x, -1), "none below 0"),
        (lambda x: kl.pad(x, -2), "less cropping"),
        (lambda x: kl.pad(x, 1, "mirror"), "'reflect'"),
        (lambda x: x[2], "index 2 for an axis of size 2"),
        (lambda x: x[0, 0, 0, 0], "one index for each axis"),
        (lambda x: x[::0], "step of 0"),
        (lambda x: x[[0, 1]], "take"),
        (lambda x: kl.take(x, np.int64([0, -4]), 1), "index -4 for an axis of size 3"),
        (lambda x: kl.take(x, x), "float32 indices"),
        (lambda x: kl.gather_nd(x, np.int64([[0, 3]])), "index 3"),
        (lambda x: kl.depth_to_space(x[None], 2), "multiple of 4"),
        (lambda x: kl.arange(1, 5, 0), "other than 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(function, message):
    refused(function, BOXES[0], match=message)


def test_scales_that_cannot_follow_are_refused():
    refused(kl.flatten, PER_CHANNEL, match="axis 1", error=kl.UnsupportedError)

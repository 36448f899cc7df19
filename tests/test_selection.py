"""Operators whose result's size depends on the data, and random draws."""

import numpy as np
import pytest
from harness import floats, integers
from onnx_files import file, session

import kernlet as kl


def assert_equal(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


def test_nonzero(device):
    x = np.where(floats(4, 5, 6) > 0, floats(4, 5, 6), -0.0)
    x[0, 0, 0] = np.nan
    assert_equal(kl.nonzero(x, device=device), np.nonzero(x))
    assert_equal(kl.nonzero(kl.tensor(x[:3] * 0, device)), np.nonzero(x[:3] * 0))
    assert_equal(kl.nonzero(np.zeros((2, 0), bool), device=device), np.nonzero(np.zeros((2, 0))))


def test_the_zero_of_a_quantized_tensor_is_its_zero_point():
    assert_equal(kl.nonzero(kl.tensor(np.uint8([0, 7, 9]), quant=kl.Quant(1, 7))), [np.int64([0, 2])])


def test_a_selection_within_a_function(device):
    def positives(x):
        kept = kl.compress(kl.sum(x, axis=1) > 0, x, axis=0)
        return kl.exp(kept), kl.arange(kept.shape[0])

    info = kl.TensorInfo(("rows", 3), "float32")
    assert kl.validate(positives, info, device=device)
    program = kl.configure(positives, info, device=device)
    for x in (floats(9, 3), -abs(floats(4, 3))):
        values, numbers = program(x)
        np.testing.assert_allclose(values, np.exp(x[x.sum(1) > 0]), rtol=1e-6)
        assert numbers.tolist() == list(range(len(values)))


@pytest.mark.parametrize("dtype", ["int8", "float16", "bool"])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_unique(dtype, axis):
    x = integers(20, 2, dtype="int8", low=-1, high=2).astype(dtype)
    assert_equal([kl.unique(x, axis=axis)], [np.unique(x, axis=axis)])
    assert_equal(kl.unique(x, True, True, True, axis), np.unique(x, True, True, True, axis))


def test_unique_in_the_order_of_appearance():
    results = kl.unique(np.int32([5, 2, 5, 9, 2]), return_inverse=True, return_counts=True, sorted=False)
    assert [one.tolist() for one in results] == [[5, 2, 9], [0, 1, 0, 2, 1], [2, 2, 1]]


@pytest.mark.parametrize("centered", [False, True])
def test_suppression_is_onnx_runtimes(centered, device):
    text = f"""(float[B, N, 4] boxes, float[B, C, N] scores, int64 most, float overlap, float least) => (y) {{
        y = NonMaxSuppression<center_point_box={int(centered)}>(boxes, scores, most, overlap, least) }}"""
    oracle, random = session(file(text)), np.random.default_rng(0)
    for count, most, overlap, least in [
        (500, 999, 0.3, 0.1),
        (500, 20, 0.5, 0),
        (40, 3, 0, 0.5),
        (9, 0, 0.5, 0),
        (9, 5, 1, 2),
    ]:
        boxes = random.integers(0, 30, (2, count, 4)).astype("float32")
        scores = random.integers(0, 200, (2, 3, count)).astype("float32") / 200  # with ties
        inputs = [boxes, scores, np.array(most), np.array(overlap, "float32"), np.array(least, "float32")]
        expected = oracle.run(
            None, dict(zip(["boxes", "scores", "most", "overlap", "least"], inputs, strict=True))
        )
        assert_equal([kl.non_max_suppression(*inputs, centered=centered, device=device)], expected)


def test_suppression_of_one_class(device):
    boxes, scores = np.float32([[0, 0, 2, 2], [5, 5, 6, 6], [0, 0, 2, 3]]), np.float32([0.5, 0.1, 0.9])
    assert kl.non_max_suppression(boxes, scores, device=device).tolist() == [2, 1]
    with pytest.raises(kl.ValidationError, match="expected 0 to 1"):
        kl.non_max_suppression(boxes, scores, iou_threshold=np.float32(2), device=device)
    with pytest.raises(kl.ValidationError, match="got boxes"):
        kl.non_max_suppression(boxes, scores[:2], device=device)


def test_random_numbers(device):
    count = 100_000
    uniform, normal = (
        kl.random_uniform(count, 2, 4, seed=1, device=device),
        kl.random_normal(count, 1, 2, seed=1, device=device),
    )
    np.testing.assert_allclose(normal, kl.random_normal(count, 1, 2, seed=1), atol=1e-3)
    shares = np.linspace(0, 1, 11)
    np.testing.assert_allclose(np.quantile(uniform, shares), 2 + 2 * shares, atol=0.01)
    np.testing.assert_allclose(
        np.quantile(normal, [0.0228, 0.1587, 0.5, 0.8413, 0.9772]), [-3, -1, 1, 3, 5], atol=0.05
    )
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.01


def test_random_numbers_are_new_without_a_seed():
    first, second = (kl.random_uniform((100, 100), dtype="float16") for _ in range(2))
    assert (first != second).mean() > 0.99
    assert first.max() < 1


def test_repeated_suppression_gives_fresh_results():
    infos = kl.TensorInfo(("n", 4), "float32"), kl.TensorInfo(("n",), "float32")
    program = kl.configure(
        lambda boxes, scores: kl.non_max_suppression(boxes[None], scores[None, None], 2), *infos
    )
    boxes = np.float32([[0, 0, 2, 2], [5, 5, 6, 6], [0, 0, 2, 3]])
    results = [program(boxes[: len(scores)], np.float32(scores)) for scores in ([3, 2, 1], [1, 2, 3], [1])]
    assert [rows[:, 2].tolist() for rows in results] == [[0, 1], [2, 1], [0]]

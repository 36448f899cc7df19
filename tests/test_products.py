"""Matrix products and Einstein sums."""

import numpy as np
import pytest
from conftest import limited_device
from harness import LENGTHS, Case, Quantized, check, each, floats, integers, quantized, refused

import kernlet as kl

RESULT = kl.Quant(0.1, 5)
WEIGHT, BIAS = floats(21, 37, seed=1), floats(21)


def product(name, *shapes, again=()):
    inputs, *others = ([floats(*shape, seed=i) for i, shape in enumerate(pair)] for pair in (shapes, *again))
    return Case(name, kl.matmul, inputs, lambda a, b: np.asarray(a @ b), atol=2e-5, again=others)


def einsum(equation, *shapes):
    inputs = [floats(*shape, seed=i) for i, shape in enumerate(shapes)]
    return Case(
        equation,
        lambda *xs: kl.einsum(equation, *xs),
        inputs,
        lambda *xs: np.asarray(np.einsum(equation, *xs)),
        atol=1e-5,
    )


CASES = [
    product("any sizes", (5, 9), (9, 2), again=[((n, n + 1), (n + 1, 2 * n)) for n in (0, *LENGTHS)]),
    product("batches broadcast", (2, 1, 5, 7), (3, 7, 18)),
    product("vector times matrices", (7,), (3, 7, 4)),
    product("two vectors", (33,), (33,)),
    Case("nothing to sum", kl.matmul, [floats(3, 0), floats(0, 4)], np.zeros((3, 4), np.float32)),
    Case("int32 wraps", kl.matmul, [integers(3, 9), integers(9, 5)], np.matmul),
    Case("int64", kl.matmul, [integers(3, 9, dtype="int64"), integers(9, 5, dtype="int16")], np.matmul),
    Case(
        "float16 sums in float32",
        kl.matmul,
        [np.ones((2, 4100), np.float16), np.ones((4100, 3), np.float16)],
        np.full((2, 3), 4100, np.float16),
    ),
    Case(
        "linear",
        lambda x: kl.linear(x, WEIGHT, BIAS, activation="relu"),
        [floats(2, 3, 37)],
        lambda x: (x @ WEIGHT.T + BIAS).clip(0),
        atol=1e-5,
        again=[[floats(5, 1, 37)]],
    ),
    Case(
        "quantized with zero points on both sides",
        lambda a, b: kl.matmul(a, b, quant=RESULT),
        [quantized(2, 5, 19, scale=0.02, zero_point=130), quantized(19, 7, scale=0.01, zero_point=90)],
        lambda a, b: Quantized.of(a.real @ b.real, RESULT, "uint8"),
    ),
    Case(
        "fully connected per channel",
        lambda x, w, bias: kl.fully_connected(x, w, bias, quant=RESULT),
        [
            quantized(4, 30, dtype="int8", scale=0.02, zero_point=-3),
            quantized(3, 30, dtype="int8", scale=[0.01, 0.002, 0.005], axis=0),
            np.int32([9000, -20000, 7]),
        ],
        lambda x, w, bias: Quantized.of(x.real @ w.real.T + bias * 0.02 * w.quant.scale, RESULT, "int8"),
    ),
    Case(
        "floats times quantized weights",
        kl.linear,
        [floats(4, 30), quantized(3, 30, dtype="int8", scale=0.01)],
        lambda x, w: np.float32(x @ w.real.T),
        atol=1e-5,
    ),
    Case(
        "gemm transposed",
        lambda a, b, c: kl.gemm(a, b, c, alpha=0.5, beta=-2, transpose_a=True, transpose_b=True),
        [floats(7, 3), floats(5, 7), floats(3, 1)],
        lambda a, b, c: 0.5 * a.T @ b.T - 2 * c,
        atol=1e-5,
    ),
    einsum("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
    einsum("ij,jk,kl->li", (3, 4), (4, 5), (5, 2)),
    einsum("...ii->...i", (2, 4, 4)),
    # Faults that other libraries shipped
    Case(
        "products of bytes do not saturate",
        kl.matmul,
        [np.uint8([255, 255]), np.int8([127, 127])],
        np.array(64770, np.int32),
    ),
    Case(
        "zero points",
        lambda a, b: kl.matmul(a, b, quant=kl.Quant(1)),
        [Quantized(np.uint8([130, 120]), kl.Quant(1, 128)), Quantized(np.uint8([12, 7]), kl.Quant(1, 10))],
        Quantized(np.array(28, np.uint8), kl.Quant(1)),
        steps=0,
    ),
    Case(
        "gemm factors",
        lambda a, b, c: kl.gemm(a, b, c, alpha=2, beta=0.5),
        [np.float32([[1, 2]]), np.float32([[3], [4]]), np.float32([10])],
        np.float32([[27]]),
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


@each(
    [
        einsum("ij", (3, 4)),
        einsum("ji", (3, 4)),
        einsum("ii", (4, 4)),
        einsum("i,j", (3,), (4,)),
        einsum(",ab->b", (), (3, 4)),
        einsum("abc,cd->d", (2, 3, 4), (4, 5)),
        einsum("...ij, ...jk", (2, 1, 3, 4), (5, 4, 2)),
        einsum("ij,ij->i", (3, 1), (3, 4)),
        einsum("bnHw,bHwc->bcn", (2, 3, 4, 5), (2, 4, 5, 6)),
    ]
)
def test_more_equations(case):
    check(case, kl.device("cpu"))


def test_direct_calls(device):
    a, b = floats(3, 5), floats(5, 4)
    np.testing.assert_allclose(kl.matmul(a, b, device=device), a @ b, atol=1e-6)
    np.testing.assert_allclose(kl.einsum("ij,jk->ki", a, b, device=device), (a @ b).T, atol=1e-6)


@pytest.mark.parametrize("limit", [32, 1])
def test_small_work_groups(gpu, limit):
    device = limited_device(gpu.kind, f"group_size={limit}")
    result = kl.matmul(np.ones((17, 33), np.float32), np.ones((33, 19), np.float32), device=device)
    np.testing.assert_array_equal(result, np.full((17, 19), 33))


def test_refusals():
    refused(kl.matmul, floats(3, 4), floats(5, 2), match=r"matmul: got the shapes \(3, 4\) and \(5, 2\)")
    refused(kl.matmul, floats(), floats(5, 2), match="no scalar")
    refused(kl.matmul, floats(2, 3, 4), floats(3, 4, 2), match="broadcast")
    refused(kl.linear, floats(3, 4), floats(4, 2), match=r"expected \(..., I\) and \(O, I\)")
    refused(kl.gemm, floats(1, 4), floats(4, 2), floats(3, 2), match="broadcast")
    refused(lambda a: kl.gemm(a, a, alpha=0.5), integers(2, 2), match="alpha=0.5")
    for equation, message in [
        ("i+j", "one like"),
        ("ij,j", "1 tensors"),
        ("i", "per axis"),
        ("ij->k", "in an input"),
        ("ii", "equal sizes"),
    ]:
        refused(lambda a, equation=equation: kl.einsum(equation, a), floats(2, 3), match=message)


def test_a_product_leaves_subnormal_numbers_to_its_caller():
    ones = np.ones((4, 4), np.float32)
    assert kl.matmul(ones, ones)[0, 0] == 4
    tiny = np.float32([1e-40])
    assert (tiny + tiny).view(np.uint32) == 2 * tiny.view(np.uint32)
    assert kl.add(tiny, tiny).view(np.uint32) == 2 * tiny.view(np.uint32)

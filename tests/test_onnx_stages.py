"""Models of several stages: sizes that follow from data, branches, loops and random draws."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import floats
from onnx_files import assert_as_onnxruntime, file
from processes import run_python

import kernlet as kl

X = floats(5, 3)
ONE = np.int64(1)


def sizes(*numbers):
    return np.array(numbers, np.int64)


# Sizes

MASKED = """(float[N, 3] x) => (y, total) {
    e = Exp(x) mask = Greater(e, one) at = NonZero(mask) rows = Transpose(at) picked = GatherND(e, rows)
    total = ReduceSum(picked) twice = Add(picked, picked) y = ScatterND(x, rows, twice)
}"""


def test_masked_assignment_compiles_once(device, compilations):
    model = assert_as_onnxruntime(file(MASKED, one=np.float32(1)), device, [X], [-abs(X)], [X[:0]])
    compilations.clear()
    x = floats(700, 3)
    np.testing.assert_allclose(model(x)[0], np.where(x > 0, 2 * np.exp(x), x), rtol=1e-5)
    assert not compilations
    assert model.host_steps == ["nonzero"]


def test_a_warm_load_imports_no_reader_or_compiler(tmp_path, empty_cache):
    (path := tmp_path / "model.onnx").write_bytes(file(MASKED, one=np.float32(1)))
    code = f"""import sys, numpy, kernlet
print(kernlet.load({str(path)!r})(numpy.float32([[0, 9, 0]]))[1].size)
print([name for name in ("onnx", "llvmlite", "kernlet.graph") if name in sys.modules])"""
    run_python(code)
    assert run_python(code).split() == ["1", "[]"]


@pytest.mark.parametrize(
    ("nodes", "values"),
    [
        ("y = Reshape(x, n)", [(3, 5), (-1, 5), (0, -1), (15, 1)]),
        ("y = Slice(x, n, ends)", [(0, 1), (-2, -9), (9, 0)]),
        ("y = Slice(x, ends, n, axes, back)", [(0, 1), (-(2**63), -2)]),
        ("y = Tile(x, n)", [(2, 1), (0, 3)]),
        ("y = Pad(x, n, , first)", [(2, 1), (-1, 3), (0, -2)]),
        ("a, b = Split(x, n) y = Concat<axis=0>(b, a)", [(2, 3), (0, 5)]),
        ("s = ReduceSum(n) k = Abs(s) y, i = TopK<axis=0>(x, k)", [(2, 1), (-1, 0)]),
        ("a = Gather(n, zero) b = Gather(n, one) y = Range(a, b, one)", [(2, 7), (-3, 1), (4, 0)]),
        ("a = ReduceMin<keepdims=0>(x) f = Cast<to=1>(n) b = Gather(f, one) y = Range(a, b, step)", [(0, 4)]),
    ],
)
def test_sizes_from_data(nodes, values):
    weights = {"ends": sizes(4, 2**63 - 1), "axes": sizes(0, 1), "back": sizes(-1, -2), "first": sizes(0)}
    weights |= {"zero": np.int64(0), "one": ONE, "step": np.float32(0.7)}
    weights = {name: value for name, value in weights.items() if name in nodes}
    model = file(f"(float[N, 3] x, int64[2] n) => (y) {{ {nodes} }}", **weights)
    assert_as_onnxruntime(model, "cpu", *([X, sizes(*value)] for value in values))


@pytest.mark.parametrize(
    ("operator", "shape"),
    [("Reshape", (4, 4)), ("Reshape", (-3, -5)), ("Reshape", (-1, -1)), ("Expand", (-5, 3))],
)
def test_a_bad_size_from_data_is_an_error(operator, shape):
    model = kl.load(file(f"(float[N, 3] x, int64[2] n) => (y) {{ y = {operator}(x, n) }}"))
    with pytest.raises(kl.ValidationError, match=operator):
        model(X, sizes(*shape))


def test_what_is_known_of_a_shape_stays_known():
    text = "(float[N, 3] x, int64[1] n) => (y) { s = Shape(x) t = Concat<axis=0>(n, s) y = Expand(x, t) }"
    assert kl.load(file(text)).outputs["y"].shape[1:] == ("N", 3)


# Branches

BRANCH = """(float[N, 3] x, bool flag) => (y, z) {{
    d = Add(x, x)
    y, z = If(flag) <then_branch = a () => (t, u) {{ t = Neg(d) u = Identity(x) }},
        else_branch = b () => (e, f) {{ e = {} f = Identity(e) }}>
}}"""


def test_branches_of_different_shapes(device):
    calls = [[X, np.array(True)], [X, np.array(False)]]
    model = assert_as_onnxruntime(file(BRANCH.format("Transpose(d)")), device, *calls)
    for x, flag in calls:
        y, z = model(x, flag)
        assert not np.shares_memory(y, z) and not np.shares_memory(x, z)
        given = kl.tensor(x, device)
        results = model(given, flag)
        kl.abs(given, out=given)
        np.testing.assert_array_equal([one.numpy() for one in results], [y, z])
        outs = np.empty_like(y), kl.tensor(np.empty_like(z), device)
        model(x, flag, out=outs)
        np.testing.assert_array_equal([outs[0], outs[1].numpy()], [y, z])
    with pytest.raises(kl.ValidationError, match="for out="):
        model(X, np.array(True), out=outs)


@pytest.mark.parametrize("nodes", ["MatMul(x, x)", "Reshape(x, seven)"])
def test_a_branch_fails_only_if_it_is_taken(nodes):
    model = kl.load(file(BRANCH.format(nodes), seven=sizes(7, 7)))
    np.testing.assert_array_equal(model(X, np.array(True))[0], -2 * X)
    with pytest.raises(kl.ValidationError, match=nodes.partition("(")[0]):
        model(X, np.array(False))


SQUEEZE = """(float[N, 3] x) => (y) {{
    s = Shape<end=1>(x) single = Equal(s, one)
    r = If(single) <then_branch = a () => (t) {{ t = Squeeze(x, zero) }},
        else_branch = b () => (e) {{ e = Identity(x) }}>
    {}
}}"""


def test_branches_of_different_ranks_join_later():
    weights = {"one": ONE, "zero": sizes(0)}
    assert_as_onnxruntime(file(SQUEEZE.format("y = Flatten(r)"), **weights), "cpu", [X], [X[:1]])
    with pytest.raises(kl.UnsupportedError, match="differ in rank"):
        kl.load(file(SQUEEZE.format("y = Neg(r)"), **weights))


# Loops

GROWING = """(float[N, 3] x, int64 most, float limit) => (y, sums, numbers) {
    e = Exp(x) yes = Constant<value = bool {1}>()
    y, sums, numbers = Loop(most, yes, x) <body = step (int64 i, bool going, float[?, 3] rows) =>
            (bool again, float[?, 3] longer, float[1, 3] total, int64 number) {
        longer = Concat<axis=0>(rows, e) total = ReduceSum(longer, zero) number = Identity(i)
        top = ReduceMax<keepdims=0>(total) again = Less(top, limit)
    }>
}"""


def test_a_loop_with_a_growing_state_and_a_condition(device):
    calls = [[X, np.array(most), np.array(limit, np.float32)] for most, limit in [(7, 1e9), (99, 20), (1, 0)]]
    model = assert_as_onnxruntime(file(GROWING, zero=sizes(0)), device, *calls)
    y, sums, numbers = model(X, np.array(0), np.float32(1))
    np.testing.assert_array_equal(y, X)
    assert (sums.shape, numbers.shape) == ((0, 1, 3), (0,))
    with ThreadPoolExecutor(3) as threads:
        lengths = threads.map(lambda n: len(model(X, np.array(n), np.float32(1e9))[0]), range(12))
    assert list(lengths) == [5 + 5 * n for n in range(12)]


def test_steps_that_give_different_shapes_are_an_error():
    model = kl.load(file(GROWING.replace("Identity(i)", "Identity(longer)"), zero=sizes(0)))
    with pytest.raises(kl.ValidationError, match="from a loop's steps"):
        model(X, np.array(2), np.float32(1e9))


def test_nested_loops_branches_and_selections():
    text = """(float[N, 3] x, int64 n) => (y) {
        y = Loop(n, , x) <body = outer (int64 i, bool c, float[N, 3] a) => (bool c2, float[N, 3] b) {
            c2 = Identity(c) scaled = Sin(a)
            b = Loop(i, , a) <body = inner (int64 j, bool d, float[N, 3] p) => (bool d2, float[N, 3] q) {
                d2 = Identity(d) late = Greater(j, one)
                q = If(late) <then_branch = t () => (u) { u = Add(p, scaled) }, else_branch = e () => (v) {
                    r = Relu(p) at = NonZero(r) k = Size(at) f = Cast<to=1>(k) v = Div(x, f) }>
            }>
        }>
    }"""
    assert_as_onnxruntime(file(text, one=ONE), "cpu", [X, np.array(5)], [X[:4], np.array(2)])


def test_a_scan_along_other_axes(device):
    text = """(float[N, T] x, float[T, N] z, float[N] first) => (last, y) {
        last, y = Scan(first, x, z) <num_scan_inputs=2, scan_input_axes=[1, 0], scan_input_directions=[1, 0],
                scan_output_axes=[1], scan_output_directions=[1],
                body = step (float[N] s, float[N] a, float[N] b) => (float[N] t, float[N] u) {
            m = Mul(s, a) t = Add(m, b) u = Tanh(t) }>
    }"""
    calls = [[floats(n, t), floats(t, n), floats(n)] for n, t in [(4, 7), (2, 1)]]
    assert_as_onnxruntime(file(text), device, *calls)


REPEATED = """(float[2, N] x, int64[N] counts) => (y) {{
    n = Shape(counts) ones = ConstantOfShape<value = int64[1] {{1}}>(n) steps = Squeeze(n)
    none = SequenceEmpty() times = SplitToSequence(counts, ones) columns = SplitToSequence<axis=1>(x)
    parts = Loop(steps, , none) <body = step (int64 i, bool c, seq(float[?, ?]) s) =>
            (bool d, seq(float[?, ?]) t) {{
        d = Identity(c) k = SequenceAt(times, i) shape = Concat<axis=0>(two, k)
        column = SequenceAt(columns, i) part = Expand(column, shape) t = SequenceInsert(s, part)
    }}>
    {}
}}"""


@pytest.mark.parametrize(
    ("nodes", "counts"),
    [
        ("y = ConcatFromSequence<axis=1>(parts)", [(3, 0, 1, 2), (4,)]),
        ("y = ConcatFromSequence<axis=-1, new_axis=1>(parts)", [(3, 3)]),
        ("back = Neg(steps) y = SequenceAt(parts, back)", [(3, 1, 2)]),
        (
            "z = ConcatFromSequence<axis=1>(parts) again = SplitToSequence<axis=1>(z, counts) "
            "y = SequenceAt(again, one)",
            [(1, 4, 2)],
        ),
    ],
)
def test_sequences_of_a_length_from_data(nodes, counts):
    """As PyTorch exports `repeat_interleave`."""
    model = file(REPEATED.format(nodes), two=sizes(2), one=ONE)
    assert_as_onnxruntime(model, "cpu", *([floats(2, len(one)), sizes(*one)] for one in counts))


# Random draws


def test_a_seed_gives_each_load_the_same_series():
    text = "(float[N] x) => (y, z) { y = RandomNormalLike<seed=1.0>(x) z = RandomUniformLike(x) }"
    first, second = (kl.load(file(text)) for _ in range(2))
    (a, b), (c, d), (e, f) = (model(np.zeros(9, "float32")) for model in (first, first, second))
    assert (a == e).all() and (a != c).all()
    assert (b != d).any() and (b != f).any()


def test_the_chances_of_random_operators():
    text = """(float[N] x) => (heads, dropped, drawn) {
        heads = Bernoulli<seed=1.0>(x) dropped = Dropout<seed=2>(x, ratio, training)
        drawn = Multinomial<sample_size=20000, seed=3.0>(logits)
    }"""
    weights = {"ratio": np.float32(0.75), "training": True, "logits": np.log(np.float32([[2, 8, 10]]))}
    heads, dropped, drawn = kl.load(file(text, **weights))(np.full(20000, 0.25, "float32"))
    assert set(heads) == set(dropped) == {0, 1}
    shares = [heads.mean(), dropped.mean(), *np.bincount(drawn[0]) / 20000]
    np.testing.assert_allclose(shares, [0.25, 0.25, 0.1, 0.4, 0.5], atol=0.012)

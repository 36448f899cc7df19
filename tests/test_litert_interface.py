"""`kernlet.litert` answers as LiteRT does: each test is one program, run on both."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert
from harness import floats
from tflite_files import Operation, build, fed, fixed, record, result

import kernlet as kl
import kernlet.litert

X, WEIGHTS, BIAS = floats(4, 3), floats(5, 3), floats(5)


def layers(signature=None):
    """The tensors are: the input, weights, a bias, their product, and the output."""
    x, product = fed(X[:1], fields={"shapeSignature": signature}), result(shape=(1, 5))
    return [
        Operation("FULLY_CONNECTED", [x, WEIGHTS, BIAS], product, record("FullyConnectedOptions")),
        Operation("TANH", [product], result(shape=(1, 5))),
    ]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = list(ours.values()), [theirs[key] for key in ours]
    if isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    else:
        assert ours == theirs


def on_both(file, **options):
    def decorate(program):
        results = []
        for module in (kernlet.litert, litert):
            plain = module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            interpreter = module.Interpreter(
                model_content=file, experimental_op_resolver_type=plain, **options
            )
            results.append(list(program(interpreter)))
        assert_same(*results)

    return decorate


def test_details_and_a_run(device, monkeypatch):
    monkeypatch.setenv("KERNLET_DEVICE", device.kind)
    x = fed(np.int8([[1, -2, 100]]), 0.5, 3, name="pixels")
    scales = fixed(np.int8([[1, 2, 3], [4, 5, 6]]), [0.25, 0.5])
    product = Operation("FULLY_CONNECTED", [x, scales, None], result("int8", 8.0, -7, shape=(1, 2)))

    @on_both(build(product), num_threads=1)
    def program(interpreter):
        interpreter.allocate_tensors()
        yield from (interpreter.get_input_details(), interpreter.get_output_details())
        yield interpreter.get_tensor_details()[:3]
        given = x.data.copy()
        interpreter.set_tensor(0, given)
        given[:] = 0
        interpreter.invoke()
        interpreter.get_tensor(2)[:] = 0
        yield from map(interpreter.get_tensor, range(3))


@pytest.mark.parametrize("signature", [None, [-1, 3]], ids=["fixed", "open"])
def test_resizing(signature):
    @on_both(build(*layers(signature)))
    def program(interpreter):
        for batch in (4, 1, 2, 4):
            interpreter.resize_tensor_input(0, [batch, 3], strict=signature is not None)
            interpreter.allocate_tensors()
            yield [interpreter.get_input_details(), interpreter.get_output_details()[0]["shape"]]
            interpreter.set_tensor(0, X[:batch])
            interpreter.invoke()
            yield interpreter.get_tensor(4)


def test_new_sizes_that_the_file_leaves_open_compile_once(device, compilations, monkeypatch):
    monkeypatch.setenv("KERNLET_DEVICE", device.kind)
    interpreter = kernlet.litert.Interpreter(model_content=build(*layers([-1, 3])))
    for batch in range(2, 9):
        interpreter.resize_tensor_input(0, [batch, 3])
        interpreter.allocate_tensors()
    assert len(compilations) == 1


def test_views_and_intermediate_tensors():
    @on_both(build(*layers()), experimental_preserve_all_tensors=True)
    def program(interpreter):
        interpreter.allocate_tensors()
        x, y = interpreter.tensor(0), interpreter.tensor(4)
        x()[0] = X[0]
        for row in X[1:]:
            interpreter.invoke()
            x()[0] = row  # the next input changes nothing yet
            yield from (interpreter.get_tensor(3), y().copy())


def test_a_recurrent_layer_keeps_its_state():
    state = result(shape=(4, 5), fields={"isVariable": True})
    cell = result(shape=(4, 5))
    step = Operation("RNN", [fed(X), WEIGHTS, floats(5, 5) / 2, BIAS, state], cell, record("RNNOptions"))
    file = build(step, Operation("TANH", [cell], result(shape=(4, 5))))

    @on_both(file, experimental_preserve_all_tensors=True)
    def program(interpreter):
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, X)
        for number in range(4):
            interpreter.invoke()
            yield from map(interpreter.get_tensor, [6, 5, 4] if number else [6])
            if number == 2:
                interpreter.reset_all_variables()


def test_signature_runners():
    negate = Operation("NEG", [fed(X)], result(shape=X.shape))

    @on_both(build(classify=layers([-1, 3]), negate=[negate]))
    def program(interpreter):
        yield interpreter.get_signature_list()
        for key in ("classify", "negate"):
            runner = interpreter.get_signature_runner(key)
            yield from (runner.get_input_details(), runner.get_output_details())
            yield from (runner(in0=X), runner(in0=X[:2]))


def test_mistakes_are_value_errors(tmp_path):
    interpreter = kernlet.litert.Interpreter(model_content=build(*layers()))
    mistakes = {
        "expected float32": lambda: interpreter.set_tensor(0, np.zeros((1, 3))),
        r"got float32\[4, 3\]": lambda: interpreter.set_tensor(0, X),
        "expected one of the inputs": lambda: interpreter.set_tensor(4, X),
        "expected one below 5": lambda: interpreter.get_tensor(-1),
        "strict=True": lambda: interpreter.resize_tensor_input(0, [2, 3], strict=True),
        "got the signature None": interpreter.get_signature_runner,
        "cannot read": lambda: kernlet.litert.Interpreter(tmp_path / "missing.tflite"),
        "TFL3": lambda: kernlet.litert.Interpreter(model_content=b"not a model"),
        "Edge TPU": lambda: kernlet.litert.load_delegate("libedgetpu.so.1", {}),
        "honour experimental_compress": lambda: kernlet.litert.Interpreter(
            "x", experimental_compress_quantization_zero_points=True
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(kl.ValidationError, match=message):
            mistake()

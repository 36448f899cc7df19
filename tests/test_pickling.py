"""Programs travel to other processes as their recipes, and Tensors meet other libraries' arrays."""

import multiprocessing
import pickle

import numpy as np
import onnx
import pytest
from harness import floats
from onnx_files import file, proto

import kernlet as kl

TEXT = "(float[N, 300] x) => (y) { product = MatMul(x, w) y = Relu(product) }"
WEIGHTS, X = floats(300, 40), floats(2, 300)
ROWS = kl.TensorInfo(("n", 300))


def layer(x):
    return kl.relu(x @ WEIGHTS)


def again(thing):
    return pickle.loads(pickle.dumps(thing))


def test_a_model_travels_as_its_path_and_options(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(file(TEXT, w=WEIGHTS))
    model = kl.load("m.onnx", device=device, threads=1, shapes={"x": (2, 300)}, outputs=["product"])
    pickled = pickle.dumps(model)
    monkeypatch.chdir("/")
    copy = pickle.loads(pickled)
    assert len(pickled) < 1000
    assert (copy.device, copy.inputs, copy.outputs) == (device, model.inputs, model.outputs)
    np.testing.assert_array_equal(copy(X), model(X))


def test_workers_that_share_nothing_run_models_functions_and_operators():
    programs = [kl.load(file(TEXT, w=WEIGHTS)), kl.configure(layer, ROWS), kl.configure(kl.sum, ROWS, axis=1)]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for program in programs:
            np.testing.assert_array_equal(pool.map(program, [X, -X]), [program(X), program(-X)])


@pytest.mark.parametrize("external", [False, True])
def test_a_file_that_has_changed_is_refused(tmp_path, external):
    def write(weights):
        (tmp_path / "w.bin").unlink(missing_ok=True)
        onnx.save(
            proto(TEXT, w=weights), tmp_path / "m.onnx", save_as_external_data=external, location="w.bin"
        )

    write(WEIGHTS)
    pickled = pickle.dumps(kl.load(tmp_path / "m.onnx"))
    pickle.loads(pickled)
    write(-WEIGHTS)
    with pytest.raises(kl.ModelError, match=r"got other weights from .*m\.onnx"):
        pickle.loads(pickled)


def test_a_captured_array_that_has_changed_is_refused(monkeypatch):
    program = kl.configure(layer, ROWS)
    monkeypatch.setitem(globals(), "WEIGHTS", -WEIGHTS)
    with pytest.raises(kl.ModelError, match="got other weights from layer"):
        again(program)


def test_a_tensor_travels_with_its_device_and_quantization(device):
    x = kl.tensor(np.arange(6, dtype=np.uint8), device, kl.Quant(0.5, 3))[::2]
    copy = again(x)
    assert (copy.device, copy.quant, copy.numpy().tolist()) == (device, x.quant, [0, 2, 4])


def test_numpy_sees_a_cpu_tensors_own_memory():
    x = kl.tensor(np.arange(6.0))
    view, copy = np.asarray(x[::2], copy=False), np.array(x)
    kl.negative(x, out=x)
    assert (view.tolist(), copy.tolist()) == ([0, -2, -4], [0, 1, 2, 3, 4, 5])
    assert np.asarray(x, np.int8).tolist() == [0, -1, -2, -3, -4, -5]


def test_numpy_gets_a_copy_from_a_gpu(gpu):
    x = kl.tensor(X, gpu)
    np.testing.assert_array_equal(np.asarray(x), X)
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(x, copy=False)


def test_calls_read_what_offers_only_array_without_a_copy():
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            assert not copy
            return X

    np.testing.assert_array_equal(kl.negative(Foreign()), -X)
    np.testing.assert_array_equal(kl.configure(kl.negative, ROWS)(Foreign()), -X)

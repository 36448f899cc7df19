"""Memory that is shared with other libraries. tests/test_cuda.py has the same on a GPU."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from harness import floats

import kernlet as kl


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("kind", [Foreign, Unversioned])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32"])
@pytest.mark.parametrize("key", [..., np.s_[::-1, 1::2], np.s_[2, 3, ...], np.s_[:0]], ids=str)
def test_memory_is_shared_both_ways(kind, dtype, key):
    x = floats(4, 6, low=0, high=9).astype(dtype)[key]
    shared = kl.from_dlpack(kind(x))
    back = np.from_dlpack(shared)
    for array in (shared.numpy(), back):
        np.testing.assert_array_equal(array, x, strict=True)
    assert np.shares_memory(back, x) or not x.size


def test_calls_take_any_producer_and_write_into_its_memory():
    x, program = floats(9), kl.configure(kl.negative, kl.TensorInfo((9,)))
    for result in (kl.negative(Foreign(x)), program(Foreign(x)), -kl.tensor(Foreign(x)).numpy()):
        np.testing.assert_array_equal(result, -x)
    y = x.copy()
    program(Foreign(y[::-1]), out=kl.from_dlpack(y))
    np.testing.assert_array_equal(y, -x[::-1])


def test_bfloat16_travels_although_numpy_lacks_it():
    x = kl.tensor(floats(5).astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(kl.negative(Foreign(x)), -x.numpy(), strict=True)


def test_memory_lives_exactly_as_long_as_its_last_user():
    x = floats(5).copy()
    alive, back = weakref.ref(x), np.from_dlpack(kl.from_dlpack(x)[1:])
    del x
    gc.collect()
    assert alive() is not None
    del back
    gc.collect()
    assert alive() is None


def test_read_only_memory_is_never_written():
    x = np.frombuffer(bytes(12), np.float32)
    shared = kl.from_dlpack(x)
    assert kl.add(shared, 1, out=shared).numpy().tolist() == [1, 1, 1]
    assert not x.any()


def test_a_copy_may_be_asked_for(device):
    x = kl.tensor(floats(5), device)
    copied = np.from_dlpack(x, device="cpu", copy=True)
    kl.negative(x, out=x)
    np.testing.assert_array_equal(copied, floats(5))


def test_what_cannot_be_shared_is_refused(gpu):
    with pytest.raises(kl.ValidationError, match="expected an array that supports DLPack"):
        kl.from_dlpack([1, 2])
    with pytest.raises(kl.ValidationError, match="expected one of bool"):
        kl.from_dlpack(np.zeros(2, np.complex64))
    with pytest.raises(kl.ValidationError, match=f"expected one on <Device {gpu.kind}"):
        kl.from_dlpack(floats(2), gpu)
    with pytest.raises(BufferError, match="got a Tensor on"):
        np.from_dlpack(kl.tensor(floats(2), gpu), device="cpu", copy=False)

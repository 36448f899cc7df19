"""Work that is more than a small GPU takes at once: than a storage block, or than its watchdog allows."""

import numpy as np
import pytest
from conftest import GPUS, limited_device
from harness import Case, check, floats, integers

import kernlet as kl
from kernlet.backends.device import Launch
from kernlet.backends.gpu import watchdog

each_gles = pytest.mark.parametrize("spec", [spec for spec in GPUS if spec.startswith("gles")])
BLOCK = 16384
TABLE, ROWS = floats(100, 60), np.int32([99, 0, 68, 69, 3])
LARGER_THAN_A_BLOCK = [
    Case("floats", kl.subtract, [floats(9001), floats(9001, seed=1)], np.subtract),
    Case("bytes", kl.add, [integers(111, 301, dtype="uint8"), integers(301, dtype="uint8")], np.add),
    Case("sum", lambda x: kl.sum(x, axis=0), [floats(300, 37)], lambda x: x.sum(0), atol=1e-4),
    Case("transpose", lambda x: kl.permute_dims(x, (1, 0)), [floats(90, 70)], np.transpose),
    Case("table", lambda rows: kl.take(TABLE, rows, axis=0), [ROWS], lambda rows: TABLE[rows]),
    Case("product", kl.matmul, [floats(150, 40), floats(40, 36)], np.matmul, atol=1e-4),
]


@each_gles
@pytest.mark.parametrize("case", LARGER_THAN_A_BLOCK, ids=lambda case: case.name)
def test_a_tensor_may_exceed_a_storage_block(case, spec):
    check(case, limited_device(spec, f"allocation_bytes={BLOCK}"))


@each_gles
def test_views_of_a_tensor_that_exceeds_a_block(spec):
    x = floats(200, 64)
    t = kl.tensor(x, limited_device(spec, f"allocation_bytes={BLOCK}"))
    kl.negative(t[150:160], out=t[190:])
    kl.negative(t[100::-25, 1], out=t[::40, 63])
    x[190:] = -x[150:160]
    x[::40, 63] = -x[100::-25, 1]
    np.testing.assert_array_equal(t.numpy(), x)


@each_gles
def test_a_kernel_may_take_every_block_but_no_more(spec):
    device = limited_device(spec, f"allocation_bytes={BLOCK},allocations=4")
    np.testing.assert_array_equal(kl.take(TABLE, ROWS, axis=0, device=device), TABLE[ROWS])
    table = floats(200, 60)
    message = f"5 storage blocks of {BLOCK} bytes, expected at most 4"
    with pytest.raises(kl.UnsupportedError, match=message):
        kl.take(table, ROWS, axis=0, device=device)
    infos = [kl.TensorInfo(x.shape, x.dtype) for x in (table, ROWS)]
    assert message in kl.validate(kl.take, *infos, axis=0, device=device).message


@pytest.mark.parametrize(("tasks", "work"), [(1, 500), (7, 500), (1000, 101), (10**6, 250)])
def test_batches_are_brief_and_keep_every_group_in_order(tasks, work):
    launches = [Launch(0, 3, 1, 60, (), ()), Launch(1, tasks, 1, work, (), ()), Launch(2, 3, 1, 60, (), ())]
    batches = watchdog.batches(launches, 100)
    for batch in batches:
        assert sum(one.work for one in batch) <= 100 or [one.tasks for one in batch] == [1]
    pieces = [one for batch in batches for one in batch if one.kernel == 1]
    assert [one.first for one in pieces] + [tasks] == [0] + [one.first + one.tasks for one in pieces]
    assert batches[0][0] == launches[0] and batches[-1][-1] == launches[-1]


@pytest.mark.parametrize("spec", GPUS)
def test_long_launches_run_in_pieces(spec, monkeypatch):
    device, pieces = limited_device(spec, "launch_work=5000"), []
    launch_list = device._launch_list
    monkeypatch.setattr(device, "_launch_list", lambda *args: pieces.extend(args[1]) or launch_list(*args))
    t = kl.tensor(np.arange(50_001, dtype=np.int32), device)
    kl.add(t, 1, out=t)  # a group that ran twice would add twice
    np.testing.assert_array_equal(t.numpy(), np.arange(1, 50_002))
    assert len(pieces) > 5
    check(LARGER_THAN_A_BLOCK[-1], device)

"""Loads, stores, arrays, shuffles and control flow, on every back end."""

import numpy as np
import pytest
from ir_harness import run_in_arena

from kernlet.core import dtypes as dt
from kernlet.ir.builder import Builder

WIDTHS = [dt.int8, dt.uint16, dt.float32, dt.int64]
FAR = 1 << 27  # an index outside any buffer here


def numbers(dtype, count):
    return np.frombuffer(np.random.default_rng(0).bytes(count * dtype.size), f"i{dtype.size}").astype(
        dtype.numpy
    )


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_copies_touch_only_their_own_elements(any_device, dtype):
    b, items, count = Builder(any_device.target), 7, 128
    x, guard = numbers(dtype, count), np.full(count, 77, dtype.numpy)
    source, expected = b.buffer(dtype), []
    with b.work_items(items) as item:
        # Lanes, stride, first element, alignment, and the end that a mask keeps to.
        for lanes, stride, first, aligned, end in [
            (1, 1, 1, 1, None),
            (3, 3, 2, 1, None),
            (2, 4, 2, 2, None),
            (7, 8, 0, 8, None),
            (16, 16, 0, 16, None),
            (4, 4, 4, 4, 22),
            (8, 8, 0, 8, 43),
        ]:
            at = item * stride + first
            mask = None if end is None else at + b.iota(lanes) < end
            b.prefetch(source, at + FAR)
            b.store(b.buffer(dtype), at, b.load(source, at, lanes, aligned=aligned), mask, aligned=aligned)
            b.store(b.buffer(dtype), at, b.load(source, at, lanes, mask, aligned=aligned), aligned=aligned)
            places = np.arange(count) - first
            covered = (places >= 0) & (places < items * stride) & (places % stride < lanes)
            inside = np.arange(count) < (end or count)
            expected += [
                np.where(covered & inside, x, guard),
                np.where(covered, np.where(inside, x, 0), guard),
            ]
    _, *results = run_in_arena(any_device, b, [x] + [guard] * len(expected))
    np.testing.assert_array_equal(results, expected)


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_gathers_masks_and_private_arrays(device, dtype):
    b, x = Builder(device.target), numbers(dtype, 64)
    source, gathered, scattered, masked, reversed_, shuffled = (b.buffer(dtype) for _ in range(6))
    scratch = b.array(dtype, 4)
    with b.work_items(16) as item:
        at, odd = item * 4, (item & 1).ne(0)
        value = b.load(source, at, 4, aligned=4)
        far = b.select(odd, at + FAR, at)
        places = (far + b.iota(4)) * 5 % 64 + (far - at)
        b.store(gathered, at, b.load(source, places, mask=~odd))
        b.store(scattered, places, value, ~odd)
        b.store(masked, far, b.load(source, far, 4, ~odd, aligned=4), ~odd, aligned=4)
        b.store(scratch, 0, value)
        with b.loop(0, 4) as lane:
            b.store(reversed_, at + lane, b.load(scratch, 3 - lane))
        b.store(shuffled, at, b.shuffle([value, b.const([1, 2], dtype)], [5, 3, 0, 0]), aligned=4)
    _, *results = run_in_arena(device, b, [x] + [np.zeros_like(x)] * 5)

    even, places = np.arange(64) // 4 % 2 == 0, np.arange(64) * 5 % 64
    spread = np.zeros_like(x)
    spread[places[even]] = x[even]
    picked = np.hstack([x.reshape(16, 4), np.tile(np.array([1, 2], x.dtype), (16, 1))])[:, [5, 3, 0, 0]]
    expected = [np.where(even, x[places], 0), spread, np.where(even, x, 0), x.reshape(16, 4)[:, ::-1], picked]
    np.testing.assert_array_equal(results, [array.ravel() for array in expected])


def test_values_wider_than_their_buffer(any_device):
    b, x = Builder(any_device.target), numbers(dt.uint8, 256)
    source, words, halves, copy = (
        b.buffer(dt.uint8),
        b.buffer(dt.int32),
        b.buffer(dt.int16),
        b.buffer(dt.uint8),
    )
    with b.work_items(16) as item:
        b.store(words, item * 4, b.load(source, item * 16, 4, dtype=dt.int32) + 1)
        b.store(halves, item * 8, b.load(source, item * 16, 8, dtype=dt.int16, aligned=2) + 1)
        b.store(copy, item * 16, b.load(source, item * 16, 4, dtype=dt.int32, aligned=16), aligned=16)
    expected = [x.view(np.int32) + 1, x.view(np.int16) + 1, x]
    _, *results = run_in_arena(any_device, b, [x, *map(np.zeros_like, expected)])
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_variables_loops_and_branches(device, dtype):
    b, x = Builder(device.target), np.arange(40).astype(dtype.numpy)
    source, output = b.buffer(dtype), b.buffer(dtype)
    with b.work_items(20) as item:
        total = b.var(b.const(0, dtype, 2))
        with b.loop(0, item * 2, 2) as step:
            term = b.load(source, step, 2) * b.load(source, 9, invariant=True)
            with b.when((step % 3).eq(0)):
                total.set(total.get() + term)
            with b.otherwise():
                total.set(total.get() - term)
        b.store(output, item * 2, total.get())
    terms = x.reshape(20, 2).astype(np.int64) * np.where(np.arange(20) % 3 == 0, 9, -9)[:, None]
    expected = (np.cumsum(terms, axis=0) - terms).astype(x.dtype).ravel()
    np.testing.assert_array_equal(run_in_arena(device, b, [x, np.zeros_like(x)])[1], expected)


def test_shared_memory(gpu):
    b, size = Builder(gpu.target), min(32, gpu.target.max_group_size)
    b.kernel.tasks, b.kernel.group_size = 3, size
    item, start = b.id("item"), b.id("group") * (size * 4)
    arrays, expected = [], []
    for dtype in WIDTHS:
        source, output, tile = b.buffer(dtype), b.buffer(dtype), b.array(dtype, size * 4, "shared")
        with b.loop(0, 4) as row:  # neighbours write to the same word
            b.store(tile, row * size + item, b.load(source, start + row * size + item))
        b.barrier()
        b.store(output, start + item * 4, b.load(tile, (size - 1 - item) * 4, 4, aligned=4), aligned=4)
        x = numbers(dtype, 3 * size * 4)
        arrays += [x, np.zeros_like(x)]
        expected.append(x.reshape(3, size, 4)[:, ::-1].ravel())
    for result, wanted in zip(run_in_arena(gpu, b, arrays)[1::2], expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_loops_run_up_to_the_stated_limit(gpu):
    b = Builder(gpu.target)
    steps = min(gpu.target.max_loop_steps, 100_000) // 2
    counts = b.buffer(dt.int32)
    with b.work_items(1):
        total = b.var(b.const(0, dt.int32))
        with b.loop(0, b.load(counts, 0)), b.loop(0, b.load(counts, 1)):
            total.set(total.get() + b.load(counts, 2))
        b.store(counts, 0, total.get())
    assert run_in_arena(gpu, b, [np.array([steps, 1, 1], np.int32)])[0][0] == steps

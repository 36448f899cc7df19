"""Lets bytes be multiplied by constant weights of which a few are too large for the instruction.

Weights less their zero point may pass int8, and an x86 without VNNI adds products of bytes in 16 bits, which
could overflow. Such weights are cut down to a tame part. What is cut off is sparse, and each panel of
weights lists it as a few further steps, so the sums stay exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernlet.backends.device import CONSTANTS
from kernlet.core import dtypes as dt
from kernlet.ir.nodes import Instr
from kernlet.ir.target import Target
from kernlet.kernels.emitter import Emitter
from kernlet.kernels.terms import Storage

# The time of a word, by how many are summed in 16 bits; 0 stands for a dot product of bytes. A register tile
# on two Zen 3 cores makes 400 and 480 GOP/s that way, and 312 with 16-bit factors.
_WORD_TIMES = {0: 1.0, 1: 1.2, 2: 1.0}
_WIDENED_TIME = 1.54
_INPUT_SUM_TIME = 3.0  # for each result, to correct for the weights' zero point with the sum of the inputs
_STEP_TIME = 2.0  # a further step shares no load with its neighbours
_SAMPLED_WORDS = 1 << 10


class Excess(NamedTuple):
    summed: int  # as in `Words`
    starts: Storage | None = None  # of each panel's steps, and the end of the last
    steps: Storage | None = None  # each is a run, a word of it, and a vector of words of weights

    def for_steps(self, b: Emitter, panel: Instr, lanes: int) -> Iterator[tuple[Instr, Instr, Instr]]:
        """Gives its run, word and weights inside a loop over the steps of the panel with that number."""
        if self.starts is None or self.steps is None:
            return
        starts, steps = (b.buffer_of(storage, dt.int32) for storage in (self.starts, self.steps))
        first, last = (b.load(starts, panel + i).cast(b.target.index) for i in (0, 1))
        with b.loop(first, last, 2 + lanes) as at:
            run, word = (b.load(steps, at + i).cast(b.target.index) for i in (0, 1))
            yield run, word, b.load(steps, at + 2, lanes)


class Layers(NamedTuple):
    """Depthwise filters as a sum of several of int8. Few channels need more than the first."""

    layers: int
    large_before: Storage  # for each channel, how many of the earlier ones do

    def needed(self, b: Emitter, start: Instr, stop: Instr) -> Instr:
        counts = b.buffer_of(self.large_before, dt.int32)
        return b.select(b.load(counts, stop) > b.load(counts, start), b.value(self.layers), 1)


def _table(numbers: np.ndarray) -> Storage:
    return Storage(CONSTANTS, numbers.size * 4, np.ascontiguousarray(numbers, np.int32))


def in_layers(filters: np.ndarray) -> tuple[np.ndarray, Layers]:
    """Of [..., rows, columns, 1, channels]. The rows of each layer follow those of the one before."""
    layers = [_tame(filters, 0)]
    is_large = (filters != layers[0]).reshape(-1, filters.shape[-1]).any(0)
    while (filters := filters - layers[-1]).any():
        layers.append(_tame(filters, 0))
    return np.concatenate(layers, -4).astype(np.int8), Layers(len(layers), _table(np.cumsum([0, *is_large])))


def _tame(panels: np.ndarray, summed: int) -> np.ndarray:
    """Of [..., words, lanes, 4]. Products with 255 fit 16 bits if those of each sign sum to at most 128."""
    tame = panels.clip(-128, 127)
    if summed:
        groups = tame.reshape(-1, summed, tame.shape[-2] * 2, 2)
        low, high = (np.full_like(groups[:, 0, :, 0], limit) for limit in (-128, 128))
        for word, element in np.ndindex(summed, 2):
            groups[:, word, :, element] = kept = groups[:, word, :, element].clip(low, high)
            low -= np.minimum(kept, 0)
            high -= np.maximum(kept, 0)
        return groups.reshape(panels.shape)
    return tame


def _times(panels: np.ndarray, target: Target) -> dict[int, float]:
    """Of a word of [..., runs, words, lanes, 4], for each `summed` that the target can do."""
    runs, words = panels.shape[-4:-2]

    def time(summed: int) -> float:
        groups = panels.reshape(-1, max(summed, 1), *panels.shape[-2:])
        sample = np.ascontiguousarray(groups[:: len(groups) // _SAMPLED_WORDS + 1])
        cut = (sample != _tame(sample, summed)).any((-2, -1)).mean()
        return _WORD_TIMES[summed] + cut * _STEP_TIME + (cut > 0) / (runs * words)

    choices = [n for n in (1, 2) if words % n == 0] if "pair_sums" in target.intrinsics else [0]
    return {summed: time(summed) for summed in choices}


def pays(panels: np.ndarray, target: Target) -> bool:
    with_input_sums = 1.2 + _INPUT_SUM_TIME / math.prod(panels.shape[-4:-2])
    otherwise = _WIDENED_TIME if "pair_sums" in target.intrinsics else with_input_sums
    return min(_times(panels, target).values()) < otherwise


def split(panels: np.ndarray, target: Target) -> tuple[np.ndarray, Excess]:
    """The tame part, as int8, and the rest."""
    panels = np.ascontiguousarray(panels).reshape(-1, *panels.shape[-4:])
    times = _times(panels, target)
    summed = min(times, key=times.__getitem__)
    tame = _tame(panels, summed)
    places = np.argwhere((panels != tame).any((-2, -1)))  # a panel, a run and a word
    left, rows = panels[tuple(places.T)] - tame[tuple(places.T)], []
    while len(places):
        part = _tame(left, min(summed, 1))
        rows.append(np.hstack([places, part.astype(np.int8).view(np.int32)[..., 0]]))
        is_left = (left != part).any((-2, -1))
        places, left = places[is_left], (left - part)[is_left]
    if not rows:
        return tame.astype(np.int8), Excess(summed)
    table = np.concatenate(rows)
    table = table[np.argsort(table[:, 0], kind="stable")]
    starts = np.searchsorted(table[:, 0], np.arange(len(panels) + 1)) * (table.shape[1] - 1)
    return tame.astype(np.int8), Excess(summed, _table(starts), _table(table[:, 1:]))

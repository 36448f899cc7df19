"""Operators that move blocks of pixels between the spatial axes and the channels or the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernlet.core import sizes
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import choice, whole, wholes
from kernlet.ops.padding import pad, pairs_of
from kernlet.ops.registry import operator
from kernlet.ops.shapes import moved
from kernlet.ops.windows import channels_last, in_layout


def _in_blocks(x: Value, blocks: Sequence[int]) -> Value:
    """Splits each axis after the first that has an entry in `blocks`: into which block, and where in it."""
    parts = []
    for length, block in zip(x.shape[1:], blocks, strict=False):
        require(sizes.equal(length % block, 0), "got a size of {}, expected a multiple of {}", length, block)
        parts += [length // block, block]
    return p.reshape(x, (x.shape[0], *parts, *x.shape[len(blocks) + 1 :]))


@operator()
def depth_to_space(x: Value, block_size: int, *, mode: str = "DCR", layout: str = "NCHW") -> Value:
    """Spreads channels over square blocks of pixels. Mode "CRD" is PyTorch's pixel shuffle."""
    x, block = channels_last(x, layout, 2), whole("block_size", block_size, 1)
    batch, height, width, channels = x.shape
    require(
        sizes.equal(channels % block**2, 0), "got {} channels, expected a multiple of {}", channels, block**2
    )
    depth = channels // block**2
    if choice("mode", mode, ("DCR", "CRD")) == "DCR":
        spread = p.transpose(p.reshape(x, (batch, height, width, block, block, depth)), (0, 1, 3, 2, 4, 5))
    else:
        spread = p.transpose(p.reshape(x, (batch, height, width, depth, block, block)), (0, 1, 4, 2, 5, 3))
    return in_layout(
        moved(p.reshape(spread, (batch, height * block, width * block, depth)), x, (1, 2, 3)), layout
    )


@operator()
def space_to_depth(x: Value, block_size: int, *, mode: str = "DCR", layout: str = "NCHW") -> Value:
    """Gathers square blocks of pixels into channels, undoing `depth_to_space`."""
    x, block = channels_last(x, layout, 2), whole("block_size", block_size, 1)
    order = (2, 4, 5) if choice("mode", mode, ("DCR", "CRD")) == "DCR" else (5, 2, 4)
    gathered = p.transpose(_in_blocks(x, (block, block)), (0, 1, 3, *order))
    return in_layout(
        moved(p.reshape(gathered, (*gathered.shape[:3], x.shape[3] * block**2)), x, (1, 2, 3)), layout
    )


def _blocks(x: Value, block_shape: Any) -> tuple[int, ...]:
    count = len(block_shape) if isinstance(block_shape, Sequence) else x.rank - 2
    message = "got block_shape={} for the shape {}, expected at most one size for each spatial axis"
    require(count <= x.rank - 1, message, block_shape, x.shape)
    return wholes("block_shape", block_shape, count, 1)


@operator()
def space_to_batch(
    x: Value, block_shape: int | Sequence[int], padding: Any = 0, *, layout: str = "NCHW"
) -> Value:
    """Pads the spatial axes, then makes an image of each position within a block of pixels."""
    x = channels_last(x, layout)
    blocks = _blocks(x, block_shape)
    end, rest = 2 * len(blocks) + 1, [(0, 0)] * (x.rank - len(blocks) - 1)
    split = _in_blocks(pad(x, [(0, 0), *pairs_of(padding, len(blocks)), *rest]), blocks)
    split = p.transpose(split, (*range(2, end, 2), 0, *range(1, end, 2), *range(end, split.rank)))
    result = p.reshape(split, (x.shape[0] * sizes.product(blocks), *split.shape[len(blocks) + 1 :]))
    return in_layout(moved(result, x, range(len(blocks) + 1)), layout)


@operator()
def batch_to_space(
    x: Value, block_shape: int | Sequence[int], crops: Any = 0, *, layout: str = "NCHW"
) -> Value:
    """Interleaves images into blocks of pixels and crops the result, undoing `space_to_batch`."""
    x = channels_last(x, layout)
    blocks = _blocks(x, block_shape)
    count, area = len(blocks), sizes.product(blocks)
    require(
        sizes.equal(x.shape[0] % area, 0), "got a batch of {}, expected a multiple of {}", x.shape[0], area
    )
    split = p.reshape(x, (*blocks, x.shape[0] // area, *x.shape[1:]))
    pairs = [axis for own in range(count) for axis in (count + 1 + own, own)]
    woven = p.transpose(split, (count, *pairs, *range(2 * count + 1, split.rank)))
    lengths = [length * block for length, block in zip(x.shape[1:], blocks, strict=False)]
    result = moved(p.reshape(woven, (woven.shape[0], *lengths, *x.shape[count + 1 :])), x, range(count + 1))
    cuts = [(-before, -after) for before, after in pairs_of(crops, count)]
    return in_layout(pad(result, [(0, 0), *cuts, *[(0, 0)] * (x.rank - count - 1)]), layout)


@operator()
def channel_shuffle(x: Value, groups: int, *, layout: str = "NCHW") -> Value:
    """Interleaves groups of channels: the first of each group, then the second of each, and so on."""
    x, groups = channels_last(x, layout), whole("groups", groups, 1)
    *others, channels = x.shape
    require(sizes.equal(channels % groups, 0), "got {} channels, expected a multiple of {}", channels, groups)
    split = p.reshape(x, (*others, groups, channels // groups))
    shuffled = p.reshape(p.transpose(split, (*range(x.rank - 1), x.rank, x.rank - 1)), x.shape)
    return in_layout(moved(shuffled, x, [x.rank - 1]), layout)

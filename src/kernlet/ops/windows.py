"""What operators on images and signals share: their layout, and how a window moves over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import choice, tensor, wholes
from kernlet.ops.padding import pairs_of
from kernlet.ops.shapes import permute_dims

_LAYOUTS = ("NCHW", "NHWC", "NCW", "NWC", "NCDHW", "NDHWC")  # only the place of C matters


def channels_first(layout: str) -> bool:
    return choice("layout", layout, _LAYOUTS)[1] == "C"


def channels_last(x: Value, layout: str, spatial: int | None = None, name: str = "an input") -> Value:
    """x with its channels on the last axis. It must have `spatial` other axes beside the first, if given."""
    x = tensor(x)
    fits = x.rank >= 3 if spatial is None else x.rank == spatial + 2
    wanted = "at least 3" if spatial is None else spatial + 2
    require(fits, "got {} of shape {}, expected {} axes", name, x.shape, wanted)
    return permute_dims(x, (0, *range(2, x.rank), 1)) if channels_first(layout) else x


def in_layout(x: Value, layout: str) -> Value:
    """Undoes `channels_last`."""
    return permute_dims(x, (0, x.rank - 1, *range(1, x.rank - 1))) if channels_first(layout) else x


def spans(taps: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """How many positions a window reaches over on each axis."""
    return [(tap - 1) * dilation + 1 for tap, dilation in zip(taps, dilations, strict=True)]


def explicit_padding(padding: Any, same_totals: Sequence[Size]) -> list[tuple[Size, Size]]:
    """Before and after on each axis. "same" shares out `same_totals`, with an odd one after."""
    if not isinstance(padding, str):
        flat_pair = isinstance(padding, Sequence) and len(padding) == 2 and len(same_totals) == 1
        return pairs_of([padding] if flat_pair else padding, len(same_totals))
    if choice("padding", padding, ("valid", "same", "same_lower")) == "valid":
        return [(0, 0)] * len(same_totals)
    order = 1 if padding == "same" else -1
    return pairs_of([(total // 2, total - total // 2)[::order] for total in same_totals], len(same_totals))


class Sliding(NamedTuple):
    """A window's movement, with an entry for each spatial axis."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: list[tuple[Size, Size]]


def sliding(
    lengths: Sequence[Size], taps: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> Sliding:
    strides, dilations = wholes("stride", stride, len(taps), 1), wholes("dilation", dilation, len(taps), 1)
    same_totals = [
        sizes.maximum((sizes.ceil_div(length, step) - 1) * step + span - length, 0) if span > 1 else 0
        for length, step, span in zip(lengths, strides, spans(taps, dilations), strict=True)
    ]
    pairs = explicit_padding(padding, same_totals)
    if not isinstance(padding, str):
        for amount in sum(pairs, ()):
            require(sizes.less(-1, amount), "got padding={}, expected no negative amount", padding)
    return Sliding(strides, dilations, pairs)

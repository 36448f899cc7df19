"""Converters for the operators that read or write patches of images."""

from __future__ import annotations

from typing import Literal

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.formats.contents import numbers
from kernlet.formats.onnx.layers import Numbers
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import regions, shapes
from kernlet.ops.convolution import conv1d
from kernlet.ops.indexing import index
from kernlet.ops.operands import real, require_shape, whole, wholes
from kernlet.ops.sampling import sampled
from kernlet.ops.windows import spans


def roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "output_half_pixel",
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Value:
    return regions.roi_align(
        x,
        boxes,
        (output_height, output_width),
        images,
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        aligned=coordinate_transformation_mode == "half_pixel",
        mode=mode,
    )


def max_roi_pool(x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float) -> Value:
    boxes, images = index(rois, (..., slice(1, None))), p.cast(index(rois, (..., 0)), dt.int32)
    return regions.roi_pool(x, boxes, pooled_shape, images, spatial_scale=spatial_scale)


class _Patches:
    """Where the patches of a convolution lie, with an entry for each spatial axis."""

    def __init__(
        self, lengths: sizes.Shape, taps: object, dilations: Numbers, pads: Numbers, strides: Numbers
    ) -> None:
        spatial = len(lengths)
        self.taps, self.pads = wholes("a kernel", taps, spatial, 1), wholes("pads", pads or 0, 2 * spatial, 0)
        self.dilations = wholes("dilations", dilations or 1, spatial, 1)
        self.strides = wholes("strides", strides or 1, spatial, 1)
        self.counts = [
            (lengths[axis] + sum(self.pads[axis::spatial]) - span) // self.strides[axis] + 1
            for axis, span in enumerate(spans(self.taps, self.dilations))
        ]


def col2im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    """Each pixel looks up, for each tap, the patch that has it there."""
    lengths = shapes.shape_of("image_shape", numbers(image_shape, "a shape"))
    patches, spatial = (
        _Patches(lengths, numbers(block_shape, "a shape"), dilations, pads, strides),
        len(lengths),
    )
    require_shape("columns", x, ("batch", "channels", sizes.product(patches.counts)))
    columns = shapes.reshape(
        real(x), (x.shape[0], x.shape[1] // sizes.product(patches.taps), *patches.taps, *patches.counts)
    )
    rank, places, hits = columns.rank, [], p.literal(True, dt.bool_)
    for axis, (length, stride) in enumerate(zip(lengths, patches.strides, strict=True)):
        reach = p.iota(patches.taps[axis], 2 + axis, rank) * patches.dilations[axis]
        start = p.iota(length, 2 + spatial + axis, rank) + patches.pads[axis] - reach
        places.append(start / stride)
        hits = (
            hits
            & (start >= 0)
            & p.apply("equal", places[-1] * stride, start)
            & (places[-1] < patches.counts[axis])
        )
    parts = p.gather(columns, [*range(2 + spatial), *places], (*columns.shape[: 2 + spatial], *lengths))
    total = p.reduce("sum", p.where(hits, parts, 0), range(2, 2 + spatial))
    return p.cast(p.reshape(total, (*columns.shape[:2], *lengths)), x.dtype)


def deform_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Numbers = None,
    group: int,
    kernel_shape: Numbers = None,
    offset_group: int,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    """Samples every tap of every patch, and then mixes those as channels."""
    batch, channels, *lengths = x.shape
    patches = _Patches(tuple(lengths), kernel_shape or w.shape[2:], dilations, pads, strides)
    spatial, taps, images = (
        len(lengths),
        sizes.product(patches.taps),
        batch * whole("offset_group", offset_group, 1),
    )
    require(
        patches.taps == w.shape[2:],
        "got kernel_shape={} and weights {}, expected them to agree",
        kernel_shape,
        w.shape,
    )
    require_shape("offsets", offsets, (batch, offset_group * taps * spatial, *patches.counts))
    image = p.reshape(real(x), (images, channels // offset_group, *lengths))
    image = p.transpose(image, (0, *range(2, x.rank), 1))
    grid, sources = (images, *patches.taps, *patches.counts, 1), []
    shifts = p.reshape(real(offsets), (images, taps, spatial, *patches.counts))
    for axis in range(spatial):
        reach = p.iota(patches.taps[axis], 1 + axis, len(grid)) * patches.dilations[axis]
        start = p.iota(patches.counts[axis], 1 + spatial + axis, len(grid)) * patches.strides[axis]
        shift = p.reshape(p.slice_axis(shifts, 2, axis, 1), grid)
        sources.append(p.cast(start + reach - patches.pads[axis], shift.dtype) + shift)
    samples = sampled(image, sources, (*grid[:-1], image.shape[-1]))
    samples = samples if mask is None else samples * p.reshape(real(mask), grid)
    samples = p.transpose(samples, (0, len(grid) - 1, *range(1, len(grid) - 1)))
    samples = p.reshape(samples, (batch, channels * taps, sizes.product(patches.counts)))
    total = conv1d(samples, p.reshape(w, (w.shape[0], w.shape[1] * taps, 1)), bias, groups=group)
    return p.cast(p.reshape(total, (*total.shape[:2], *patches.counts)), x.dtype)

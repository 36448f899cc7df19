"""Converters for convolution, pooling, normalisation and resizing."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.formats import contents
from kernlet.formats.onnx.binding import Context
from kernlet.formats.onnx.movement import Given, listed
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.ratios import Ratio, ratios
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import (
    accumulation,
    activations,
    convolution,
    normalization,
    pooling,
    reductions,
    sampling,
    shapes,
)
from kernlet.ops import resize as resizing
from kernlet.ops.operands import axes_of, axis_of, real, wholes
from kernlet.ops.windows import spans

AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Numbers: TypeAlias = list[int] | None

_NAMED_PADDING = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def _padding(auto_pad: str, pads: Numbers) -> Any:
    if auto_pad in _NAMED_PADDING:
        return _NAMED_PADDING[auto_pad]
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)) if pads else 0


def _spatial_axes(w: Value, kernel_shape: Numbers) -> int:
    if w.rank > 5:
        raise UnsupportedError(f"{w.rank - 2} spatial axes")
    agrees = w.rank > 2 and (not kernel_shape or tuple(kernel_shape) == w.shape[2:])
    require(agrees, "got kernel_shape={} and weights {}, expected them to agree", kernel_shape, w.shape)
    return w.rank - 2


def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    spatial, padding = _spatial_axes(w, kernel_shape), _padding(auto_pad, pads)
    return convolution.convolution(spatial, x, w, bias, strides or 1, padding, dilations or 1, group)


def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad,
    dilations: Numbers = None,
    group: int,
    kernel_shape: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    spatial, padding = _spatial_axes(w, kernel_shape), _padding(auto_pad, pads)
    steps, gaps = wholes("strides", strides or 1, spatial), wholes("dilations", dilations or 1, spatial)
    extras = wholes("output_padding", output_padding or 0, spatial)
    if output_shape:
        padding, reaches = [], spans(list(map(sizes.guess, w.shape[2:])), gaps)
        for axis, wanted in enumerate(output_shape[-spatial:]):
            excess = steps[axis] * (x.shape[axis + 2] - 1) + extras[axis] + reaches[axis] - wanted
            before = (sizes.maximum(excess, 0) + (auto_pad != "SAME_UPPER")) // 2
            padding.append((before, excess - before))
    return convolution.transposed_convolution(spatial, x, w, bias, steps, padding, extras, group, gaps)


def max_pool(
    x: Value,
    *,
    auto_pad: AutoPad,
    ceil_mode: int = 0,
    dilations: Numbers = None,
    kernel_shape: list[int],
    pads: Numbers = None,
    storage_order: Literal[0, 1] = 0,
    strides: Numbers = None,
) -> tuple[Value, Value]:
    """The indices count through the whole tensor."""
    window = (kernel_shape, strides or 1, _padding(auto_pad, pads), dilations or 1, bool(ceil_mode))
    largest, position = pooling.max_pool(None, x, *window, return_indices=True)
    if storage_order:
        rest, position = position, p.literal(0, dt.int64)
        for length in reversed(x.shape[2:]):
            rest, position = rest / length, position * length + p.apply("fmod", rest, length)
    plane = p.iota(x.shape[0], 0, x.rank) * x.shape[1] + p.iota(x.shape[1], 1, x.rank)
    return largest, p.cast(plane, dt.int64) * sizes.product(x.shape[2:]) + position


def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: list[int],
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    spatial = len(kernel_shape)
    steps, margins = wholes("strides", strides or 1, spatial), wholes("pads", pads or 0, 2 * spatial)
    lengths = [
        (length - 1) * steps[axis] + kernel_shape[axis] - sum(margins[axis::spatial])
        for axis, length in enumerate(x.shape[2:])
    ]
    shape = (*x.shape[:2], *lengths)
    if output_shape is not None and tuple(listed(output_shape, "a shape")) != shape:
        raise UnsupportedError("an output_shape of its own, for which runtimes read the indices differently")
    zeros = p.full([sizes.product(shape)], 0, x.dtype)
    return p.reshape(accumulation.scatter_elements(zeros, shapes.flatten(indices), shapes.flatten(x)), shape)


def average_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Numbers = None,
    kernel_shape: list[int],
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    window = (kernel_shape, strides or 1, _padding(auto_pad, pads), bool(ceil_mode))
    result = pooling.avg_pool(None, x, *window, bool(count_include_pad), dilation=dilations or 1)
    if ceil_mode and count_include_pad and max(dilations or [1]) > 1:
        whole = pooling.avg_pool(None, x, *window[:3], False, True, dilation=dilations or 1)
        if whole.shape != result.shape:
            raise UnsupportedError(
                "counting padding in dilated windows that overhang, where ONNX and ONNX Runtime differ"
            )
    return result


def lp_pool(
    x: Value,
    *,
    auto_pad: AutoPad,
    ceil_mode: int = 0,
    dilations: Numbers = None,
    kernel_shape: list[int],
    p: int,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    window = (kernel_shape, strides or 1, _padding(auto_pad, pads), bool(ceil_mode))
    return pooling.lp_pool(None, x, p, *window, dilation=dilations or 1)


def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    node: Context,
) -> Any:
    """In training, x is normalised by its own statistics, and the running ones move towards those."""
    if training_mode:
        own = [shapes.flatten(one) for one in reductions.moments(real(x), [0, *range(2, x.rank)])]
        running = [
            p.cast(real(old) * momentum + p.cast(new, real(old).dtype) * (1 - momentum), old.dtype)
            for old, new in zip((mean, variance), own, strict=True)
        ]
        return [normalization.batch_norm(x, own[0], own[1], scale, bias, epsilon=epsilon), *running]
    if node.outputs > 1:
        raise UnsupportedError("the outputs of training before opset 14")
    parameters, numbers = [mean, variance, scale, bias], x
    if not spatial or x.rank == 1:  # each position is a channel
        parameters = [shapes.flatten(one) for one in parameters]
        numbers = p.reshape(x, (x.shape[0], sizes.product(x.shape[1:])))
    return p.reshape(normalization.batch_norm(numbers, *parameters, epsilon=epsilon), x.shape)


def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: Literal[1]
) -> list[Value]:
    axes = range(axis_of(axis, x.rank), x.rank)
    mean, variance = reductions.moments(p.cast(x, dt.float32), axes)
    result = normalization.layer_norm(x, scale, bias, axis=axes, epsilon=epsilon)
    return [result, mean, 1 / p.apply("sqrt", variance + epsilon)]


def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: Literal[1] = 1,
    node: Context,
) -> Value:
    if node.version < 21:  # one for each group
        scale, bias = (shapes.repeat(one, x.shape[1] // num_groups) for one in (scale, bias))
    return normalization.group_norm(x, num_groups, scale, bias, epsilon=epsilon)


def gelu(x: Value, *, approximate: Literal["none", "tanh"]) -> Value:
    return activations.gelu(x, approximate)


def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Value:
    return sampling.grid_sample(
        x, grid, mode=mode.removeprefix("bi"), padding=padding_mode, align_corners=bool(align_corners)
    )


def _scaled_by(x: Value, scales: Given, axes: Numbers) -> dict[str, Any]:
    """The `scale=` of `resize`, or its `size=` where the scales were computed from sizes."""
    if not isinstance(scales, Value) or fold.known(scales) is not None or (factors := ratios(scales)) is None:
        return {"scale": listed(scales, "a scale")}
    lengths = [Ratio(x.shape[axis]) * one for axis, one in zip(axes_of(axes, x.rank), factors, strict=True)]
    for length in lengths:
        message = "got the shape {} for scales that follow from sizes, expected them to give whole sizes"
        require(sizes.equal(length.above % length.below, 0), message, x.shape)
    return {"size": [length.floor() for length in lengths]}


def upsample(x: Value, scales: Given, *, mode: Literal["nearest", "linear", "bilinear"]) -> Value:
    """Also the Resize of opset 10, which rounds the other way on the axes that shrink."""
    target = _scaled_by(x, scales, None)
    options: dict[str, Any] = {"mode": mode.removeprefix("bi"), "coordinates": "asymmetric"}
    shrinking = [
        axis for axis, scale in enumerate(target.get("scale", ())) if scale < 1 and mode == "nearest"
    ]
    if shrinking:
        factors = target["scale"]
        x = resizing.resize(
            x, None, [factors[i] for i in shrinking], axes=shrinking, rounding="ceil", **options
        )
        target = {"scale": [max(factor, 1) for factor in factors]}
    return resizing.resize(x, **target, axes=range(x.rank), rounding="floor", **options)


def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    lengths: Value | None = None,
    *,
    antialias: int = 0,
    axes: Numbers = None,
    coordinate_transformation_mode: resizing.Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"],
    nearest_mode: resizing.Rounding = "floor",
    node: Context,
) -> Value:
    if node.version == 10:
        require(mode != "cubic", "got mode='cubic', expected 'nearest' or 'linear' in opset 10")
        return upsample(x, roi, mode=mode)  # type: ignore[arg-type]
    read = contents.lengths if keep_aspect_ratio_policy == "stretch" else contents.numbers
    size, region = [] if lengths is None else read(lengths, "a size"), None
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
        ends = listed(real(roi), "a region")
        region = list(zip(ends[: len(ends) // 2], ends[len(ends) // 2 :], strict=True))
    return resizing.resize(
        x,
        **({"size": size} if size else _scaled_by(x, scales, axes)),
        mode=mode,
        coordinates=coordinate_transformation_mode,
        rounding=nearest_mode,
        antialias=bool(antialias),
        cubic_coefficient=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        region=region,
        extrapolation=extrapolation_value,
        keep_aspect=None if keep_aspect_ratio_policy == "stretch" or not size else keep_aspect_ratio_policy,
        axes=axes_of(axes, x.rank),
    )

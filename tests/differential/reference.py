"""Kernlet's operators again, under the same names, in NumPy on Bounded tensors, with none of its code."""

import builtins
import functools
import itertools
import math
from dataclasses import replace

import numpy as np

from differential.bounded import ULP, Bounded, contracted, magnitude, mapped, summed

# Element by element


def _operand(x, like):
    return x.real() if isinstance(x, Bounded) else Bounded.of(np.array(x, like.real().dtype))


def _plus(a, b):
    total = mapped(np.add, a, b)
    rounding = 0 if total.is_whole else 2 * ULP * (magnitude(a.value) + magnitude(b.value))
    return replace(total, error=total.error + rounding)


def _minus(a, b):
    return mapped(np.subtract, a, b) if a.is_whole else _plus(a, mapped(np.negative, b))


def _times(a, b):
    return mapped(np.multiply, a, b, ulps=2)


def _over(a, b):
    result = mapped(np.divide, a, b, ulps=4)
    return replace(result, error=np.where(np.abs(b.value) <= b.error, np.inf, result.error))


def _binary(function):
    return lambda a, b, quant=None: function(a.real(), _operand(b, a)).like(a, quant)


def _unary(function, ulps=0, floor=0.0):
    return lambda x, quant=None: mapped(function, x.real(), ulps=ulps, floor=floor).like(x, quant)


def _logistic(x):
    return 1 / (1 + np.exp(-x))


def _gated(gate, ulps):
    return lambda x: _times(x.real(), mapped(gate, x.real(), ulps=ulps, floor=1)).like(x)


add, subtract, multiply, divide = map(_binary, (_plus, _minus, _times, _over))
maximum, minimum = (_binary(functools.partial(mapped, function)) for function in (np.maximum, np.minimum))
bitwise_xor = _binary(functools.partial(mapped, np.bitwise_xor))
negative, abs, floor = _unary(np.negative), _unary(np.abs), _unary(np.floor)
relu, relu6 = _unary(lambda x: np.maximum(x, 0)), _unary(lambda x: np.clip(x, 0, 6))
square, sqrt, exp = _unary(np.square, 2), _unary(np.sqrt, 4), _unary(np.exp, 8)
tanh, sigmoid = _unary(np.tanh, 8), _unary(_logistic, 8, floor=1)
silu, hard_swish = _gated(_logistic, 8), _gated(lambda x: np.clip(x / 6 + 0.5, 0, 1), 4)


def clip(x, low, high):
    return mapped(lambda x: np.clip(x, low, high), x.real()).like(x)


def less(a, b):
    return mapped(np.less, a.real(), _operand(b, a))


def where(condition, a, b):
    return mapped(np.where, condition, a.real(), _operand(b, a)).like(a)


def astype(x, dtype):
    return x.real().stored(dtype)


def quantize(x, quant, dtype):
    return x.real().stored(dtype, quant)


def dequantize(x):
    return astype(x, "float32")


# Moving


def _mover(function):
    return lambda x, *args, **options: x.moved(lambda array: function(array, *args, **options))


reshape, permute_dims, broadcast_to = map(_mover, (np.reshape, np.transpose, np.broadcast_to))
expand_dims, flip, tile, repeat = map(_mover, (np.expand_dims, np.flip, np.tile, np.repeat))
tril = _mover(np.tril)


def take(x, indices, axis):
    return x.moved(lambda array: np.take(array, indices.value, axis))


def take_along_axis(x, indices, axis):
    return x.moved(lambda array: np.take_along_axis(array, indices.value, axis))


def concat(tensors, axis):
    parts = [x if x.quant == tensors[0].quant else x.real().like(tensors[0]) for x in tensors]
    value, error = (np.concatenate([getattr(x, name) for x in parts], axis) for name in ("value", "error"))
    return replace(parts[0], value=value, error=error)


def pad(x, padding, mode="constant", value=0):
    if any(size + builtins.sum(builtins.min(n, 0) for n in pair) < 0 for size, pair in zip(x.shape, padding)):  # noqa: B905
        raise ValueError("more is cropped than there is")
    crops = [(builtins.max(-before, 0), builtins.max(-after, 0)) for before, after in padding]
    x = x[tuple(slice(before, size - after) for size, (before, after) in zip(x.shape, crops, strict=True))]
    margins = np.maximum(padding, 0)
    if mode != "constant":
        return x.moved(lambda array: np.pad(array, margins, mode))
    fill = Bounded.of(np.array(value)).like(x)
    value, error = (
        np.pad(getattr(x, name), margins, constant_values=getattr(fill, name)) for name in ("value", "error")
    )
    return replace(x, value=value, error=error)


# Reducing


def _total(x, axis, keepdims=True):
    return summed(lambda array: np.sum(array, axis, keepdims=keepdims), x)


def _average(x, axis, keepdims=True):
    total = _total(x, axis, keepdims)
    count = math.prod(x.shape[one] for one in np.atleast_1d(axis))
    return _over(total, Bounded.of(np.array(float(count))))


def _extreme(function, x, axis, keepdims=True):
    error = x.error.max(axis, keepdims=keepdims)
    return replace(x, value=function(x.value, axis, keepdims=keepdims), error=error)


def sum(x, axis, keepdims):
    total = _total(x.real(), axis, keepdims)
    return total if x.is_whole else total.like(x)


def mean(x, axis, keepdims):
    return _average(x.real(), axis, keepdims).like(x)


max, min = functools.partial(_extreme, np.max), functools.partial(_extreme, np.min)


def argmax(x, axis, keepdims):
    best = max(x, axis)
    rivals = ~(x.value + 2 * best.error < best.value)
    is_open = (best.error > 0) & ((rivals.sum(axis, keepdims=True) > 1) | x.is_whole)
    position = np.argmax(x.value, axis, keepdims=keepdims)
    return Bounded(position, np.where(is_open, np.inf, 0).reshape(np.shape(position)), np.int64)


def cumulative_sum(x, axis):
    total = summed(lambda array: np.cumsum(array, axis), x.real(), ulps=64)
    return total if x.is_whole else total.like(x)


def softmax(x, axis, quant=None):
    powers = mapped(np.exp, _minus(x.real(), max(x.real(), axis)), ulps=8)
    return _over(powers, _total(powers, axis)).like(x, quant)


def _normalized(x, axes):
    power = _average(mapped(np.square, x, ulps=2), axes)
    return _over(x, mapped(lambda power: np.sqrt(power + 1e-5), power, ulps=4))


def rms_norm(x, axis):
    return _normalized(x.real(), axis).like(x)


def layer_norm(x, axis):
    return _normalized(_minus(x.real(), _average(x.real(), axis)), axis).like(x)


# Windows and products


def _in_layout(function):
    """Gives a function of channels-last images, and perhaps weights, the `layout` argument."""

    def either(*operands, layout, **options):
        if layout == "NHWC":
            return function(*operands, **options)
        last = [permute_dims(x, (0, 2, 3, 1)) if len(x.shape) == 4 else x for x in operands]
        return permute_dims(function(*last, **options), (0, 3, 1, 2))

    return either


def _taps(image, kernel_size, stride, padding, dilation, fill=0):
    """For each tap in turn, the pixels that it meets."""
    image = np.pad(image, [(0, 0), *padding, (0, 0)], constant_values=fill)
    if tuple(kernel_size) == (1, 1):  # which fits an empty image too
        return [image[:, :: stride[0], :: stride[1]]]
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel_size, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(image, spans, (1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    return [windows[..., row, column] for row, column in np.ndindex(*kernel_size)]


@_in_layout
def max_pool2d(x, **window):
    lowest = np.iinfo(x.dtype).min if x.is_whole else -np.inf
    value = np.max(_taps(x.value, **window, fill=lowest), 0)
    only_padding = ~np.any(_taps(np.ones(x.shape, bool), **window), 0)
    return replace(x, value=value, error=np.where(only_padding, np.inf, np.max(_taps(x.error, **window), 0)))


@_in_layout
def avg_pool2d(x, count_include_pad, **window):
    count = np.sum(_taps(np.ones(x.shape), **window, fill=count_include_pad), 0)
    total = summed(lambda array: np.sum(_taps(array, **window), 0), x.real())
    return _over(total, Bounded.of(count)).like(x)


def _finished(total, x, w, bias=None, activation=None, quant=None):
    if bias is not None and bias.is_whole and x.quant:
        bias = Bounded.of(bias.value * np.float64(x.quant.scale) * np.array(w.quant.scale))
    total = total if bias is None else _plus(total, bias)
    total = {None: lambda x: x, "relu": relu, "relu6": relu6}[activation](total)
    return total if total.is_whole else total.like(x, quant)


@_in_layout
def conv2d(x, w, bias=None, *, stride, padding, dilation, groups, **ending):
    def correlate(image, filters):
        outputs, *kernel_size, depth = filters.shape
        filters = filters.reshape(groups, outputs // groups, -1, depth).transpose(2, 0, 3, 1)
        total = 0
        for pixels, tap in zip(_taps(image, kernel_size, stride, padding, dilation), filters, strict=True):
            rows = pixels.reshape(-1, groups, depth).transpose(1, 0, 2)
            total = total + (rows * tap if depth == 1 else rows @ tap)
        return total.transpose(1, 0, 2).reshape(*pixels.shape[:3], outputs)

    may_be_winograd = w.shape[1:3] == (3, 3) and stride == dilation == (1, 1) and w.shape[3] > 1
    return _finished(contracted(correlate, x, w, may_be_winograd), x, w, bias, **ending)


def conv_transpose2d(x, w, bias=None, *, stride, padding, dilation, **ending):
    """Channels first."""

    def scatter(image, filters):
        reaches = [(size - 1) * step + 1 for size, step in zip(image.shape[2:], stride, strict=True)]
        spans = [(taps - 1) * step for taps, step in zip(filters.shape[2:], dilation, strict=True)]
        height, width = np.add(reaches, spans)
        (top, bottom), (left, right) = padding
        if 0 in image.shape[2:] or top + bottom >= height or left + right >= width:
            raise ValueError("nothing is left of the result")
        total = np.zeros((len(image), height, width, filters.shape[1]), image.dtype)
        for row, column in itertools.product(*map(range, filters.shape[2:])):
            place = total[:, row * dilation[0] :, column * dilation[1] :]
            place[:, : reaches[0] : stride[0], : reaches[1] : stride[1]] += (
                image.transpose(0, 2, 3, 1) @ filters[..., row, column]
            )
        return total[:, top : height - bottom, left : width - right]

    total = contracted(scatter, x, w, mixes_neighbours=True)  # its phases have taps of zero
    return permute_dims(_finished(total, x, w, bias, **ending), (0, 3, 1, 2))


def matmul(a, b, **ending):
    return _finished(contracted(np.matmul, a, b), a, b, **ending)


def linear(x, w, bias=None, **ending):
    return _finished(contracted(lambda x, w: x @ w.T, x, w), x, w, bias, **ending)

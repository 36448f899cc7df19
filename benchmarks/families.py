"""Every family of operators on the CPU, at a small and a large size. Prints a Markdown table.

python benchmarks/families.py [--threads N] [--only PATTERN]

Kernlet and ONNX Runtime load the same ONNX file of one operator, whose weights are constants. Where ONNX has
no such operator, a direct call runs beside PyTorch's. Both take and give NumPy arrays.
"""

import argparse
import os
import re
import statistics
import tempfile
from functools import partial
from typing import NamedTuple

import libraries
import numpy as np
from race import Race, within

random = np.random.default_rng(0)


class Fixed(NamedTuple):
    """An operand that is stored in the file."""

    array: np.ndarray


def floats(*shape, low=-1, high=1):
    return random.random(shape, np.float32) * (high - low) + low


def integers(dtype, low, high, *shape):
    return random.integers(low, high, shape).astype(dtype)


def octets(*shape):
    return integers("uint8", 0, 256, *shape)


def weights(*shape):
    return Fixed(floats(*shape) / np.float32(np.sqrt(np.prod(shape[1:]))))


def wholes(*numbers):
    return Fixed(np.int64(numbers))


def quant(scale, zero_point, dtype="uint8"):
    return Fixed(np.float32(scale)), Fixed(np.array(zero_point, dtype))


def small_weights(*shape):
    """Of 7 bits, so that ONNX Runtime's fastest products do not saturate."""
    return Fixed(integers("int8", -63, 64, *shape)), *quant(0.002, 0, "int8")


def boxes(count, side):
    corners = floats(count, 2, low=0, high=side * 0.6)
    return np.hstack([corners, corners + floats(count, 2, low=2, high=side * 0.35)])


def recurrent(gates):
    return lambda t, b, n: [floats(t, b, n), weights(1, gates * n, n), weights(1, gates * n, n)]


ROWS = [(16, 256), (1024, 1024)]
IMAGES = [(16, 14), (64, 112)]  # channels and side
LAYERS = [(16, 14), (128, 56)]
PRODUCTS = [(4, 256), (512, 1024)]
SEQUENCES = [(16, 1, 64), (64, 16, 256)]
VOLUMES = [(8, 8), (32, 28)]


def matrix(*shape):
    return [floats(*shape)]


def image(channels, side):
    return [floats(1, channels, side, side)]


def volume(channels, side):
    return [floats(1, channels, side, side, side)]


# Each family's node, in which {0}, {1}... are a size's numbers; its operands for a size; and its two sizes.
FAMILIES = {
    "activation": ("Gelu", matrix, ROWS),
    "PReLU": ("PRelu", lambda c, s: [*image(c, s), weights(c, 1, 1)], IMAGES),
    "unary function": ("Log", lambda m, n: [floats(m, n, low=0.1, high=9)], ROWS),
    "arithmetic": ("Mul", lambda m, n: [floats(m, n), floats(n)], ROWS),
    "quantized arithmetic": (
        "com.microsoft.QLinearAdd",
        lambda *s: [octets(*s), *quant(0.1, 128), octets(*s), *quant(0.07, 120), *quant(0.2, 125)],
        ROWS,
    ),
    "comparison": ("Less", lambda *s: [floats(*s), floats(*s)], ROWS),
    "bit logic": ("BitwiseXor", lambda *s: [octets(*s), octets(*s)], ROWS),
    "select": ("Where", lambda *s: [floats(*s) > 0, floats(*s), floats(*s)], ROWS),
    "cast": ("Cast<to = 10>", matrix, ROWS),
    "quantization": ("QuantizeLinear", lambda *s: [floats(*s), *quant(0.01, 128)], ROWS),
    "softmax": ("Softmax", matrix, ROWS),
    "layer norm": ("LayerNormalization", lambda m, n: [floats(m, n), weights(n), weights(n)], ROWS),
    "RMS norm": ("RMSNormalization", lambda m, n: [floats(m, n), weights(n)], ROWS),
    "instance norm": ("InstanceNormalization", lambda c, s: [*image(c, s), weights(c), weights(c)], IMAGES),
    "LRN": ("LRN<size = 5>", image, IMAGES),
    "reduction": ("ReduceMean", lambda *s: [floats(*s), wholes(1)], ROWS),
    "argmax": ("ArgMax<axis = 1>", matrix, ROWS),
    "matrix product": ("MatMul", lambda m, n: [floats(m, n), weights(n, n)], PRODUCTS),
    "8-bit product": (
        "QLinearMatMul",
        lambda m, n: [octets(m, n), *quant(0.02, 128), *small_weights(n, n), *quant(0.1, 128)],
        PRODUCTS,
    ),
    "4-bit product": (
        "com.microsoft.MatMulNBits<K = {1}, N = {1}, bits = 4, block_size = 32>",
        lambda m, n: [floats(m, n), Fixed(octets(n, n // 32, 16)), weights(n, n // 32)],
        [(1, 1024), (128, 2048)],
    ),
    "convolution": ("Conv<pads = [1, 1, 1, 1]>", lambda c, s: [*image(c, s), weights(c, c, 3, 3)], LAYERS),
    "8-bit convolution": (
        "QLinearConv<pads = [1, 1, 1, 1]>",
        lambda c, s: [octets(1, c, s, s), *quant(0.02, 128), *small_weights(c, c, 3, 3), *quant(0.1, 128)],
        LAYERS,
    ),
    "depthwise convolution": (
        "Conv<pads = [1, 1, 1, 1], group = {0}>",
        lambda c, s: [*image(c, s), weights(c, 1, 3, 3)],
        IMAGES,
    ),
    "transposed convolution": (
        "ConvTranspose<pads = [1, 1, 1, 1], strides = [2, 2]>",
        lambda c, s: [*image(c, s), weights(c, c // 2, 4, 4)],
        LAYERS,
    ),
    "3-D convolution": ("Conv", lambda c, s: [*volume(c, s), weights(c, c, 3, 3, 3)], VOLUMES),
    "pooling": ("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", image, IMAGES),
    "3-D pooling": ("AveragePool<kernel_shape = [2, 2, 2], strides = [2, 2, 2]>", volume, VOLUMES),
    "LSTM": ("LSTM<hidden_size = {2}>", recurrent(4), SEQUENCES),
    "GRU": ("GRU<hidden_size = {2}, linear_before_reset = 1>", recurrent(3), SEQUENCES),
    "attention": (
        "Attention<is_causal = 1>",
        lambda h, n: [floats(1, heads, n, 64) for heads in (h, h // 2, h // 2)],
        [(4, 32), (12, 512)],
    ),
    "rotary embedding": (
        "RotaryEmbedding",
        lambda h, n: [floats(1, h, n, 64), weights(n, 32), weights(n, 32), np.arange(n)[None]],
        [(4, 32), (32, 512)],
    ),
    "FFT": ("DFT", lambda m, n: [floats(m, n, 2)], [(4, 256), (64, 4096)]),
    "STFT": (
        "STFT",
        lambda n, k: [floats(1, n, 1), Fixed(np.int64(k // 4)), weights(k)],
        [(2000, 256), (160_000, 512)],
    ),
    "resize": (
        'Resize<mode = "linear">',
        lambda *s: [*image(*s), None, Fixed(np.float32([1, 1, 2, 2]))],
        IMAGES,
    ),
    "grid sample": ("GridSample", lambda c, s: [*image(c, s), floats(1, s, s, 2)], IMAGES),
    "ROI align": (
        "RoiAlign<output_height = 7, output_width = 7>",
        lambda c, s, n: [*image(c, s), boxes(n, s), np.zeros(n, np.int64)],
        [(16, 14, 4), (256, 50, 100)],
    ),
    "ROI pooling": (
        "MaxRoiPool<pooled_shape = [7, 7]>",
        lambda c, s, n: [*image(c, s), np.pad(boxes(n, s), [(0, 0), (1, 0)])],
        [(16, 14, 4), (256, 50, 100)],
    ),
    "suppression": (
        "NonMaxSuppression",
        lambda n, k: [boxes(n, 100)[None], floats(1, 1, n), wholes(k), Fixed(np.float32([0.5]))],
        [(200, 10), (6000, 100)],
    ),
    "concatenation": ("Concat<axis = 1>", lambda *s: [floats(*s), floats(*s)], ROWS),
    "transpose": ("Transpose", matrix, ROWS),
    "slice": ("Slice", lambda m, n: [floats(m, n), *map(wholes, (1, n, 1, 2))], ROWS),
    "pad": ('Pad<mode = "reflect">', lambda *s: [*image(*s), wholes(0, 0, 2, 2, 0, 0, 2, 2)], IMAGES),
    "block moves": ("DepthToSpace<blocksize = 2>", image, IMAGES),
    "gather": ("Gather", lambda m, n: [floats(m, n), integers("int64", 0, m, m)], ROWS),
    "scatter": (
        'ScatterElements<axis = 1, reduction = "add">',
        lambda m, n: [floats(m, n), integers("int64", 0, n, m, n // 4), floats(m, n // 4)],
        ROWS,
    ),
    "cumulative sum": ("CumSum", lambda *s: [floats(*s), Fixed(np.int64(1))], ROWS),
    "top k": ("TopK", lambda *s: [floats(*s), wholes(10)], [(1, 1000), (32, 32_000)]),
    "sort": (None, matrix, [(4, 256), (64, 4096)]),
}


def write_model(path, node, operands):
    import onnx

    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    results = ["y", "positions"] if node == "TopK" else ["y"]
    graph = onnx.helper.make_graph([onnx.parser.parse_node(f"y = {node}()")], "family", [], [])
    graph.node[0].input[:], graph.node[0].output[:] = names, results
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    for name, x in zip(names, operands, strict=True):
        if isinstance(x, Fixed):
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x.array), name))
        elif x is not None:
            kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, kind, x.shape))
    # ONNX Runtime has these in older opsets only.
    opset = 21 if node.startswith(("MaxRoiPool", "RoiAlign", "GridSample")) else 23
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def from_file(library, path, threads, arrays):
    return partial(libraries.MODEL_RUNNERS[library](path, threads, None, arrays), arrays)


def sort_call(library, threads, x):
    if library == "kernlet":
        os.environ["KERNLET_THREADS"] = str(threads)
        import kernlet as kl

        return lambda: kl.sort(x)
    import torch

    torch.set_num_threads(threads)
    return lambda: torch.sort(torch.from_numpy(x), stable=True).values.numpy()


def entrants(family, size, threads, folder):
    node, make_operands, _ = FAMILIES[family]
    operands = make_operands(*size)
    if node is None:
        return {library: partial(sort_call, library, threads, *operands) for library in ("kernlet", "torch")}
    path, arrays = f"{folder}/family.onnx", [x for x in operands if isinstance(x, np.ndarray)]
    write_model(path, node.format(*size), operands)
    return {
        library: partial(from_file, library, path, threads, arrays) for library in ("kernlet", "onnxruntime")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    race, ratios = Race(rounds=3, seconds=0.08), {}
    print("| Family | Peer | Small: us | Peer's us | Speed | Large: us | Peer's us | Speed |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for family in filter(re.compile(options.only).search, FAMILIES):
        cells = []
        for label, size in zip(("small", "large"), FAMILIES[family][2], strict=True):
            with tempfile.TemporaryDirectory() as folder:
                agree = within(1e-3, steps=int("quantiz" in family or "8-bit" in family))
                (_, ours), (peer, theirs) = race.run(
                    entrants(family, size, options.threads, folder), agree
                ).items()
            ratios[f"{family}, {label}"] = theirs / ours
            cells += [f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}x"]
        print(f"| {family} | {peer} | {' | '.join(cells)} |", flush=True)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    print(f"\nGeometric mean {mean:.2f}x, lowest {ratios[worst]:.2f}x ({worst})")


if __name__ == "__main__":
    main()
